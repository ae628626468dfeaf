//! The path of an ended call on its thread, and what threads do about `fork`.
//!
//! A seated thread keeps a [`LaneWriter`] in its thread-local slot. What that borrows stays valid while the seat is
//! held, because an attachment is unmapped only when all of its seats are vacant. A seat is vacated by its own
//! thread, which forgets the writer first, or after that thread has exited. `is_busy` makes the writer exclusive
//! against signal handlers.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, compiler_fence};

use super::fold::LaneWriter;
use super::process::{PROCESS, Process};
use super::registry::OVERFLOW;
use crate::layout::event::{Call, Meta};
use crate::layout::segment::Loss;
use crate::sys::tls::{self, Local};
use crate::sys::{clock, os};

/// Calls of threads for which there was no lane. They are added to the segment's losses at the next check.
static SEATLESS_CALLS: AtomicU64 = AtomicU64::new(0);

pub fn take_seatless_calls() -> u64 {
    SEATLESS_CALLS.swap(0, Relaxed)
}

/// Records one call. It takes the fields of a [`Call`] one by one so that they travel in registers.
#[inline(never)]
pub fn record(start: u64, end: u64, request: u64, meta: Meta) {
    let recorded = with_thread(
        #[inline(always)]
        |mut thread| {
            let call = Call { start, end, request, meta };
            if !thread.writer().is_some_and(|writer| !writer.attachment.is_check_due(end) && writer.try_append(call)) {
                thread.record_slowly(start, end, request, meta);
            }
        },
    );
    if !recorded {
        record_in_spare_lane(start, end, request, meta);
    }
}

/// Exclusive use of the thread-local slot.
struct Thread<'a>(&'a Local);

/// False, with nothing done, in a signal handler that interrupted another use.
#[inline(always)]
fn with_thread(use_thread: impl FnOnce(Thread)) -> bool {
    tls::with(
        #[inline(always)]
        |local| {
            if local.is_busy.load(Relaxed) {
                return false;
            }
            // A handler that runs before this store is done with the slot before it is read. One that runs after it
            // leaves the slot alone.
            local.is_busy.store(true, Relaxed);
            compiler_fence(SeqCst);
            use_thread(Thread(local));
            compiler_fence(SeqCst);
            local.is_busy.store(false, Relaxed);
            true
        },
    )
}

impl<'a> Thread<'a> {
    #[inline(always)]
    fn writer(&mut self) -> Option<&mut LaneWriter<'a>> {
        // SAFETY: `is_seated` means that `sit` stored a writer and that its seat is still held.
        self.0.is_seated.load(Relaxed).then(|| unsafe { &mut *self.0.writer.get().cast() })
    }

    fn sit(&mut self, process: &mut Process) {
        const { assert!(size_of::<LaneWriter>() <= size_of::<[usize; 8]>()) };
        let is_attached = process.current().is_some();
        if let Some(writer) = process.take_seat() {
            // SAFETY: the slot is large enough, and exclusively ours.
            unsafe { self.0.writer.get().cast::<LaneWriter>().write(writer) };
            self.0.is_seated.store(true, Relaxed);
        } else if is_attached {
            self.0.refused_in_second.store(clock::wall_second(), Relaxed);
        }
    }

    fn leave_if_retired(&mut self, process: &mut Process) {
        let Some(writer) = self.writer() else { return };
        if !process.current().is_some_and(|current| ptr::eq(current, writer.attachment)) {
            let (attachment, seat) = (ptr::from_ref(writer.attachment), writer.seat);
            self.0.is_seated.store(false, Relaxed);
            process.vacate(attachment, seat);
        }
    }

    /// The thread has no seat, its lane has no cell for the point, or it is time to look at the control pages.
    #[cold]
    #[inline(never)]
    fn record_slowly(mut self, start: u64, end: u64, request: u64, meta: Meta) {
        // Calls that cannot be recorded must not queue for the lock.
        let refused_in_second = self.0.refused_in_second.load(Relaxed);
        match self.writer().map(|writer| writer.attachment) {
            Some(attachment) if attachment.is_check_due(end) => {}
            Some(attachment) if meta.point() == OVERFLOW => {
                return attachment.segment.count_losses(Loss::TooManyPoints, 1);
            }
            Some(attachment) if attachment.segment.is_starved() => {
                return attachment.segment.count_losses(Loss::NoSpace, 1);
            }
            None if refused_in_second == clock::wall_second() => {
                SEATLESS_CALLS.fetch_add(1, Relaxed);
                return;
            }
            _ => {}
        }
        PROCESS.with(|process| {
            process.check_if_due();
            self.leave_if_retired(process);
            if self.writer().is_none() {
                self.sit(process);
            }
            if let Some(writer) = self.writer() {
                process.append(writer, Call { start, end, request, meta });
            }
        });
    }
}

/// The call ended in a signal handler that interrupted the recording of another.
#[cold]
#[inline(never)]
fn record_in_spare_lane(start: u64, end: u64, request: u64, meta: Meta) {
    PROCESS.with(|process| {
        process.check_if_due();
        let Some(writer) = process.take_seat() else { return };
        // SAFETY: the seat is held until after the writer's last use.
        let mut writer = unsafe { std::mem::transmute::<LaneWriter, LaneWriter>(writer) };
        process.append(&mut writer, Call { start, end, request, meta });
        process.vacate(writer.attachment, writer.seat);
    });
}

/// Lets go of a segment that is no longer written, so that its memory can be freed.
pub fn let_go(process: &mut Process) {
    with_thread(|mut thread| thread.leave_if_retired(process));
}

/// Runs at load time, ahead of the program's constructors. At first use it could race with a fork, or be in a signal
/// handler.
#[cfg_attr(not(feature = "disabled"), used, unsafe(link_section = ".init_array.00101"))]
#[cfg_attr(feature = "disabled", expect(dead_code, reason = "nothing is recorded"))]
static WATCH_FORKS: extern "C" fn() = {
    extern "C" fn watch() {
        os::around_fork(None, None, in_child);
    }
    watch
};

unsafe extern "C" fn in_child() {
    let leave_parent = |process: &mut Process, was_locked: bool| {
        tls::with(|local| {
            local.is_seated.store(false, Relaxed);
            local.refused_in_second.store(0, Relaxed);
            // After a fork in a signal handler, the interrupted call still uses the parent's mapping.
            process.leave_parent(!was_locked && !local.is_busy.load(Relaxed));
        });
    };
    // SAFETY: this runs in a child that has just been forked.
    unsafe { PROCESS.reset(leave_parent) }
}
