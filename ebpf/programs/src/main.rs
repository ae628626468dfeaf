//! The kernel programs of ubdiag. They read no kernel structure, so they need no BTF, and only report: pairing calls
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
mod uprobes;

use aya_ebpf::Global;
use aya_ebpf::bindings::bpf_pidns_info;
use aya_ebpf::helpers::bpf_get_ns_current_pid_tgid;

#[unsafe(no_mangle)]
static SETTINGS: Global<shared::Settings> = Global::new(shared::Settings {
    namespace_device: 0,
    namespace_inode: 0,
    pid: 0,
    sample_bytes: 0,
    backlog_to_sample: 0,
    backlog_to_skip: 0,
});

/// The current thread, if it is one of the target's. A return probe runs the programs of all who probe that function.
#[inline(always)]
fn target_thread(settings: &shared::Settings) -> Option<u32> {
    let mut ids = bpf_pidns_info { pid: 0, tgid: 0 };
    // SAFETY: the helper writes at most the size that it is given.
    unsafe { bpf_get_ns_current_pid_tgid(settings.namespace_device, settings.namespace_inode, &mut ids, 8) };
    (ids.tgid == settings.pid).then_some(ids.pid)
}

/// The helpers that read user memory are for programs with a licence that the kernel accepts.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
