//! `ubdiag demo --keep`, for as long as a test needs it.

use rustix::process::{Pid, Signal, kill_process};

use crate::{Cluster, Host, Process};

pub struct Demo<'a> {
    pub cluster: Cluster<'a>,
    supervisor: Pid,
}

impl<'a> Demo<'a> {
    pub fn start(host: &'a Host) -> Self {
        let printed = Process::spawn(&mut host.ubdiag_command("demo --keep --duration 10m")).finish().success();
        let after = |prefix| printed.lines().find_map(|line| line.trim().strip_prefix(prefix)).unwrap();
        let cluster = Cluster { host, file: after("export UBDIAG_CLUSTER=").into() };
        Self { cluster, supervisor: Pid::from_raw(after("kill ").parse().unwrap()).unwrap() }
    }
}

impl Drop for Demo<'_> {
    fn drop(&mut self) {
        let _ = kill_process(self.supervisor, Signal::TERM);
    }
}

impl Cluster<'_> {
    /// `cluster ui`, and the address that it prints.
    pub fn ui(&self) -> (Process, String) {
        let server = Process::spawn(&mut self.command("cluster ui"));
        let address = server.line();
        (server, address)
    }
}
