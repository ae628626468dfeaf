//! Memory straight from the kernel: a segment's mapping, and private boxes.

use std::ops::{Deref, DerefMut};
use std::os::fd::AsFd;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use rustix::fs::FallocateFlags;
use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::layout::Shared;
use crate::layout::segment::{Header, MAX_BYTES, PAGE, UNIT};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// The sizes at which a segment is mapped: from 256 KiB, by fours, up to [`MAX_BYTES`].
const SIZES: usize = 7;

/// A segment in memory. When it outgrows its mapping it is mapped again, larger, and the old mapping stays, so a
/// record never moves from under a thread. One huge mapping would count against `mlockall` and `RLIMIT_AS`.
///
/// Only the reserved part is ever touched: a page that tmpfs cannot supply would raise SIGBUS. The first mapping holds
/// the file's `flock`, so no descriptor is kept that the program could close or reuse.
pub struct Mapping {
    first: NonNull<u8>,
    /// By size. The one that `reserved_units` needs is set before that is.
    bases: [AtomicPtr<u8>; SIZES],
    reserved_units: AtomicU32,
}

// SAFETY: the memory is reached only as `Shared` records.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

const fn length_of(size: usize) -> usize {
    MAX_BYTES >> (2 * (SIZES - 1 - size))
}

fn size_for(bytes: usize) -> Option<usize> {
    (0..SIZES).find(|&size| length_of(size) >= bytes)
}

impl Mapping {
    /// Maps `file` and reserves its first `pages`, at least one.
    pub fn new(file: impl AsFd, pages: u32) -> Result<Self> {
        let mut mapping =
            Self { first: NonNull::dangling(), bases: Default::default(), reserved_units: AtomicU32::new(0) };
        mapping.reserve(file, pages.max(1))?;
        mapping.first = mapping.records().base;
        Ok(mapping)
    }

    pub fn reserved_pages(&self) -> u32 {
        self.reserved_units.load(Acquire) / (PAGE / UNIT) as u32
    }

    /// Makes the first `pages` of `file`, which must be the mapped one, safe to touch.
    pub fn reserve(&self, file: impl AsFd, pages: u32) -> Result<()> {
        let (from, to) = (self.reserved_pages() as usize * PAGE, pages as usize * PAGE);
        let size = size_for(to).filter(|_| super::os::may_grow_file_to(to)).ok_or(Errno::FBIG)?;
        if to > from {
            self.map(&file, size)?;
            rustix::io::retry_on_intr(|| {
                rustix::fs::fallocate(&file, FallocateFlags::empty(), from as u64, (to - from) as u64)
            })?;
            self.reserved_units.fetch_max((to / UNIT) as u32, Release);
        }
        Ok(())
    }

    fn map(&self, file: impl AsFd, size: usize) -> Result<()> {
        if self.bases[size].load(Acquire).is_null() {
            // SAFETY: the kernel chooses the address, the advice changes no contents, and a mapping that loses the
            // race has been shown to nobody.
            unsafe {
                let base = mm::mmap(null_mut(), length_of(size), READ_WRITE, MapFlags::SHARED, file, 0)?;
                let _ = mm::madvise(base, length_of(size), Advice::LinuxDontDump);
                if self.bases[size].compare_exchange(null_mut(), base.cast(), Release, Acquire).is_err() {
                    let _ = mm::munmap(base, length_of(size));
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn header(&self) -> &Header {
        // SAFETY: `new` reserved the first page, and the header is `Shared`.
        unsafe { self.first.cast().as_ref() }
    }

    /// The records reserved so far.
    pub fn records(&self) -> Records<'_> {
        let units = self.reserved_units.load(Acquire);
        let base = self.bases[size_for(units as usize * UNIT).unwrap_or(0)].load(Acquire);
        // SAFETY: `reserve` has mapped this size.
        Records { base: unsafe { NonNull::new_unchecked(base) }, units, mapping: std::marker::PhantomData }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        for (size, base) in
            self.bases.iter_mut().map(AtomicPtr::get_mut).enumerate().filter(|(_, base)| !base.is_null())
        {
            // SAFETY: no borrow of the mapping is left.
            let _ = unsafe { mm::munmap(base.cast(), length_of(size)) };
        }
    }
}

/// A view of a [`Mapping`] that fits in registers.
#[derive(Clone, Copy)]
pub struct Records<'a> {
    base: NonNull<u8>,
    units: u32,
    mapping: std::marker::PhantomData<&'a Mapping>,
}

impl<'a> Records<'a> {
    /// The record at `unit`. Unit numbers come from the file, so they are checked: damage cannot fault the program.
    #[inline(always)]
    pub fn get<T: Shared>(self, unit: u32) -> Option<&'a T> {
        const { assert!(size_of::<T>() < PAGE) };
        // One comparison rejects both 0 and what would end past the reserved part, which is at least a page long.
        let fits = unit.wrapping_sub(1) < self.units - size_of::<T>().div_ceil(UNIT) as u32;
        // SAFETY: the record lies in reserved memory, units are aligned enough, and `Shared` admits any bytes.
        fits.then(|| unsafe { self.base.add(unit as usize * UNIT).cast().as_ref() })
    }
}

/// A `Box` that does not use the heap.
#[repr(transparent)]
pub struct MappedBox<T>(NonNull<T>);

// SAFETY: it owns its value, as `Box` does.
unsafe impl<T: Send> Send for MappedBox<T> {}

// SAFETY: a transparent wrapper of `NonNull`, so `None` is null.
unsafe impl<T> bytemuck::ZeroableInOption for MappedBox<T> {}

impl<T> MappedBox<T> {
    pub fn new(value: T) -> Result<Self> {
        let memory = Self::allocate()?;
        // SAFETY: the memory is fresh, large enough and page-aligned.
        unsafe { memory.write(value) };
        Ok(Self(memory))
    }

    /// Pages cost nothing until they are touched, so a large table is cheap.
    pub fn zeroed() -> Result<Self>
    where
        T: bytemuck::Zeroable,
    {
        Self::allocate().map(Self)
    }

    /// A forked child finds it zeroed.
    pub fn wiped_on_fork(self) -> Self
    where
        T: bytemuck::Zeroable,
    {
        // SAFETY: zeros are a valid value.
        let _ = unsafe { mm::madvise(self.0.as_ptr().cast(), size_of::<T>(), Advice::LinuxWipeOnFork) };
        self
    }

    pub fn leak(self) -> &'static T {
        // SAFETY: the value is never dropped.
        unsafe { std::mem::ManuallyDrop::new(self).0.as_ref() }
    }

    fn allocate() -> Result<NonNull<T>> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let memory = unsafe { mm::mmap_anonymous(null_mut(), size_of::<T>(), READ_WRITE, MapFlags::PRIVATE)? };
        NonNull::new(memory.cast()).ok_or(Errno::NOMEM)
    }
}

impl<T> Deref for MappedBox<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the value is initialised and owned.
        unsafe { self.0.as_ref() }
    }
}

impl<T> DerefMut for MappedBox<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the value is initialised and owned.
        unsafe { self.0.as_mut() }
    }
}

impl<T> Drop for MappedBox<T> {
    fn drop(&mut self) {
        // SAFETY: the value is initialised, owned and not used again.
        unsafe {
            self.0.drop_in_place();
            let _ = mm::munmap(self.0.as_ptr().cast(), size_of::<T>());
        }
    }
}
