//! Every fault in a seeded order, under load. In the end each coordinator must have exactly what the programs counted.
//!
//! `UBDIAG_SOAK=1` makes it long, and `UBDIAG_SEED` chooses another order.

use serde_json::json;
use ubdiag_tests::{Cluster, Host, Network, Process, is_soak, needs_root, number, sleep_ms};

use crate::coordinators::{expect_totals, unload};
use crate::raw_agent::{self, block_on};

#[derive(Clone, Copy, Debug)]
enum Fault {
    PartitionNode,
    PartitionCoordinator,
    Loss,
    KillAgent,
    KillCoordinator,
    RestartAllCoordinators,
    ReusePid,
    ReplayBatch,
    StepWallClocks,
}

#[test]
fn totals_stay_exact_through_every_fault() {
    needs_root!();
    let seed = std::env::var("UBDIAG_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut random, network) = (fastrand::Rng::with_seed(seed), Network::new());
    let (heads, nodes) =
        (["c1", "c2", "c3"].map(|name| network.host(name)), ["n1", "n2", "n3"].map(|name| network.host(name)));
    let desk = network.host("desk");
    heads.iter().chain(&nodes).zip([0, 3600, 0, -3600, 0, 3600]).for_each(|(host, offset)| host.set_wall_clock(offset));
    let coordinator = |at: usize, words: &str| Some(heads[at].with_wall_clock(heads[at].coordinator_command(words)));
    let agent = |at: usize, words: &str| Some(nodes[at].with_wall_clock(nodes[at].agent_command(words)));
    let ready = |process: Option<Process>, text| process.inspect(|process| process.wait_for_log(text));

    let mut coordinators = vec![ready(coordinator(0, ""), "is listening")];
    let cluster = Cluster { host: &heads[0], file: heads[0].path("coordinator/admin.toml") }.moved_to(&desk);
    coordinators.extend(
        [1, 2].map(|at| ready(coordinator(at, &format!("--join {}", cluster.token("coordinator"))), "is listening")),
    );
    let token = cluster.token("agent");
    let mut agents = [0, 1, 2].map(|at| ready(agent(at, &format!("--join {token}")), "connected to"));
    let replayer = desk.on_its_network(|| block_on(raw_agent::enrolled(&token, "replayer")));
    let began = number(&cluster.json("show")["window"]["to_ns"]) / 1_000_000_000;
    let replay = || {
        let to_all = async {
            for head in (1..=3).map(|number| format!("10.74.0.{number}")) {
                let mut session = loop {
                    match raw_agent::connect(&head, &replayer, "replayer").await {
                        Ok(session) => break session,
                        Err(error) => assert!(!error.is_final(), "{error}"),
                    }
                };
                raw_agent::send(
                    &mut session,
                    [0, 0].into_iter().flat_map(|sequence| raw_agent::messages(sequence, began, vec!["P".into()])),
                )
                .await
                .unwrap();
            }
        };
        desk.on_its_network(|| block_on(async { tokio::time::timeout(ubdiag_tests::PATIENCE, to_all).await.unwrap() }));
    };
    let mut drivers = nodes.each_ref().map(|node| node.driver("app"));
    drivers.iter_mut().zip([100, 30, 7]).for_each(|(driver, rate)| drop(driver.ask(&format!("load {rate} 2"))));

    // The replayed batch has one call of 1 µs.
    let (mut calls, mut total_ns) = (1, 1000);
    let (rounds, outage_ms) = if is_soak() { (5, 60_000) } else { (1, 7000) };
    for _ in 0..rounds {
        use Fault::*;
        let mut faults =
            [PartitionNode, PartitionCoordinator, Loss, RestartAllCoordinators, ReusePid, ReplayBatch, StepWallClocks]
                .to_vec();
        faults.extend([KillAgent, KillAgent, KillCoordinator].repeat(3));
        random.shuffle(&mut faults);
        for fault in faults {
            let at = random.usize(..3);
            eprintln!("seed {seed}: {fault:?} at {at}");
            match fault {
                PartitionNode | PartitionCoordinator => {
                    let host = if matches!(fault, PartitionNode) { &nodes[at] } else { &heads[at] };
                    host.partition();
                    sleep_ms(outage_ms);
                    host.heal();
                }
                // It lasts until a partition on the same host replaces it, so other faults come on top of it.
                Loss => heads.iter().chain(&nodes).for_each(|host| host.lose_packets(5)),
                KillAgent => {
                    agents[at] = None;
                    sleep_ms(random.u64(..1500));
                    agents[at] = agent(at, "");
                }
                KillCoordinator => {
                    coordinators[at] = None;
                    sleep_ms(random.u64(..1500));
                    coordinators[at] = coordinator(at, "");
                }
                RestartAllCoordinators => {
                    coordinators.clear();
                    coordinators.extend((0..3).map(|at| coordinator(at, "")));
                }
                ReusePid => {
                    let (pid, driver) = (random.u32(10_000..30_000), nodes[at].driver_path());
                    // A daemon's new thread may get in between and take the pid, so each run tries until it has it.
                    let run = format!(
                        "echo {} >/proc/sys/kernel/ns_last_pid; (test $BASHPID = {pid} && exec {driver} <<<$'pid\\nrecord 0 9 50')",
                        pid - 1
                    );
                    let script = format!("for run in 1 2 3; do until {run}; do sleep 0.1; done; done");
                    assert_eq!(nodes[at].shell(&script).success(), format!("{pid}\nok\n").repeat(3));
                    (calls, total_ns) = (calls + 150, total_ns + 150 * 9);
                }
                ReplayBatch => replay(),
                StepWallClocks => {
                    heads.iter().chain(&nodes).for_each(|host| host.set_wall_clock(random.i32(-7200..7200)))
                }
            }
            sleep_ms(random.u64(..1200));
        }
    }
    heads.iter().chain(&nodes).for_each(Host::heal);
    replay();
    for (more_calls, more_ns) in drivers.each_mut().map(unload) {
        (calls, total_ns) = (calls + more_calls, total_ns + more_ns);
    }
    cluster.leader();
    for head in &heads {
        let report = expect_totals(&cluster.through(head), (calls, total_ns));
        let coverage = &cluster.through(head).json("show --last 1h --node n?")["coverage"];
        assert_eq!((&coverage["missing"], &coverage["gap_ns"]), (&json!([]), &json!({})), "{}", head.name);
        let drift_ns = number(&report["window"]["to_ns"]).abs_diff(ubdiag_protocol::clock::wall_ns());
        assert!(drift_ns < 30_000_000_000, "no wall clock has moved cluster time");
    }
    for (node, host) in cluster.json("nodes --node n?")["nodes"].as_array().unwrap().iter().zip(&nodes) {
        let planted: f64 = std::fs::read_to_string(host.path("clock")).unwrap().trim().parse().unwrap();
        assert!((node["clock_offset_ns"].as_f64().unwrap() / 1e9 - planted).abs() < 1.0, "{node}");
    }
}
