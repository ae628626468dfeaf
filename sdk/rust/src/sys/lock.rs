//! A lock that signal handlers and `fork` can live with.
//!
//! Signals are blocked while it is held, so a handler never finds it held by its own thread.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::thread::futex;

const FREE: u32 = 0;
const HELD: u32 = 1;
const WANTED: u32 = 2;

pub struct Lock<T> {
    state: AtomicU32,
    holders_mask: UnsafeCell<MaybeUninit<libc::sigset_t>>,
    value: UnsafeCell<T>,
}

// SAFETY: the cells are reached only by the thread that holds the lock.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        let holders_mask = UnsafeCell::new(MaybeUninit::uninit());
        Self { state: AtomicU32::new(FREE), holders_mask, value: UnsafeCell::new(value) }
    }

    pub fn with<R>(&self, use_value: impl FnOnce(&mut T) -> R) -> R {
        self.acquire();
        // SAFETY: this thread has just acquired the lock.
        unsafe { self.release_after(use_value) }
    }

    pub fn acquire(&self) {
        let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: both sets are writable, and `all` is filled before it is read.
        unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
        }
        if self.state.compare_exchange(FREE, HELD, Acquire, Relaxed).is_err() {
            while self.state.swap(WANTED, Acquire) != FREE {
                let _ = futex::wait(&self.state, futex::Flags::PRIVATE, WANTED, None);
            }
        }
        // SAFETY: the lock is held.
        unsafe { *self.holders_mask.get() = before };
    }

    /// # Safety
    /// The calling thread holds the lock, or is the child of a `fork` by the thread that did.
    pub unsafe fn release_after<R>(&self, use_value: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: the caller holds the lock.
        let (result, before) = unsafe { (use_value(&mut *self.value.get()), *self.holders_mask.get()) };
        if self.state.swap(FREE, Release) == WANTED {
            let _ = futex::wake(&self.state, futex::Flags::PRIVATE, 1);
        }
        // SAFETY: `acquire` filled the set.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
        result
    }
}
