//! The main job: programs on several hosts, merged by `ubdiag cluster show`.

use rustix::process::Signal;
use serde_json::{Value, json};
use ubdiag_tests::process::run;
use ubdiag_tests::{
    Cluster, Host, Network, Process, columns, needs_root, number, points, row, sleep_ms, sum, wait_for, wait_until,
};

use crate::measuring::{assert_matches_raw_data, each, wide_durations};

#[test]
fn three_hosts_with_unequal_traffic_merge_exactly() {
    needs_root!();
    let network = Network::new();
    let (head, hosts) = (network.host("head"), ["a", "b", "c"].map(|name| network.host(name)));
    // With every default: the address is the interface's, and the names are the hosts'.
    let coordinator = Process::spawn(&mut head.ubdiag_command("coordinator --data-dir coordinator"));
    coordinator.wait_for_log("as 10.74.0.1:7420");
    let cluster = Cluster { host: &head, file: head.path("coordinator/admin.toml") };
    let token = cluster.token("agent");
    let agents = [(0, "x"), (1, "x"), (2, "y")].map(|(at, rack)| {
        Process::spawn(
            hosts[at]
                .ubdiag_command(&format!("agent --data-dir agent --label rack={rack}"))
                .env("UBDIAG_JOIN_TOKEN", &token),
        )
    });
    agents.iter().for_each(|agent| agent.wait_for_log("connected to"));

    let data = [wide_durations(40_000, 1), wide_durations(3000, 2), wide_durations(17, 3)];
    let mut drivers = hosts.each_ref().map(|host| host.driver("store"));
    for half in 0..2 {
        drivers.iter_mut().zip(&data).for_each(|(driver, data)| {
            drop(driver.ask(&each(0, data.chunks(data.len().div_ceil(2)).nth(half).unwrap())))
        });
        sleep_ms(1100);
    }
    let around_ns: u64 = drivers[1].ask("sleep 1 5000").parse().unwrap();
    let report = cluster.expect_ticks(43_018);
    assert_matches_raw_data(row(&report, "Point0"), data.concat());
    assert!((4_999_000_000..=around_ns + 1_000_000).contains(&number(&row(&report, "Point1")["p50_ns"])));
    assert_eq!(columns(&report, &["nodes", "slowest_node"]), ["3 c", "1 b"]);
    let (coverage, seconds) = (&report["coverage"], number(&report["window"]["duration_ns"]) / 1_000_000_000);
    assert_eq!(
        [&coverage["reporting"], &coverage["expected"], &coverage["missing"], &coverage["gap_ns"]],
        [&json!(3), &json!(3), &json!([]), &json!({})]
    );
    assert!((row(&report, "Point0")["calls_per_second"].as_f64().unwrap() * seconds as f64 - 43_017.0).abs() < 0.01);

    points(&cluster.json("show --filter *0 --by node"))
        .iter()
        .zip(data.clone())
        .for_each(|(row, data)| assert_matches_raw_data(row, data));
    assert_matches_raw_data(row(&cluster.json("show --label rack=x"), "Point0"), data[..2].concat());
    assert_eq!(
        columns(&cluster.json("show --filter *0 --by rack --sort ticks:asc"), &["value", "ticks", "nodes"]),
        ["y 17 1", "x 43000 2"]
    );
    let pids = drivers.each_mut().map(|driver| driver.ask("pid"));
    assert_eq!(
        columns(&cluster.json("show --filter *0 --by process --node b,c"), &["node", "pid"]),
        [format!("b {}", pids[1]), format!("c {}", pids[2])]
    );
    assert_eq!(sum(&cluster.json("show --last 1s"), "ticks"), 0);

    let node = cluster.json("node c");
    assert_eq!((&node["processes"][0]["pid"].to_string(), &node["processes"][0]["running"]), (&pids[2], &json!(true)));
    assert_eq!([&node["points"][0]["ticks"], &node["points"][0]["cluster"]["ticks"]].map(number), [17, 43_017]);
    assert_matches_raw_data(row(&run(&mut cluster.command("show --node b --json")).json(), "Point0"), data[1].clone());
    for node in cluster.json("nodes")["nodes"].as_array().unwrap() {
        // The hosts share one wall clock, though their monotonic clocks are hours apart.
        assert!(
            node["clock_offset_ns"].as_i64().unwrap().unsigned_abs() <= number(&node["clock_bound_ns"]) + 20_000_000,
            "{node}"
        );
        assert!(
            node["connected"] == true
                && node["version"] == ubdiag_protocol::RELEASE
                && node["labels"]["rack"].is_string()
        );
    }
}

