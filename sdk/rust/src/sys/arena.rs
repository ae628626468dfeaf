//! Memory that is handed out piece by piece and never taken back: private, or a memfd that the tools can read.

use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::ptr::{NonNull, null_mut};

use rustix::fs::{FlockOperation, MemfdFlags, SealFlags};
use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};

use crate::layout::board::UNIT;
use crate::layout::{Shared, Word};

/// The arena is opened for use in such steps, since `mlockall` would pin all that is accessible.
const STEP: usize = 64 << 10;
/// The lowest numbers to try. Programs count on low ones, and scripts on round ones: bash will not give up one that is
/// taken.
const DESCRIPTORS: [RawFd; 3] = [1013, 243, 3];

pub struct Arena {
    base: NonNull<u8>,
    capacity: usize,
    accessible: usize,
    used: usize,
    /// A descriptor and its inode. The program may have closed it and used the number again.
    file: Option<(RawFd, u64)>,
}

// SAFETY: the memory is reached only as `Shared` records.
unsafe impl Send for Arena {}

impl Arena {
    pub fn private(capacity: usize) -> Result<Self> {
        // SAFETY: the kernel chooses the address.
        let base = unsafe {
            mm::mmap_anonymous(null_mut(), capacity, ProtFlags::empty(), MapFlags::PRIVATE | MapFlags::NORESERVE)?
        };
        Ok(Self { base: NonNull::new(base.cast()).ok_or(Errno::NOMEM)?, capacity, accessible: 0, used: 0, file: None })
    }

    pub fn used(&self) -> usize {
        self.used
    }

    /// Zeroed memory, and its unit. `bytes` is rounded up to whole units.
    pub fn allocate(&mut self, bytes: usize) -> Option<(u32, &'static [Word])> {
        let (start, end) = (self.used, self.used + bytes.next_multiple_of(UNIT));
        if end > self.accessible {
            let accessible = Some(end.next_multiple_of(STEP)).filter(|&bytes| bytes <= self.capacity)?;
            // SAFETY: the range is within the mapping.
            unsafe { mm::mprotect(self.base.as_ptr().cast(), accessible, MprotectFlags::READ | MprotectFlags::WRITE) }
                .ok()?;
            self.accessible = accessible;
        }
        self.used = end;
        Some(((start / UNIT) as u32, &self.words()[start / 8..]))
    }

    /// All that has been handed out.
    pub fn words(&self) -> &'static [Word] {
        // SAFETY: that part is accessible, and the mapping is never removed.
        unsafe { std::slice::from_raw_parts(self.base.as_ptr().cast(), self.used / 8) }
    }

    pub fn get<T: Shared>(&self, unit: u32) -> Option<&'static T> {
        Word::view(self.words().get(unit as usize * UNIT / 8..)?)
    }

    /// Moves the contents to a new memfd at the same address. In a forked child that parts it from its parent, so if
    /// there can be no memfd they move to private memory.
    ///
    /// No other thread may be using the arena.
    pub fn publish(&mut self, name: &str) {
        if let Some((descriptor, inode)) = self.file.take() {
            // SAFETY: it is closed only if it is still the one that we opened.
            let file = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(descriptor) });
            if rustix::fs::fstat(&*file).is_ok_and(|status| status.st_ino == inode) {
                drop(ManuallyDrop::into_inner(file));
            }
        }
        if self.move_to_file(name).is_err()
            && let Ok(other) = Self::private(self.capacity)
        {
            let _ = self.move_to(other.base);
        }
    }

    fn move_to_file(&mut self, name: &str) -> Result<()> {
        if !super::os::may_grow_file_to(self.capacity) {
            return Err(Errno::FBIG);
        }
        let first = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        let file = DESCRIPTORS
            .into_iter()
            .find_map(|lowest| rustix::io::fcntl_dupfd_cloexec(&first, lowest).ok())
            .ok_or(Errno::MFILE)?;
        rustix::fs::ftruncate(&file, self.capacity as u64)?;
        // The lock lists the process in /proc/locks for the agent, and tells readers when it is gone.
        rustix::fs::flock(&file, FlockOperation::NonBlockingLockExclusive)?;
        // SAFETY: the kernel chooses the address, and the advice changes no contents.
        let other = unsafe {
            let other = mm::mmap(null_mut(), self.capacity, ProtFlags::empty(), MapFlags::SHARED, &file, 0)?;
            let _ = mm::madvise(other, self.capacity, Advice::LinuxDontDump);
            NonNull::new(other.cast()).ok_or(Errno::NOMEM)?
        };
        // Then nothing done to the file can fault the program, or change its counts.
        let _ = rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW);
        let _ = rustix::fs::fcntl_add_seals(&file, SealFlags::FUTURE_WRITE);
        self.move_to(other)?;
        self.file = Some((file.as_raw_fd(), rustix::fs::fstat(&file)?.st_ino));
        let _ = file.into_raw_fd();
        Ok(())
    }

    /// `other` is a fresh, inaccessible mapping of the same size, which takes this one's place.
    fn move_to(&mut self, other: NonNull<u8>) -> Result<()> {
        let (from, to, both) = (other.as_ptr(), self.base.as_ptr(), MprotectFlags::READ | MprotectFlags::WRITE);
        // SAFETY: both mappings are ours, and the records keep their addresses and contents.
        unsafe {
            mm::mprotect(from.cast(), self.accessible, both)?;
            from.copy_from_nonoverlapping(to, self.used);
            // Only a whole mapping with one protection can be moved.
            mm::mprotect(from.cast(), self.accessible, MprotectFlags::empty())?;
            mm::mremap_fixed(from.cast(), self.capacity, self.capacity, mm::MremapFlags::MAYMOVE, to.cast())?;
            mm::mprotect(to.cast(), self.accessible, both)
        }
    }
}

/// A private copy of an arena's contents.
pub struct Replica(Arena);

impl Replica {
    pub fn of(arena: &Arena) -> Option<Self> {
        let mut copy = Self(Arena::private(arena.used.next_multiple_of(STEP)).ok()?);
        copy.0.allocate(arena.used)?.1.iter().zip(arena.words()).for_each(|(to, from)| to.set(from.get()));
        Some(copy)
    }

    pub fn restore(&self, arena: &Arena) {
        arena.words().iter().zip(self.0.words()).for_each(|(to, from)| to.set(from.get()));
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        // SAFETY: no reference into a copy leaves its methods.
        let _ = unsafe { mm::munmap(self.0.base.as_ptr().cast(), self.0.capacity) };
    }
}
