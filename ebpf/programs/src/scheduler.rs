//! Why threads block and who wakes them, and their system calls. When they run is left to perf's own records.
//!
//! A task is known here by its address. Its id is learnt when it runs, which spares reading its structure.

use aya_ebpf::helpers::{bpf_get_current_task, bpf_get_current_task_btf, bpf_probe_read_kernel, bpf_task_pt_regs};
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{HashMap, LruHashMap, PerCpuArray};
use aya_ebpf::programs::RawTracePointContext;
use bytemuck::Zeroable;

use crate::registers::{Saved, WORDS};
use crate::shared::{Event, Settings, Site, context, site, stack};
use crate::{SETTINGS, current_ids, now_ns, ring};

/// The target's threads that have run, by address.
#[map]
static TASKS: LruHashMap<u64, u32> = LruHashMap::with_max_entries(32768, 0);
/// The processes that it has started, if those count too.
#[map]
static CHILDREN: LruHashMap<u32, u8> = LruHashMap::with_max_entries(4096, 0);
/// Its offspring that have not run yet, by address.
#[map]
static FORKED: LruHashMap<u64, u8> = LruHashMap::with_max_entries(4096, 0);
/// By thread in the high half and number in the low one.
#[map]
static SYSCALLS: HashMap<u64, u64> = HashMap::with_max_entries(32768, 0);
/// For each kind of interrupt, whether this CPU is in one. A wake-up there is not the current thread's doing.
#[map]
static CONTEXTS: PerCpuArray<u8> = PerCpuArray::with_max_entries(4, 0);

#[inline(always)]
fn is_target(settings: &Settings, pid: u32) -> bool {
    pid != 0 && (pid == settings.pid || settings.pid == 0 && pid != settings.own_pid || CHILDREN.get_ptr(pid).is_some())
}

#[inline(always)]
fn event(kind: u8, context: u8, (pid, tid): (u32, u32), task: u64, time_ns: u64) -> Event {
    Event {
        site: Site { kind, is_stepped: 0 },
        context: context.into(),
        pid,
        tid,
        address: task,
        size: time_ns,
        ..Event::zeroed()
    }
}

/// With the stack that the current thread has in user space.
#[inline(always)]
fn send_with_stack(settings: &Settings, mut event: Event) {
    if settings.reads_task_registers != 0 && event.tid != 0 && ring::backlog() < settings.backlog_to_skip {
        // SAFETY: the helpers check what they are given.
        if let Ok(words) =
            unsafe { bpf_probe_read_kernel(bpf_task_pt_regs(bpf_get_current_task_btf()) as *const [u64; WORDS]) }
        {
            (event.registers, event.stack) = (Saved(words.as_ptr()).for_unwinding(), stack::TAKEN);
            return ring::send_with_stack(&event, event.size);
        }
    }
    ring::send(&event, event.size, false);
}

/// Returns the current task.
#[inline(always)]
fn introduce(ids: (u32, u32)) -> u64 {
    // SAFETY: the helper takes nothing, and the value is copied at once.
    let (task, known) = unsafe { (bpf_get_current_task(), TASKS.get(bpf_get_current_task()).copied()) };
    if known != Some(ids.1) {
        let (_, time_ns) = (TASKS.insert(task, ids.1, 0), now_ns());
        ring::send(&event(site::TASK, context::THREAD, ids, task, time_ns), time_ns, false);
    }
    task
}

#[raw_tracepoint(tracepoint = "sched_process_fork")]
fn at_fork(arguments: RawTracePointContext) -> i32 {
    let settings = SETTINGS.load();
    if is_target(&settings, current_ids(&settings).0) {
        let _ = FORKED.insert(arguments.arg::<u64>(1), 1, 0);
    }
    0
}

#[inline(always)]
fn adopt(pid: u32) {
    // SAFETY: the helper takes nothing.
    let task = unsafe { bpf_get_current_task() };
    if FORKED.get_ptr(task).is_some() {
        let _ = (FORKED.remove(task), CHILDREN.insert(pid, 1, 0));
    }
}

