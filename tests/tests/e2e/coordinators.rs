//! Several coordinators: joining, failing, leaving and being rebuilt.

use rustix::process::Signal;
use serde_json::{Value, json};
use ubdiag_tests::process::run;
use ubdiag_tests::{Cluster, Host, Network, Process, needs_root, number, sum, wait_for, wait_until};

use crate::access::{age_certificate, issued};

/// The calls and the nanoseconds that a driver's load has made.
pub fn unload(driver: &mut Process) -> (u64, u64) {
    let answer = driver.ask("unload");
    answer.split_once(' ').map(|(calls, total)| (calls.parse().unwrap(), total.parse().unwrap())).unwrap()
}

#[track_caller]
pub fn expect_totals(cluster: &Cluster, (calls, total_ns): (u64, u64)) -> Value {
    let report = cluster.expect_ticks(calls);
    assert_eq!(sum(&report, "total_ns"), total_ns);
    report
}

fn addresses(cluster: &Cluster, reachable: bool) -> Vec<String> {
    let status = cluster.json("status");
    let rows = status["coordinators"].as_array().unwrap().iter().filter(|row| row["reachable"] == reachable);
    rows.map(|row| row["address"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn queries_outlive_the_leader_and_then_the_quorum() {
    needs_root!();
    let network = Network::new();
    let (hosts, node) = (["c1", "c2", "c3"].map(|name| network.host(name)), network.host("n1"));
    let (cluster, first) = Cluster::found(&hosts[0]);
    let cluster = cluster.moved_to(&node);
    // Enrolled before the others exist, so it has to learn of them.
    let (_agent, mut driver) = (cluster.add_agent(&node, ""), node.driver("app"));
    driver.ask("load 100");
    let mut running = [Some(first), Some(cluster.add_coordinator(&hosts[1])), Some(cluster.add_coordinator(&hosts[2]))];
    wait_until(|| {
        cluster.json("status")["coordinators"].as_array().unwrap().iter().all(|row| row["connected_nodes"] == 1)
    });
    let place_of = |address: String| hosts.iter().position(|host| host.coordinator_address() == address).unwrap();

    let old_leader = cluster.leader();
    running[place_of(old_leader.clone())] = None;
    hosts[place_of(old_leader.clone())].partition();
    assert!(sum(&cluster.json("show"), "ticks") > 0, "the very next query is answered");
    assert_ne!(cluster.leader(), old_leader);
    assert_eq!(addresses(&cluster, false), [old_leader.as_str()]);
    let token = cluster.token("agent");

    running[place_of(cluster.leader())] = None;
    wait_for(Value::Null, || cluster.json("status")["leader"].clone());
    for words in ["token --role agent", "mark x", "revoke n1"] {
        cluster.run(words).fails_with("no quorum");
    }
    let newcomer = Process::spawn(
        &mut hosts[running.iter().position(Option::is_some).unwrap()].agent_command(&format!("--join {token}")),
    );
    newcomer.wait_for_log("no quorum");
    let totals = unload(&mut driver);
    assert_eq!(expect_totals(&cluster, totals)["coverage"]["gap_ns"], json!({}));

    hosts[place_of(old_leader)].heal();
    let _running: Vec<_> = running
        .into_iter()
        .zip(&hosts)
        .map(|(process, host)| process.unwrap_or_else(|| host.coordinator("")))
        .collect();
    newcomer.wait_for_log("connected to");
    hosts.iter().for_each(|host| drop(expect_totals(&cluster.through(host), totals)));
    assert_eq!(
        (&cluster.json("status")["marks"], &cluster.json("nodes")["nodes"][1]["revoked"]),
        (&json!([]), &json!(false)),
        "what failed stays undone"
    );
}

#[test]
fn the_first_coordinator_can_be_destroyed_for_good_and_rebuilt() {
    let [c1, c2, c3, n1, n2] = ["c1", "c2", "c3", "n1", "n2"].map(Host::local);
    let (cluster, first) = Cluster::found(&c1);
    let cluster = cluster.moved_to(&n1);
    let agent = cluster.add_agent(&n1, "");
    n1.drive("app", &["record 0 5 10"]);
    cluster.expect_ticks(10);
    // With its spool gone, only a copy from a peer can bring these calls to the others.
    agent.terminate().success();
    n1.shell("rm -r agent/spool").success();
    let agent = n1.agent("");
    let _others = [cluster.add_coordinator(&c2), cluster.add_coordinator(&c3)];
    wait_for(3, || agent.log().matches("connected to").count());
    agent.terminate().success();
    let identity = n1.path("agent/identity.toml");
    let old = age_certificate(&c1, &identity, 30 * 86_400);
    drop(first);
    c1.shell("rm -r coordinator").success();

    let _agents = [n1.agent(""), cluster.add_agent(&n2, "")];
    wait_until(|| issued(&identity) > old);
    n2.drive("app", &["record 0 5 7"]);
    cluster.expect_ticks(17);
    run(&mut c1.coordinator_command(&format!("--join {}", cluster.token("coordinator")))).fails_with("cluster remove");
    cluster.run(&format!("remove {}", c2.coordinator_address())).fails_with("too few coordinators would be running");
    cluster.run(&format!("remove {}", c1.coordinator_address())).success();
    assert_eq!(addresses(&cluster, false), [""; 0]);
    let _rebuilt = cluster.add_coordinator(&c1);
    n1.drive("app", &["record 0 5 100"]);
    assert_eq!(cluster.through(&c1).expect_ticks(117)["coverage"]["reporting"], 2);
}

#[test]
fn five_coordinators_catch_up_by_snapshot_and_any_can_be_removed() {
    let hosts = ["c1", "c2", "c3", "c4", "c5"].map(Host::local);
    let (cluster, first) = Cluster::found(&hosts[0]);
    let mut running = vec![first, cluster.add_coordinator(&hosts[1]), cluster.add_coordinator(&hosts[2])];
    // Away while the log is compacted and two more join.
    running.pop();
    hosts[0].ubdiag(&format!("loadgen --join {} --nodes 650 --duration 1ms", cluster.token("agent"))).success();
    let mut later = vec![cluster.add_coordinator(&hosts[3]), cluster.add_coordinator(&hosts[4])];
    running.push(hosts[2].coordinator(""));
    running.append(&mut later);
    cluster.run("mark here").success();
    for host in &hosts {
        wait_until(|| cluster.through(host).json("status")["marks"][0]["name"] == "here");
    }
    let mut remaining: Vec<_> = hosts.iter().map(Host::coordinator_address).zip(running).collect();
    while remaining.len() > 1 {
        let leader = cluster.leader();
        let (_, removed) = remaining.remove(remaining.iter().position(|(address, _)| *address == leader).unwrap());
        cluster.run(&format!("remove {leader}")).success();
        removed.finish().fails_with("has been removed");
        wait_for(remaining.len(), || addresses(&cluster, true).len());
    }
    cluster.run(&format!("remove {}", remaining[0].0)).fails_with("the last coordinator");
    cluster.token("agent");
}

#[test]
fn a_stalled_coordinator_holds_up_nobody_and_catches_up() {
    let [c1, c2, c3, node] = ["c1", "c2", "c3", "n1"].map(Host::local);
    let (cluster, first) = Cluster::found(&c1);
    let _others = [cluster.add_coordinator(&c2), cluster.add_coordinator(&c3)];
    let (_agent, mut driver) = (cluster.add_agent(&node, ""), node.driver("app"));
    first.signal(Signal::STOP);
    // More each second than QUIC's windows hold.
    for round in 1..=4 {
        driver.ask("many 3900 300");
        cluster.expect_ticks(round * 3900 * 300);
    }
    first.signal(Signal::CONT);
    cluster.through(&c1).expect_ticks(4 * 3900 * 300);
}

#[test]
fn a_backup_restores_the_cluster_on_another_address() {
    let [c1, c2, spare, node] = ["c1", "c2", "spare", "n1"].map(Host::local);
    let (cluster, first) = Cluster::found(&c1);
    let (cluster, second) = (cluster.moved_to(&node), cluster.add_coordinator(&c2));
    let agent = cluster.add_agent(&node, "");
    node.drive("app", &["record 0 5 10"]);
    cluster.run("mark kept").success();
    cluster.through(&c2).expect_ticks(10);
    second.terminate().success();
    let (address, backup) = (spare.coordinator_address(), c2.path("coordinator"));
    spare.shell(&format!("cp -a {} coordinator", backup.display())).success();
    spare
        .ubdiag(&format!("coordinator --data-dir coordinator --listen {address} --recover"))
        .fails_with("is running; stop all of them");
    drop(first);
    node.drive("app", &["record 0 5 7"]);

    let restore = format!("coordinator --data-dir coordinator --listen {address}");
    let refused = spare.ubdiag(&format!("{restore} --advertise {address}"));
    refused.fails_with("the cluster knows this coordinator as");
    spare.ubdiag(&format!("{restore} --recover")).success();
    let restored = Process::spawn(&mut spare.ubdiag_command(&format!("{restore} --new-admin")));
    restored.wait_for_log("coordinator is listening");
    let cluster = Cluster { host: &spare, file: spare.path("coordinator/admin.toml") };
    assert_eq!((cluster.leader(), number(&cluster.expect_ticks(10)["coverage"]["expected"])), (address, 1));
    agent.terminate().success();
    let _agent = cluster.add_agent(&node, "");
    cluster.expect_ticks(17);
    restored.terminate().success();
    let _restarted = spare.coordinator("");
    assert_eq!(sum(&cluster.json("show --since kept"), "ticks"), 7);
}
