//! The kernel programs of ubdiag. They read no kernel structure, so they need no CO-RE, and only report: pairing calls
//! with returns and keeping the live blocks is left to the loader.
#![no_std]
#![no_main]
// The BPF target has no atomic additions in `core::sync`.
#![feature(core_intrinsics)]
#![allow(internal_features)]

#[path = "../../src/shared.rs"]
#[expect(dead_code, reason = "the loader uses the rest")]
mod shared;

mod registers;
mod ring;
mod scheduler;
mod uprobes;

use aya_ebpf::Global;
use aya_ebpf::bindings::bpf_pidns_info;
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_get_ns_current_pid_tgid, bpf_ktime_get_ns};

#[unsafe(no_mangle)]
static SETTINGS: Global<shared::Settings> = Global::new(shared::Settings {
    namespace_device: 0,
    namespace_inode: 0,
    pid: 0,
    own_pid: 0,
    reads_task_registers: 0,
    reads_previous_state: 0,
    has_offspring: 0,
    sample_bytes: 0,
    backlog_to_sample: 0,
    backlog_to_skip: 0,
});

/// The current process and thread, or zeros if they are of another namespace.
#[inline(always)]
fn current_ids(settings: &shared::Settings) -> (u32, u32) {
    if settings.namespace_inode == 0 {
        let ids = bpf_get_current_pid_tgid();
        return ((ids >> 32) as u32, ids as u32);
    }
    let mut ids = bpf_pidns_info { pid: 0, tgid: 0 };
    // SAFETY: the helper writes at most the size that it is given.
    unsafe { bpf_get_ns_current_pid_tgid(settings.namespace_device, settings.namespace_inode, &mut ids, 8) };
    (ids.tgid, ids.pid)
}

#[inline(always)]
fn now_ns() -> u64 {
    // SAFETY: the helper takes nothing.
    unsafe { bpf_ktime_get_ns() }
}

/// The helpers that read user memory are for programs with a licence that the kernel accepts.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
