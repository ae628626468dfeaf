//! Whether this process records, and where: the gate, and the once-a-second look at the control pages.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicI64, AtomicU8};

use super::adoption::adopt;
use super::attachment::Attachment;
use super::fold::LaneWriter;
use super::registry::Registry;
use super::seats::Seats;
use super::segment::{Segment, Writer};
use super::settings::Settings;
use super::slots::Slots;
use super::thread;
use crate::layout::event::{Call, Scale};
use crate::layout::region::Region;
use crate::layout::segment::{Lane, Loss};
use crate::layout::text::Name;
use crate::sys::lock::Lock;
use crate::sys::memory::MappedBox;
use crate::sys::{clock, os};

/// A `checked_in_second` that no wall clock shows.
const NEVER: i64 = i64::MIN;

/// The finest level that records; 0 while nothing does.
static GATE: AtomicU8 = AtomicU8::new(0);
/// Paces the checks of points that the gate holds back, which may not spend a clock read on it.
static CHECKED_IN_SECOND: AtomicI64 = AtomicI64::new(NEVER);
pub(super) static PROCESS: Lock<Process> = Lock::new(Process::new());

pub(super) struct Process {
    registry: Registry,
    /// `None` leaves the choice to the environment.
    region: Option<Region>,
    program: Name,
    /// Chosen once, since calls in progress hold readings of it.
    scale: Option<Scale>,
    watches_forks: bool,
    current: Option<MappedBox<Link>>,
    /// Attachments that threads may still be writing.
    retired: Option<MappedBox<Link>>,
}

struct Link {
    /// In its own box, since threads borrow it while the rest changes under the lock.
    attachment: MappedBox<Attachment>,
    seats: Seats,
    slots: Slots,
    settings: Settings,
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
    PROCESS.with(|process| {
        process.watch_forks();
        process.registry.register(Name::new(module), Name::new(point))
    })
}

/// Has no effect while attached.
pub fn name_program(name: &[u8]) {
    PROCESS.with(|process| {
        process.watch_forks();
        if process.current.is_none() {
            process.program = Name::new(name);
        }
    });
}

pub fn is_program_named() -> bool {
    PROCESS.with(|process| !process.program.is_empty())
}

/// Has no effect while attached.
pub fn select_region(region: Region) {
    PROCESS.with(|process| {
        if process.current.is_none() {
            process.region = Some(region);
        }
    });
}

/// Looks for a collector now, unless attached.
pub fn attach() {
    if GATE.load(Relaxed) == 0 {
        PROCESS.with(Process::check);
    }
}

/// Leaves the segment to its readers. The next point attaches again.
pub fn detach() {
    PROCESS.with(|process| {
        process.retire();
        thread::let_go(process);
        process.unmap_unused();
        CHECKED_IN_SECOND.store(NEVER, Relaxed);
    });
}

/// `None` unless attached.
pub fn settings() -> Option<Settings> {
    PROCESS.with(|process| process.current.as_ref().map(|link| link.settings))
}

impl Process {
    const fn new() -> Self {
        Self {
            registry: Registry::new(),
            region: None,
            program: Name::EMPTY,
            scale: None,
            watches_forks: false,
            current: None,
            retired: None,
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

    pub fn vacate(&mut self, lane: *const Lane) {
        for mut list in [&mut self.current, &mut self.retired] {
            while let Some(link) = list {
                let Link { attachment, seats, older, .. } = &mut **link;
                seats.vacate(attachment, lane);
                list = older;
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
        self.watch_forks();
        let (second, uid) = (clock::wall_second(), os::uid());
        if self.current().is_some_and(|current| current.uid != uid || !current.segment.is_in_place()) {
            self.retire();
        }
        if let Some(current) = self.current() {
            // First, so that other threads go on recording, and so that a tool's request for another check stands.
            current.segment.header().checked_at.0.swap(clock::now(), SeqCst);
        }
        let region = self.region.or_else(os::region_from_environment);
        match region.map(|region| (region, Settings::read(&region, uid))) {
            Some((region, Ok(Some(settings)))) => self.obey(settings, &region, uid),
            // Out of descriptors, say. Nothing is known to have changed.
            Some((_, Err(_))) => {}
            _ => self.retire(),
        }
        self.unmap_unused();
        // Last, so that other threads wait for the outcome and lose no call to it.
        CHECKED_IN_SECOND.store(second, Release);
    }

    fn obey(&mut self, settings: Settings, region: &Region, uid: u32) {
        if self.current.is_none() {
            self.current = self.open(settings, region, uid);
        }
        let Some(current) = &mut self.current else { return };
        current.settings = settings;
        current.attachment.refresh(settings.epoch, settings.perflog);
        current.attachment.segment.count_losses(Loss::NoSpace, thread::take_seatless_calls());
        GATE.store(settings.gate, Release);
    }

    fn open(&mut self, settings: Settings, region: &Region, uid: u32) -> Option<MappedBox<Link>> {
        let scale = *self.scale.get_or_insert_with(|| {
            clock::select(settings.counter_scale != 0);
            if settings.counter_scale != 0 { Scale(settings.counter_scale) } else { Scale::NANOSECONDS }
        });
        let writer = Writer { uid, program: self.program, executable: os::executable_name() };
        let segment = adopt(region, &writer).or_else(|| Segment::create(region, &writer).ok())?;
        segment.header().checked_at.set(clock::now());
        let attachment = MappedBox::new(Attachment::new(segment, uid, scale)?).ok()?;
        let slots = Slots::inherit(&attachment, &mut self.registry)?;
        // An earlier writer's waiting calls are folded while the header still has its scale.
        let seats = Seats::inherit(&attachment)?;
        attachment.sign();
        MappedBox::new(Link { attachment, seats, slots, settings, older: None }).ok()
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
    pub fn leave_parent(&mut self, may_unmap: bool) {
        let inherited = (self.current.take(), self.retired.take());
        if !may_unmap {
            std::mem::forget(inherited);
        }
        thread::take_seatless_calls();
        GATE.store(0, Relaxed);
        CHECKED_IN_SECOND.store(NEVER, Relaxed);
    }

    fn watch_forks(&mut self) {
        self.watches_forks = self.watches_forks || thread::watch_forks();
    }
}