#[test]
fn programs_that_exit_between_collections_are_counted_once_and_leave_no_segment() {
    let host = Host::local("n1");
    let (cluster, _coordinator) = Cluster::found(&host);
    let _agent = cluster.add_agent(&host, "");
    for _ in 0..60 {
        host.drive("", &["record 0 1000 5"]);
    }
    host.drive("", &["churn 8000", "threads 64 10000", "fork 3"]);
    let report = cluster.expect_ticks(300 + 16_000 + 640_000 + 5);
    assert!(points(&report).iter().all(|row| row["program"] == "driver"), "an unnamed program goes by its executable");
    wait_for(0, || host.segments().len());
    assert_eq!(sum(&run(&mut cluster.command("show --node n1 --json")).json(), "ticks"), 656_305);
    assert_eq!(sum(&cluster.json("show --by process"), "ticks"), 656_305);
}

#[test]
fn a_call_is_booked_under_its_own_second_or_the_next() {
    let host = Host::local("n1");
    let (cluster, _coordinator) = Cluster::found(&host);
    let _agent = cluster.add_agent(&host, "");
    let mut driver = host.driver("app");
    cluster.run("mark before").success();
    driver.ask("record 0 5 3");
    cluster.run("mark middle").success();
    assert_eq!(sum(&cluster.json("show --since before"), "ticks"), 3, "a mark returns once its second is sealed");
    driver.ask("record 0 5 40");
    cluster.run("mark after").success();
    driver.ask("record 0 5 500");
    cluster.expect_ticks(543);
    let between = |from: &str, to: &str| sum(&cluster.json(&format!("show --from {from} --to {to}")), "ticks");
    assert_eq!([between("before", "middle"), between("middle", "after"), between("after", "now")], [3, 40, 500]);
    let middle =
        jiff::Timestamp::from_nanosecond(number(&cluster.json("status")["marks"][1]["time_ns"]).into()).unwrap();
    assert_eq!(between(&middle.to_string(), "after"), 40);
    cluster.run("show --since nowhere").fails_with("no mark named");
    cluster.run("show --from after --to before").fails_with("before it begins");
    cluster.run("show --since 2999-01-01T00:00:00Z").fails_with("in the future");
    for (words, note) in [
        ("--since 2001-01-01T00:00:00Z", "history begins"),
        ("--by rak", "no node has the label rak"),
        ("--node zz", "no node matches"),
        ("--filter Point0", "no point matches"),
    ] {
        assert!(cluster.run(&format!("show {words}")).success().contains(&format!("Note: {note}")), "{words}");
    }
    cluster.run("mark 10m").fails_with("begins with a letter");
}

#[test]
fn a_silent_node_is_named_and_its_calls_arrive_when_it_returns() {
    let (one, two) = (Host::local("one"), Host::local("two"));
    let (cluster, _coordinator) = Cluster::found(&one);
    let (_first, second) = (cluster.add_agent(&one, ""), cluster.add_agent(&two, ""));
    let mut driver = two.driver("app");
    driver.ask("record 0 5 10");
    cluster.expect_ticks(10);
    second.signal(Signal::STOP);
    wait_for(json!(["two"]), || cluster.json("show")["coverage"]["missing"].clone());
    let table = cluster.run("show").success();
    assert!(table.contains("Nodes: 1 of 2 reporting\nMissing: two\n") && table.contains("Point0"), "{table}");
    drop(second);
    driver.ask("record 0 5 7");
    wait_until(|| cluster.json("nodes")["nodes"][1]["connected"] == false);
    run(&mut cluster.command("show --node two")).fails_with("not connected");
    run(&mut cluster.command("show --node three")).fails_with("no node is named");
    assert_eq!(cluster.json("node two")["processes"], Value::Null);

    let second = two.agent("");
    let report = cluster.expect_ticks(17);
    assert!(report["coverage"]["missing"] == json!([]) && report["coverage"]["late_ns"]["two"].is_u64(), "{report}");
    let history = cluster.json("history Module0.Point0 --step 1s");
    let steps =
        Vec::from_iter(history["points"][0]["series"].as_array().unwrap().iter().map(|step| step["ticks"].as_u64()));
    assert!(
        steps.iter().flatten().sum::<u64>() == 17
            && steps.contains(&Some(0))
            && steps.iter().filter(|step| step.is_none()).count() >= 3,
        "{steps:?}"
    );
    assert!(cluster.run("history").success().contains("???"));

    driver.ask("record 0 5 100");
    second.terminate().success();
    cluster.expect_ticks(117);
    cluster.run("remove two").success();
    assert_eq!(cluster.json("show")["coverage"]["expected"], 1);
}

