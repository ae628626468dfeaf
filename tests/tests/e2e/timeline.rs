//! Timelines and profiles of waits.

use serde_json::Value;
use ubdiag_tests::busy::{self, share};
use ubdiag_tests::{Host, Process, heap, list, needs_root, number, sleep_ms, stage};

fn has(stack: &Value, function: &str) -> bool {
    stack.as_array().is_some_and(|stack| stack.contains(&function.into()))
}

fn lived_ns(thread: &Value) -> u64 {
    ["running_ns", "runnable_ns", "blocked_ns"].iter().map(|state| number(&thread[state])).sum()
}

#[track_caller]
fn check_lock_wait(report: &Value, least_ns: u64) {
    let thread = |name: &str| list(report, "threads").iter().find(|thread| thread["name"] == name).unwrap();
    let wait = list(report, "waits")
        .iter()
        .find(|wait| has(&wait["stack"], "WaitForLock"))
        .unwrap_or_else(|| panic!("{report}"));
    assert!((least_ns..3_500_000_000).contains(&number(&wait["duration_ns"])), "{wait}");
    assert_eq!(
        [&wait["tid"], &wait["waker_tid"]],
        [&thread("timeline_demo")["tid"], &thread("holder")["tid"]],
        "{wait}"
    );
    let sleep = &wait["waker_wait"]["stack"];
    assert!(
        has(&wait["waker_stack"], "HoldLockAndSleep")
            && has(sleep, "HoldLockAndSleep")
            && sleep.to_string().contains("sleep"),
        "{wait}"
    );
}

#[test]
fn the_lock_program_has_no_cpu_profile_and_its_timeline_names_the_wait_the_holder_and_its_sleep() {
    needs_root!();
    let host = Host::local("here");
    let launch = |words: &str| {
        Process::spawn(&mut host.ubdiag_command(&format!("{words} -- {}", stage::example("timeline_demo"))))
    };
    let [on_cpu, off_cpu, timeline, text] =
        ["profile --json", "profile --off-cpu --json", "timeline --json", "timeline"].map(launch);
    assert!(number(&on_cpu.finish().json()["samples"]) < 10);
    busy::assert_shares(&off_cpu.finish().json(), &[("WaitForLock", 50.0), ("HoldLockAndSleep", 50.0)], 4.0);
    let report = timeline.finish().json();
    check_lock_wait(&report, 2_700_000_000);
    assert!(
        list(&report, "waits").iter().any(|wait| wait["waker"] == "timer" && has(&wait["stack"], "HoldLockAndSleep"))
    );
    let text = text.finish().success();
    assert!(
        ["WaitForLock @ timeline_demo.cpp:", "woken by holder (", "which was itself blocked for", "woken by a timer"]
            .iter()
            .all(|part| text.contains(part)),
        "{text}"
    );
}

#[test]
fn a_wait_that_began_before_the_attach_has_its_stack_and_its_waker_in_a_container_too() {
    needs_root!();
    let (host, container) = (Host::local("here"), Host::isolated("container", 0));
    std::fs::copy(stage::example("timeline_demo"), container.path("timeline_demo")).unwrap();
    let mut demo = Process::spawn(container.command("./timeline_demo").arg("--wait"));
    demo.line();
    demo.send("");
    sleep_ms(200);
    let observer = host.observe("timeline", &demo);
    demo.line();
    let report = observer.terminate().json();
    check_lock_wait(&report, 100_000_000);
    let main = list(&report, "threads").iter().find(|thread| thread["tid"] == demo.pid()).unwrap();
    assert_eq!(lived_ns(main), number(&report["elapsed_ns"]));
}

/// The scheduler's own sums of the process's main thread: running, and waiting for a CPU.
fn schedule(program: &Process) -> [u64; 2] {
    let text = std::fs::read_to_string(format!("/proc/{}/schedstat", program.pid())).unwrap();
    [0, 1].map(|place| text.split_whitespace().nth(place).unwrap().parse().unwrap())
}

