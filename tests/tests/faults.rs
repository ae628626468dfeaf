//! Real faults in the example store, on test hosts, and what `why` says of them. It is told nothing.
//!
//! This is a program of its own, and runs one fault at a time, since other tests' load would be a fault too.

use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use serde_json::Value;
use ubdiag_tests::cgroup::Group;
use ubdiag_tests::{Cluster, Host, Network, Process, list, needs_root, sleep_ms, wait_until};

const STORES: usize = 6;

struct Store<'a> {
    cluster: &'a Cluster<'a>,
    /// The master's is the last.
    hosts: &'a [Host],
    servers: Vec<Process>,
    clients: Vec<Process>,
    master: String,
    /// No fault is older.
    onset: Instant,
}

/// All that is measured shares the first CPU, so that a fault can have the second.
fn kvstore(host: &Host, program: &str, words: &str) -> Process {
    Process::spawn(host.command("taskset").args(["-c", "0", program, "kvstore"]).args(words.split_whitespace()))
}

/// `options` go to the servers of those numbers. With `is_rebuilt` they run a binary with another build id.
fn with_store(faulty: &[usize], options: &str, is_rebuilt: bool, test: impl FnOnce(&Store)) {
    static ALONE: Mutex<()> = Mutex::new(());
    let (_alone, network) = (ALONE.lock().unwrap_or_else(PoisonError::into_inner), Network::new());
    let hosts = ["n0", "n1", "n2", "n3", "n4", "n5", "master"].map(|name| network.host(name));
    let (cluster, _coordinator) = Cluster::found(&hosts[STORES]);
    let _agents = hosts.each_ref().map(|host| cluster.add_agent(host, ""));
    let serve = |number: usize, words: &str| {
        let (host, is_faulty) = (&hosts[number], faulty.contains(&number));
        let mut program = host.installed("ubdiag");
        if is_faulty && is_rebuilt {
            host.shell(r"printf '\4\0\0\0\24\0\0\0\3\0\0\0GNU\0AAAAAAAAAAAAAAAAAAAA' >id; objcopy --update-section .note.gnu.build-id=id $UBDIAG rebuilt").success();
            program = "./rebuilt".into();
        }
        let fault = if is_faulty { format!("{options} --fault-switch switch") } else { String::new() };
        let server = kvstore(host, &program, &format!("{words} --listen {}:0 {fault}", host.address));
        (server.line(), server)
    };
    let (master, _master) = serve(STORES, &format!("master --shards {STORES}"));
    let servers =
        (0..STORES).map(|number| serve(number, &format!("store --master {master} --name n{number}")).1).collect();
    let client = |host: &Host| {
        kvstore(
            host,
            &host.installed("ubdiag"),
            &format!("client --master {master} --rate 200 --keys 60 --one-sided 0.3"),
        )
    };
    let clients = hosts[..STORES].iter().map(client).collect();
    sleep_ms(8000);
    let onset = Instant::now();
    faulty.iter().for_each(|&number| std::fs::write(hosts[number].path("switch"), "").unwrap());
    test(&Store { cluster: &cluster, hosts: &hosts, servers, clients, master: master.clone(), onset });
}

impl Store<'_> {
    /// Waits until the first finding is this one. `scripts/fault-soak.sh` judges the time that it prints.
    fn expect(&self, cause: &str, nodes: &[&str], point: Option<&str>) -> Value {
        loop {
            let report = self.cluster.json("why");
            let (first, seconds) = (&report["findings"][0], self.onset.elapsed().as_secs_f64());
            let has_nodes = || {
                list(first, "nodes").len() == nodes.len()
                    && nodes.iter().all(|&node| list(first, "nodes").contains(&node.into()))
            };
            if first["cause"] == cause && has_nodes() && point.is_none_or(|point| first["point"] == point) {
                println!("{cause} on {nodes:?} after {seconds:.1} s\n{}", self.cluster.run("why").success());
                return first.clone();
            }
            assert!(seconds < 70.0, "{}", self.cluster.run("why").success());
            first["summary"].as_str().inspect(|other| println!("at {seconds:.1} s the first is: {other}"));
            sleep_ms(250);
        }
    }
}

#[test]
fn a_cpu_hog_beside_one_node() {
    needs_root!();
    with_store(&[], "", false, |store| {
        let host = &store.hosts[2];
        let hog = || {
            Process::spawn(host.command("taskset").args([
                "-c",
                "1",
                "nice",
                "-n",
                "-15",
                "sh",
                "-c",
                "while :; do :; done",
            ]))
        };
        let _hogs = [hog(), hog()];
        ubdiag_tests::process::run(std::process::Command::new("taskset").args([
            "-apc",
            "1",
            &store.servers[2].pid().to_string(),
        ]))
        .success();
        store.expect("cpu_wait", &["n2"], None);
    });
}

#[test]
fn a_throttled_cgroup() {
    needs_root!();
    with_store(&[3], "--fault spin --fault-delay 300us", false, |store| {
        let _group = Group::with_cpu_quota(&store.servers[3], 0.01);
        let finding = store.expect("throttled", &["n3"], None);
        assert!(
            finding.to_string().contains("round trip") && !finding["not_measured"].to_string().contains("round trip")
        );
    });
}

