//! Requests, peers and clocks, on test hosts whose clocks are hours apart.

use std::time::Duration;

use serde_json::Value;
use ubdiag_tests::relay::Relay;
use ubdiag_tests::{Cluster, Host, Network, columns, needs_root, number, rpc, sleep_ms, sum, wait_for, wait_until};

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// Waits until the request has been captured `count` times.
fn traces(cluster: &Cluster, id: u64, count: usize) -> Vec<Value> {
    wait_for(count, || cluster.traces(id).len());
    cluster.traces(id)
}

/// Each stage as "parent's point/node/point".
fn outline(trace: &Value) -> Vec<String> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let line = |stage: &Value| {
        let parent = stage["parent"].as_u64().map(|parent| text(&trace["stages"][parent as usize]["point"]));
        [parent.unwrap_or_default(), text(&stage["node"]), text(&stage["point"])].join("/")
    };
    list(&trace["stages"]).iter().map(line).collect()
}

#[test]
fn tail_blames_the_stage_that_slow_requests_wait_for_and_not_its_equal_beside_it() {
    needs_root!();
    let network = Network::new();
    let [head, client, waited, beside] = ["head", "client", "waited", "beside"].map(|name| network.host(name));
    let (cluster, _coordinator) = Cluster::found(&head);
    let _agents = [&client, &waited, &beside].map(|host| cluster.add_agent(host, ""));
    let (_servers, mut caller) = ([waited.rpc(&[]), beside.rpc(&[])], client.rpc(&[&waited, &beside]));
    let slowest = rpc::slowest(&caller.ask("run 10 2000 1 500"));
    cluster.expect_ticks(20_000 * 7);
    let mut tail = Value::Null;
    wait_until(|| (tail = cluster.json("tail Client.Get --last 5m"), tail["requests"] == tail["slow_calls"]).1);

    let (rows, slow) = (list(&tail["stages"]), &slowest[..number(&tail["slow_calls"]) as usize]);
    let true_ns = slow.iter().map(|served| served.work_ns).sum::<u64>() / slow.len() as u64;
    assert_eq!([&rows[0]["node"], &rows[0]["point"]], ["waited", "Work"], "{tail}");
    assert!(number(&rows[0]["tail_ns"]).abs_diff(true_ns) < true_ns / 10, "{true_ns} in {tail}");
    let beside_ns: u64 = rows.iter().filter(|row| row["node"] == "beside").map(|row| number(&row["tail_ns"])).sum();
    assert!(beside_ns < true_ns / 4, "{tail}");
    let true_total_ns = slow.iter().map(|served| served.total_ns).sum::<u64>() / slow.len() as u64;
    assert!(rows.iter().map(|row| number(&row["tail_ns"])).sum::<u64>().abs_diff(true_total_ns) < true_total_ns / 100);
    assert!(slowest[..20].iter().all(|served| cluster.has_whole(served.id, 7)));

    let example = tail["examples"][0].as_str().unwrap();
    let printed = cluster.run(&format!("trace {example} -o request.json")).success();
    assert!(printed.contains("Client.Call -> waited") && printed.contains("(network and queueing)"), "{printed}");
    let exported: Value = serde_json::from_slice(&std::fs::read(head.path("request.json")).unwrap()).unwrap();
    assert_eq!(list(&exported["traceEvents"]).iter().filter(|event| event["ph"] == "X").count(), 7);

    let links = cluster.json("links --last 5m");
    assert_eq!(columns(&links, &["node", "peer", "ticks"]), ["client beside 20000", "client waited 20000"]);
    assert_eq!(columns(&cluster.json("show --last 5m --filter Client.Call"), &["ticks"]), ["40000"]);
    caller.ask("peers 3000");
    cluster.expect_ticks(20_000 * 7 + 3000);
    let by_peer = cluster.json("show --last 5m --by peer --filter Client.Call");
    let peers = columns(&by_peer, &["peer"]);
    assert!(sum(&by_peer, "ticks") == 43_000 && peers.len() <= 1025 && peers.contains(&"(other)".into()));
}

#[test]
fn an_id_used_twice_gives_two_traces_and_what_may_be_missing_is_marked() {
    needs_root!();
    let network = Network::new();
    let [head, first, second, server] = ["head", "first", "second", "server"].map(|name| network.host(name));
    let (cluster, _coordinator) = Cluster::found(&head);
    let [_first_agent, _second_agent, server_agent] =
        [&first, &second, &server].map(|host| cluster.add_agent(host, ""));
    let (_server, mut callers) = (server.rpc(&[]), [first.rpc(&[&server]), second.rpc(&[&server])]);
    for id in ["77", "0x4D", "4d", "0123456789abcdef000000000000004d"] {
        cluster.run(&format!("trace {id}")).fails_with("0x4d was never captured");
    }
    for caller in &mut callers {
        sleep_ms(1500);
        caller.ask("fail 77 5000000");
    }
    for (trace, node) in traces(&cluster, 77, 2).iter().zip(["first", "second"]) {
        let expected =
            [&format!("/{node}/Get"), &format!("Get/{node}/Call"), "Call/server/Handle", "Handle/server/Work"];
        assert_eq!(outline(trace), expected);
        assert_eq!((list(&trace["reasons"]), &trace["stages"][0]["outcome"]), (&[][..], &"bad".into()));
    }

    callers[0].ask("flood 100");
    assert!(traces(&cluster, 100, 1)[0]["reasons"].to_string().contains("first no longer had all stages"));
    drop(server_agent);
    callers[1].ask("fail 78 5000000");
    let trace = &traces(&cluster, 78, 1)[0];
    assert_eq!(outline(trace), ["/second/Get", "Get/second/Call"]);
    assert!(cluster.run("trace 78").success().contains("server did not answer"), "{trace}");
}

