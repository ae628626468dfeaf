//! Every collector at once, with faults all around. The agent and the coordinator that are never killed must not grow,
//! and every coordinator must end with exactly what the programs counted. `UBDIAG_SOAK=1` makes it last 30 minutes.

use std::time::{Duration, Instant};

use ubdiag_tests::process::run;
use ubdiag_tests::{Cluster, Host, Network, Process, heap, is_soak, needs_root, sleep_ms, stage, sum, wait_for};

use crate::coordinators::unload;

const MIB: u64 = 1 << 20;
/// Past what the longest partition needs.
const SPOOL_BYTES: u64 = 4 * MIB;
const HISTORY_BYTES: u64 = 48 * MIB;

/// What is measured, and how far its lowest value in the last third may lie above that in the middle one. Jobs come and
/// go on top of that floor, and a leak raises it.
const GAUGES: [(&str, u64); 5] = [
    ("agent memory", 4 * MIB),
    ("agent descriptors", 8),
    ("/dev/shm", MIB),
    ("coordinator memory", 16 * MIB),
    ("coordinator descriptors but files of history", 8),
];

fn descriptors(process: &Process) -> u64 {
    let open = std::fs::read_dir(format!("/proc/{}/fd", process.pid())).unwrap().flatten();
    open.filter(|entry| entry.path().read_link().is_ok_and(|path| !path.to_string_lossy().contains("/history/")))
        .count() as u64
}

fn disk_bytes(host: &Host, directory: &str) -> u64 {
    std::fs::read_dir(host.path(directory))
        .unwrap()
        .filter_map(|entry| entry.ok()?.metadata().ok())
        .map(|file| file.len())
        .sum()
}

#[test]
fn nothing_grows_and_totals_stay_exact_with_every_collector_on() {
    needs_root!();
    let (mut random, network) = (fastrand::Rng::with_seed(1), Network::new());
    let [heads, nodes] = [["c1", "c2", "c3"], ["n1", "n2", "n3"]].map(|names| names.map(|name| network.host(name)));
    let (head_options, node_options) =
        (format!("--history-bytes {HISTORY_BYTES} --metrics 127.0.0.1:9420"), format!("--spool-bytes {SPOOL_BYTES}"));
    let mut coordinators = vec![heads[0].coordinator(&head_options)];
    let cluster = Cluster { host: &heads[0], file: heads[0].path("coordinator/admin.toml") };
    coordinators.extend(heads[1..].iter().map(|head| cluster.add_coordinator(head)));
    let mut agents = Vec::from_iter(nodes.iter().map(|node| cluster.add_agent(node, &node_options)));
    cluster.run("collect add --program heap --collectors memstat,cachestat").success();

    let ([steady, server, _], _) = (&nodes, heap::with_glibc());
    stage::compile("mempoint_demo", &["../../examples/demos/mempoint_demo.cpp"]);
    let sampled = |node: &Host| {
        Process::spawn(node.ubdiag_command(&format!("run --heap -- {}", node.driver_path())).env("DRIVER_NAME", "app"))
    };
    let mut drivers = nodes.each_ref().map(sampled);
    drivers.iter_mut().for_each(|driver| drop(driver.ask("load 20 2")));
    let (_server, mut caller) = (server.rpc(&[]), steady.rpc(&[server]));
    let mut probed = heap::start(&mut steady.command(&steady.installed("heap")));
    let mut with_keys = Process::spawn(steady.command(&steady.installed("mempoint_demo")).arg("--wait"));
    with_keys.send("");

    let (began, length, outage_ms) = if is_soak() {
        (Instant::now(), Duration::from_secs(1800), 15_000)
    } else {
        (Instant::now(), Duration::from_secs(15), 2000)
    };
    let (mut expected, mut samples) = ((0, 0), Vec::new());
    while began.elapsed() < length {
        caller.ask("run 1 300 10 0");
        probed.ask("chain 100");
        steady.drive("app", &["record 0 9 50"]);
        expected = (expected.0 + 50, expected.1 + 450);
        // Faults may make these fail. What counts is what they leave behind.
        let job = ["profile", "profile --off-cpu", "timeline", "memstat", "mempoint", "cachestat"][samples.len() % 6];
        run(&mut cluster.command(&format!("{job} --node n1 --program app,mempoint_demo --duration 1s")));
        cluster.run(["why", "report -o report.html", "memstat", "growth"][samples.len() % 4]);
        heads[0].on_its_network(|| ubdiag_tests::http::get("http://127.0.0.1:9420/metrics"));

        let (victim, host) = (random.usize(1..3), &[&heads, &nodes][random.usize(..2)][random.usize(..3)]);
        match random.u8(..4) {
            0 => {
                drop(agents.remove(victim));
                agents.insert(victim, nodes[victim].agent(&node_options));
            }
            1 => {
                drop(coordinators.remove(victim));
                coordinators.insert(victim, heads[victim].coordinator(""));
            }
            fault => {
                host.drop_packets(if fault == 2 {
                    "udp dport 7420"
                } else {
                    "udp sport 7420 numgen random mod 100 < 20"
                });
                sleep_ms(random.u64(..outage_ms));
                host.heal();
            }
        }
        sleep_ms(outage_ms / 3);
        let (agent, coordinator) = (&agents[0], &coordinators[0]);
        samples.push([
            agent.memory("RssAnon"),
            descriptors(agent),
            steady.shm_bytes(),
            coordinator.memory("RssAnon"),
            descriptors(coordinator),
        ]);
        let disk = [disk_bytes(steady, "agent/spool"), disk_bytes(&heads[0], "coordinator/history")];
        println!("{:4} s: {:?}, spool and history {disk:?}", began.elapsed().as_secs(), samples[samples.len() - 1]);
        assert!(disk[0] <= SPOOL_BYTES + MIB / 4 && disk[1] <= HISTORY_BYTES + MIB);
    }

    for (calls, total_ns) in drivers.each_mut().map(unload) {
        expected = (expected.0 + calls, expected.1 + total_ns);
    }
    for head in &heads {
        wait_for(expected, || {
            let report = cluster.through(head).json("show --last 2h --program app");
            (sum(&report, "ticks"), sum(&report, "total_ns"))
        });
    }
    // A short run is all warm-up.
    for (at, (name, slack)) in GAUGES.into_iter().enumerate().filter(|_| is_soak()) {
        let thirds = Vec::from_iter(samples.chunks(samples.len().div_ceil(3)));
        let [middle, last] = [1, 2].map(|third| thirds[third].iter().map(|sample| sample[at]).min().unwrap());
        println!("{name}: {middle}, then {last}");
        assert!(last <= middle + slack, "{name} grows");
    }
}