#[test]
fn a_new_agent_reports_no_calls_of_unknown_age_and_survives_a_reset_of_dev_shm() {
    let host = Host::started();
    let mut driver = host.driver("app");
    driver.ask("record 0 5 1000");
    let (cluster, _coordinator) = Cluster::found(&host);
    let _agent = cluster.add_agent(&host, "");
    driver.ask("record 0 5 3");
    cluster.expect_ticks(3);
    assert_eq!(sum(&run(&mut cluster.command("show --node here --json")).json(), "ticks"), 1003);
    host.ubdiag("agent --data-dir other --join x").fails_with("not a join token");
    host.ubdiag("agent --data-dir other").fails_with("another agent is running");
    host.ubdiag("agent --data-dir agent").fails_with("in use by another");

    driver.ask("record 0 5 20");
    host.shell(&format!("rm /dev/shm/{}*", host.region)).success();
    wait_until(|| host.shm().join(format!("{}.agent", host.region)).exists());
    sleep_ms(1050);
    driver.ask("record 0 5 100");
    cluster.expect_ticks(123);
}

#[test]
fn loadgen_reports_the_reference_workload_and_retires_its_nodes() {
    let host = Host::local("head");
    let (cluster, _coordinator) = Cluster::found(&host);
    let printed = host.ubdiag(&format!("loadgen --join {} --nodes 50 --duration 4s", cluster.token("agent"))).success();
    let report = cluster.expect_ticks(printed.split(' ').nth(3).unwrap().parse().unwrap());
    assert!(points(&report).len() == 120 && points(&report).iter().all(|row| row["nodes"] == 50));
    assert!(number(&row(&report, "Point0")["p50_ns"]).abs_diff(10_000) < 500);
    assert_eq!(columns(&cluster.json("show --by zone --filter *.Point0"), &["value", "nodes"]), ["a 25", "b 25"]);
    assert_eq!(cluster.json("nodes")["nodes"], json!([]));
}

#[test]
fn the_daemons_measure_themselves_only_when_asked() {
    let host = Host::local("here");
    let (cluster, coordinator) = Cluster::found(&host);
    let _agent = cluster.add_agent(&host, "--measure-self");
    let points =
        || ubdiag_tests::columns(&cluster.json("show --filter Agent.Collect,History.Seal"), &["program", "point"]);
    ubdiag_tests::wait_for(vec!["ubdiag-agent Collect".to_owned()], points);
    drop(coordinator);
    let _coordinator = host.coordinator("--measure-self");
    ubdiag_tests::wait_for(["ubdiag-agent Collect", "ubdiag-coordinator Seal"].map(String::from).to_vec(), points);
}

#[test]
fn a_few_calls_among_thousands_of_points_all_arrive() {
    let host = Host::local("here");
    let (cluster, _coordinator) = Cluster::found(&host);
    let (mut agent, mut driver) = (cluster.add_agent(&host, ""), host.driver("app"));
    driver.ask("many 1000 3");
    for round in 0..4 {
        cluster.expect_ticks(3000 + round * 600);
        driver.ask("many 100 6");
        if round == 2 {
            drop(agent);
            agent = host.agent("");
        }
    }
    let report = cluster.expect_ticks(5400);
    assert_eq!(ubdiag_tests::sum(&report, "total_ns"), 1000 * (3000 + 3 * 997) + 400 * (6000 + 15 * 997));
}
