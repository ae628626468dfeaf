//! Memstat by uprobes, against the ledgers that the programs keep.

use rustix::process::Signal;
use serde_json::{Value, json};
use ubdiag_tests::heap::{self, obey, row, sites, start};
use ubdiag_tests::process::run;
use ubdiag_tests::{Host, Process, is_soak, list, needs_root, number, stage};

const BY_FRAME: &str = "memstat --group-by frame";
const C_COMMANDS: [&str; 4] = ["family", "threads", "overlap", "chain 100"];
const CPP_COMMANDS: [&str; 4] = ["throw", "new", "fibers 1000", "throw"];

#[track_caller]
fn check_exact(path: &str, commands: &[&str]) -> Value {
    let host = Host::local("here");
    let mut program = start(&mut host.command(path));
    let observer = host.observe(BY_FRAME, &program);
    let ledger = obey(&mut program, commands);
    let report = observer.terminate().json();
    assert_eq!((&report["exact"], &report["dropped"]), (&json!(true), &json!(0)), "{report}");
    assert_eq!(sites(&report), ledger, "{path}");
    assert_eq!(program.finish().code, Some(0));
    report
}

#[test]
fn every_call_of_glibc_is_counted_exactly() {
    needs_root!();
    let commands = [C_COMMANDS, CPP_COMMANDS].concat();
    let report = check_exact(&heap::with_glibc(), &commands);
    assert_eq!(row(&report, "site_shared")["peak"], 5000);
    let inlined = row(&report, "site_inlined");
    let stack = Vec::from_iter(list(inlined, "stack").iter().map(|name| name.as_str().unwrap()));
    assert!(
        stack[0].contains("allocate") && stack.windows(2).any(|pair| pair == ["site_inlined", "holds_inlined"]),
        "{stack:?}"
    );
    assert!(inlined["frame"].as_str().unwrap().starts_with("site_inlined @ heap_new.cpp:"));
    check_exact(&heap::build("heap_static", "gcc", Some(&[]), &["-static", "-w"]), &commands);
}

#[test]
fn every_call_of_musl_is_counted_exactly() {
    needs_root!();
    let report = check_exact(&heap::build("heap_musl", "musl-gcc", None, &[]), &C_COMMANDS);
    assert_eq!(report["processes"][0]["unknown_frees"], 10, "the blocks from before the attach");
    check_exact(&heap::build("heap_musl_static", "musl-gcc", None, &["-static"]), &C_COMMANDS);
}

#[test]
fn every_call_of_jemalloc_and_tcmalloc_is_counted_exactly() {
    needs_root!();
    for (name, library) in [
        ("heap_jemalloc", "-ljemalloc"),
        ("heap_jemalloc_static", "-l:libjemalloc_pic.a"),
        ("heap_tcmalloc", "-ltcmalloc_minimal"),
        ("heap_tcmalloc_static", "-l:libtcmalloc_minimal.a"),
    ] {
        check_exact(&heap::build(name, "gcc", Some(&[library]), &[]), &[C_COMMANDS, CPP_COMMANDS].concat());
    }
}

#[test]
fn a_million_live_blocks_are_counted_exactly() {
    needs_root!();
    let report = check_exact(&heap::with_glibc(), &["keep 1000000", "release 400000"]);
    let (process, rss) = (&report["processes"][0], &report["processes"][0]["rss"]);
    assert_eq!((&process["allocs"], &process["frees"]), (&json!(1_000_000), &json!(400_000)));
    assert_eq!(rss["live_heap"], process["current"]);
    // Each block takes 8 bytes more, rounded up to 16. The program's list of them is in no block.
    let (kept, unexplained) = (number(&rss["allocator_kept"]), number(&rss["unexplained"]));
    assert!((30_000_000..33_000_000).contains(&kept) && (23_000_000..26_000_000).contains(&unexplained), "{rss}");
    let parts = ["live_heap", "allocator_kept", "files", "shared", "stacks", "unexplained"];
    assert_eq!(parts.iter().map(|part| number(&rss[part])).sum::<u64>(), number(&rss["total"]));
}

