//! A process's limits: the one on memory that it will meet first, and what its CPU quota has done to it.

use std::path::{Path, PathBuf};

use ubdiag_protocol::vitals::Ceiling;

use super::{Process, kernel_text, value};

const ROOT: &str = "/sys/fs/cgroup";

/// The process's group for `controller` and those above it, in either version of cgroups.
fn groups(process: &Process, controller: &str) -> Vec<PathBuf> {
    let listed = process.text("cgroup").unwrap_or_default();
    let lines = || listed.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
    let own = lines().find(|(controllers, _)| controllers.split(',').any(|name| name == controller));
    let Some((controllers, path)) = own.or_else(|| lines().find(|(controllers, _)| controllers.is_empty())) else {
        return Vec::new();
    };
    let ancestors = Path::new(path).ancestors().filter(|_| !path.starts_with(".."));
    ancestors.map(|group| Path::new(ROOT).join(controllers).join(group)).collect()
}

pub fn host_ceiling() -> Option<Ceiling> {
    let memory = kernel_text("/proc/meminfo")?;
    let bytes = |key| value::<u64>(&memory, key).map(|kib| kib << 10);
    Some(Ceiling { limit_bytes: bytes("MemTotal")?, free_bytes: bytes("MemAvailable")?, is_of_cgroup: false })
}

pub fn ceiling(process: &Process, host: Option<Ceiling>) -> Option<Ceiling> {
    groups(process, "memory")
        .iter()
        .filter_map(|group| of_group(group))
        .chain(host)
        .min_by_key(|ceiling| ceiling.free_bytes)
}

fn of_group(group: &Path) -> Option<Ceiling> {
    let read = |names: &[&str]| names.iter().find_map(|name| kernel_text(group.join(name)));
    let number = |names: &[&str]| read(names)?.trim().parse::<u64>().ok();
    // Version 1 writes "no limit" as a huge number.
    let limit_bytes = number(&["memory.max", "memory.limit_in_bytes"]).filter(|&limit| limit < 1 << 62)?;
    let (used, details) = (number(&["memory.current", "memory.usage_in_bytes"])?, read(&["memory.stat"])?);
    // The page cache gives way before anything is killed.
    let cached = |key: &str| value(&details, &format!("total_{key}")).or_else(|| value(&details, key)).unwrap_or(0_u64);
    let held = used.saturating_sub(cached("active_file") + cached("inactive_file"));
    Some(Ceiling { limit_bytes, free_bytes: limit_bytes.saturating_sub(held), is_of_cgroup: true })
}

/// How often it has been stopped, and for how many nanoseconds, by the quota that has done so most.
pub fn throttling(process: &Process) -> Option<[u64; 2]> {
    let of_group = |group: &PathBuf| {
        let counts = kernel_text(group.join("cpu.stat"))?;
        let ns = value(&counts, "throttled_time").or_else(|| value(&counts, "throttled_usec").map(|us: u64| us * 1000));
        Some([value(&counts, "nr_throttled").unwrap_or(0), ns.unwrap_or(0)])
    };
    groups(process, "cpu").iter().filter_map(of_group).max_by_key(|&[_, ns]| ns)
}
