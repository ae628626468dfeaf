//! Finding the processes to observe.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use ubdiag_protocol::report::{Globs, Targets, file_name};

use super::{Process, kernel_text, numbered_entries, program_names};
use crate::perfpoint::{Region, programs_by_inode};

/// The holder of each exclusive `flock` on a file system without a device, by its minor number and the inode.
///
/// The SDK locks its segments and boards, so this one file lists all its users, containers' too, by our pids.
pub fn lock_holders() -> HashMap<(u32, u64), u32> {
    let parse = |line: &str| {
        let [_, "FLOCK", _, "WRITE", pid, file, ..] = Vec::from_iter(line.split_whitespace())[..] else { return None };
        let (minor, inode) = file.strip_prefix("00:")?.split_once(':')?;
        Some(((u32::from_str_radix(minor, 16).ok()?, inode.parse().ok()?), pid.parse().ok().filter(|&pid| pid > 0)?))
    };
    kernel_text("/proc/locks").unwrap_or_default().lines().filter_map(parse).collect()
}

/// The processes that record PerfPoints, with the names that reports give their programs.
pub fn named_by_sdk(region: &Region, holders: &HashMap<(u32, u64), u32>) -> BTreeMap<u32, String> {
    let named = programs_by_inode(region, |file| holders.contains_key(file));
    named.into_iter().map(|(file, program)| (holders[&file], program)).collect()
}

pub fn pids() -> Vec<u32> {
    numbered_entries(Path::new("/proc"))
}

/// Every process but this one, with the names that `--program` may match.
pub fn all(named_by_sdk: &BTreeMap<u32, String>) -> Vec<(u32, Vec<String>)> {
    let others = pids().into_iter().filter(|&pid| pid != std::process::id());
    others.map(|pid| (pid, named_by_sdk.get(&pid).cloned().into_iter().chain(program_names(pid)).collect())).collect()
}

/// Several agents may share a host, each with its region, as in the demo.
fn is_another_agents(pid: u32, region: &Region) -> bool {
    let environment = std::fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let named = environment.split(|&byte| byte == 0).find_map(|entry| entry.strip_prefix(b"UBDIAG_SHM_PATH="));
    let theirs = named.and_then(|name| Region::parse(str::from_utf8(name).ok()?).ok());
    let has_agent = |region: &Region| Path::new(region.agent_page().as_str()).exists();
    theirs.is_some_and(|theirs| theirs != *region && has_agent(&theirs) && has_agent(region))
}

/// Every process but this one.
pub fn everything() -> Vec<Process> {
    all(&BTreeMap::new()).into_iter().flat_map(|(pid, _)| Process::open(pid)).collect()
}

pub fn matching<'a>(
    all: &'a [(u32, Vec<String>)],
    globs: &'a Globs,
    region: &'a Region,
) -> impl Iterator<Item = u32> + 'a {
    all.iter()
        .filter(|(_, names)| names.iter().any(|name| globs.matches(name)))
        .map(|&(pid, _)| pid)
        .filter(|&pid| !is_another_agents(pid, region))
}

pub fn open(pid: u32, named_by_sdk: &BTreeMap<u32, String>) -> Result<Process> {
    let mut process = Process::open(pid)?;
    named_by_sdk.get(&process.pid()).into_iter().for_each(|program| program.clone_into(&mut process.name.program));
    Ok(process)
}

/// For many segments in a row, the locks are read once.
pub fn holder_of(lock: (u32, u64)) -> Option<u32> {
    type Reading = (Instant, HashMap<(u32, u64), u32>);
    static LAST: Mutex<Option<Reading>> = Mutex::new(None);
    let mut last = LAST.lock();
    last.take_if(|(read_at, holders)| read_at.elapsed() > Duration::from_millis(200) || !holders.contains_key(&lock));
    last.get_or_insert_with(|| (Instant::now(), lock_holders())).1.remove(&lock)
}

/// A pid that cannot be opened is an error. A program that exits just now is left out.
pub fn targets(targets: &Targets, region: &Region, watched: &[u32]) -> Result<Vec<Process>> {
    let has_segments = !programs_by_inode(region, |_| true).is_empty();
    // Reading the locks takes the kernel tens of milliseconds.
    let named = if has_segments { named_by_sdk(region, &lock_holders()) } else { BTreeMap::new() };
    let open_all = |pids: &[u32]| pids.iter().flat_map(|&pid| open(pid, &named)).collect();
    Ok(match targets {
        Targets::Pid(id) | Targets::Thread(id) => vec![open(*id, &named)?],
        // It has not executed its program yet, but bears its name.
        Targets::Launched(pid) => {
            let mut process = Process::open(*pid)?;
            process.name.program = file_name(process.text("cmdline")?.split('\0').next().unwrap_or_default()).into();
            vec![process]
        }
        // This process stands in for it.
        Targets::Host => {
            let mut own = Process::open(std::process::id())?;
            (own.name.pid, own.name.program) = (0, "(all)".into());
            vec![own]
        }
        Targets::Programs(globs) => open_all(&Vec::from_iter(matching(&all(&named), globs, region))),
        Targets::Watched => open_all(watched),
    })
}
