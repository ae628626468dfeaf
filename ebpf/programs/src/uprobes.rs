//! Calls of the allocator, and MemPoint's USDT probes. One program serves all sites and looks up what each means,
//! since attach cookies need Linux 5.15.

use aya_ebpf::helpers::{bpf_get_prandom_u32, bpf_probe_read_user};
use aya_ebpf::macros::{map, raw_tracepoint, uprobe, uretprobe};
use aya_ebpf::maps::{HashMap, LruHashMap};
use aya_ebpf::programs::{ProbeContext, RawTracePointContext, RetProbeContext};
use bytemuck::Zeroable;

use crate::registers::{RETURN_BYTES, Saved};
use crate::shared::{Event, Settings, Site, count, site, stack};
use crate::{SETTINGS, current_ids, now_ns, ring};

#[map]
static SITES: HashMap<u64, Site> = HashMap::with_max_entries(1024, 0);
/// Where each thread's last `posix_memalign` is to store its block.
#[map]
static DESTINATIONS: LruHashMap<u32, u64> = LruHashMap::with_max_entries(4096, 0);

/// The current thread, if it is one of the target's. A return probe runs the programs of all who probe that function.
#[inline(always)]
fn target_thread(settings: &Settings) -> Option<u32> {
    let (pid, tid) = current_ids(settings);
    (pid == settings.pid).then_some(tid)
}

#[uprobe]
fn at_site(context: ProbeContext) {
    let (began_ns, settings, saved) = (now_ns(), SETTINGS.load(), Saved(context.regs.cast()));
    let Some(tid) = target_thread(&settings).filter(|_| ring::is_open()) else { return };
    let registers = saved.for_unwinding();
    // SAFETY: the value is copied at once.
    let Some(&site) = (unsafe { SITES.get(registers.ip) }) else { return };
    let ([first, second, third], result) = (saved.arguments(), saved.result());
    let (address, size) = match site.kind {
        site::MALLOC | site::NEW => (0, first),
        // A product that overflows makes the call fail, and failed calls are not counted.
        site::CALLOC => (0, first.wrapping_mul(second)),
        site::MEMALIGN => (0, second),
        site::POSIX_MEMALIGN => {
            let _ = DESTINATIONS.insert(tid, first, 0);
            (0, third)
        }
        site::REALLOC => (first, second),
        site::NEW_RETURN => (result, 0),
        site::OBJECT_ENTER | site::OBJECT_LEAVE => (third, first),
        _ => (first, 0),
    };
    let mut event = Event { site, tid, registers, address, size, ..Event::zeroed() };
    if site.kind <= site::NEW {
        event.stack = choose(&settings, size);
    } else if site.kind == site::UNLOAD {
        ring::count(count::CHANGES);
    }
    if matches!(event.stack, stack::TAKEN | stack::SAMPLED) {
        ring::send_with_stack(&event, began_ns);
    } else {
        ring::send(&event, began_ns, site.kind == site::LIBRARIES);
    }
}

#[inline(always)]
fn choose(settings: &Settings, size: u64) -> u16 {
    let backlog = ring::backlog();
    if backlog >= settings.backlog_to_skip {
        stack::NONE
    } else if backlog < settings.backlog_to_sample {
        stack::TAKEN
    // SAFETY: the helper takes nothing.
    } else if (u64::from(unsafe { bpf_get_prandom_u32() }) * u64::from(settings.sample_bytes)) >> 32 < size.max(1) {
        stack::SAMPLED
    } else {
        stack::PASSED_OVER
    }
}

#[uretprobe]
fn at_return(context: RetProbeContext) {
    let (began_ns, settings, saved) = (now_ns(), SETTINGS.load(), Saved(context.regs.cast()));
    let Some(tid) = target_thread(&settings).filter(|_| ring::is_open()) else { return };
    let site = Site { kind: site::RETURN, is_stepped: 0 };
    let mut event = Event { site, tid, registers: saved.for_unwinding(), address: saved.result(), ..Event::zeroed() };
    // As it was at the call, by which the loader pairs the two.
    event.registers.sp -= RETURN_BYTES;
    // SAFETY: the value is copied at once, and the helper checks the address.
    if event.address as u32 == 0
        && let Some(&destination) = unsafe { DESTINATIONS.get(tid) }
    {
        event.size = unsafe { bpf_probe_read_user(destination as *const u64) }.unwrap_or(0);
    }
    ring::send(&event, began_ns, false);
}

/// Uprobes outlive `exec`, and what they report after it is of another address space.
#[raw_tracepoint(tracepoint = "sched_process_exec")]
fn at_exec(_: RawTracePointContext) -> i32 {
    if let Some(tid) = target_thread(&SETTINGS.load()) {
        ring::count(count::CHANGES);
        ring::send(&Event { site: Site { kind: site::EXEC, is_stepped: 0 }, tid, ..Event::zeroed() }, now_ns(), true);
    }
    0
}
