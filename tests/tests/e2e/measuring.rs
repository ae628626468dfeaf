//! What is recorded on one host, against programs that know the answer.

use serde_json::{Value, json};
use ubdiag_tests::{Host, columns, number, points, row, sleep_ms, sum};

#[track_caller]
pub fn assert_matches_raw_data(row: &Value, mut durations: Vec<u64>) {
    durations.sort();
    let (count, total) = (durations.len(), durations.iter().sum::<u64>());
    assert_eq!(
        [&row["ticks"], &row["total_ns"], &row["avg_ns"]].map(number),
        [count as u64, total, total / count as u64]
    );
    let shares = [
        ("min_ns", 0),
        ("p50_ns", 5000),
        ("p90_ns", 9000),
        ("p99_ns", 9900),
        ("p999_ns", 9990),
        ("p9999_ns", 9999),
        ("max_ns", 10_000),
    ];
    for (key, per_10_000) in shares {
        let expected = durations[(count * per_10_000).div_ceil(10_000).max(1) - 1];
        assert!(number(&row[key]).abs_diff(expected) <= expected / 100, "{key} should be near {expected} in {row}");
    }
}

/// From 50 ns to 2 hours, evenly on a logarithmic scale, with both ends.
pub fn wide_durations(count: usize, seed: u64) -> Vec<u64> {
    let mut random = fastrand::Rng::with_seed(seed);
    (2..count).map(|_| (50.0 * 144e9_f64.powf(random.f64())) as u64).chain([50, 7_200_000_000_000]).collect()
}

pub fn each(point: u32, durations: &[u64]) -> String {
    durations.iter().fold(format!("each {point}"), |line, ns| line + &format!(" {ns}"))
}

#[test]
fn figures_match_the_raw_data_at_any_count() {
    let host = Host::started();
    let data = [vec![1234], wide_durations(7, 1), wide_durations(30_000, 2)];
    host.drive("app", &[&each(0, &data[0]), &each(1, &data[1]), &each(2, &data[2])]);
    let report = host.show("");
    points(&report).iter().zip(data).for_each(|(row, durations)| assert_matches_raw_data(row, durations));
    assert_eq!(
        [&row(&report, "Point2")["min_ns"], &row(&report, "Point2")["max_ns"]].map(number),
        [50, 7_200_000_000_000]
    );
}

#[test]
fn totals_pass_64_bits_and_counts_pass_32() {
    let host = Host::started();
    host.drive("app", &["record 0 9000000000000000000 5"]);
    assert!(host.ubdiag("show --json").success().contains("\"total_ns\":45000000000000000000,"));
    if ubdiag_tests::is_soak() {
        host.drive("app", &["record 1 7 429496740"; 10]);
        assert_eq!(row(&host.show(""), "Point1")["good"], 4_294_967_400_u64);
    }
}

#[test]
fn a_five_second_sleep_reads_five_seconds_on_either_clock() {
    let hosts = ["auto", "monotonic"].map(|clock| {
        let host = Host::local(clock);
        std::fs::write(host.path("ubdiag.conf"), format!("data_dir = history\nclock = {clock}")).unwrap();
        host.ubdiag("start").success();
        let mut driver = host.driver("app");
        driver.send("sleep 0 5000");
        (driver, host)
    });
    for (driver, host) in &hosts {
        let (around_ns, ns): (u64, _) =
            (driver.line().parse().unwrap(), number(&row(&host.show(""), "Point0")["max_ns"]));
        assert!((4_999_000_000..=around_ns + 1_000_000).contains(&ns), "{ns} on {}", host.name);
    }
}

#[test]
fn each_sequence_of_calls_counts_as_documented() {
    let host = Host::started();
    let cases = [
        ("SE", "1 0 0"),
        ("SB", "0 1 0"),
        ("S", "0 0 1"),
        ("SESE", "2 0 0"),
        ("SSE", "1 0 1"),
        ("SEE", "1 0 0"),
        ("ESE", "1 0 0"),
        ("A", "0 0 1"),
        ("SA", "0 0 1"),
        ("SAAE", "0 0 1"),
        ("SASE", "1 0 1"),
        ("SDSB", "0 1 1"),
    ];
    let mut driver = host.driver("app");
    for (steps, expected) in cases {
        for global in [0, 1] {
            host.ubdiag("clear").success();
            driver.ask(&format!("sequence 0 {steps} 1 {global}"));
            driver.ask("sequence 1 DED");
            assert_eq!(columns(&host.show(""), &["good", "bad", "not"]), [expected], "{steps}");
            assert_eq!(points(&host.show("--detail")).is_empty(), global == 1, "global points have no core");
        }
    }
}

