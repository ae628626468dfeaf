//! One coordinator under `ubdiag loadgen`, which runs on the same cores.

use std::time::Instant;

use serde_json::Value;
use ubdiag_tests::process::run;
use ubdiag_tests::{Cluster, Host, Process, number, sleep_ms, stage, wait_for};

use crate::{at_most, command_ms, cpu_share, figure, mib};

fn wait_for_all(cluster: &Cluster, nodes: u64) {
    wait_for(nodes, || number(&cluster.json("status")["coordinators"][0]["connected_nodes"]));
}

fn load(cluster: &Cluster, nodes: u64) -> Process {
    let loadgen = Process::spawn(
        &mut cluster.host.ubdiag_command(&format!("loadgen --join {} --nodes {nodes}", cluster.token("agent"))),
    );
    wait_for_all(cluster, nodes);
    loadgen
}

/// Over a minute, so that roll-ups have their share.
fn ingest_cost(cluster: &Cluster, coordinator: &Process, nodes: u64) -> f64 {
    sleep_ms(5000);
    let microseconds = cpu_share(coordinator, || sleep_ms(60_000)) * 1e6 / nodes as f64;
    let coverage = &cluster.json("show --last 60s --filter none")["coverage"];
    assert!(
        coverage["reporting"] == nodes && coverage["gap_ns"] == serde_json::json!({}),
        "the coordinator fell behind: {coverage}"
    );
    microseconds
}

pub fn ingest() {
    let baseline =
        run(std::process::Command::new("python3").arg(stage::repository().join("tests/bench/prometheus_ingest.py")))
            .json();
    let theirs = |key: &str| baseline[key].as_f64().unwrap();
    figure("Prometheus, 100 nodes: CPU per node-second", theirs("cpu_us_per_node_second"), "µs");
    figure("  sent per node", theirs("wire_bytes_per_node_second") / 1e3, "KB/s");
    figure("  memory", theirs("rss_mib"), "MiB");
    figure("  P99 of all points over 30 s", theirs("p99_of_all_points_over_30s_query_ms"), "ms");
    for nodes in [100, 1000, 5000] {
        let host = Host::local("bench");
        let (cluster, coordinator) = Cluster::found(&host);
        let _loadgen = load(&cluster, nodes);
        at_most(
            &format!("ubdiag, {nodes} nodes: CPU per node-second"),
            ingest_cost(&cluster, &coordinator, nodes),
            "µs",
            200.0,
        );
        figure("  memory", mib(coordinator.memory("VmHWM")), "MiB");
        figure("  P99 of all points over 30 s", command_ms(9, cluster.command("cluster show --last 30s")), "ms");
    }
}

pub fn time_queries(cluster: &Cluster, window: &str) {
    let time = |words: &str| command_ms(15, cluster.command(&format!("cluster {words} --last {window}")));
    at_most(&format!("cluster show --last {window}"), time("show"), "ms", 100.0);
    for words in ["--by node --filter *.Point7", "--label zone=a", "--label rack=r3", "--label zone=b --label rack=r3"]
    {
        at_most(&format!("  {words}"), time(&format!("show {words}")), "ms", 300.0);
    }
    for words in ["show --by rack", "show --node *-0007", "history *.Point7", "history"] {
        figure(&format!("  {words}"), time(words), "ms");
    }
}

pub fn queries() {
    const NODES: u64 = 1000;
    let host = Host::local("bench");
    let coordinator = host.coordinator("--metrics 127.0.0.1:0");
    let cluster = Cluster { host: &host, file: host.path("coordinator/admin.toml") };
    let _loadgen = load(&cluster, NODES);
    // The simulated nodes have no requests, so one real node makes those that are captured.
    let node = Host::local("real");
    let (_agent, _server, mut caller) = (cluster.add_agent(&node, ""), node.rpc(&[]), node.rpc(&[&node]));
    (0..31).for_each(|_| drop(caller.ask("run 10 30000 10 0")));
    println!("{NODES} nodes, while they report");
    for words in ["outliers", "why", "correlate Module0.Point7", "tail Client.Get", "tail Client.Get --percentile 99"] {
        at_most(
            &format!("cluster {words} --last 5m"),
            command_ms(5, cluster.command(&format!("cluster {words} --last 5m"))),
            "ms",
            1000.0,
        );
    }
    time_queries(&cluster, "5m");
    crate::web::time_views(&cluster);
    crate::web::time_scrapes(&coordinator);
    figure("  show --by node, all 120,000 rows", command_ms(1, cluster.command("cluster show --by node")), "ms");
    figure("  nodes", command_ms(9, cluster.command("cluster nodes")), "ms");
    at_most("coordinator's peak memory", mib(coordinator.memory("VmHWM")), "MiB", 1024.0);
    drop(coordinator);
    let (began, coordinator) = (Instant::now(), host.coordinator("--metrics 127.0.0.1:0 --metrics-by rack"));
    wait_for(Value::from(NODES + 1), || cluster.json("status")["coverage"]["reporting"].take());
    at_most("from a restart after kill -9 until all report", began.elapsed().as_secs_f64(), "s", 10.0);
    sleep_ms(10_000);
    println!("with all 2,000 histograms");
    crate::web::time_scrapes(&coordinator);
}
