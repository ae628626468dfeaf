//! `libubdiag_heap.so`: puts the heap sampler in front of whichever allocator the program has.
//!
//! Every function passes its call on to the next of the same name, with the C or C++ library's contract unchanged.
//! That contract is what makes each `unsafe` block here sound.
#![allow(unsafe_code)]
#![expect(clippy::missing_safety_doc, clippy::undocumented_unsafe_blocks, reason = "see above")]

mod next;

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use ubdiag::heap::{allocated, countdown, forget, is_due, is_suspect, reallocate, sample};

use self::next::next;

type Block = *mut c_void;

/// For a function that may be built on another of ours, as libstdc++'s `new` is on `malloc`. Only one must count.
#[inline(always)]
fn counted_once(size: usize, allocate: impl FnOnce() -> Block) -> Block {
    let (before, block) = (countdown(), allocate());
    if countdown() == before { allocated(block, size) } else { block }
}

#[unsafe(no_mangle)]
pub extern "C" fn malloc(size: usize) -> Block {
    /// Apart, so that the usual path needs no frame and ends in a jump.
    #[cold]
    #[inline(never)]
    extern "C" fn sampled(size: usize) -> Block {
        sample(pass_on(size).cast(), size).cast()
    }
    #[inline(always)]
    fn pass_on(size: usize) -> Block {
        unsafe { next!(malloc: extern "C" fn(usize) -> Block) }.map_or(null_mut(), |next| next(size))
    }
    if is_due(size) { sampled(size) } else { pass_on(size) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn realloc(block: Block, size: usize) -> Block {
    let Some(next) = (unsafe { next!(realloc: extern "C" fn(Block, usize) -> Block) }) else { return null_mut() };
    counted_once(size, || reallocate(block, size, || next(block, size)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn posix_memalign(place: *mut Block, alignment: usize, size: usize) -> c_int {
    let mut error = libc::ENOMEM;
    if let Some(next) = unsafe { next!(posix_memalign: extern "C" fn(*mut Block, usize, usize) -> c_int) } {
        counted_once(size, || {
            error = next(place, alignment, size);
            if error == 0 { unsafe { *place } } else { null_mut() }
        });
    }
    error
}

macro_rules! c_allocators {
    ($($name:ident($($argument:ident),+) = $size:expr;)+) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name($($argument: usize),+) -> Block {
            let next = unsafe { next!($name: extern "C" fn($($argument: usize),+) -> Block) };
            next.map_or(null_mut(), |next| counted_once($size, || next($($argument),+)))
        }
    )+};
}

c_allocators! {
    calloc(count, size) = count.wrapping_mul(size);
    memalign(alignment, size) = size;
    aligned_alloc(alignment, size) = size;
    valloc(size) = size;
    pvalloc(size) = size;
}

/// Without a next one the symbol is withdrawn, so `$plain` serves only what was bound to it before that.
macro_rules! operators_new {
    ($($name:ident($size:ident $(, $argument:ident)*) = $plain:expr;)+) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($size: usize $(, $argument: usize)*) -> Block {
            match unsafe { next!($name: unsafe extern "C-unwind" fn(usize $(, $argument: usize)*) -> Block) } {
                Some(next) => counted_once($size, || unsafe { next($size $(, $argument)*) }),
                None => Some($plain).filter(|block| !block.is_null() || stringify!($name).contains("nothrow")).unwrap_or_else(|| std::process::abort()),
            }
        }
    )+};
}

operators_new! {
    _Znwm(size) = malloc(size);
    _Znam(size) = malloc(size);
    _ZnwmRKSt9nothrow_t(size, tag) = malloc(size);
    _ZnamRKSt9nothrow_t(size, tag) = malloc(size);
    _ZnwmSt11align_val_t(size, alignment) = memalign(alignment, size);
    _ZnamSt11align_val_t(size, alignment) = memalign(alignment, size);
    _ZnwmSt11align_val_tRKSt9nothrow_t(size, alignment, tag) = memalign(alignment, size);
    _ZnamSt11align_val_tRKSt9nothrow_t(size, alignment, tag) = memalign(alignment, size);
}

macro_rules! deallocators {
    ($($name:ident($($argument:ident),*);)+) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(block: Block $(, $argument: usize)*) {
            #[cold]
            #[inline(never)]
            extern "C" fn suspected(block: Block $(, $argument: usize)*) {
                forget(block.addr());
                pass_on(block $(, $argument)*);
            }
            #[inline(always)]
            fn pass_on(block: Block $(, $argument: usize)*) {
                match unsafe { next!($name: extern "C" fn(Block $(, $argument: usize)*)) } {
                    Some(next) => next(block $(, $argument)*),
                    None if stringify!($name) == "free" => {}
                    None => unsafe { free(block) },
                }
            }
            if is_suspect(block) { suspected(block $(, $argument)*) } else { pass_on(block $(, $argument)*) }
        }
    )+};
}

deallocators! {
    free();
    free_sized(size);
    free_aligned_sized(alignment, size);
    dallocx(flags);
    sdallocx(size, flags);
    _ZdlPv();
    _ZdaPv();
    _ZdlPvm(size);
    _ZdaPvm(size);
    _ZdlPvRKSt9nothrow_t(tag);
    _ZdaPvRKSt9nothrow_t(tag);
    _ZdlPvSt11align_val_t(alignment);
    _ZdaPvSt11align_val_t(alignment);
    _ZdlPvmSt11align_val_t(size, alignment);
    _ZdaPvmSt11align_val_t(size, alignment);
    _ZdlPvSt11align_val_tRKSt9nothrow_t(alignment, tag);
    _ZdaPvSt11align_val_tRKSt9nothrow_t(alignment, tag);
}
