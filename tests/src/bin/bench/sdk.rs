//! What a timed section costs the program.

use std::collections::HashMap;
use std::hint::black_box;
use std::time::Instant;

use ubdiag::raw::counter;
use ubdiag::{point, start};
use ubdiag_tests::process::run as output_of;
use ubdiag_tests::{Host, stage};

use crate::{at_least, at_most, figure, median, mib};

const CALLS: u32 = 200_000;

/// Prints lines as tests/bench/hot_path.cpp does.
pub fn rust_hot_path() {
    fn per_call(mut body: impl FnMut()) -> f64 {
        let began = Instant::now();
        (0..CALLS).for_each(|_| body());
        began.elapsed().as_nanos() as f64 / f64::from(CALLS)
    }
    let peer = ubdiag::Peer::new("node-2");
    let round = |_| {
        let mut stage = start!("Bench", "A");
        let next = per_call(|| stage.next(point!("Bench", "B")));
        stage.end();
        [
            per_call(|| _ = black_box(counter().wrapping_sub(counter()))),
            per_call(|| start!("Bench", "Section").end()),
            next,
            per_call(|| {
                let _scope = ubdiag::request::Scope::enter(black_box(7));
                let mut stage = start!("Bench", "Call");
                stage.set_peer(peer);
                stage.end();
            }),
        ]
    };
    let rounds: Vec<_> = (0..101).map(round).collect();
    for (at, name) in ["two_reads", "section", "next", "section_scope"].into_iter().enumerate() {
        println!("{name} {}", median(rounds.iter().map(|round| round[at]).collect()));
    }
}

/// Debian 12 has no package of it, so it is measured only where `OTEL_PREFIX` names an installed copy.
fn opentelemetry_span() -> Option<&'static str> {
    let prefix = std::env::var("OTEL_PREFIX").ok()?;
    let paths = [format!("-isystem{prefix}/include"), format!("-L{prefix}/lib"), format!("-Wl,-rpath,{prefix}/lib")];
    let libraries = ["-lopentelemetry_trace", "-lopentelemetry_common", "-lopentelemetry_resources"];
    let arguments = ["../bench/otel_span.cpp"].into_iter().chain(paths.iter().map(String::as_str)).chain(libraries);
    stage::compile("otel_span", &Vec::from_iter(arguments));
    Some("otel_span")
}

pub fn run() {
    stage::compile("hot_path", &["../bench/hot_path.cpp", "-lprometheus-cpp-core"]);
    let (host, this) = (Host::local("bench"), std::env::current_exe().unwrap());
    let measure = |program: &str, argument: &str| -> HashMap<String, f64> {
        let printed = output_of(host.command(program).arg(argument)).success();
        printed
            .lines()
            .filter_map(|line| line.split_once(' '))
            .map(|(name, ns)| (name.into(), ns.parse().unwrap()))
            .collect()
    };
    let (cpp, rust) =
        (|mode| measure(&host.installed("hot_path"), mode), || measure(this.to_str().unwrap(), "--rust-hot-path"));
    at_most("C++ section, collection off", cpp("off")["section_off"], "ns", 5.0);
    at_most("Rust section, collection off", rust()["section"], "ns", 5.0);
    for (mode, start) in [("", "restart"), (", PerfLog on", "restart --perflog")] {
        host.ubdiag(start).success();
        let (cpp, rust) = (cpp("on"), rust());
        figure("two bare clock reads", cpp["two_reads"], "ns");
        figure("prometheus-cpp histogram", cpp["prometheus_cpp"], "ns");
        for (name, times, key, target) in [
            ("C++ section", &cpp, "section", 1.15),
            ("C++ global_perf section", &cpp, "section_global", 1.15),
            ("Rust section", &rust, "section", 1.15),
            ("C++ Next", &cpp, "next", 0.7),
            ("Rust next", &rust, "next", 0.7),
        ] {
            at_most(
                &format!("{name}{mode}: {:.1} ns, over two reads", times[key]),
                times[key] / times["two_reads"],
                "x",
                target,
            );
        }
        at_least(&format!("prometheus-cpp over C++ section{mode}"), cpp["prometheus_cpp"] / cpp["section"], "x", 3.0);
        at_least(&format!("prometheus-cpp over Rust section{mode}"), cpp["prometheus_cpp"] / rust["section"], "x", 3.0);
        for (name, times, key) in [
            ("C++ SetRequest", &cpp, "section_request"),
            ("C++ RequestScope", &cpp, "section_scope"),
            ("Rust Scope", &rust, "section_scope"),
        ] {
            at_most(
                &format!("{name} and a peer{mode}: {:.1} ns, which adds", times[key]),
                times[key] - times["section"],
                "ns",
                2.0,
            );
        }
        if let Some(span) = opentelemetry_span().map(|program| measure(&host.installed(program), mode)["span"]) {
            at_least(
                &format!("OpenTelemetry C++ span: {span:.0} ns, over ours"),
                span / cpp["section_scope"],
                "x",
                10.0,
            );
        }
        let on_threads = cpp["section_64_threads"];
        at_most(
            &format!("64 threads{mode}: {on_threads:.1} ns, over two reads"),
            on_threads / cpp["two_reads_64_threads"],
            "x",
            1.15,
        );
        for (name, key) in [
            ("120 points in random order", "section_120_points"),
            ("the same with cold caches", "section_120_points_cold"),
            ("3,900 points in random order, from C", "section_3900_points"),
            ("512 threads", "section_512_threads"),
            ("first call of a process", "first_call"),
            ("slowest call in 3 s, preemption included", "section_worst"),
            ("slowest pair of bare reads in 3 s", "two_reads_worst"),
            ("call that looks at the control pages", "check"),
        ] {
            figure(&format!("{name}{mode}"), cpp[key], "ns");
        }
        host.ubdiag("clear").success();
        let mut driver = host.driver("busy");
        driver.ask("load 32000 16");
        ubdiag_tests::sleep_ms(5000);
        driver.ask("unload");
        at_most(&format!("shared memory of 16 threads x 120 busy points{mode}"), mib(host.shm_bytes()), "MiB", 24.0);
    }
}
