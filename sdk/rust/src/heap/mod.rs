//! The heap sampler: it notes the stack of about one allocation in each 512 KiB, from the start of the process.
//! `ubdiag memstat` and the agent read the samples, and need no root for that.
//!
//! ```
//! #[global_allocator]
//! static HEAP: ubdiag::heap::Sampled = ubdiag::heap::Sampled(std::alloc::System);
//! # fn main() {}
//! ```
#![allow(unsafe_code)]

mod images;
mod live;
mod sampler;
mod unwind;

use std::alloc::{GlobalAlloc, Layout, System};

#[doc(hidden)]
pub use live::{Sample, forget, is_suspect, take};
#[doc(hidden)]
pub use sampler::{countdown, is_due, sample, unsampled};

/// A global allocator that samples another.
#[derive(Debug, Default)]
pub struct Sampled<A = System>(pub A);

/// Passes a block through, after counting it.
#[doc(hidden)]
#[inline(always)]
pub fn allocated<T>(block: *mut T, size: usize) -> *mut T {
    if crate::ENABLED && is_due(size) { sample(block.cast(), size).cast() } else { block }
}

/// Runs `realloc`. The old block leaves the table first, since its address may be another thread's before that returns.
#[doc(hidden)]
#[inline(always)]
pub fn reallocate<T>(block: *mut T, size: usize, realloc: impl FnOnce() -> *mut T) -> *mut T {
    let old = if is_suspect(block) { take(block.addr()) } else { None };
    let moved = realloc();
    match old {
        Some(old) if moved.is_null() && size != 0 => old.put_back(),
        Some(old) => old.count_as_freed(),
        None => {}
    }
    moved
}

// SAFETY: every call is passed on unchanged.
unsafe impl<A: GlobalAlloc> GlobalAlloc for Sampled<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        allocated(unsafe { self.0.alloc(layout) }, layout.size())
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        allocated(unsafe { self.0.alloc_zeroed(layout) }, layout.size())
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if is_suspect(block) {
            forget(block.addr());
        }
        // SAFETY: the caller's promise.
        unsafe { self.0.dealloc(block, layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        allocated(reallocate(block, size, || unsafe { self.0.realloc(block, layout, size) }), size)
    }
}
