//! A segment in use: what all of the process's threads consult without a lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::segment::Segment;
use crate::layout::event::{Meta, Scale};
use crate::layout::segment::{Label, MAX_SLOTS, PointName};
use crate::sys::memory::MappedBox;
use crate::sys::{clock, os};

/// A little under a second, so that a change is seen within one.
const CHECK_EVERY_NS: u64 = 900_000_000;

pub struct Attachment {
    pub segment: Segment,
    pub uid: u32,
    scale: Scale,
    check_every_ticks: u64,
    stamp: AtomicU64,
    /// By slot, the unit of its name.
    names: MappedBox<[AtomicU32; MAX_SLOTS]>,
}

impl Attachment {
    pub fn new(segment: Segment, uid: u32, scale: Scale) -> Option<Self> {
        let (check_every_ticks, names) = ((CHECK_EVERY_NS << 32) / scale.0, MappedBox::zeroed().ok()?);
        Some(Self { segment, uid, scale, check_every_ticks, stamp: AtomicU64::new(0), names })
    }

    /// Declares that the calls from now on are this process's.
    pub fn sign(&self) {
        let (header, pid) = (self.segment.header(), os::pid());
        header.scale.set(self.scale.0);
        if header.pid.get() != pid {
            header.predecessors.add(1);
            header.pid.publish(pid);
        }
    }

    /// Notes that the control pages have just been read.
    pub fn refresh(&self, epoch: u16, perflog: bool) {
        self.segment.header().wall_offset_ns.set(clock::wall_ns().wrapping_sub(self.scale.to_ns(clock::now())));
        let seconds_left = self.segment.header().keeps_all_until.get().wrapping_sub(clock::wall_second() as u64);
        self.stamp.store(Meta::stamp(epoch, perflog, seconds_left < 10), Relaxed);
        self.segment.allow_growth();
    }

    /// Also true after the clock has jumped backwards.
    #[inline(always)]
    pub fn is_check_due(&self, now: u64) -> bool {
        now.wrapping_sub(self.segment.header().checked_at.get()) >= self.check_every_ticks
    }

    /// Whether `ticks` is so short that the agent might not have come by in it.
    pub fn is_brief(&self, ticks: u64) -> bool {
        ticks < self.check_every_ticks / 2
    }

    #[inline(always)]
    pub fn stamp(&self) -> u64 {
        self.stamp.load(Relaxed)
    }

    pub fn name(&self, slot: u16) -> Option<&PointName> {
        let unit = self.names.get(usize::from(slot))?.load(Acquire);
        self.segment.records().get(unit)
    }

    /// Shows the finished name at `unit` to readers and to other threads.
    pub fn reveal_name(&self, slot: u16, unit: u32) {
        self.segment.label::<PointName>(unit, Label::Name { slot });
        self.names[usize::from(slot) % MAX_SLOTS].store(unit, Release);
        self.segment.header().named_slots.0.fetch_max(u64::from(slot) + 1, Release);
    }
}
