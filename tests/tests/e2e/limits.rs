//! Past each stated limit there is a refusal that names it, from processes whose memory is capped. The limits that
//! count what they drop, in place of refusing, are tested with their collectors.

use std::process::Command;

use ubdiag_coordinator::query;
use ubdiag_protocol::batch::Row;
use ubdiag_protocol::report::{GroupBy, PointsQuery, Scope};
use ubdiag_protocol::summary::Stats;
use ubdiag_tests::process::run;
use ubdiag_tests::simulation::{Simulation, series};
use ubdiag_tests::{Cluster, Host, Process, http, wait_until};

fn capped(host: &Host, words: &str) -> Command {
    let mut command = host.command("prlimit");
    command.args(["--data=268435456", &host.installed("ubdiag")]).args(words.split_whitespace());
    command.env("UBDIAG_CLUSTER", host.path("coordinator/admin.toml"));
    command
}

#[test]
fn input_past_a_limit_is_refused_by_name() {
    let host = Host::local("here");
    let mut coordinator = Process::spawn(&mut capped(&host, "coordinator --data-dir coordinator --listen 127.0.0.1:0"));
    let cluster = Cluster { host: &host, file: host.path("coordinator/admin.toml") };
    wait_until(|| cluster.file.exists());
    let token = cluster.token("agent");
    let (_agent, mut driver) = (cluster.add_agent(&host, ""), host.driver("app"));
    driver.ask("many 3900");
    cluster.expect_ticks(3900);
    (0..64).for_each(|rule| drop(cluster.run(&format!("collect add --program p{rule}")).success()));
    wait_until(|| ubdiag_tests::number(&cluster.json("show --filter none")["window"]["duration_ns"]) > 6_000_000_000);
    host.shell("truncate -s 4G huge").success();

    let (long, agent) =
        (|bytes| "x".repeat(bytes), format!("agent --data-dir other --shm-path {}_other --join {token}", host.region));
    let labels = String::from_iter((0..33).map(|key| format!(" --label k{key}=v")));
    let refusals = [
        (format!("{agent} {labels}"), "at most 32 labels"),
        (format!("{agent} --label {}=v", long(64)), "a key has 1 to 63 bytes"),
        (format!("{agent} --name {}", long(129)), "up to 128 bytes"),
        (format!("cluster mark {}", long(129)), "up to 128 bytes"),
        (format!("cluster collect add --program {}", long(257)), "256 bytes"),
        ("cluster collect add --program one-more".into(), "64"),
        (format!("cluster show --filter {}", long(70_000)), "over the limit of 65536"),
        ("cluster history --step 1s --json --histograms".into(), "at most 2000 steps and 20000 values"),
        ("cluster show --last 11years".into(), "at most 10 years"),
        ("profile --pid 1 -F 25001".into(), "from 1 to 25000"),
        ("loadgen --nodes 20001".into(), "1..=20000"),
        ("coordinator --data-dir other --metrics :1 --metrics-series 20001".into(), "1..=20000"),
        ("coordinator --config huge".into(), "larger than"),
        ("coordinator --config /dev/zero".into(), "larger than"),
        ("cluster status --cluster huge".into(), "larger than"),
        ("cluster status --cluster /dev/zero".into(), "larger than"),
    ];
    let unmet = refusals.iter().map(|(words, cause)| (cause, run(&mut capped(&host, words))));
    let unmet =
        Vec::from_iter(unmet.filter(|(cause, outcome)| outcome.code != Some(1) || !outcome.stderr.contains(**cause)));
    assert!(unmet.is_empty(), "{unmet:#?}");

    let server = Process::spawn(&mut capped(&host, "cluster ui"));
    let address = server.line();
    assert!(http::send("POST", &format!("{address}api?topic=profile&seconds=61"), &[], "").1.contains("at most 60 s"));
    assert_eq!(http::send("GET", &address, &[("cookie", &long(20_000))], "").0, 431);
    host.shell("ln -sf huge ubdiag.conf").success();
    let outcome = run(&mut capped(&host, "status"));
    assert!(outcome.stderr.contains("larger than"), "{outcome:?}");
    assert!(coordinator.is_running());
}

#[test]
fn a_report_of_more_than_500_000_rows_is_refused() {
    let (mut cluster, row) = (Simulation::new(130, |_| Default::default()), Row::new(0, &Stats::of([5])));
    let points = Vec::from_iter((0..4000).map(|point| series(&point.to_string(), "")));
    cluster.advance(1, |_, report| points.iter().for_each(|point| report(point, &row)));
    let by_node = PointsQuery { scope: Scope::last(10), selection: Default::default(), by: GroupBy::Node };
    let refusal = query::points(&cluster.view(), &cluster.context, &by_node).err().unwrap();
    assert!(refusal.to_string().contains("more than 500000 rows"));
}
