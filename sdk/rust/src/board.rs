//! Writing a board.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::layout::board::{Head, Header, Kind, MAGIC, MOST_BYTES, Subject, UNIT};
use crate::layout::region::Region;
use crate::layout::text::Name;
use crate::layout::{Shared, Word};
use crate::sys::arena::Arena;
use crate::sys::memory::MappedBox;

pub struct Board {
    pub arena: Arena,
    pub header: &'static Header,
    /// False in a child that was forked without the handlers running, which still has its parent's file.
    pub is_own: &'static AtomicBool,
    subject: Subject,
}

impl Board {
    pub fn new(subject: Subject, region: Option<Region>) -> Option<Self> {
        let mut arena = Arena::private(MOST_BYTES).ok()?;
        let header: &Header = Word::view(arena.allocate(size_of::<Header>())?.1)?;
        header.magic.set(MAGIC);
        let mut board =
            Self { arena, header, is_own: MappedBox::<AtomicBool>::zeroed().ok()?.wiped_on_fork().leak(), subject };
        board.set_region(region);
        board.publish();
        Some(board)
    }

    /// It says which agent watches the board.
    pub fn set_region(&self, region: Option<Region>) {
        Name::new(region.unwrap_or_default().name().as_bytes()).store(&self.header.region);
    }

    /// Gives a new process, or a forked child, a file of its own.
    pub fn publish(&mut self) {
        self.arena.publish(self.subject.file_name());
        self.publish_length();
        self.is_own.store(true, Relaxed);
    }

    /// Appends a record that `fill` completes. It is also given `extra_words` after the record.
    pub fn append<T: Shared>(
        &mut self,
        kind: Kind,
        owner: u32,
        extra_words: usize,
        fill: impl FnOnce(&T, &[Word]),
    ) -> Option<(u32, &'static T)> {
        let (unit, words) = self.arena.allocate(size_of::<T>() + 8 * extra_words)?;
        let record = Word::view(words)?;
        words[0].set(Head::new(kind, size_of_val(words) / UNIT, owner).0);
        fill(record, &words[size_of::<T>() / 8..]);
        self.publish_length();
        Some((unit, record))
    }

    pub fn publish_length(&self) {
        self.header.used_units.publish((self.arena.used() / UNIT) as u64);
    }
}