#[test]
fn next_ends_one_stage_and_starts_another() {
    let host = Host::started();
    host.drive("app", &["sequence 0 SWNWWB", "sequence 2 NE"]);
    let report = host.show("");
    assert_eq!(columns(&report, &["point", "good", "bad", "not"]), ["Point0 1 0 0", "Point1 0 1 0", "Point3 1 0 0"]);
    assert!(
        number(&row(&report, "Point0")["min_ns"]) >= 999_000 && number(&row(&report, "Point1")["min_ns"]) >= 1_999_000
    );
}

#[test]
fn abandoned_calls_and_a_clock_that_jumps_back_lower_no_time() {
    let host = Host::started();
    host.drive("app", &["record 0 1000 2", "sequence 0 SA", "backwards", "record 0 1000", "sequence 1 SA"]);
    assert_eq!(
        columns(&host.show(""), &["ticks", "not", "avg_ns", "min_ns", "max_ns"]),
        ["5 2 1000 1000 1000", "1 1 null null null"]
    );
}

#[test]
fn sixty_four_threads_lose_no_call_and_readers_never_go_backwards() {
    let host = Host::started();
    let mut driver = host.driver("app");
    let (mut seen, rounds) = (0, if ubdiag_tests::is_soak() { 100 } else { 5 });
    for round in 1..=rounds {
        driver.send("threads 64 200000");
        for view in ["", "--detail", "", ""] {
            let report = host.show(view);
            let ticks = sum(&report, "ticks");
            assert!(ticks <= round * 12_800_000 && report["notes"] == json!([]), "{report}");
            if view.is_empty() {
                assert!(ticks >= std::mem::replace(&mut seen, ticks));
            }
        }
        assert_eq!(driver.line(), "ok");
        for view in ["", "--detail"] {
            let report = host.show(view);
            assert_eq!((sum(&report, "good"), sum(&report, "total_ns")), (round * 12_800_000, round * 12_806_400_000));
        }
    }
}

#[test]
fn a_hundred_thousand_short_threads_lose_no_call_in_bounded_memory() {
    let host = Host::started();
    let mut driver = host.driver("app");
    driver.ask("churn 100000");
    assert_eq!(columns(&host.show(""), &["point", "good"]), ["Point0 100000", "Point2 100000"]);
    assert!(host.shm_bytes() < 1 << 20 && driver.memory("VmRSS") < 20 << 20, "{} bytes", host.shm_bytes());
}

#[test]
fn sixteen_threads_with_120_points_fit_24_mib_even_with_perflog() {
    let host = Host::local("here");
    host.ubdiag("start --perflog").success();
    let mut driver = host.driver("app");
    driver.ask("load 16000 16");
    ubdiag_tests::wait_until(|| sum(&host.show(""), "ticks") > 2_000_000);
    driver.ask("unload");
    assert!(host.shm_bytes() <= 24 << 20, "{} bytes", host.shm_bytes());
}

#[test]
fn per_core_rows_are_exact_across_migrations_and_clear() {
    let host = Host::started();
    let mut driver = host.driver("app");
    for scale in [10, 1] {
        let mut cpus = Vec::new();
        for (place, ns) in [(0, 1001), (1, 7003), (0, 3005), (1, 5007)] {
            cpus.push(driver.ask(&format!("pin {place}")));
            driver.ask(&format!("record 0 {} 10", ns * scale));
        }
        let line =
            |cpu, calls, total, min, max| format!("{cpu} {calls} {} {} {}", total * scale, min * scale, max * scale);
        let expected = match cpus[0] == cpus[1] {
            true => vec![line(&cpus[0], 40, 160_160, 1001, 7003)],
            false => vec![line(&cpus[0], 20, 40_060, 1001, 3005), line(&cpus[1], 20, 120_100, 5007, 7003)],
        };
        let keys = ["core", "ticks", "total_ns", "min_ns", "max_ns"];
        assert_eq!(columns(&host.show("--detail"), &keys), expected);
        assert_eq!(columns(&host.show(&format!("--core {}", cpus[0])), &keys), expected[..1]);
        assert_eq!(columns(&host.show(""), &keys[3..]), [format!("{} {}", 1001 * scale, 7003 * scale)]);
        host.ubdiag("clear").success();
        assert_eq!((sum(&host.show(""), "ticks"), sum(&host.show("-d"), "ticks")), (0, 0));
    }
}

