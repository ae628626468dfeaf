//! The path of an object that enters or leaves.
//!
//! A thread counts in cells of its own. A peak needs the sum over threads, so each also passes its changes on to the
//! key, but a busy thread only in steps: see [`SLACK_BYTES`].

use std::sync::atomic::Ordering::Relaxed;

pub(crate) use super::lanes::follow_region;
pub use super::lanes::register;
use super::lanes::{Slot, with_slot};
use crate::layout::board::{EXACT_OBJECTS, SLACK_BYTES};
use crate::sys::usdt;

pub fn enter(key: u32, size: u64, address: u64) {
    usdt::enter(key, size, address);
    with_slot(key, size, 0, |slot, size, _| {
        slot.cell.allocs.add(1);
        slot.grow(size, size);
    });
}

pub fn leave(key: u32, size: u64, address: u64) {
    usdt::leave(key, size, address);
    with_slot(key, size, 0, |slot, size, _| {
        slot.cell.frees.add(1);
        slot.change(size.wrapping_neg(), size);
    });
}

pub fn resize(key: u32, old_size: u64, size: u64, address: u64) {
    usdt::resize(key, size.wrapping_sub(old_size), address);
    with_slot(key, size, old_size, |slot, size, old_size| match size.checked_sub(old_size) {
        Some(growth) => slot.grow(growth, size),
        None => {
            slot.note_size(size);
            slot.change(size.wrapping_sub(old_size), size);
        }
    });
}

impl Slot {
    #[inline(always)]
    fn grow(self, bytes: u64, size: u64) {
        self.cell.total.add(bytes);
        self.note_size(size);
        let live = self.change(bytes, size);
        if live as i64 > self.cell.peak.get() as i64 {
            self.cell.peak.set(live);
        }
    }

    #[inline(always)]
    fn note_size(self, size: u64) {
        if size > self.cell.max_size.get() {
            self.cell.max_size.set(size);
        }
        if !size > self.cell.not_min_size.get() {
            self.cell.not_min_size.set(!size);
        }
    }

    /// Returns the key's live bytes, as far as this thread knows them.
    #[inline(always)]
    fn change(self, bytes: u64, size: u64) -> u64 {
        let unsettled = self.cell.unsettled.get().wrapping_add(bytes);
        let is_busy = self.cell.allocs.get() | self.cell.frees.get() >= EXACT_OBJECTS;
        if is_busy && (unsettled as i64).unsigned_abs() <= SLACK_BYTES.wrapping_add(size) {
            self.cell.unsettled.set(unsettled);
            self.key.settled.get().wrapping_add(unsettled)
        } else {
            self.cell.unsettled.set(0);
            self.key.settled.0.fetch_add(unsettled, Relaxed).wrapping_add(unsettled)
        }
    }
}