#[test]
fn when_the_reader_falls_behind_stacks_are_sampled_and_then_events_are_counted_as_dropped() {
    needs_root!();
    let host = Host::local("here");
    let stalled = |words: &str, command: &str| {
        let mut program = start(&mut host.command(&heap::with_glibc()));
        let observer =
            Process::attached(&mut host.ubdiag_command(&format!("{BY_FRAME} --pid {} {words}", program.pid())));
        obey(&mut program, &["mix 1"]);
        ubdiag_tests::sleep_ms(300);
        observer.signal(Signal::STOP);
        let ledger = obey(&mut program, &[command]);
        observer.signal(Signal::CONT);
        (observer.terminate(), ledger)
    };
    let (outcome, ledger) = stalled("--json --duration 1h", "mix 60000");
    let report = outcome.json();
    assert_eq!((&report["exact"], &report["dropped"]), (&json!(false), &json!(0)));
    let sum = |place: usize| ledger.values().map(|site| site[place]).sum::<u64>();
    assert_eq!(
        ["current", "total", "allocs", "frees"].map(|key| number(&report["processes"][0][key])),
        [0, 1, 2, 3].map(sum)
    );
    let small = row(&report, "site_small");
    assert_eq!(small["estimated"], true);
    assert!(number(&small["current"]).abs_diff(ledger["site_small"][0]) <= 2 * number(&small["error"]), "{small}");
    let text = stalled("--interval 3600000", "time 700000").0.success();
    assert!(text.contains("events were dropped") && text.contains("Rows are estimates"), "{text}");
}

#[test]
fn a_chain_without_frame_pointers_comes_out_whole_here_and_in_a_container() {
    needs_root!();
    let (host, container, path) = (Host::local("here"), Host::isolated("container", 0), heap::with_glibc());
    // The container has the program at a path where this host has nothing.
    for mut command in [host.command(&path), container.command(&container.installed("heap"))] {
        let mut program = start(&mut command);
        let observer = host.observe("memstat --group-by raw", &program);
        obey(&mut program, &["chain 20000"]);
        let report = observer.terminate().json();
        let [only] = list(&report, "rows") else { panic!("{report}") };
        assert_eq!(list(only, "stack")[..5], ["chain5", "chain4", "chain3", "chain2", "chain1"]);
        assert_eq!(list(only, "stack").last().unwrap(), "_start");
        assert_eq!((number(&only["allocs"]), number(&only["tid"])), (20_000, program.pid().into()));
    }
}

#[test]
fn a_stripped_replaced_or_unloaded_binary_never_gets_a_wrong_name() {
    needs_root!();
    let host = Host::local("here");
    let [first, second] = ["first_plugin", "other_plugin"].map(|name| {
        stage::build(
            name,
            stage::compiler("g++").args(["-O2", "-shared", "-fPIC", &format!("-DNAME={name}"), "heap_plugin.cpp"]),
        )
    });
    host.shell(&format!("cp {0} replaced; strip -o stripped {0}", heap::with_glibc())).success();
    for sampler in ["", "$UBDIAG run --heap --sample-bytes 1"] {
        let launch = |name: &str| {
            start(
                host.command("sh")
                    .args(["-c", &format!("exec {sampler} ./{name}")])
                    .env("UBDIAG", host.installed("ubdiag")),
            )
        };
        let mut program = launch("replaced");
        host.shell(&format!("mv replaced old; cp {first} replaced; cp old spare; rm old")).success();
        let observer = host.observe(BY_FRAME, &program);
        obey(&mut program, &["chain 1", &format!("plugin {first}"), &format!("plugin {second}")]);
        let report = observer.terminate().json();
        assert_eq!(
            ["chain5", "first_plugin", "other_plugin"].map(|name| number(&row(&report, name)["allocs"])),
            [1; 3]
        );
        host.shell("mv spare replaced").success();

        let mut program = launch("stripped");
        let observer = host.observe(BY_FRAME, &program);
        obey(&mut program, &["chain 1000"]);
        let report = observer.terminate().json();
        let busiest = list(&report, "rows").iter().find(|row| row["allocs"] == 1000).unwrap();
        let address = busiest["frame"].as_str().unwrap().strip_prefix("stripped+").unwrap();
        assert!(host.shell(&format!("addr2line -fe replaced {address}")).success().starts_with("chain5\n"));
        let id = list(&report, "build_ids").iter().find(|id| id["module"] == "stripped").unwrap()["build_id"]
            .as_str()
            .unwrap();
        assert!(id.len() == 40 && host.shell("readelf -n stripped").success().contains(id));
    }
}

#[test]
fn a_target_that_forks_or_executes_is_unharmed_and_other_processes_are_not_probed() {
    needs_root!();
    let host = Host::local("here");
    let [mut program, mut other] = [(); 2].map(|()| start(&mut host.command(&heap::with_glibc())));
    let observer = host.observe(BY_FRAME, &program);
    obey(&mut other, &["family"]);
    assert!(has_breakpoints(&program) && !has_breakpoints(&other));
    let ledger = obey(&mut program, &["fork", "chain 5", "fork"]);
    program.send("exec");
    obey(&mut program, &["family"]);
    let report = observer.finish().json();
    assert_eq!((sites(&report), number(&report["processes"][0]["allocs"])), (ledger, 5));
    assert!(report["notes"][0].as_str().unwrap().contains("executed another program"), "{report}");
    assert_eq!(program.finish().code, Some(0));
}

