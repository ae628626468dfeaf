//! Coordinators and agents on hosts, and an operator who talks to them.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use ubdiag_protocol::trust::Credentials;

use crate::process::{Outcome, Process, run};
use crate::{Host, number, sum, wait_for, wait_until};

const READY: &str = "coordinator is listening";

/// The operator's view of a cluster.
pub struct Cluster<'a> {
    pub host: &'a Host,
    pub file: PathBuf,
}

impl Host {
    /// That of its data directory, if it has one.
    pub fn coordinator_address(&self) -> String {
        let stored = Credentials::load(&self.path("coordinator/identity.toml")).ok().flatten();
        stored.map_or_else(|| format!("{}:7420", self.own_address()), |identity| identity.name)
    }

    /// On this machine each host has a loopback address of its own, so the default port is free on it.
    fn own_address(&self) -> String {
        let [_, a, b, c] = ubdiag_protocol::trust::digest(self.region.as_bytes())[..4] else { unreachable!() };
        if self.address == "127.0.0.1" { format!("127.{}.{b}.{}", a | 1, c % 250 + 1) } else { self.address.clone() }
    }

    pub fn coordinator_command(&self, words: &str) -> Command {
        self.ubdiag_command(&format!(
            "coordinator --data-dir coordinator --listen {} {words}",
            self.coordinator_address()
        ))
    }

    #[track_caller]
    pub fn coordinator(&self, words: &str) -> Process {
        let process = Process::spawn(&mut self.coordinator_command(words));
        process.wait_for_log(READY);
        process
    }

    pub fn agent_command(&self, words: &str) -> Command {
        self.ubdiag_command(&format!("agent --data-dir agent --name {} {words}", self.name))
    }

    /// Returns once it is collecting.
    #[track_caller]
    pub fn agent(&self, words: &str) -> Process {
        let process = Process::spawn(&mut self.agent_command(words));
        process.wait_for_log("is collecting");
        process
    }
}

impl<'a> Cluster<'a> {
    /// Founds a cluster on `host`, where the operator works too.
    pub fn found(host: &'a Host) -> (Self, Process) {
        let coordinator = host.coordinator("");
        (Self { host, file: host.path("coordinator/admin.toml") }, coordinator)
    }

    /// The operator takes a copy of the file to another host.
    pub fn moved_to<'b>(&self, host: &'b Host) -> Cluster<'b> {
        std::fs::copy(&self.file, host.path("cluster.toml")).unwrap();
        Cluster { host, file: host.path("cluster.toml") }
    }

    pub fn command(&self, words: &str) -> Command {
        let mut command = self.host.ubdiag_command(words);
        command.env("UBDIAG_CLUSTER", &self.file);
        command
    }

    /// Runs `ubdiag cluster WORDS`.
    #[track_caller]
    pub fn run(&self, words: &str) -> Outcome {
        run(&mut self.command(&format!("cluster {words}")))
    }

    #[track_caller]
    pub fn json(&self, words: &str) -> Value {
        self.run(&format!("{words} --json")).json()
    }

    #[track_caller]
    pub fn token(&self, role: &str) -> String {
        self.run(&format!("token --role {role}")).success().trim().to_owned()
    }

    /// Returns once the agent is connected.
    #[track_caller]
    pub fn add_agent(&self, host: &Host, words: &str) -> Process {
        let agent = host.agent(&format!("--join {} {words}", self.token("agent")));
        agent.wait_for_log("connected to");
        agent
    }

    #[track_caller]
    pub fn add_coordinator(&self, host: &Host) -> Process {
        let coordinator = host.coordinator(&format!("--join {}", self.token("coordinator")));
        let is_voter = |row: &Value| row["address"] == host.coordinator_address() && row["voter"] == true;
        wait_until(|| self.json("status")["coordinators"].as_array().unwrap().iter().any(is_voter));
        coordinator
    }

    /// An operator who can reach only the coordinator on `host`.
    pub fn through(&self, host: &Host) -> Self {
        let (mut credentials, file) = (self.credentials(), self.host.path(&format!("through-{}.toml", host.name)));
        // The highest revision, so that it learns of no other. TOML's integers are signed.
        (credentials.members.addresses, credentials.members.revision) =
            (vec![host.coordinator_address()], i64::MAX as u64);
        credentials.save(&file).unwrap();
        Self { host: self.host, file }
    }

    pub fn credentials(&self) -> Credentials {
        Credentials::load(&self.file).unwrap().unwrap()
    }

    #[track_caller]
    pub fn leader(&self) -> String {
        let mut leader = Value::Null;
        wait_until(|| {
            leader = self.json("status")["leader"].take();
            leader.is_string()
        });
        leader.as_str().unwrap().to_owned()
    }

    /// Waits until the last hour has `expected` calls, and then until a further second has passed without more.
    #[track_caller]
    pub fn expect_ticks(&self, expected: u64) -> Value {
        let mut report = Value::Null;
        let mut observe = || {
            let outcome = self.run("show --last 1h --json");
            report = serde_json::from_str(&outcome.stdout).map_err(|_| outcome.stderr)?;
            Ok::<_, String>((sum(&report, "ticks"), number(&report["window"]["to_ns"])))
        };
        let mut first_seen_ns = None;
        wait_for(Ok((expected, true)), || {
            let (ticks, to_ns) = observe()?;
            Ok::<_, String>((ticks, ticks == expected && to_ns > *first_seen_ns.get_or_insert(to_ns)))
        });
        report
    }
}
