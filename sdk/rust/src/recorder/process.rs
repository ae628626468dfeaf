//! Whether this process records, and where: the gate, and the once-a-second look at the control pages.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU8, AtomicU32, AtomicU64};

use super::adoption::adopt;
use super::attachment::Attachment;
use super::fold::LaneWriter;
use super::registry::{self, Registry};
use super::seats::Seats;
use super::segment::{Segment, Writer};
use super::settings::Settings;
use super::slots::Slots;
use super::thread;
use crate::layout::event::{Call, Scale};
use crate::layout::region::Region;
use crate::layout::segment::Loss;
use crate::layout::text::Name;
use crate::sys::beacon::Beacon;
use crate::sys::lock::Lock;
use crate::sys::memory::MappedBox;
use crate::sys::{clock, os};

/// A `checked_in_second` that no wall clock shows.
const NEVER: i64 = i64::MIN;

/// The finest level that records; 0 while nothing does.
static GATE: AtomicU8 = AtomicU8::new(0);
/// Paces the checks of points that the gate holds back, which may not spend a clock read on it.
static CHECKED_IN_SECOND: AtomicI64 = AtomicI64::new(NEVER);
static ATTACH_TRIED_AT: AtomicU64 = AtomicU64::new(0);
static PERFLOG: AtomicBool = AtomicBool::new(false);
static CORES: AtomicU32 = AtomicU32::new(0);
pub(super) static PROCESS: Lock<Process> = Lock::new(Process::new());

pub(super) struct Process {
    registry: Registry,
    /// `None` leaves the choice to the environment.
    region: Option<Region>,
    /// What the environment said. Reading it each second would race with the program's own `setenv`.
    environment: Option<Option<Region>>,
    is_switched_off: bool,
    program: Name,
    /// Chosen once, since calls in progress hold readings of it.
    scale: Option<Scale>,
    current: Option<MappedBox<Link>>,
    /// Attachments that threads may still be writing.
    retired: Option<MappedBox<Link>>,
    /// While no collector asks for its calls, with the pid that lit it.
    beacon: Option<(u32, Beacon)>,
}

struct Link {
    /// In its own box, since threads borrow it while the rest changes under the lock.
    attachment: MappedBox<Attachment>,
    seats: Seats,
    slots: Slots,
    older: Option<MappedBox<Link>>,
}

#[inline(always)]
pub fn is_recording(level: u8) -> bool {
    passes_gate(level) || passes_gate_after_check(level)
}

#[inline(always)]
fn passes_gate(level: u8) -> bool {
    // Acquire, for the choice of clock.
    level.wrapping_sub(1) < GATE.load(Acquire)
}

#[inline(always)]
fn passes_gate_after_check(level: u8) -> bool {
    if CHECKED_IN_SECOND.load(Acquire) != clock::wall_second() {
        check_for_collector();
    }
    // Read again even without a check: another thread may just have finished one.
    passes_gate(level)
}

#[cold]
#[inline(never)]
fn check_for_collector() {
    PROCESS.with(|process| {
        if CHECKED_IN_SECOND.load(Relaxed) != clock::wall_second() {
            process.check();
            thread::let_go(process);
        }
    });
}

/// The id of the point with these names.
pub fn register(module: &[u8], point: &[u8]) -> u16 {
    PROCESS.with(|process| process.registry.register(Name::new(module), Name::new(point)))
}

/// Lends [`register`] to `work`, under one lock. Each locking takes two system calls.
pub fn register_all(work: impl FnOnce(&mut dyn FnMut(&[u8], &[u8]) -> u16)) {
    PROCESS.with(|process| work(&mut |module, point| process.registry.register(Name::new(module), Name::new(point))));
}

/// The id of the peer with this name.
pub fn register_peer(name: &[u8]) -> u16 {
    PROCESS.with(|process| process.registry.register_peer(Name::new(name)))
}

/// The id under which the calls of `point` to `peer` are counted.
#[inline(always)]
pub fn pair(point: u16, peer: u16) -> u16 {
    if peer == 0 { point } else { registry::find_pair(point, peer).unwrap_or_else(|_| register_pair(point, peer)) }
}

#[cold]
#[inline(never)]
fn register_pair(point: u16, peer: u16) -> u16 {
    registry::stand_in(point).unwrap_or_else(|| PROCESS.with(|process| process.registry.register_pair(point, peer)))
}