/// Whether its C library's code differs from the file's.
pub fn has_breakpoints(program: &Process) -> bool {
    use std::os::unix::fs::FileExt;
    let maps = std::fs::read(format!("/proc/{}/maps", program.pid())).unwrap();
    let line =
        ubdiag_agent::maps::Line::all(&maps).find(|line| line.is_code() && line.path.ends_with(b"/libc.so.6")).unwrap();
    let read = |path: &str, offset| {
        let mut bytes = vec![0; (line.range.end - line.range.start) as usize];
        std::fs::File::open(path).unwrap().read_exact_at(&mut bytes, offset).unwrap();
        bytes
    };
    read(&format!("/proc/{}/mem", program.pid()), line.range.start)
        != read(str::from_utf8(line.path).unwrap(), line.offset)
}

#[test]
fn a_busy_target_outlives_many_attaches_and_killed_observers() {
    needs_root!();
    let host = Host::local("here");
    let mut program = start(&mut host.command(&heap::with_glibc()));
    obey(&mut program, &["churn 0", "chain 1"]);
    for round in 0..if is_soak() { 1000 } else { 12 } {
        let mut command = host.ubdiag_command(&format!("memstat --pid {} --duration 20ms", program.pid()));
        match round % 3 {
            0 => drop(run(&mut command).success()),
            1 => drop(host.observe("memstat", &program)),
            _ => {
                let _killed_while_attaching = Process::spawn(&mut command);
                ubdiag_tests::sleep_ms(fastrand::u64(..150));
            }
        }
        obey(&mut program, &["throw"]);
    }
    assert!(!has_breakpoints(&program));
    assert_eq!(program.finish().code, Some(0));
}

#[test]
fn go_programs_are_left_alive() {
    needs_root!();
    let host = Host::local("here");
    for (name, cgo) in [("go_pure", "0"), ("go_cgo", "1")] {
        let mut command = std::process::Command::new("go");
        command
            .current_dir(stage::source("go"))
            .env("CGO_ENABLED", cgo)
            .env("GOCACHE", stage::target().join("go"))
            .args(["build", "-buildvcs=false"]);
        let mut program = start(&mut host.command(&stage::build(name, &mut command)));
        if cgo == "0" {
            host.ubdiag(&format!("memstat --pid {}", program.pid())).fails_with("it is a Go program");
        } else {
            let observer = host.observe(BY_FRAME, &program);
            assert_eq!(program.ask("work"), "ok");
            let report = observer.terminate().json();
            assert_eq!(row(&report, "from_go")["allocs"], 2000);
            assert!(report["notes"][0].as_str().unwrap().contains("only what its C code allocates"));
        }
        assert_eq!((program.ask("work"), program.finish().code), ("ok".into(), Some(0)));
    }
}

#[test]
fn what_cannot_be_followed_gives_one_line_with_the_cause_and_the_fix() {
    needs_root!();
    let (host, path) = (Host::isolated("here", 0), heap::with_glibc());
    let stripped = heap::build("heap_stripped", "musl-gcc", None, &["-static", "-s"]);
    let hidden = heap::build("heap_hidden", "gcc", Some(&["-l:libjemalloc_pic.a"]), &["-s", "-Wl,--exclude-libs,ALL"]);
    let _programs = [&path, &stripped, &hidden]
        .map(|path| start(&mut host.command_as(1000, &host.installed(path.rsplit('/').next().unwrap()))));
    let as_user = |uid| format!("setpriv --reuid={uid} --regid={uid} --clear-groups $UBDIAG memstat --program heap");
    for (script, cause, fix) in [
        (as_user(1000), "probes need CAP_BPF", "run as root"),
        (as_user(1001), "permission to read the process is denied", "run as its user"),
        ("$UBDIAG memstat --pid 99999".into(), "no process with the pid 99999", "look it up"),
        ("$UBDIAG memstat --program hea".into(), "no running process matches", "whole names"),
        ("$UBDIAG memstat --program heap_stripped".into(), "no malloc and free were found", "with symbols"),
        ("$UBDIAG memstat --program heap_hidden".into(), "has jemalloc built in", "not stripped"),
        (
            "mount -t tmpfs none /sys/bus/event_source; $UBDIAG memstat --program heap".into(),
            "kernel has no uprobes",
            "ubdiag run --heap",
        ),
    ] {
        let outcome = host.shell(&script);
        assert!(
            outcome.stdout.is_empty() && outcome.stderr.lines().count() == 1 && outcome.stderr.contains(fix),
            "{outcome:?}"
        );
        outcome.fails_with(cause);
    }
    let here = Host::local("here");
    let mut program = start(&mut here.command(&path));
    let observer = here.observe("memstat", &program);
    assert_eq!(program.ask("map 50000000"), "ok");
    observer.terminate().fails_with("an allocator that cannot be followed");
}
