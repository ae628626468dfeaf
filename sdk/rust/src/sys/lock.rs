//! A lock that signal handlers and `fork` can live with.
//!
//! Signals are blocked while it is held, so a handler never finds it held by its own thread. It is not taken around
//! `fork`: the program's own handlers may wait for a thread that is waiting for it.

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
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only by the thread that holds the lock.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self { state: AtomicU32::new(FREE), value: UnsafeCell::new(value) }
    }

    pub fn with<R>(&self, use_value: impl FnOnce(&mut T) -> R) -> R {
        without_signals(|| {
            if self.state.compare_exchange(FREE, HELD, Acquire, Relaxed).is_err() {
                while self.state.swap(WANTED, Acquire) != FREE {
                    let _ = futex::wait(&self.state, futex::Flags::PRIVATE, WANTED, None);
                }
            }
            // SAFETY: the lock is held.
            let result = use_value(unsafe { &mut *self.value.get() });
            if self.state.swap(FREE, Release) == WANTED {
                let _ = futex::wake(&self.state, futex::Flags::PRIVATE, 1);
            }
            result
        })
    }

    /// Frees the lock, whoever held it. `repair` is told whether somebody did, and so may have left the value half
    /// changed.
    ///
    /// # Safety
    /// The caller is the only thread of a process that has just been forked.
    pub unsafe fn reset(&self, repair: impl FnOnce(&mut T, bool)) {
        // SAFETY: there is no other thread, and this one cannot have forked while it held the lock.
        without_signals(|| repair(unsafe { &mut *self.value.get() }, self.state.swap(FREE, Acquire) != FREE));
    }
}

fn without_signals<R>(work: impl FnOnce() -> R) -> R {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: both sets are writable, and `all` is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), before.as_mut_ptr());
    }
    let result = work();
    // SAFETY: the call above filled the set.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    result
}