/// Has no effect while attached.
pub fn name_program(name: &[u8]) {
    PROCESS.with(|process| {
        if process.current.is_none() {
            process.program = Name::new(name);
        }
    });
}

pub fn is_program_named() -> bool {
    PROCESS.with(|process| !process.program.is_empty())
}

/// Returns whether the choice has changed.
pub fn select_region(region: Option<Region>) -> bool {
    PROCESS.with(|process| {
        let has_changed = process.current.is_none() && std::mem::replace(&mut process.region, region) != region;
        if has_changed {
            ATTACH_TRIED_AT.store(0, Relaxed);
        }
        has_changed
    })
}

/// `None` if the environment names none that is valid.
pub fn region() -> Option<Region> {
    PROCESS.with(|process| process.region.or_else(|| process.environment.unwrap_or_else(os::region_from_environment)))
}

/// No section is recorded from now on, whichever collector runs.
pub fn switch_off() {
    PROCESS.with(|process| {
        process.is_switched_off = true;
        process.check();
    });
}

/// Looks for a collector now, unless attached. Programs call this freely, so it looks at most once a millisecond.
pub fn attach() {
    if GATE.load(Relaxed) == 0 && clock::monotonic_ns().wrapping_sub(ATTACH_TRIED_AT.load(Relaxed)) > 1_000_000 {
        PROCESS.with(|process| {
            process.environment.take_if(|_| process.current.is_none());
            process.check();
        });
        ATTACH_TRIED_AT.store(clock::monotonic_ns(), Relaxed);
    }
}

/// Leaves the segment to its readers. The next point attaches again.
pub fn detach() {
    PROCESS.with(|process| {
        process.retire();
        thread::let_go(process);
        process.unmap_unused();
        process.environment = None;
        CHECKED_IN_SECOND.store(NEVER, Relaxed);
        ATTACH_TRIED_AT.store(0, Relaxed);
    });
}

/// What the collectors ask for. All zero unless attached.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Status {
    /// Points up to this level record.
    pub gate: u8,
    pub perflog: bool,
    pub cores: u32,
}

pub fn status() -> Status {
    match GATE.load(Acquire) {
        0 => Status::default(),
        gate => Status { gate, perflog: PERFLOG.load(Relaxed), cores: CORES.load(Relaxed) },
    }
}

impl Process {
    const fn new() -> Self {
        Self {
            registry: Registry::new(),
            region: None,
            environment: None,
            is_switched_off: false,
            program: Name::EMPTY,
            scale: None,
            current: None,
            retired: None,
            beacon: None,
        }
    }

    pub fn current(&self) -> Option<&Attachment> {
        self.current.as_ref().map(|link| &*link.attachment)
    }

