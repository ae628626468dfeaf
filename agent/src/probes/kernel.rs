//! The kernel's side of the probes, and what to tell the user when it refuses.

use std::num::NonZeroU32;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use aya::maps::{HashMap, MapData, RingBuf};
use aya::programs::UProbe;
use aya::programs::uprobe::{UProbeLink, UProbeScope};
use ubdiag_ebpf::{Settings, Site};

use super::Options;
use super::cost::Traps;
use super::programs::{Maps, Programs, in_namespace};
use crate::process::{Process, path_of};
use crate::stacks::Binary;

/// One instruction to probe.
#[derive(Clone)]
pub struct Probe {
    pub binary: Arc<Binary>,
    /// In the file's own terms.
    pub address: u64,
    pub bias: u64,
    pub site: Site,
    pub has_return_probe: bool,
}

pub struct Attached {
    pub ring: RingBuf<MapData>,
    pub maps: Maps,
    pub links: Links,
    _programs: Programs,
}

/// Each with the address that it probes.
#[derive(Default)]
pub struct Links(Vec<(u64, UProbeLink)>);

impl Links {
    pub fn attach(
        &mut self,
        programs: &mut Programs,
        name: &str,
        path: &Path,
        (offset, address): (u64, u64),
        tid: u32,
    ) -> Result<()> {
        let program: &mut UProbe = programs.program(name)?;
        if program.fd().is_err() {
            program.load()?;
        }
        let link = program.attach(offset, path, UProbeScope::OneProcess(NonZeroU32::new(tid).context("no thread")?))?;
        self.0.push((address, program.take_link(link)?));
        Ok(())
    }

    /// The kernel takes them out one at a time, each in some 50 ms, and until then each still costs its trap.
    pub fn close_busiest_first(&mut self, hits: impl Fn(u64) -> u64) {
        self.0.sort_by_key(|&(address, _)| std::cmp::Reverse(hits(address)));
        self.0.clear();
    }
}

impl Attached {
    /// The gate is closed.
    pub fn new(process: &Process, probes: &[Probe], options: Options) -> Result<(Self, Traps)> {
        ensure!(
            Path::new("/sys/bus/event_source/devices/uprobe").exists(),
            "this kernel has no uprobes (CONFIG_UPROBE_EVENTS), or /sys is not mounted; {WITHOUT_PROBES}"
        );
        if probes.iter().any(|probe| probe.has_return_probe) && return_probes_would_kill(process) {
            bail!(
                "this kernel's return probes kill a process that has a seccomp filter; upgrade to Linux 6.14, or {WITHOUT_PROBES}"
            );
        }
        let namespace = in_namespace(&process.path("ns/pid")).map_err(|error| process.explain(&error))?;
        let ring_bytes = u64::from(options.ring_bytes);
        let settings = Settings {
            pid: process.inner_pid().context("the process has exited; look up its pid again")?,
            sample_bytes: options.sample_bytes,
            backlog_to_sample: if options.always_samples { 0 } else { ring_bytes * 3 / 8 },
            backlog_to_skip: ring_bytes / 2,
            ..namespace
        };
        Self::load(process, probes, settings, options.ring_bytes).map_err(|error| explain(&error, process))
    }

    fn load(process: &Process, probes: &[Probe], settings: Settings, ring_bytes: u32) -> Result<(Self, Traps)> {
        let (mut programs, ring, maps) = Programs::load(settings, ring_bytes, &["STACK_TOPS"])?;
        let mut sites: HashMap<_, u64, [u8; 2]> = programs.map("SITES")?;
        programs.trace("at_exec", "sched_process_exec")?;
        let mut links = Links::default();
        let traps = Traps::measure(&mut programs, &mut links)?;
        for probe in probes {
            let address = probe.address.wrapping_add(probe.bias);
            sites.insert(address, bytemuck::cast::<_, [u8; 2]>(probe.site), 0)?;
            let file = probe.binary.contents.as_ref().zip(probe.binary.offsets_from(probe.address));
            let (contents, offsets) = file.context("an address is outside its file's code")?;
            for name in ["at_site", "at_return"].into_iter().take(1 + usize::from(probe.has_return_probe)) {
                links.attach(&mut programs, name, &path_of(&contents.file), (offsets.start, address), process.tid)?;
            }
        }
        Ok((Self { ring, maps, links, _programs: programs }, traps))
    }
}

const WITHOUT_PROBES: &str = "start the program under 'ubdiag run --heap', which needs no probes";

/// From Linux 6.11 a return probe is a system call, and only later did filters let it through. A probe that tried it
/// would be the harm, so this goes by the version.
fn return_probes_would_kill(process: &Process) -> bool {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let version =
        Vec::from_iter(release.split(|letter: char| !letter.is_ascii_digit()).take(3).flat_map(str::parse::<u32>));
    cfg!(target_arch = "x86_64")
        && matches!(version[..], [6, 11, _] | [6, 12, ..14] | [6, 13, ..3])
        && process.text("status").is_ok_and(|status| crate::process::value(&status, "Seccomp") != Some(0))
}

/// The verifier's log ends with it.
pub fn verdict(error: &anyhow::Error) -> String {
    error.root_cause().to_string().lines().last().unwrap_or_default().to_owned()
}

fn explain(error: &anyhow::Error, process: &Process) -> anyhow::Error {
    let cause = error.chain().find_map(|cause| cause.downcast_ref::<std::io::Error>()?.raw_os_error());
    tracing::debug!("{error:#}");
    match cause {
        _ if !process.is_running() => anyhow!("the process has exited; look up its pid again"),
        Some(libc::EPERM | libc::EACCES) => {
            anyhow!("probes need CAP_BPF, CAP_PERFMON and CAP_SYS_ADMIN; run as root, or {WITHOUT_PROBES}")
        }
        Some(libc::ENOSYS | libc::EINVAL) => {
            anyhow!(
                "this kernel refuses the probes, which need Linux 5.8 with eBPF ({}); {WITHOUT_PROBES}",
                verdict(error)
            )
        }
        _ => anyhow!("cannot attach probes ({}); {WITHOUT_PROBES}", verdict(error)),
    }
}
