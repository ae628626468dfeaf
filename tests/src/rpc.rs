//! Runs tests/programs/rpc.cpp on test hosts.

use serde_json::Value;

use crate::{Cluster, Host, Process, stage};

/// A request as the client itself saw it.
pub struct Served {
    pub id: u64,
    pub total_ns: u64,
    /// The first server's work, if that is what the request waited for.
    pub work_ns: u64,
}

impl Host {
    /// A client of `servers`, or with none a server. It goes before other work, which would add a tail of its own.
    pub fn rpc(&self, servers: &[&Host]) -> Process {
        stage::compile("rpc", &["rpc.cpp"]);
        let mut command = self.command("nice");
        command.args(["-n", "-19", &self.installed("rpc")]).args(servers.iter().map(|server| &server.address));
        let process = Process::spawn(&mut command);
        assert!(!servers.is_empty() || process.line() == "listening");
        process
    }
}

/// Reads the answer to `run`.
pub fn slowest(answer: &str) -> Vec<Served> {
    let served = |word: &str| {
        let numbers = Vec::from_iter(word.split(':').map(|number| number.parse().unwrap()));
        Served { id: numbers[0], total_ns: numbers[1], work_ns: numbers[2] }
    };
    answer.split_whitespace().map(served).collect()
}

impl Cluster<'_> {
    /// None if the request has not been captured.
    pub fn traces(&self, id: u64) -> Vec<Value> {
        let report: Value = serde_json::from_str(&self.run(&format!("trace {id} --json")).stdout).unwrap_or_default();
        report["traces"].as_array().cloned().unwrap_or_default()
    }

    /// Whether it has one trace, of `stages` stages, which is not marked as partial.
    pub fn has_whole(&self, id: u64, stages: usize) -> bool {
        matches!(&self.traces(id)[..], [trace] if trace["partial"] == false && trace["stages"].as_array().unwrap().len() == stages)
    }
}
