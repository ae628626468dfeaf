//! A segment: the file in which one process keeps its counters.
//!
//! The file is an array of 4 KiB pages, each of 16 units. Page 0 is the [`Header`]. In every other page, unit 0 holds
//! a [`Label`] for each of the other units, so a reader can stream through the file with a small buffer and follows
//! no pointer that it has to trust. Records refer to each other by unit number, where 0 means none. Nothing is ever
//! freed or moved, and counters only grow.
//!
//! # Ordering
//!
//! A [`Lane`] has one writer. Its newest call waits in it as an event, and is folded into the counters when the next
//! call ends. That work does not depend on the clock read just made, so the processor does it in that read's shadow.
//! The lane's `sequence` is odd while the writer folds the old event and stores the new one:
//!
//! 1. A release fence follows the store that makes it odd. A reader that sees any count of that fold or any part of
//!    the new event, and then passes an acquire fence, sees that the sequence has moved.
//! 2. The store that makes it even is a release. A reader that sees it, and then passes an acquire fence, sees the
//!    whole waiting event, its point's name, and the counts of all earlier events.
//!
//! A reader copies the sequence, then the pages, then the sequence again, with acquire fences between. If both are
//! the same even number, then by 1 the copy has no count of the waiting event and by 2 it has all others: adding the
//! waiting event gives exact totals. Otherwise the reader leaves that event out. It may then miss the newest calls,
//! but never counts one twice. A writer that is killed loses at most the event that it was folding.

use super::event::{Event, LogEntry};
use super::text::SharedName;
use super::word::shared_record;
use super::{Half, Word};

pub const MAGIC: u64 = u64::from_le_bytes(*b"ubdiagSG");
pub const UNIT: usize = 256;
pub const UNITS_PER_PAGE: usize = 16;
pub const PAGE: usize = UNIT * UNITS_PER_PAGE;
pub const MAX_BYTES: usize = 1 << 30;
pub const MAX_POINTS: usize = 4096;
/// Pairs of a point and a peer: this many by name, and as many again of a point and all its other peers.
pub const MAX_PAIRS: usize = 2048;
pub const MAX_PEERS: usize = 1024;
pub const MAX_SLOTS: usize = MAX_POINTS + 2 * MAX_PAIRS;
/// The pages of a lane's rings, in the order in which it may come to need them.
pub const RING_PAGES: [u32; 3] = [4, 32, 256];
pub const EVENTS_PER_PAGE: usize = 120;
pub const MAX_LANES: usize = 16_384;
/// The entries of a [`Log`]: the 100 that PerfLog shows, and some to spare for those being overwritten.
pub const LOG_ENTRIES: usize = 120;
pub const CORES_PER_BLOCK: usize = 4;

/// Why a call was not recorded. It indexes [`Header::lost`].
#[derive(Clone, Copy, Debug)]
pub enum Loss {
    NoSpace,
    TooManyPoints,
}

shared_record! {
    pub struct Header {
        pub magic: Word,
        pub version: Word,
        /// The clock when the process last looked at the control pages. Tools write 0 here to make it look now.
        pub checked_at: Word,
        /// The [`Scale`](super::event::Scale) of the waiting events.
        pub scale: Word,
        /// Add this to an event's end, in nanoseconds, for the wall time.
        pub wall_offset_ns: Word,
        pub pid: Half,
        /// How many other processes wrote here before this one.
        pub predecessors: Half,
        /// Slots below this have whole names.
        pub named_slots: Word,
        /// How many rings the lanes have, so that a reader knows when to look for more.
        pub rings: Word,
        /// Pages in use, this one included.
        pub pages: Half,
        /// The newest lane. Each names the one before it.
        pub last_lane: Half,
        /// The newest name. Each names the one before it.
        pub last_name: Half,
        /// Not 0 once the segment has run out of slots or address space, which makes it unfit for adoption.
        pub full: Half,
        pub lost: [Word; 2],
        /// A wall-clock second that a tool writes here. For a few seconds before it, all calls go to the rings.
        pub keeps_all_until: Word,
        pub program: SharedName,
        pub executable: SharedName,
    }
}

/// What a unit holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Label {
    /// Unused, the rest of a longer record, or an index that only the writer needs.
    Private,
    Lane,
    Name {
        slot: u16,
    },
    Cell {
        slot: u16,
    },
    Counts {
        slot: u16,
        octave: u8,
    },
    Cores {
        slot: u16,
        block: u16,
    },
    Log {
        slot: u16,
    },
    /// This page and the next `pages - 1` are a ring. They have no other labels, so a reader may skip them.
    Ring {
        pages: u16,
    },
}

impl Label {
    pub fn encode(self) -> u32 {
        let (kind, slot, detail) = match self {
            Label::Private => (0, 0, 0),
            Label::Lane => (1, 0, 0),
            Label::Name { slot } => (2, slot, 0),
            Label::Cell { slot } => (3, slot, 0),
            Label::Counts { slot, octave } => (4, slot, octave.into()),
            Label::Cores { slot, block } => (5, slot, block),
            Label::Log { slot } => (6, slot, 0),
            Label::Ring { pages } => (7, 0, pages),
        };
        kind | u32::from(detail) << 4 | u32::from(slot) << 16
    }