#[test]
fn lock_contention_in_the_master() {
    needs_root!();
    with_store(&[STORES], "--fault contention --fault-delay 1ms", false, |store| {
        assert_eq!(store.expect("slow_stage", &["master"], Some("Lock"))["program"], "kv_master");
    });
}

#[test]
fn a_slow_disk_stage_which_diff_and_outliers_find_too() {
    needs_root!();
    with_store(&[1], "--fault slow-read --fault-delay 5ms", false, |store| {
        store.cluster.run("mark slow").success();
        let finding = store.expect("slow_stage", &["n1"], Some("Read"));
        let next = finding["next"].as_str().unwrap().strip_prefix("ubdiag ").unwrap();
        let profile =
            ubdiag_tests::process::run(&mut store.cluster.command(&format!("{next} --max-overhead 50%"))).success();
        assert!(profile.contains("nanosleep"), "{profile}");
        let first = &store.cluster.json("outliers")["outliers"][0];
        assert_eq!([&first["node"], &first["point"], &first["verdict"]], ["n1", "Read", "slow"]);
        assert_eq!(store.cluster.json("why Client.Get")["findings"][0]["node"], "n1");
        // With ten steps a side, the intervals have so few degrees of freedom that one odd second decides.
        sleep_ms(15_000);
        store.cluster.run("mark a").success();
        std::fs::remove_file(store.hosts[1].path("switch")).unwrap();
        store.cluster.run("mark b").success();
        sleep_ms(25_000);
        let diff =
            |words: &str| store.cluster.run(&format!("diff --fail-above 200% --filter Store.Read,Client.Get {words}"));
        let worse = diff("--before b..now --after slow..a --json");
        let report: Value = serde_json::from_str(&worse.stdout).unwrap();
        assert!(worse.code == Some(1) && report["tail_stage"]["point"] == "Read", "{report}");
        println!("{}", diff("--before slow..a --after b..now").success());
        diff("--before a..b --after b..now").fails_with("too little to compare");
    });
}

#[test]
fn a_lossy_link() {
    needs_root!();
    with_store(&[], "", false, |store| {
        let rule = format!("ip saddr {} ip protocol tcp numgen random mod 100 lt 25", store.hosts[4].address);
        store.hosts[0].drop_packets(&rule);
        store.expect("slow_link", &["n0", "n4"], None);
        // The rule drops what one end sends, so that end resends.
        wait_until(|| {
            let report = store.cluster.run("why").success();
            let resent = report.split("TCP between them").nth(1).and_then(|rest| rest.split("has resent ").nth(1));
            resent.is_some_and(|count| !count.starts_with("0 "))
        });
    });
}

#[test]
fn a_slow_one_sided_target() {
    needs_root!();
    with_store(&[5], "--fault slow-target --fault-delay 5ms", false, |store| {
        drop(store.expect("slow_target", &["n5"], None))
    });
}

#[test]
fn a_hot_shard() {
    needs_root!();
    with_store(&[], "", false, |store| {
        let words = format!("client --master {} --rate 150 --keys 1", store.master);
        let _clients =
            Vec::from_iter(store.hosts[..STORES].iter().map(|host| kvstore(host, &host.installed("ubdiag"), &words)));
        store.expect("busy", &["n0"], None);
    });
}

#[test]
fn a_node_that_fails_calls() {
    needs_root!();
    with_store(&[2], "--fault errors --fault-share 0.2", false, |store| drop(store.expect("errors", &["n2"], None)));
}

#[test]
fn a_program_that_hangs() {
    needs_root!();
    with_store(&[], "", false, |store| {
        store.cluster.run("why --node none").fails_with("no node matches");
        store.clients[3].signal(rustix::process::Signal::STOP);
        assert_eq!(store.expect("stopped", &["n3"], None)["program"], "kv_client");
    });
}

#[test]
fn a_leak() {
    needs_root!();
    with_store(&[4], "--fault leak", false, |store| drop(store.expect("leak", &["n4"], None)));
}

#[test]
fn a_bad_build_on_a_third_of_the_nodes() {
    needs_root!();
    with_store(&[1, 4], "--fault spin --fault-delay 400us", true, |store| {
        let finding = store.expect("build", &["n1", "n4"], Some("Read"));
        assert!(finding["summary"].as_str().unwrap().contains("4141414141414141"));
        let good = store.hosts[0].shell("readelf -n $UBDIAG | sed -n 's/.*Build ID: //p'").success();
        let diff = |after: &str| {
            store.cluster.run(&format!(
                "diff --program kv_store --last 6s --before build:{} --after {after} --fail-above 100%",
                good.trim()
            ))
        };
        sleep_ms(4000);
        assert!(diff("build:414141").stderr.contains("figures have risen by more than 100.0%"));
        diff("build:999999").fails_with("4141414141414141 (kv_store)");
    });
}
