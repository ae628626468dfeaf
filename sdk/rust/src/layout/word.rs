//! Integers in memory that another process may read or change at any time.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::segment::UNIT;

/// A record that can be laid over any bytes of a segment.
///
/// # Safety
/// The type consists of [`Word`] and [`Half`] only, so every bit pattern is valid and shared mutation is defined. Its
/// alignment is at most 64.
pub unsafe trait Shared: Sync {}

macro_rules! shared_integer {
    ($name:ident, $atomic:ty, $plain:ty) => {
        #[repr(transparent)]
        pub struct $name(pub $atomic);

        impl $name {
            #[inline(always)]
            pub fn get(&self) -> $plain {
                self.0.load(Relaxed)
            }

            #[inline(always)]
            pub fn set(&self, value: $plain) {
                self.0.store(value, Relaxed);
            }

            /// For a counter with one writer, which needs no locked instruction.
            #[inline(always)]
            pub fn add(&self, amount: $plain) {
                self.set(self.get().wrapping_add(amount));
            }

            /// Whoever sees `value` through `acquire` also sees what was written before it.
            #[inline(always)]
            pub fn publish(&self, value: $plain) {
                self.0.store(value, Release);
            }

            #[inline(always)]
            pub fn acquire(&self) -> $plain {
                self.0.load(Acquire)
            }
        }

        // SAFETY: an atomic integer.
        unsafe impl Shared for $name {}
    };
}

shared_integer!(Word, AtomicU64, u64);
shared_integer!(Half, AtomicU32, u32);

// SAFETY: an array adds no padding and no alignment.
unsafe impl<T: Shared, const N: usize> Shared for [T; N] {}

/// Declares a `repr(C)` record and proves that its fields are all `Shared`.
macro_rules! shared_record {
    ($(#[$attribute:meta])* pub struct $name:ident { $($(#[$doc:meta])* pub $field:ident: $type:ty,)+ }) => {
        $(#[$attribute])*
        #[repr(C)]
        pub struct $name {
            $($(#[$doc])* pub $field: $type,)+
        }

        #[allow(unsafe_code)]
        // SAFETY: the bounds hold only if every field is `Shared`, and the assertion rules out padding.
        unsafe impl $crate::layout::Shared for $name where $($type: $crate::layout::Shared,)+ {}
        const _: () = assert!(size_of::<$name>() == 0 $(+ size_of::<$type>())+ && align_of::<$name>() <= 64);
    };
}
pub(crate) use shared_record;

impl Word {
    /// A reader's private copy of a board.
    pub fn all(copy: &mut [u64]) -> &[Word] {
        // SAFETY: the types have one layout, and the exclusive borrow permits the mutation that atomics allow.
        unsafe { std::slice::from_raw_parts(copy.as_mut_ptr().cast(), copy.len()) }
    }

    /// Reads the start of `words` as a record, if it fits.
    pub fn view<T: Shared>(words: &[Word]) -> Option<&T> {
        const { assert!(align_of::<T>() <= 8) };
        // SAFETY: size and alignment are checked, and `Shared` admits any bytes.
        (size_of::<T>() <= size_of_val(words)).then(|| unsafe { &*words.as_ptr().cast() })
    }
}

/// A reader's private copy of one unit of a segment.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Unit(pub [u32; UNIT / 4]);

impl Unit {
    /// Reads the start of `units` as a record, if it fits.
    pub fn view<T: Shared>(units: &mut [Unit]) -> Option<&T> {
        // SAFETY: the size is checked, `Shared` bounds the alignment and admits any bytes, and the exclusive borrow
        // permits the mutation that atomics allow.
        (size_of::<T>() <= size_of_val(units)).then(|| unsafe { &*units.as_mut_ptr().cast() })
    }
}