#[test]
fn perflog_keeps_the_last_hundred_calls_of_a_rare_point_beside_a_busy_one() {
    let host = Host::local("here");
    host.ubdiag("start --perflog").success();
    let (mut driver, began) = (host.driver("app"), ubdiag_protocol::clock::wall_ns());
    let pid: u64 = driver.ask("pid").parse().unwrap();
    for command in
        [&each(5, &Vec::from_iter(1..=250)), "record 3 9 1000000", "sequence 7 SA", "sequence 8 SE 1 1", "threads 1 1"]
    {
        driver.ask(command);
    }
    let (report, ended) = (host.show("--perflog"), ubdiag_protocol::clock::wall_ns());
    let calls = report["calls"].as_array().unwrap();
    let found = Vec::from_iter(
        calls.iter().map(|call| (call["point"].as_str().unwrap(), number(&call["duration_ns"]), call["tid"] == pid)),
    );
    let expected = [("Point0", 1000, false)]
        .into_iter()
        .chain([("Point3", 9, true); 100])
        .chain((151..=250).map(|ns| ("Point5", ns, true)));
    assert_eq!(found, Vec::from_iter(expected));
    assert!(calls.iter().all(|call| call["pid"] == pid && (began - 1_000_000..ended + 1_000_000).contains(&number(&call["end_ns"]))));
    assert_eq!(host.show("--perflog --sort max:asc --filter *3,*0")["calls"][0]["point"], "Point3");
    host.ubdiag("clear").success();
    assert_eq!(host.ubdiag("show --perflog").success(), "");
}

#[test]
fn the_gate_holds_back_finer_levels() {
    let host = Host::local("here");
    std::fs::write(host.path("ubdiag.conf"), "data_dir = history\nlevel_gate = 2").unwrap();
    host.ubdiag("start --perflog").success();
    let answers =
        host.drive("app", &["init", "sequence 1 SE 1", "sequence 2 SE 2", "sequence 3 SE 3", "sequence 4 SA 4"]);
    assert_eq!(answers[0], "1 2 0 1");
    assert_eq!(columns(&host.show(""), &["point", "level"]), ["Point1 1", "Point2 2"]);
    assert_eq!(columns(&host.show("--detail --level >1"), &["point"]), ["Point2"]);
}

#[test]
fn the_manager_selects_a_region_and_detaches_until_the_next_point() {
    let (host, private) = (Host::local("here"), Host::started());
    let init = format!("init /{} chosen", private.region);
    let answers = host.drive("app", &["init", &init, "record 0 5", "shutdown", "attached", "record 0 5", "attached"]);
    assert_eq!(answers, ["0 0 0 0", "1 4 1 0", "ok", "ok", "0", "ok", "1"]);
    assert_eq!(columns(&private.show(""), &["program", "ticks"]), ["chosen 2"]);
    assert_eq!(host.shm_files().len(), 0, "Init creates no region");
}

#[test]
fn a_process_has_4096_points_and_says_what_went_past_them() {
    let host = Host::started();
    // The driver's own 120 count too.
    host.drive("app", &["many 4000", &each(119, &[1])]);
    let report = host.show("");
    assert_eq!(points(&report).len(), 4096 - 120 + 1);
    assert!(report["notes"][0].as_str().unwrap().contains("could not record 24 calls: it has more than 4096 points"));
}

#[test]
fn a_forked_child_records_under_its_own_pid() {
    let host = Host::started();
    let answers = host.drive("", &["pid", "record 0 5 3", "fork 7"]);
    let mut expected = [
        format!("proc_{} Point0 4", answers[0]),
        format!("proc_{} Point0 1", answers[2]),
        format!("proc_{} Point1 7", answers[2]),
    ];
    let mut found = columns(&host.show(""), &["program", "point", "good"]);
    expected.sort();
    found.sort();
    assert_eq!(found, expected);
}

#[test]
fn a_running_program_resumes_within_a_second_whatever_happens_to_the_region() {
    let host = Host::local("here");
    let mut driver = host.driver("app");
    driver.ask("lasting");
    let delete_and_start = format!("rm /dev/shm/{}*; $UBDIAG start", host.region);
    for script in ["$UBDIAG start", "$UBDIAG stop; $UBDIAG start", "$UBDIAG restart", &delete_and_start] {
        host.shell(script).success();
        sleep_ms(1050);
        driver.ask("lasting");
        driver.ask("threads 2 4");
        assert_eq!(sum(&host.show(""), "good"), 9, "{script}");
    }
    host.ubdiag("restart").success();
    driver.ask("lasting");
    assert_eq!(sum(&host.show(""), "good"), 1, "a restart loses no call at all");
    host.ubdiag("stop").success();
    driver.ask("lasting");
    assert_eq!(host.shm_files().len(), 0);
    let maps = || std::fs::read_to_string(format!("/proc/{}/maps", driver.pid())).unwrap();
    assert!(!maps().contains("/dev/shm"), "{}", maps());
}