#[raw_tracepoint(tracepoint = "sched_switch")]
fn at_switch(arguments: RawTracePointContext) -> i32 {
    let settings = SETTINGS.load();
    let ids = current_ids(&settings);
    if settings.has_offspring != 0 {
        adopt(ids.0);
    }
    if is_target(&settings, ids.0) {
        // The first argument is false for a thread that is preempted in user code, which is then still in the state 0.
        let is_runnable = || settings.reads_previous_state != 0 && arguments.arg::<u64>(3) as u32 == 0;
        let (task, is_preempted) = (introduce(ids), arguments.arg::<u64>(0) as u8 != 0 || is_runnable());
        if !is_preempted {
            send_with_stack(&settings, event(site::BLOCK, context::THREAD, ids, task, now_ns()));
        }
    }
    0
}

#[raw_tracepoint(tracepoint = "sched_waking")]
fn at_waking(arguments: RawTracePointContext) -> i32 {
    let (settings, woken) = (SETTINGS.load(), arguments.arg::<u64>(0));
    let (ids, is_known) = (current_ids(&settings), TASKS.get_ptr(woken).is_some());
    let is_in = |kind: u8| CONTEXTS.get(kind.into()).is_some_and(|&is_in| is_in != 0);
    if is_in(context::TIMER) || is_in(context::INTERRUPT) || is_in(context::SOFT_INTERRUPT) {
        if is_known {
            let (context, time_ns) =
                (if is_in(context::TIMER) { context::TIMER } else { context::INTERRUPT }, now_ns());
            ring::send(&event(site::WAKE, context, (0, 0), woken, time_ns), time_ns, false);
        }
    // The woken thread may be one of the target's that has not run since the attach.
    } else if is_known || is_target(&settings, ids.0) {
        send_with_stack(&settings, event(site::WAKE, context::THREAD, ids, woken, now_ns()));
    }
    0
}

#[raw_tracepoint(tracepoint = "sys_enter")]
fn at_syscall(arguments: RawTracePointContext) -> i32 {
    let settings = SETTINGS.load();
    let ids = current_ids(&settings);
    if settings.has_offspring != 0 {
        adopt(ids.0);
    }
    if is_target(&settings, ids.0) {
        let key = u64::from(ids.1) << 32 | u64::from(arguments.arg::<u64>(1) as u32);
        match SYSCALLS.get_ptr_mut(key) {
            // SAFETY: only this thread writes the value.
            Some(count) => unsafe { *count += 1 },
            None if SYSCALLS.insert(key, 1, 0).is_ok() => drop(introduce(ids)),
            None => ring::count(crate::shared::count::UNCOUNTED_SYSCALLS),
        }
    }
    0
}

macro_rules! contexts {
    ($($entry:ident, $exit:ident: $kind:expr;)+) => {$(
        #[raw_tracepoint]
        fn $entry(_: RawTracePointContext) -> i32 {
            CONTEXTS.set_here($kind, 1)
        }

        #[raw_tracepoint]
        fn $exit(_: RawTracePointContext) -> i32 {
            CONTEXTS.set_here($kind, 0)
        }
    )+};
}

// Each has the name of its tracepoint.
contexts! {
    hrtimer_expire_entry, hrtimer_expire_exit: context::TIMER;
    irq_handler_entry, irq_handler_exit: context::INTERRUPT;
    softirq_entry, softirq_exit: context::SOFT_INTERRUPT;
}

trait SetHere {
    fn set_here(&self, kind: u8, value: u8) -> i32;
}

impl SetHere for PerCpuArray<u8> {
    #[inline(always)]
    fn set_here(&self, kind: u8, value: u8) -> i32 {
        // SAFETY: the value is this CPU's.
        self.get_ptr_mut(kind.into()).into_iter().for_each(|flag| unsafe { *flag = value });
        0
    }
}

/// On an event that samples a whole CPU: other processes' stacks are then not even copied.
/// aya's macro for this kind of program would discard the result.
#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event")]
fn keep_sample(_: *mut core::ffi::c_void) -> u32 {
    let settings = SETTINGS.load();
    is_target(&settings, current_ids(&settings).0).into()
}
