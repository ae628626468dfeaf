//! The kernel programs of a recording: who wakes whom, the stacks of waits, system calls, and the choice of samples.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::Result;
use aya::maps::{HashMap, MapData, RingBuf};
use aya::programs::PerfEvent;
use ubdiag_ebpf::Settings;

use crate::probes::{Maps, Programs, in_namespace};

const RING_BYTES: u32 = 32 << 20;
const CONTEXTS: [&str; 6] = [
    "hrtimer_expire_exit",
    "hrtimer_expire_entry",
    "irq_handler_exit",
    "irq_handler_entry",
    "softirq_exit",
    "softirq_entry",
];

pub struct Scheduler {
    pub ring: RingBuf<MapData>,
    pub maps: Maps,
    pub has_stacks: bool,
    syscalls: HashMap<MapData, u64, u64>,
    /// Dropping them detaches them.
    pub programs: Option<Programs>,
}

/// With 0 for `pid`, every process but this one is a target.
fn settings(pid: u32) -> Result<Settings> {
    let (own_pid, backlog_to_skip) = (std::process::id(), u64::from(RING_BYTES) * 3 / 4);
    Ok(Settings { pid, own_pid, backlog_to_skip, ..in_namespace("/proc/self/ns/pid".as_ref())? })
}

/// Whether the kernel programs can tell the process's threads. From inside a pid namespace they see only that one's.
pub fn can_see(process: &crate::process::Process) -> bool {
    let inode = |link: &std::path::Path| in_namespace(link).ok().map(|settings| settings.namespace_inode);
    inode("/proc/self/ns/pid".as_ref()).is_some_and(|own| own == 0 || Some(own) == inode(&process.path("ns/pid")))
}

pub fn sample_filter(pid: u32) -> Result<OwnedFd> {
    let (mut programs, _ring, _maps) = Programs::load(settings(pid)?, 4096, &[])?;
    let program: &mut PerfEvent = programs.program("keep_sample")?;
    program.load()?;
    Ok(program.fd()?.as_fd().try_clone_to_owned()?)
}

impl Scheduler {
    pub fn attach(pid: u32, counts_syscalls: bool, has_offspring: bool) -> Result<Self> {
        // A thread's registers can be had from Linux 5.15, in a kernel with BTF, and its state from 5.18.
        let load = |has_stacks: bool, has_state: bool| {
            let (reads_task_registers, reads_previous_state) = (has_stacks.into(), has_state.into());
            let settings = Settings {
                reads_task_registers,
                reads_previous_state,
                has_offspring: has_offspring.into(),
                ..settings(pid)?
            };
            Self::load(settings, counts_syscalls).inspect_err(|error| tracing::debug!("{error:#}"))
        };
        load(true, true).or_else(|_| load(true, false)).or_else(|_| load(false, false))
    }

    fn load(settings: Settings, counts_syscalls: bool) -> Result<Self> {
        let (has_stacks, has_offspring) = (settings.reads_task_registers != 0, settings.has_offspring != 0);
        let (mut programs, ring, maps) = Programs::load(settings, RING_BYTES, &["TASKS", "SYSCALLS", "STACK_TOPS"])?;
        CONTEXTS.into_iter().try_for_each(|name| programs.trace(name, name))?;
        programs.trace("at_waking", "sched_waking")?;
        programs.trace("at_switch", "sched_switch")?;
        if has_offspring {
            programs.trace("at_fork", "sched_process_fork")?;
        }
        if counts_syscalls {
            programs.trace("at_syscall", "sys_enter")?;
        }
        Ok(Self { ring, maps, has_stacks, syscalls: programs.map("SYSCALLS")?, programs: Some(programs) })
    }

    /// By thread and number.
    pub fn syscalls(&self) -> Vec<(u32, u32, u64)> {
        self.syscalls.iter().flatten().map(|(key, count)| ((key >> 32) as u32, key as u32, count)).collect()
    }
}
