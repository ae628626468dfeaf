//! Tells an agent outside this program's container that there is a `/dev/shm` here that wants its control page.

use std::ffi::c_void;

use rustix::fs::{FlockOperation, Mode, OFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::layout::region::DIRECTORY;

/// An `flock` on an empty file without a name, which `/proc/locks` lists with its holder and its device. A mapping
/// that is never touched keeps the lock, so there is no descriptor to lose and no file to leave behind.
pub struct Beacon(usize);

impl Beacon {
    pub fn light() -> Option<Self> {
        let file = rustix::fs::open(DIRECTORY, OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::RUSR).ok()?;
        rustix::fs::flock(&file, FlockOperation::NonBlockingLockExclusive).ok()?;
        // SAFETY: the kernel chooses the address, so nothing is replaced, and the advice changes no contents.
        unsafe {
            let address = mm::mmap(std::ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::SHARED, &file, 0).ok()?;
            let _ = mm::madvise(address, 1, Advice::LinuxDontFork);
            Some(Self(address as usize))
        }
    }

    /// Not in a forked child, which lacks the mapping.
    pub fn put_out(self) {
        // SAFETY: the mapping is this value's, and nothing refers to it.
        let _ = unsafe { mm::munmap(self.0 as *mut c_void, 1) };
    }
}
