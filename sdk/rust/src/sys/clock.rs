//! The clock and the CPU number.

use std::arch::asm;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

// Both are settled before the gate first opens, and never change after that.
static USE_COUNTER: AtomicBool = AtomicBool::new(false);
#[cfg(target_arch = "x86_64")]
static HAS_RDPID: AtomicBool = AtomicBool::new(false);

pub fn select(use_counter: bool) {
    USE_COUNTER.store(use_counter, Relaxed);
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{__cpuid, __cpuid_count};
        HAS_RDPID.store(__cpuid(0).eax >= 7 && __cpuid_count(7, 0).ecx & 1 << 22 != 0, Relaxed);
    }
}

/// Ticks of the selected clock.
#[inline(always)]
pub fn now() -> u64 {
    if USE_COUNTER.load(Relaxed) {
        counter()
    } else {
        std::hint::cold_path();
        monotonic_ns()
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn counter() -> u64 {
    // SAFETY: `rdtsc` only writes its output registers.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
pub fn counter() -> u64 {
    let ticks;
    // SAFETY: Linux lets user space read the virtual counter. Without `isb` the read may be made long before the
    // instructions that precede it.
    unsafe { asm!("isb", "mrs {}, cntvct_el0", out(reg) ticks, options(nostack, preserves_flags)) };
    ticks
}

/// Whether the counter can have the rate that a tool measured. An emulated program has a counter of its own.
#[cfg(target_arch = "aarch64")]
pub fn counter_can_take(ns_for_a_billion_ticks: u64) -> bool {
    let hertz: u64;
    // SAFETY: Linux lets user space read the counter's frequency.
    unsafe { asm!("mrs {}, cntfrq_el0", out(reg) hertz, options(nomem, nostack, preserves_flags)) };
    (hertz as f64 * ns_for_a_billion_ticks as f64 / 1e18 - 1.0).abs() < 0.01
}

#[cfg(target_arch = "x86_64")]
pub fn counter_can_take(_ns_for_a_billion_ticks: u64) -> bool {
    true
}

#[inline(always)]
pub fn cpu() -> u32 {
    #[cfg(target_arch = "x86_64")]
    if HAS_RDPID.load(Relaxed) {
        let id: u64;
        // SAFETY: `cpuid` reported the instruction. Linux keeps the CPU in its low 12 bits.
        unsafe { asm!("rdpid {}", out(reg) id, options(nomem, nostack, preserves_flags)) };
        return id as u32;
    }
    cpu_from_libc()
}

#[cfg_attr(target_arch = "x86_64", cold)]
fn cpu_from_libc() -> u32 {
    // SAFETY: takes no arguments. glibc answers from rseq or the vDSO.
    unsafe { libc::sched_getcpu() as u32 }
}

#[inline(never)]
pub fn monotonic_ns() -> u64 {
    read(libc::CLOCK_MONOTONIC)
}

pub fn wall_ns() -> u64 {
    read(libc::CLOCK_REALTIME)
}

/// The cheapest clock that there is: one load in the vDSO.
#[inline(always)]
pub fn wall_second() -> i64 {
    // SAFETY: a null argument is allowed.
    unsafe { libc::time(std::ptr::null_mut()) }
}

fn read(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable, and both clocks exist on every Linux.
    unsafe { libc::clock_gettime(clock, &mut time) };
    (time.tv_sec as u64).wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec as u64)
}