#[test]
fn states_agree_with_the_scheduler_and_calls_faults_and_crowding_are_counted() {
    needs_root!();
    let host = Host::local("here");
    let mut program = heap::start(host.command("taskset").args(["-c", "0", &busy::path(&host)]));
    let (observer, before) = (host.observe("timeline", &program), schedule(&program));
    let began = std::time::Instant::now();
    for command in ["nap 30", "brief 100", "rally 2000", "extra 2", "split 10"] {
        program.ask(command);
    }
    let (after, wall_ns) = (schedule(&program), began.elapsed().as_nanos() as u64);
    let report = observer.terminate().json();
    let main = list(&report, "threads").iter().find(|thread| thread["tid"] == program.pid()).unwrap();
    assert!(lived_ns(main) == number(&report["elapsed_ns"]) && lived_ns(main) > wall_ns && report["lost"] == 0);
    for (state, truth) in [("running_ns", after[0] - before[0]), ("runnable_ns", after[1] - before[1])] {
        assert!(number(&main[state]).abs_diff(truth) < truth / 10 + 30_000_000, "{state}: {truth}, {main}");
    }
    assert_eq!(list(&report, "threads").len(), 104);
    let calls =
        |name: &str| number(&list(&report, "syscalls").iter().find(|call| call["name"] == name).unwrap()["calls"]);
    assert_eq!([calls("getppid"), calls("pipe2")], [30, 2]);
    assert!(
        (1000..1300).contains(&number(&report["page_faults"])) && number(&report["context_switches"]) > 4000,
        "{}",
        report["page_faults"]
    );
    assert!(
        report["demand"]["cores"] == 1
            && number(&report["demand"]["most"]) >= 3
            && number(&report["demand"]["beyond_cores_ns"]) > 1_000_000_000
    );
}

#[test]
fn a_cgroups_quota_shows_as_throttling() {
    needs_root!();
    let host = Host::local("here");
    let mut program = busy::start(&host);
    let _group = ubdiag_tests::cgroup::Group::with_cpu_quota(&program, 0.2);
    let observer = host.observe("timeline", &program);
    program.ask("split 6");
    let report = observer.terminate().json();
    assert!(number(&report["throttlings"]) >= 3 && number(&report["throttled_ns"]) > 100_000_000, "{report}");
}

#[test]
fn the_file_has_each_state_and_each_stage_on_its_thread() {
    needs_root!();
    let host = Host::started();
    let mut program = busy::start(&host);
    program.ask("split 1");
    let observer = host.observe("timeline -o trace.json", &program);
    program.ask("split 4");
    program.ask("nap 3");
    let report = observer.terminate().json();
    let file: Value = serde_json::from_slice(&std::fs::read(host.path("trace.json")).unwrap()).unwrap();
    let slices = |is_wanted: &dyn Fn(&Value) -> bool| {
        let span = |event: &Value| {
            (event["ts"].as_f64().unwrap(), event["ts"].as_f64().unwrap() + event["dur"].as_f64().unwrap())
        };
        Vec::from_iter(list(&file, "traceEvents").iter().filter(|event| is_wanted(event)).map(span))
    };
    let [outer, inner] = ["Busy.Outer", "Busy.Inner"]
        .map(|name| slices(&|event| event["name"] == name && event["tid"] == program.pid()));
    assert!(
        outer.len() == 4
            && inner.len() == 4
            && outer.iter().zip(&inner).all(|(outer, inner)| outer.0 + 9000.0 < inner.0 && inner.1 <= outer.1)
    );
    let (states, blocked) = (slices(&|event| event["cat"] == "state"), slices(&|event| event["name"] == "Blocked"));
    assert!(
        states.windows(2).all(|pair| (pair[0].1 - pair[1].0).abs() < 0.01)
            && (states.last().unwrap().1 - number(&report["elapsed_ns"]) as f64 / 1e3).abs() < 0.01
    );
    assert!(
        blocked.len() >= 4 && blocked.iter().all(|wait| inner.iter().all(|stage| stage.1 < wait.0 || wait.1 < stage.0)),
        "the clocks agree"
    );
    assert!(
        share(
            &host.ubdiag(&format!("profile --off-cpu --pid {} --duration 50ms --json", program.pid())).json(),
            "main"
        ) > 99.0
    );
}
