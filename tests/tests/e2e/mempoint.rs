//! MemPoint, in C++, C and Rust.

use serde_json::{Value, json};
use ubdiag_tests::heap::start;
use ubdiag_tests::process::run;
use ubdiag_tests::{Cluster, Host, Process, list, needs_root, number, sleep_ms, stage, wait_until};

pub fn program(host: &Host) -> String {
    stage::compile("mempoint", &["-g", "mempoint.cpp"]);
    host.installed("mempoint")
}

fn plugin() -> String {
    stage::compile("mempoint_plugin.so", &["-shared", "-fPIC", "mempoint_plugin.cpp"]);
    Host::local("here").installed("mempoint_plugin.so")
}

fn look(host: &Host, pid: impl std::fmt::Display) -> Value {
    host.ubdiag(&format!("mempoint --pid {pid} --json --duration 1ms")).json()
}

#[track_caller]
pub fn row<'a>(report: &'a Value, key: &str) -> &'a Value {
    list(report, "rows").iter().find(|row| row["key"] == key).unwrap_or_else(|| panic!("no row of {key} in {report}"))
}

#[track_caller]
fn figures(report: &Value, key: &str) -> [u64; 5] {
    ["current", "total", "allocs", "frees", "peak"].map(|name| number(&row(report, key)[name]))
}

#[test]
fn counts_are_exact_and_include_what_happened_before_anyone_looked() {
    let host = Host::local("here");
    let mut program = start(&mut host.command(&program(&host)));
    let [_, bytes, _, entered, _] = ["moves", "containers", "fields", "signals", &format!("plugin {}", plugin())]
        .map(|command| program.ask(command));
    let report = look(&host, program.pid());
    assert_eq!(figures(&report, "Buffer"), [20, 720, 2, 1, 700]);
    assert_eq!((&row(&report, "Buffer")["min_size"], &row(&report, "Buffer")["max_size"]), (&json!(20), &json!(700)));
    let [current, _, allocs, frees, _] = figures(&report, "Container");
    assert_eq!((current.to_string(), allocs - frees), (bytes, 2));
    let entered: u64 = entered.parse().unwrap();
    assert_eq!(figures(&report, "Signal")[..4], [0, 8 * entered, entered, entered]);
    assert_eq!(figures(&report, "Stack_value"), [300, 300, 1, 0, 300], "the plug-in's key 1 is not the program's");
    let breakdown = &row(&report, "Object")["breakdown"];
    let fields =
        Vec::from_iter(list(breakdown, "fields").iter().map(|field| {
            format!("{} {} {}", field["name"].as_str().unwrap(), field["static_size"], field["heap_size"])
        }));
    assert_eq!(fields, ["flag 1 0", "user 32 0", "query 32 101", "a_name_that_is_ 24 40", "pool 8 3000"]);
    assert_eq!(breakdown["padding"], 7);
    assert!(host.shm_files().is_empty(), "no region is needed");
    assert_eq!(["wide 3", "wide 9"].map(|command| program.ask(command)), ["0", "40"]);
}

#[test]
fn without_memory_a_key_has_an_id_still_so_that_it_is_not_looked_up_for_each_object() {
    let host = Host::local("here");
    assert_eq!(start(&mut host.command(&program(&host))).ask("starve"), u32::MAX.to_string());
}

#[test]
fn the_agent_of_the_region_that_a_program_chooses_watches_its_objects() {
    let host = Host::local("here");
    let mut program = start(host.command(&program(&host)).env("UBDIAG_SHM_PATH", format!("{}_other", host.region)));
    program.ask("hold 1");
    let (cluster, _coordinator) = Cluster::found(&host);
    let _agent = cluster.add_agent(&host, "");
    assert!(list(&cluster.json("mempoint"), "rows").is_empty());
    program.ask(&format!("region {}", host.region));
    wait_until(|| !list(&cluster.json("mempoint"), "rows").is_empty());
    let report = cluster.json("mempoint");
    assert!(row(&report, "Buffer")["current"] == 4096 && report["notes"].to_string().contains("ages"), "{report}");
}

#[test]
fn under_threads_counts_are_exact_and_the_peak_is_within_its_printed_bound() {
    let host = Host::local("here");
    for (rounds, is_exact) in [(0, true), (1_000_000, false)] {
        let mut program = start(&mut host.command(&program(&host)));
        program.ask(&format!("threads {rounds}"));
        let report = look(&host, program.pid());
        let ([.., peak], bound) = (figures(&report, "Shared"), number(&row(&report, "Shared")["peak_bound"]));
        assert_eq!(
            figures(&report, "Shared")[..4],
            [0, 8 * (rounds * 64 + 1_000_000), 8 * (rounds + 1000), 8 * (rounds + 1000)]
        );
        assert!(peak.abs_diff(4_000_000) <= if is_exact { 0 } else { bound } && bound < 200_000, "{peak} ± {bound}");
        assert!(
            host.ubdiag(&format!("mempoint --pid {} --duration 1ms", program.pid())).success().contains("Own.Shared ±")
        );
    }
}

