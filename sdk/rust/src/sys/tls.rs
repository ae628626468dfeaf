//! Per-thread state in an initial-exec slot.
//!
//! Rust's own thread-locals go through `__tls_get_addr` in a shared library, which is slower and calls malloc after
//! `dlopen`. This slot has no destructor either, so it works at every moment of a thread's life.

use std::arch::{asm, global_asm};
use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicPtr, AtomicU64};

/// Atomic only because a signal handler may interrupt its own thread.
#[repr(C)]
pub struct Local {
    /// Room for the thread's lane writer. It is here and not behind a pointer, since each load in a row counts.
    pub writer: UnsafeCell<[std::mem::MaybeUninit<usize>; 8]>,
    /// The request that points started on this thread belong to, or 0.
    pub request: AtomicU64,
    pub is_seated: AtomicBool,
    pub is_busy: AtomicBool,
    /// The wall-clock second in which the thread last asked for a seat in vain.
    pub refused_in_second: AtomicI64,
    /// Where the thread's MemPoint cells are, and whether it is changing one.
    pub memory_lane: AtomicPtr<()>,
    pub is_counting: AtomicBool,
    /// The heap sampler's: whether it is running, the gap that is left, and its random numbers.
    pub is_sampling: AtomicBool,
    pub bytes_to_sample: AtomicU64,
    pub random: AtomicU64,
}

// The version keeps two copies of the crate in one program apart.
macro_rules! symbol {
    () => {
        concat!("ubdiag_thread_", env!("CARGO_PKG_VERSION_MAJOR"), "_", env!("CARGO_PKG_VERSION_MINOR"))
    };
}

global_asm!(
    ".pushsection .tbss.ubdiag,\"awT\",%nobits",
    ".balign 8",
    concat!(".globl ", symbol!()),
    concat!(".hidden ", symbol!()),
    concat!(".type ", symbol!(), ",%object"),
    concat!(symbol!(), ":"),
    ".zero {size}",
    ".popsection",
    size = const size_of::<Local>(),
);

#[inline(always)]
pub fn with<R>(use_local: impl FnOnce(&Local) -> R) -> R {
    let local: *const Local;
    // SAFETY: this is the ABI's initial-exec sequence. The slot is as large as `Local`, for which zeros are valid, and
    // it outlives the call.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "mov {0}, qword ptr fs:[0]",
            concat!("add {0}, qword ptr [rip + ", symbol!(), "@GOTTPOFF]"),
            out(reg) local,
            options(nostack, readonly),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            concat!("adrp {0}, :gottprel:", symbol!()),
            concat!("ldr {0}, [{0}, :gottprel_lo12:", symbol!(), "]"),
            "mrs {1}, tpidr_el0",
            "add {0}, {0}, {1}",
            out(reg) local,
            out(reg) _,
            options(nostack, readonly, preserves_flags),
        );
        use_local(&*local)
    }
}
