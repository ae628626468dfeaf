//! Tries what each collector needs, with this process's privileges. Nothing is attached to any program.

use std::path::Path;

use rustix::thread::CapabilitySet;
use ubdiag::layout::control::{ControlPage, Found};
use ubdiag::layout::region::{DIRECTORY, Region};
use ubdiag_protocol::report::{Check, Problem, Unavailable};

use crate::perf::events::{self, Event};
use crate::perf::scheduler;
use crate::perfpoint::{self, Recording};
use crate::process::Process;

const AS_ROOT: &str = "sudo ubdiag doctor, and run the same way what needs it";
const LEAST_ROOM: u64 = 16 << 20;

type Outcome = Result<(), Problem>;

pub fn examine(region: &Region) -> Vec<Check> {
    let has_file = |path: &str, cause: &str, fix: &str| need(Path::new(path).exists(), cause, fix);
    let checks = [
        ("PerfPoint: programs record", recording(region)),
        ("PerfPoint: room in /dev/shm", room()),
        (
            "PerfPoint: the cycle counter as its clock",
            need(
                Recording::default().trusts_counter(),
                "the kernel does not use it as its clock source, so a section costs more",
                "see 'dmesg | grep -i clocksource'; in a virtual machine, pass an invariant TSC through",
            ),
        ),
        ("Other users' processes", has_capability(CapabilitySet::SYS_PTRACE, "CAP_SYS_PTRACE")),
        ("Containers", containers()),
        (
            "memstat by probes",
            kernel_programs().and_then(|()| {
                has_file(
                    "/sys/bus/event_source/devices/uprobe",
                    "the kernel has no uprobes",
                    "boot a kernel with CONFIG_UPROBE_EVENTS",
                )
            }),
        ),
        ("profile, and software counters", opens(Event::TASK_CLOCK, false, 2)),
        ("profile: time in the kernel", opens(Event::TASK_CLOCK, true, 1)),
        ("cachestat: hardware counters", opens(Event::CYCLES, false, 2)),
        (
            "timeline: the stacks and wakers of waits",
            kernel_programs().and_then(|()| {
                has_file(
                    "/sys/kernel/btf/vmlinux",
                    "the kernel has no BTF",
                    "boot Linux 5.15 or later with CONFIG_DEBUG_INFO_BTF",
                )
            }),
        ),
        (
            "Waits for a CPU",
            has_file("/proc/self/schedstat", "the kernel does not count them", "boot a kernel with CONFIG_SCHED_INFO"),
        ),
    ];
    checks.map(|(ability, outcome)| Check { ability: ability.into(), problem: outcome.err() }).into()
}

fn need(holds: bool, cause: impl ToString, fix: impl ToString) -> Outcome {
    if holds { Ok(()) } else { Err(Problem { cause: cause.to_string(), fix: fix.to_string() }) }
}

fn recording(region: &Region) -> Outcome {
    let uid = perfpoint::uid();
    let obeyed = |path| ControlPage::read(&path).unwrap_or(Found::Nothing).governing(uid).is_some();
    need(
        region.local_pages(uid).chain([region.agent_page()]).any(obeyed),
        "neither an agent nor a local view asks them to",
        "ubdiag start, or systemctl start ubdiag-agent",
    )
}

fn room() -> Outcome {
    let room = perfpoint::Room::in_shared_memory().map_err(|error| Problem {
        cause: format!("{DIRECTORY}: {error}"),
        fix: format!("mount -t tmpfs shm {DIRECTORY}"),
    })?;
    need(
        room.has(LEAST_ROOM),
        format!("only {} KiB are free", room.free >> 10),
        format!("mount -o remount,size={}G {DIRECTORY}", (2 * room.size).div_ceil(1 << 30)),
    )
}

fn has_capability(capability: CapabilitySet, name: &str) -> Outcome {
    need(
        rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(capability)),
        format!("it needs {name}"),
        AS_ROOT,
    )
}

fn containers() -> Outcome {
    has_capability(CapabilitySet::SYS_PTRACE, "CAP_SYS_PTRACE")?;
    let resolves = Process::open(std::process::id()).is_ok_and(|own| own.directory_in_root("/".as_ref()).is_some());
    need(
        resolves,
        "openat2 is missing or filtered, so paths cannot be kept inside a container",
        "boot Linux 5.6 or later",
    )
}

fn kernel_programs() -> Outcome {
    let Err(error) = scheduler::sample_filter(std::process::id()) else { return Ok(()) };
    has_capability(CapabilitySet::SYS_ADMIN, "CAP_SYS_ADMIN to load eBPF programs")?;
    need(
        false,
        format!("eBPF programs do not load: {}", crate::probes::verdict(&error)),
        "boot Linux 5.8 or later, with lockdown off",
    )
}

/// `paranoid` is the highest setting that lets any user do so.
fn opens(event: Event, with_kernel: bool, paranoid: i8) -> Outcome {
    let Err(error) = event.on(&events::pmus()[0]).builder(with_kernel).build() else { return Ok(()) };
    let setting = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
    match events::explain(&error) {
        Unavailable::Denied if setting.trim().parse().is_ok_and(|setting: i8| setting <= paranoid) => {
            need(false, "permission is denied", "allow perf_event_open in this container's seccomp profile")
        }
        Unavailable::Denied => {
            need(false, "permission is denied", format!("sudo sysctl kernel.perf_event_paranoid={paranoid}"))
        }
        Unavailable::NoPmu => {
            need(false, Unavailable::NoPmu, "have the hypervisor pass it through (QEMU: -cpu host,pmu=on)")
        }
        other => need(false, other, "boot a kernel with CONFIG_PERF_EVENTS, and allow perf_event_open in containers"),
    }
}