    /// `None` for bits that no writer produces.
    pub fn decode(bits: u32) -> Option<Self> {
        let (slot, detail) = ((bits >> 16) as u16, bits as u16 >> 4);
        let label = match bits & 15 {
            0 => Label::Private,
            1 => Label::Lane,
            2 => Label::Name { slot },
            3 => Label::Cell { slot },
            4 if usize::from(detail) < ubdiag_buckets::OCTAVES => Label::Counts { slot, octave: detail as u8 },
            5 if usize::from(detail) < super::event::Tag::CPUS / CORES_PER_BLOCK => {
                Label::Cores { slot, block: detail }
            }
            6 => Label::Log { slot },
            7 => Label::Ring { pages: detail },
            _ => return None,
        };
        (label.encode() == bits && usize::from(slot) < MAX_SLOTS).then_some(label)
    }
}

/// Unit 0 of a page.
pub type Labels = [Half; UNITS_PER_PAGE];
/// Unit numbers of 64 records.
pub type Index = [Half; 64];
/// One octave of a histogram. When a counter is full the writer takes a new block, and readers add up both.
pub type Counts = [Half; ubdiag_buckets::PER_OCTAVE];
pub type Log = [LogEntry; LOG_ENTRIES];
pub type RingPage = [Event; EVENTS_PER_PAGE];
pub type Cores = [Core; CORES_PER_BLOCK];

shared_record! {
    /// What one thread writes. When the thread has exited, another continues the lane.
    pub struct Lane {
        pub sequence: Word,
        /// The newest call. There is none if its `meta` is 0.
        pub waiting: Event,
        /// The [`Cell`] that the waiting call belongs in.
        pub waiting_cell: Half,
        pub previous_lane: Half,
        /// As in [`LogEntry::thread`].
        pub thread: Word,
        /// The next free unit in the page that this lane is filling.
        pub free_unit: Half,
        pub unused: Half,
        pub recorder: Recorder,
        /// By slot / 64, an [`Index`] of [`Cell`]s.
        pub cells: [Half; MAX_SLOTS / 64],
    }
}

shared_record! {
    /// A lane's flight recorder: the calls that have a request id, or while a tool asks all calls, in a ring of pages. When a lap of the ring is too
    /// short for the agent to keep up, the lane moves on to a larger one, and leaves the old one as it is.
    ///
    /// `count` is stored with release ordering after each event, and the next event is written after the lane's release
    /// fence. So the events below one reading of `count` are whole, unless a second reading shows that they have been
    /// lapped.
    pub struct Recorder {
        pub count: Word,
        /// The [`RingPage`] being filled, and the next place in it.
        pub page: Half,
        pub place: Half,
        /// The clock when the present lap began.
        pub lap_began: Word,
        /// For each of [`RING_PAGES`], the unit of its first [`RingPage`], or 0.
        pub rings: [Word; 3],
        /// The `count` at which each ring was begun.
        pub ring_starts: [Word; 3],
        /// Events for which there was no room.
        pub dropped: Word,
    }
}

shared_record! {
    pub struct PointName {
        pub module: SharedName,
        pub point: SharedName,
        /// Empty for the calls without one.
        pub peer: SharedName,
        pub slot: Half,
        /// Its place among the process's definitions. Slots go by first use.
        pub defined_as: Half,
        pub previous_name: Half,
        pub unused: Half,
        /// By CPU / 256, an [`Index`] of [`Cores`].
        pub cores: [Half; 16],
    }
}

shared_record! {
    pub struct Sums {
        /// Calls with a duration: Good and Bad.
        pub timed: Word,
        pub total_ns: Word,
        pub bad: Word,
        pub abandoned: Word,
    }
}

impl Sums {
    pub fn words(&self) -> [&Word; 4] {
        [&self.timed, &self.total_ns, &self.bad, &self.abandoned]
    }
}

shared_record! {
    /// One lane's counters for one point. The first cache line is all that a usual call touches.
    ///
    /// A *run* is the calls since the tag last changed, so on one CPU. When it ends it is added to the process's
    /// [`Core`] for that CPU. Memory thus grows with threads plus CPUs, not threads times CPUs.
    pub struct Cell {
        pub sums: Sums,
        pub run_min_ns: Word,
        pub run_max_ns: Word,
        pub tag: Half,
        pub log: Half,
        pub log_next: Half,
        /// How often `sums.total_ns` has wrapped.
        pub total_wraps: Half,
        pub before_run: Sums,
        /// The extremes of the earlier runs of the tag's epoch.
        pub min_ns: Word,
        pub max_ns: Word,
        pub unused: [Word; 2],
        /// By octave, the [`Counts`] in use.
        pub octaves: Index,
    }
}

shared_record! {
    /// The ended runs of one point on one CPU. Any thread may add to it.
    pub struct Core {
        pub sums: Sums,
        /// Each an [`Extreme`].
        pub min: Word,
        pub max: Word,
        pub unused: [Word; 2],
    }
}

/// A duration and the epoch that it belongs to, in one word so that they change together.
#[derive(Clone, Copy)]
pub struct Extreme(pub u64);

impl Extreme {
    /// About 78 hours. Longer durations read as unknown.
    const LIMIT: u64 = (1 << 48) - 1;

    pub fn new(epoch: u16, ns: u64) -> Self {
        Self(u64::from(epoch) << 48 | ns.saturating_add(1).min(Self::LIMIT))
    }

    pub fn is_of(self, epoch: u16) -> bool {
        self.0 != 0 && (self.0 >> 48) as u16 == epoch
    }

    pub fn ns(self) -> Option<u64> {
        (self.0 & Self::LIMIT).checked_sub(1).filter(|&ns| ns < Self::LIMIT - 1)
    }
}

const _: () = {
    assert!(size_of::<Header>() <= UNIT && size_of::<Cores>() == UNIT);
    assert!(size_of::<Log>() <= PAGE - UNIT && size_of::<Counts>() == UNIT);
    assert!(std::mem::offset_of!(Cell, before_run) == 64);
};
