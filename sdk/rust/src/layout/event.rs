//! One ended call, as it waits in a thread's lane and as PerfLog keeps it.

use super::Word;
use super::word::shared_record;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Good = 0,
    Bad = 1,
    Abandoned = 2,
}

impl Outcome {
    #[inline(always)]
    pub fn of(failed: bool) -> Self {
        if failed { Self::Bad } else { Self::Good }
    }
}

/// What a call has in common with its neighbours: while the tag stays the same, folding takes the fast path.
///
/// Bits 0-11 are the CPU, 12 marks a global point, 13-15 are the level and 16-31 the epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(pub u32);

impl Tag {
    pub const CPUS: usize = 1 << 12;

    /// `None` for a global point.
    #[inline(always)]
    pub fn cpu(self) -> Option<u16> {
        (self.0 & 1 << 12 == 0).then_some(self.0 as u16 % Self::CPUS as u16)
    }

    pub fn level(self) -> u8 {
        (self.0 >> 13) as u8 & 7
    }

    pub fn epoch(self) -> u16 {
        (self.0 >> 16) as u16
    }
}

/// Everything about a call but its times and request.
///
/// Bits 0-31 are the [`Tag`], 32-33 the [`Outcome`], 34-36 flags, and 48-63 the point. A point with a peer
/// has an id and a slot of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Meta(pub u64);

impl Meta {
    const BAD: u64 = 1 << 32;
    const ABANDONED: u64 = 1 << 33;
    const GIVEN_DURATION: u64 = 1 << 34;
    const LOGGED: u64 = 1 << 35;
    const KEPT: u64 = 1 << 36;

    #[inline(always)]
    pub fn new(point: u16, level: u8, global: bool, outcome: Outcome) -> Self {
        let tag = u64::from(global) << 12 | u64::from(level & 7) << 13;
        Self(tag | (outcome as u64) << 32 | u64::from(point) << 48)
    }

    /// The bits that the tools decide.
    pub fn stamp(epoch: u16, perflog: bool, keeps_all: bool) -> u64 {
        u64::from(epoch) << 16 | if perflog { Self::LOGGED } else { 0 } | if keeps_all { Self::KEPT } else { 0 }
    }

    #[inline(always)]
    pub fn with_given_duration(self) -> Self {
        Self(self.0 | Self::GIVEN_DURATION)
    }

    /// Completes the call for the lane, where a point goes by its slot in the segment.
    #[inline(always)]
    pub fn placed(self, slot: u16, cpu: u32, stamp: u64) -> Self {
        Self(self.0 << 16 >> 16 | u64::from(slot) << 48 | u64::from(cpu % Tag::CPUS as u32) | stamp)
    }

    /// The process's id for the point, or once [`placed`](Self::placed), its slot.
    #[inline(always)]
    pub fn point(self) -> u16 {
        (self.0 >> 48) as u16
    }

    #[inline(always)]
    pub fn tag(self) -> Tag {
        Tag(self.0 as u32)
    }

    #[inline(always)]
    pub fn failed(self) -> bool {
        self.0 & Self::BAD != 0
    }

    pub fn outcome(self) -> Outcome {
        if self.0 & Self::ABANDONED != 0 { Outcome::Abandoned } else { Outcome::of(self.failed()) }
    }

    #[inline(always)]
    pub fn is_logged(self) -> bool {
        self.0 & Self::LOGGED != 0 && self.tag().cpu().is_some()
    }
}

/// Turns clock ticks into nanoseconds: nanoseconds per tick, times 2^32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scale(pub u64);

impl Scale {
    pub const NANOSECONDS: Self = Self(1 << 32);

    #[inline(always)]
    pub fn to_ns(self, ticks: u64) -> u64 {
        ((u128::from(ticks) * u128::from(self.0)) >> 32) as u64
    }
}

#[derive(Clone, Copy)]
pub struct Call {
    /// The clock at the start, or with a given duration, that duration in nanoseconds.
    pub start: u64,
    pub end: u64,
    pub request: u64,
    pub meta: Meta,
}

impl Call {
    #[inline(always)]
    pub fn is_for_the_ring(self) -> bool {
        self.request | self.meta.0 & Meta::KEPT != 0
    }
}

shared_record! {
    /// A [`Call`] in a segment.
    pub struct Event {
        pub start: Word,
        pub end: Word,
        pub request: Word,
        pub meta: Word,
    }
}

impl Event {
    #[inline(always)]
    pub fn write(&self, call: Call) {
        self.start.set(call.start);
        self.end.set(call.end);
        self.request.set(call.request);
        self.meta.set(call.meta.0);
    }

    /// How long the call lasted, whatever its outcome.
    pub fn elapsed_ns(&self, meta: Meta, scale: Scale) -> Option<u64> {
        self.duration_ns(Meta(meta.0 & !Meta::ABANDONED), scale)
    }

    /// `None` if the call was abandoned, or if the clock went backwards during it.
    #[inline(always)]
    pub fn duration_ns(&self, meta: Meta, scale: Scale) -> Option<u64> {
        if meta.0 & (Meta::ABANDONED | Meta::GIVEN_DURATION) == 0 {
            Some(scale.to_ns(self.end.get().checked_sub(self.start.get())?))
        } else {
            std::hint::cold_path();
            (meta.0 & Meta::ABANDONED == 0).then(|| self.start.get())
        }
    }
}

shared_record! {
    /// One line of PerfLog. A busy point overwrites its log while it is read, so an entry carries a check.
    pub struct LogEntry {
        pub wall_ns: Word,
        pub duration_ns: Word,
        /// The pid in the high half and the thread id in the low one.
        pub thread: Word,
        /// The check in the high half and the tag in the low one.
        pub check_and_tag: Word,
    }
}

impl LogEntry {
    #[inline(always)]
    pub fn write(&self, wall_ns: u64, duration_ns: u64, thread: u64, tag: Tag) {
        self.wall_ns.set(wall_ns);
        self.duration_ns.set(duration_ns);
        self.thread.set(thread);
        self.check_and_tag.set((wall_ns ^ duration_ns ^ thread) << 32 | u64::from(tag.0));
    }

    /// `None` for an entry that is unused or half written.
    pub fn tag(&self) -> Option<Tag> {
        let (expected, found) =
            (self.wall_ns.get() ^ self.duration_ns.get() ^ self.thread.get(), self.check_and_tag.get());
        (found != 0 && expected as u32 == (found >> 32) as u32).then_some(Tag(found as u32))
    }
}
