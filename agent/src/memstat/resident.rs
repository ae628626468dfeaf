//! What a process's resident memory is made of.
//!
//! The allocator is asked nothing. Its mappings are those in which a block has been seen.

use std::ops::Range;

use crate::process::maps::Line;
use ubdiag_protocol::report::Resident;

/// The most that lies inaccessible below a thread's stack.
const GUARD_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Break,
    Anonymous,
    Stack,
    File,
    Shared,
}

/// The mappings in `/proc/PID/smaps`, with their resident bytes.
#[derive(Default)]
pub struct Mappings(Vec<(Range<u64>, Kind, u64)>);

impl Mappings {
    pub fn parse(smaps: &[u8]) -> Self {
        let (mut mappings, mut guard_end) = (Vec::new(), 0);
        for line in smaps.split(|&byte| byte == b'\n') {
            if let Some(kib) = line.strip_prefix(b"Rss:") {
                let kib =
                    str::from_utf8(kib).ok().and_then(|kib| kib.trim_matches([' ', 'k', 'B']).parse::<u64>().ok());
                mappings.last_mut().into_iter().for_each(|(_, _, bytes)| *bytes = kib.unwrap_or(0) << 10);
            } else if let Some(Line { range, access, inode, path, .. }) = Line::parse(line) {
                let kind = match path {
                    b"[heap]" => Kind::Break,
                    b"[stack]" => Kind::Stack,
                    _ if access.ends_with(b"s") => Kind::Shared,
                    _ if inode != 0 || path.starts_with(b"[v") => Kind::File,
                    _ if range.start == guard_end => Kind::Stack,
                    _ => Kind::Anonymous,
                };
                guard_end = if access == b"---p" && inode == 0 && range.end - range.start <= GUARD_BYTES {
                    range.end
                } else {
                    0
                };
                mappings.push((range, kind, 0));
            }
        }
        Self(mappings)
    }

    /// The private memory that is resident beyond what `earlier` had mapped. Filling an old block adds none.
    pub fn growth_since(&self, earlier: &Self) -> u64 {
        let private = |mappings: &Self| {
            let all = mappings.0.iter().filter(|(_, kind, _)| matches!(kind, Kind::Anonymous | Kind::Break));
            all.fold([0; 2], |[mapped, resident], (range, _, bytes)| {
                [mapped + range.end - range.start, resident + bytes]
            })
        };
        let (now, before) = (private(self), private(earlier));
        now[0].saturating_sub(before[0]).min(now[1].saturating_sub(before[1]))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `blocks` are addresses in order. `at_attach` is given if what was allocated before that is not known.
    pub fn explain(&self, blocks: &[u64], live_bytes: u64, at_attach: Option<&Self>) -> Resident {
        let (mut resident, mut heap, mut before) = (Resident::default(), 0, 0);
        for (range, kind, bytes) in &self.0 {
            let has_block = blocks
                .get(blocks.partition_point(|&block| block < range.start))
                .is_some_and(|block| range.contains(block));
            resident.total += bytes;
            match kind {
                Kind::File => resident.files += bytes,
                Kind::Shared => resident.shared += bytes,
                _ if has_block || *kind == Kind::Break => {
                    heap += bytes;
                    before += at_attach.map_or(0, |earlier| earlier.bytes_in(range)).min(*bytes);
                }
                Kind::Stack => resident.stacks += bytes,
                _ => resident.unexplained += bytes,
            }
        }
        resident.live_heap = live_bytes.min(heap);
        resident.heap_before_attach = before.min(heap - resident.live_heap);
        resident.allocator_kept = heap - resident.live_heap - resident.heap_before_attach;
        resident.unexplained += resident.heap_before_attach;
        resident
    }

    fn bytes_in(&self, range: &Range<u64>) -> u64 {
        let from = self.0.partition_point(|(other, ..)| other.end <= range.start);
        self.0[from..].iter().take_while(|(other, ..)| other.start < range.end).map(|(_, _, bytes)| bytes).sum()
    }
}