#[test]
fn the_true_offset_is_within_the_bound_on_a_lopsided_link_and_after_a_step() {
    needs_root!();
    let network = Network::new();
    let [head, client, server] = ["head", "client", "server"].map(|name| network.host(name));
    let front = format!("{}:7500", head.address);
    let _relay = Relay::new(&head, &front, &head.coordinator_address(), [1, 9].map(Duration::from_millis));
    let _coordinator = head.coordinator(&format!("--advertise {front}"));
    let cluster = Cluster { host: &head, file: head.path("coordinator/admin.toml") };
    server.set_wall_clock(3 * 3600);
    let _agents = [
        cluster.add_agent(&client, ""),
        server.with_wall_clock(server.agent_command(&format!("--join {}", cluster.token("agent")))),
    ];
    for true_seconds in [3 * 3600, -5 * 3600] {
        server.set_wall_clock(true_seconds);
        let mut error_and_bound = (u64::MAX, 0);
        wait_until(|| {
            let node = &cluster.json("nodes --node server")["nodes"][0];
            let offset_ns = node["clock_offset_ns"].as_i64().unwrap_or(0);
            error_and_bound = (
                offset_ns.abs_diff(i64::from(true_seconds) * 1_000_000_000),
                node["clock_bound_ns"].as_u64().unwrap_or(0),
            );
            error_and_bound.0 < 1_000_000_000
        });
        assert!(error_and_bound.0 <= error_and_bound.1 && error_and_bound.1 >= 5_000_000, "{error_and_bound:?}");
    }

    let (_server, mut caller) = (server.rpc(&[]), client.rpc(&[&server]));
    let true_work_ns: u64 = caller.ask("fail 5 30000000").parse().unwrap();
    let trace = &traces(&cluster, 5, 1)[0];
    assert_eq!(outline(trace), ["/client/Get", "Get/client/Call", "Call/server/Handle", "Handle/server/Work"]);
    let [call, work] = [1, 3]
        .map(|place| ["start_ns", "duration_ns", "clock_bound_ns"].map(|key| number(&trace["stages"][place][key])));
    assert!(work[1].abs_diff(true_work_ns) < true_work_ns / 100, "{true_work_ns} in {trace}");
    assert!(work[0].abs_diff(call[0]) <= call[1] - work[1] + call[2] + work[2], "{trace}");
}

#[test]
fn without_ids_tail_points_to_correlate_which_finds_the_cause() {
    let [head, front, back] = ["head", "front", "back"].map(Host::local);
    let (cluster, _coordinator) = Cluster::found(&head);
    let _agents = [&front, &back].map(|host| cluster.add_agent(host, ""));
    let (mut drivers, mut random) = ([front.driver("front"), back.driver("back")], fastrand::Rng::with_seed(1));
    let mut levels = std::collections::HashMap::new();
    while levels.len() < 30 {
        let second = ubdiag_protocol::clock::wall_ns() / 1_000_000_000;
        let level = *levels.entry(second).or_insert_with(|| random.u64(10_000..50_000));
        for (node, point) in (0..2).flat_map(|node| (0..10).map(move |point| (node, point))) {
            let caused = if [(0, 0), (1, 7)].contains(&(node, point)) { level } else { 0 };
            drivers[node].ask(&format!("record {point} {}", caused + random.u64(5000..9000)));
        }
        sleep_ms(100);
    }
    let first = &cluster.json("correlate Module0.Point0 --program front --last 28s")["related"][0];
    assert_eq!(
        [&first["node"], &first["point"], &first["lag_ns"]],
        [&Value::from("back"), &"Point7".into(), &0.into()]
    );
    assert!(cluster.run("tail Module0.Point0 --program front").success().contains("cluster correlate"));
    cluster.run("correlate Module0.Point0").fails_with("--program");
    for command in ["tail", "correlate"] {
        cluster.run(&format!("{command} Module0.Point0 --program front --node back")).fails_with("the chosen nodes");
    }
    cluster.run("tail No.Such").fails_with("No.Such");
}

#[test]
fn a_future_keeps_its_request_and_tail_says_when_a_restart_has_lost_it() {
    let host = Host::local("here");
    let (cluster, coordinator) = Cluster::found(&host);
    let _agent = cluster.add_agent(&host, "");
    ubdiag_tests::process::run(&mut host.command(env!("CARGO_BIN_EXE_rust_driver"))).success();
    for failed in (1..=100).step_by(10) {
        let points =
            Vec::from_iter(list(&traces(&cluster, failed, 1)[0]["stages"]).iter().map(|stage| stage["point"].clone()));
        assert_eq!(points, ["Wait", "Reply"]);
    }

    sleep_ms(4000);
    coordinator.terminate().success();
    let _restarted = host.coordinator("");
    wait_until(|| cluster.run("tail Async.Wait").stdout.contains("no requests are held from the first"));
}

#[test]
fn the_rings_of_many_busy_threads_are_bounded() {
    let host = Host::started();
    host.drive("busy", &["requests 64 50000"]);
    assert!(host.shm_bytes() < 20 << 20, "{}", host.shm_bytes());
    assert_eq!(sum(&host.show(""), "ticks"), 64 * 50_000);
}
