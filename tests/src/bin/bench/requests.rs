//! Capture under load, and how well clocks are known.

use ubdiag_tests::{Cluster, Network, has_root, number, rpc, sleep_ms};

use crate::{at_least, at_most, cpu_share, figure, median, mib};

const SECONDS: u64 = 20;
const RATE: u64 = 50_000;

pub fn run() {
    if !has_root() {
        return;
    }
    let network = Network::new();
    let [head, client, server] = ["head", "client", "server"].map(|name| network.host(name));
    let (cluster, coordinator) = Cluster::found(&head);
    let agents = [&client, &server].map(|host| cluster.add_agent(host, ""));
    let (_server, mut caller) = (server.rpc(&[]), client.rpc(&[&server]));
    sleep_ms(10_000);
    let bound_us = |_| (sleep_ms(1000), number(&cluster.json("nodes")["nodes"][0]["clock_bound_ns"]) as f64 / 1e3).1;
    let bounds = Vec::from_iter((0..15).map(bound_us));
    at_most(
        "clock bound on an idle link, widest of 15 seconds",
        bounds.iter().copied().fold(0.0, f64::max),
        "µs",
        50.0,
    );
    figure("  median", median(bounds), "µs");

    let (mut answer, mut shares, began) = (String::new(), [0.0; 3], std::time::Instant::now());
    let mut load = || answer = caller.ask(&format!("run {SECONDS} {RATE} 10 0"));
    shares[2] =
        cpu_share(&coordinator, || shares[1] = cpu_share(&agents[1], || shares[0] = cpu_share(&agents[0], &mut load)));
    figure(
        "requests a second, of two stages on each of two hosts",
        (SECONDS * RATE) as f64 / began.elapsed().as_secs_f64(),
        "",
    );
    at_most("  CPU of the busier agent", 100.0 * shares[0].max(shares[1]), "%", 2.0);
    figure("  its peak memory", mib(agents.iter().map(|agent| agent.memory("VmHWM")).max().unwrap()), "MiB");
    figure("  CPU of the coordinator", 100.0 * shares[2], "%");
    sleep_ms(4000);
    let slowest = &rpc::slowest(&answer)[..(SECONDS * RATE / 1000) as usize];
    let whole = slowest.iter().filter(|served| cluster.has_whole(served.id, 4)).count();
    at_least("  of those slower than P99.9, captured whole", 100.0 * whole as f64 / slowest.len() as f64, "%", 99.0);
}