#[test]
fn a_forked_child_begins_with_what_it_inherited_and_counts_by_itself() {
    let host = Host::local("here");
    let mut program = start(&mut host.command(&program(&host)));
    program.ask("hold 10");
    let child = program.ask("fork");
    program.ask("hold 5");
    program.ask("release 2");
    assert_eq!(figures(&look(&host, child), "Buffer"), [13 * 4096, 15 * 4096, 15, 2, 15 * 4096]);
    assert_eq!(figures(&look(&host, program.pid()), "Buffer"), [0, 10 * 4096, 10, 10, 10 * 4096]);
}

#[test]
fn c_and_rust_count_alike() {
    let host = Host::local("here");
    let mut compiler = std::process::Command::new("gcc");
    compiler
        .current_dir(stage::source(""))
        .args(["-std=c99", "-Wall", "-Wextra", "-Werror", "mempoint.c", "-I"])
        .arg(stage::prefix().join("include"));
    let in_c =
        stage::build("mempoint_c", compiler.arg(stage::prefix().join("lib/libubdiag.a")).args(["-pthread", "-ldl"]));
    for path in [&in_c, env!("CARGO_BIN_EXE_rust_heap")] {
        let program = Process::spawn(&mut host.command(path));
        assert_eq!(program.line(), "ok");
        let report = look(&host, program.pid());
        assert_eq!(figures(&report, "Entry"), [500, 600, 2, 1, 600]);
        let breakdown = &row(&report, "Entry")["breakdown"];
        assert_eq!((&breakdown["fields"][0]["heap_size"], &breakdown["padding"]), (&json!(200), &json!(8)));
    }
}

#[test]
fn an_ordinary_user_reads_its_own_processes() {
    needs_root!();
    let host = Host::isolated("here", 0);
    let mut program = start(&mut host.command_as(1000, &program(&host)));
    let _sampled =
        start(host.command_as(1000, &host.installed("ubdiag")).args(["run", "--heap", "--sample-bytes", "1", &{
            ubdiag_tests::heap::with_glibc();
            host.installed("heap")
        }]));
    program.ask("hold 3");
    let as_user = |uid, words: &str| {
        run(host.command_as(uid, &host.installed("ubdiag")).args(words.split(' ')).args([
            "--json",
            "--duration",
            "1ms",
        ]))
    };
    let report = as_user(1000, "mempoint --program mempoint --leak-age 1ms").json();
    assert_eq!(figures(&report, "Buffer")[0], 3 * 4096);
    assert!(report["notes"][0].as_str().unwrap().contains("ages of objects are not measured: probes need"), "{report}");
    assert_eq!(ubdiag_tests::heap::row(&as_user(1000, "memstat --program heap").json(), "main")["current"], 1000);
    as_user(1001, "mempoint --program mempoint").fails_with("permission to read the process is denied");
}

#[test]
fn the_usdt_probes_give_ages_from_a_shared_library_and_serve_other_tracers() {
    needs_root!();
    let host = Host::local("here");
    let mut program = start(&mut host.command(&program(&host)));
    let observer = host.observe("mempoint --leak-age 2s", &program);
    program.ask("hold 10");
    program.ask(&format!("plugin {}", plugin()));
    program.ask("hold 1");
    for _ in 0..7 {
        sleep_ms(300);
        program.ask("renew");
    }
    program.ask("release 4");
    let report = observer.terminate().json();
    assert_eq!([&row(&report, "Buffer")["aged"]["objects"], &row(&report, "Stack_value")["aged"]["objects"]], [6, 1]);
    assert!(row(&report, "\x1b[2J")["aged"].is_null(), "objects that follow each other at one address do not age");
    assert!(number(&row(&report, "Buffer")["aged"]["max_age_ns"]) > 2_000_000_000);

    let library = stage::prefix().join("lib/libubdiag.so.3");
    let probe = |name, values| {
        format!("usdt:{}:ob_mempoint:{name} {{ printf(\"{name} %d %ld\\n\", {values}); }}", library.display())
    };
    let probes = [
        probe("enter", "arg0, arg1"),
        probe("leave", "arg0, arg1"),
        probe("resize", "arg0, arg1"),
        probe("struct_snapshot", "arg0, arg2"),
    ];
    // It wants tracefs, which is mounted for it alone.
    let script = "mount -t tracefs none /sys/kernel/tracing 2>/dev/null; exec bpftrace -B none -p \"$0\" -e \"$1\"";
    let probes = probes.concat() + "interval:ms:100 { printf(\"tick\\n\"); }";
    let tracer = Process::spawn(host.command("env").args([
        "unshare",
        "--mount",
        "sh",
        "-c",
        script,
        &program.pid().to_string(),
        &probes,
    ]));
    wait_until(|| tracer.line() == "tick" && tracer.line() == "tick");
    program.ask("moves");
    program.ask("fields");
    let mut events = Vec::from_iter(std::iter::repeat_with(|| tracer.line()).filter(|line| line != "tick").take(12));
    events.retain(|event| !event.contains(" 2 "));
    events.sort();
    assert_eq!(
        events,
        [
            "enter 1 100",
            "enter 1 20",
            "enter 3 104",
            "leave 1 50",
            "leave 3 104",
            "resize 1 -650",
            "resize 1 600",
            "struct_snapshot 3 496"
        ]
    );
}
