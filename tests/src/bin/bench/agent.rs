//! What the agent costs its node, and how soon a call shows.

use std::time::Instant;

use ubdiag_tests::{Cluster, Host, Network, has_root, sleep_ms, sum};

use crate::{at_most, cpu_share, figure, mib};

const SECONDS: u64 = 20;

fn sent_bytes(host: &Host) -> f64 {
    let devices = std::fs::read_to_string(format!("/proc/{}/net/dev", host.init_pid())).unwrap();
    devices.lines().find(|line| line.contains("eth0")).unwrap().split_whitespace().nth(9).unwrap().parse().unwrap()
}

pub fn run() {
    if !has_root() {
        return;
    }
    let network = Network::new();
    let (heads, node) = (["c1", "c2", "c3"].map(|name| network.host(name)), network.host("node"));
    let (cluster, _coordinator) = Cluster::found(&heads[0]);
    let (agent, mut others) = (cluster.add_agent(&node, ""), Vec::new());
    let mut driver = node.driver("app");
    let delays = (1..=15).map(|calls| {
        sleep_ms(fastrand::u64(..1000));
        driver.ask("record 0 5");
        let began = Instant::now();
        while sum(&cluster.json("show"), "ticks") < calls {}
        began.elapsed().as_secs_f64()
    });
    at_most("longest of 15 delays from a call to cluster show", delays.fold(0.0, f64::max), "s", 2.0);
    for (name, load, coordinators) in [
        ("reference workload", "load 100 1", 1),
        ("100 times the calls", "load 10000 1", 1),
        ("reference workload on 16 threads", "load 100 16", 1),
        ("reference workload, 3 coordinators", "load 100 1", 3),
    ] {
        others.extend(heads[1..coordinators].iter().map(|head| cluster.add_coordinator(head)));
        let mut driver = node.driver("app");
        driver.ask(load);
        sleep_ms(10_000);
        let before = sent_bytes(&node);
        at_most(&format!("agent CPU, {name}"), 100.0 * cpu_share(&agent, || sleep_ms(SECONDS * 1000)), "%", 0.2);
        let kilobytes = (sent_bytes(&node) - before) / 1e3 / SECONDS as f64 / coordinators as f64;
        match load.contains("10000") {
            true => figure("  sent to each coordinator, with all headers", kilobytes, "KB/s"),
            false => at_most("  sent to each coordinator, with all headers", kilobytes, "KB/s", 7.0),
        }
        at_most("  peak memory", mib(agent.memory("VmHWM")), "MiB", 20.0);
    }
}