    /// A lane for the calling thread, which holds it until it exits or calls [`vacate`](Self::vacate).
    pub fn take_seat(&mut self) -> Option<LaneWriter<'_>> {
        let Link { attachment, seats, .. } = &mut **self.current.as_mut()?;
        let writer = seats.take(attachment);
        if writer.is_none() {
            attachment.segment.count_losses(Loss::NoSpace, 1);
        }
        writer
    }

    pub fn vacate(&mut self, attachment: *const Attachment, seat: usize) {
        for mut list in [&mut self.current, &mut self.retired] {
            while let Some(link) = list {
                if std::ptr::eq(&*link.attachment, attachment) {
                    link.seats.vacate(seat);
                }
                list = &mut link.older;
            }
        }
        self.unmap_unused();
    }

    /// Records a call that may be its point's first in the segment or in the lane.
    pub fn append(&mut self, writer: &mut LaneWriter, call: Call) {
        let Some(link) = self.current.as_mut().filter(|_| !writer.try_append(call)) else { return };
        let id = call.meta.point();
        let slot = link.slots.find_or_publish(id, writer, &self.registry);
        match slot.and_then(|slot| writer.learn(id, slot).ok_or(Loss::NoSpace)) {
            Ok(()) => _ = writer.try_append(call),
            Err(loss) => link.attachment.segment.count_losses(loss, 1),
        }
    }

    pub fn check_if_due(&mut self) {
        let is_due = match self.current() {
            Some(attachment) => attachment.is_check_due(clock::now()),
            None => CHECKED_IN_SECOND.load(Relaxed) != clock::wall_second(),
        };
        if is_due {
            self.check();
        }
    }

    fn check(&mut self) {
        let (second, uid) = (clock::wall_second(), os::uid());
        if self.current().is_some_and(|current| current.uid != uid || !current.segment.is_in_place()) {
            self.retire();
        }
        if let Some(current) = self.current() {
            // First, so that other threads go on recording, and so that a tool's request for another check stands.
            current.segment.header().checked_at.0.swap(clock::now(), SeqCst);
        }
        let of_environment = || *self.environment.get_or_insert_with(os::region_from_environment);
        let region = self.region.or_else(of_environment).filter(|_| !self.is_switched_off);
        match region.map(|region| (region, Settings::read(&region, uid))) {
            Some((region, Ok(Some(settings)))) => self.obey(settings, &region, uid),
            // Out of descriptors, say. Nothing is known to have changed.
            Some((_, Err(_))) => {}
            _ => self.retire(),
        }
        self.unmap_unused();
        self.tend_beacon(self.current.is_none() && region == Some(Region::default()));
        // Last, so that other threads wait for the outcome and lose no call to it.
        CHECKED_IN_SECOND.store(second, Release);
    }

    fn tend_beacon(&mut self, is_wanted: bool) {
        let pid = os::pid();
        self.beacon = match self.beacon.take().filter(|(owner, _)| *owner == pid) {
            Some((_, beacon)) if !is_wanted => {
                beacon.put_out();
                None
            }
            None if is_wanted => Beacon::light().map(|beacon| (pid, beacon)),
            unchanged => unchanged,
        };
    }

    fn obey(&mut self, settings: Settings, region: &Region, uid: u32) {
        if self.current.is_none() {
            self.current = self.open(settings, region, uid);
        }
        let Some(current) = &self.current else { return };
        PERFLOG.store(settings.perflog, Relaxed);
        CORES.store(settings.cores, Relaxed);
        current.attachment.refresh(settings.epoch, settings.perflog);
        current.attachment.segment.count_losses(Loss::NoSpace, thread::take_seatless_calls());
        GATE.store(settings.gate, Release);
    }

    fn open(&mut self, settings: Settings, region: &Region, uid: u32) -> Option<MappedBox<Link>> {
        let scale = *self.scale.get_or_insert_with(|| {
            let counter = Scale(settings.counter_scale);
            let uses_counter = counter.0 != 0 && clock::counter_can_take(counter.to_ns(1_000_000_000));
            clock::select(uses_counter);
            if uses_counter { counter } else { Scale::NANOSECONDS }
        });
        let writer = Writer { uid, program: self.program, executable: os::executable_name() };
        let segment = adopt(region, &writer).or_else(|| Segment::create(region, &writer).ok())?;
        segment.header().checked_at.set(clock::now());
        let attachment = MappedBox::new(Attachment::new(segment, uid, scale)?).ok()?;
        let slots = Slots::inherit(&attachment, &mut self.registry)?;
        // An earlier writer's waiting calls are folded while the header still has its scale.
        let seats = Seats::inherit(&attachment)?;
        attachment.sign();
        MappedBox::new(Link { attachment, seats, slots, older: None }).ok()
    }

    fn retire(&mut self) {
        let Some(mut link) = self.current.take() else { return };
        // Threads that find the gate shut wait for the next check.
        CHECKED_IN_SECOND.store(NEVER, Relaxed);
        GATE.store(0, Release);
        // Threads that hold a seat find a check due, and leave.
        link.attachment.segment.header().checked_at.set(0);
        link.older = self.retired.take();
        self.retired = Some(link);
    }

    pub fn unmap_unused(&mut self) {
        let mut unseen = self.retired.take();
        while let Some(mut retired) = unseen {
            unseen = retired.older.take();
            if retired.seats.vacate_exited() > 0 {
                retired.older = self.retired.take();
                self.retired = Some(retired);
            }
        }
    }

    /// In a forked child. Unmapping the parent's segments also drops the child's share of their locks.
    /// The registry needs no repair: a name that was half entered has no id that anybody knows.
    pub fn leave_parent(&mut self, may_unmap: bool) {
        let inherited = (self.current.take(), self.retired.take());
        if !may_unmap {
            std::mem::forget(inherited);
        }
        (self.beacon, self.environment) = (None, None);
        thread::take_seatless_calls();
        ATTACH_TRIED_AT.store(0, Relaxed);
        GATE.store(0, Relaxed);
        CHECKED_IN_SECOND.store(NEVER, Relaxed);
    }
}
