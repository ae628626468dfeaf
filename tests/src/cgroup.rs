//! A control group for one process, in whichever version of cgroups has the controller.

use std::path::{Path, PathBuf};

use crate::Process;

pub struct Group(PathBuf);

impl Group {
    fn new(process: &Process, controller: &str, [first_version, second_version]: [(&str, String); 2]) -> Self {
        let own_tree = Path::new("/sys/fs/cgroup").join(controller);
        let (root, (file, value)) =
            if own_tree.exists() { (own_tree, first_version) } else { ("/sys/fs/cgroup".into(), second_version) };
        let group = Self(root.join(format!("ubdiag-test-{:016x}", fastrand::u64(..))));
        std::fs::create_dir(&group.0).unwrap();
        std::fs::write(group.0.join(file), value).unwrap();
        std::fs::write(group.0.join("cgroup.procs"), process.pid().to_string()).unwrap();
        group
    }

    pub fn with_cpu_quota(process: &Process, cores: f64) -> Self {
        let quota_us = (cores * 100_000.0) as u64;
        Self::new(
            process,
            "cpu",
            [("cpu.cfs_quota_us", quota_us.to_string()), ("cpu.max", format!("{quota_us} 100000"))],
        )
    }

    pub fn with_memory_limit(process: &Process, bytes: u64) -> Self {
        Self::new(process, "memory", ["memory.limit_in_bytes", "memory.max"].map(|file| (file, bytes.to_string())))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        for pid in std::fs::read_to_string(self.0.join("cgroup.procs")).unwrap_or_default().lines() {
            let _ = std::fs::write(self.0.with_file_name("cgroup.procs"), pid);
        }
        let _ = std::fs::remove_dir(&self.0);
    }
}
