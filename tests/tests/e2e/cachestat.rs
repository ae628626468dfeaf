//! Cachestat. Where there is no PMU the levels must say so, and where there is one they must tell the demos apart.

use serde_json::Value;
use ubdiag_tests::process::run;
use ubdiag_tests::{Host, Process, busy, list, needs_root, number, stage, wait_until};

use crate::memory_cluster::on_three_nodes;
use crate::memory_reports::{cells, only_csv};

#[test]
fn counters_agree_with_perf_stat_over_threads_that_start_later_and_live_a_millisecond() {
    needs_root!();
    let host = Host::local("here");
    let mut program = busy::start(&host);
    let ours = host.observe("cachestat", &program);
    let of_main = host.observe(&format!("cachestat --tid {}", program.pid()), &program);
    // perf starts its command once it is counting.
    let events = "task-clock,page-faults,context-switches,instructions";
    let mut theirs = Process::spawn(host.command("perf").args([
        "stat",
        "-x,",
        "-e",
        events,
        "-p",
        &program.pid().to_string(),
        "--",
        "cat",
    ]));
    theirs.ask("counting");
    for command in ["brief 500", "nap 20"] {
        program.ask(command);
    }
    let (theirs, ours, of_main) = (theirs.finish().stderr, ours.terminate().json(), of_main.terminate().json());
    let values = Vec::from_iter(theirs.lines().map(|line| line.split(',').next().unwrap().parse::<f64>().ok()));
    let own = [
        &ours["software"]["task_clock_ns"],
        &ours["software"]["page_faults"],
        &ours["software"]["context_switches"],
        &ours["instructions"],
    ];
    for ((own, theirs), unit) in own.into_iter().zip(values).zip([1e6, 1.0, 1.0, 1.0]) {
        let difference = own.as_f64().zip(theirs).map(|(own, theirs)| (own / unit / theirs - 1.0).abs());
        assert!(
            difference.map_or(own.is_null() && theirs.is_none(), |difference| difference < 0.02),
            "{own} and {theirs:?}"
        );
    }
    assert!(
        number(own[0]) > 500_000_000 && number(own[1]) >= 5000 && number(&of_main["software"]["page_faults"]) < 100
    );
}

fn count_demo(host: &Host, mode: &str, words: &str) -> ubdiag_tests::Outcome {
    let mut demo = Process::spawn(
        host.command(&stage::example("cachestat_demo"))
            .args(["--mode", mode, "--n", "3072", "--repeat", "3", "--wait"]),
    );
    demo.line();
    let observer = Process::attached(&mut host.ubdiag_command(&format!("cachestat --pid {} {words}", demo.pid())));
    demo.ask("");
    demo.finish().success();
    observer.finish()
}

#[test]
fn each_level_has_its_figures_or_says_why_not() {
    let host = Host::local("here");
    let [rows, columns, shared] = ["row-major", "col-major", "false-sharing"]
        .map(|mode| count_demo(&host, mode, "--json --duration 1h --cache-levels dTLB,L1-dcache,cache-misses").json());
    assert_eq!(
        Vec::from_iter(list(&rows, "levels").iter().map(|level| &level["level"])),
        ["L1-dcache", "dTLB", "cache"]
    );
    assert!(number(&shared["software"]["task_clock_ns"]) > 10_000_000 && number(&rows["software"]["page_faults"]) > 0);
    let first = |report: &Value, key: &str| report["levels"][0][key].clone();
    if first(&rows, "unavailable").is_null() {
        assert!(
            first(&columns, "mpki").as_f64() > first(&rows, "mpki").as_f64().map(|mpki| 4.0 * mpki)
                && columns["ipc"].as_f64() < rows["ipc"].as_f64()
        );
    } else {
        assert!(
            first(&rows, "unavailable").as_str().unwrap().contains("PMU")
                && ["miss_rate", "mpki"].iter().all(|key| first(&rows, key).is_null())
        );
    }

    let text = count_demo(&host, "row-major", "--csv --delta --interval 20 --top 3").success();
    assert_eq!(
        text.lines().next().unwrap(),
        " #     Level       References          Misses              MissRate(%)   HitRate(%)    MPKI        LoadDens"
    );
    let lines = cells(&text);
    assert_eq!([2, 3, 4].map(|row| lines[row][1]), ["L1-dcache", "L1-icache", "LLC"]);
    assert_eq!((&lines[6][..], lines[8][0], lines[9][0]), (&["IPC", "Eff.Freq(GHz)", "GIPS"][..], "Delta", "Avg"));
    assert!(lines[11][0].starts_with("Counters: 8/") && lines[11][0].contains(" (events/PMU)"));
    assert!(
        lines[2][2] != "unavailable"
            || lines[2][3..] == ["unavailable", "N/A", "N/A", "N/A", "N/A"]
            || lines[2][4..6] == ["N/A"; 2]
    );
    let csv = only_csv(&host, "ubdiag_cachestat_");
    assert!(csv[1] == lines[2] && csv[4] == ["", "IPC", "Eff.Freq(GHz)", "GIPS"]);
    assert!(csv[7][1] == "CpuTime(ns)" && csv[8][1].parse::<u64>().is_ok());
    host.ubdiag("cachestat --pid 1 --cache-levels L2").fails_with("choose from L1-dcache");
    host.ubdiag("memstat --all").fails_with("observes whole processes");
}

#[test]
fn the_agents_stream_counters_and_waits_and_a_job_counts_on_every_node() {
    needs_root!();
    on_three_nodes(|cluster, nodes, _| {
        let mut programs = nodes.each_ref().map(busy::start);
        programs.iter_mut().for_each(|program| drop(program.ask("split 1")));
        let _group = ubdiag_tests::cgroup::Group::with_cpu_quota(&programs[1], 0.1);
        programs[1].ask("extra 2");
        let mut report = Value::Null;
        wait_until(|| {
            report = cluster.json("cachestat --by node");
            list(&report, "rows").len() == 3
                && report["rows"][0]["software"]["throttled_ns"].as_u64() > Some(500_000_000)
        });
        let [busy, idle] = [0, 2].map(|row| &report["rows"][row]);
        assert!(busy["node"] == "b" && number(&busy["software"]["runnable_ns"]) > 100_000_000, "{report}");
        assert_eq!(
            [&idle["software"]["throttled_ns"], &idle["levels"][0]["level"]],
            [&Value::from(0), &"cache".into()]
        );
        wait_until(|| cluster.json("node b")["watched"][0]["counters"]["software"]["task_clock_ns"].as_u64() > Some(0));

        let observer =
            Process::attached(&mut cluster.command("cluster cachestat --program busy --node a,c --duration 1h --json"));
        [0, 2].into_iter().for_each(|node| drop(programs[node].ask("brief 100")));
        let report = observer.terminate().json();
        assert!(
            report["rows"][0]["processes"] == 2 && (2000..2400).contains(&number(&report["software"]["page_faults"])),
            "{report}"
        );
        assert!(
            number(
                &run(&mut cluster.command("cachestat --node a --all --duration 200ms --json")).json()["software"]["context_switches"]
            ) > 0
        );
        assert!(cluster.run("mempoint --last 1m").success().contains("the window is not used"));
    });
}
