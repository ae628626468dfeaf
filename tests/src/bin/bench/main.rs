//! `make bench`: each figure beside its peer and its target. `make bench BENCH="sdk agent"` runs some parts only.

mod agent;
mod cluster;
mod extremes;
mod history;
mod memory;
mod profile;
mod requests;
mod sdk;
mod shapes;
mod show;
mod web;

use std::process::Command;
use std::time::{Duration, Instant};

use ubdiag_tests::Process;

const PARTS: [(&str, fn()); 11] = [
    ("sdk", sdk::run),
    ("show", show::run),
    ("agent", agent::run),
    ("requests", requests::run),
    ("memory", memory::run),
    ("profile", profile::run),
    ("ingest", cluster::ingest),
    ("cluster", cluster::queries),
    ("history", history::run),
    ("extremes", extremes::run),
    ("shapes", shapes::run),
];

fn main() {
    let asked: Vec<_> = std::env::args().skip(1).collect();
    if asked == ["--rust-hot-path"] {
        return sdk::rust_hot_path();
    }
    let names = PARTS.map(|(name, _)| name);
    assert!(asked.iter().all(|name| names.contains(&&**name)), "the parts are {names:?}");
    for (name, run) in PARTS.into_iter().filter(|(name, _)| asked.is_empty() || asked.iter().any(|asked| asked == name))
    {
        println!("\n== {name}");
        run();
    }
}

fn figure(name: &str, value: f64, unit: &str) {
    println!("{name:<66} {value:>10.2} {unit}");
}

fn at_most(name: &str, value: f64, unit: &str, target: f64) {
    figure(name, value, &format!("{unit:<5} at most {target}: {}", if value <= target { "met" } else { "MISSED" }));
}

fn at_least(name: &str, value: f64, unit: &str, target: f64) {
    figure(name, value, &format!("{unit:<5} at least {target}: {}", if value >= target { "met" } else { "MISSED" }));
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn mib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

/// The median time of a whole command, in milliseconds.
fn command_ms(runs: usize, mut command: Command) -> f64 {
    let once = |_| {
        let began = Instant::now();
        ubdiag_tests::process::run(&mut command).success();
        let elapsed = began.elapsed();
        // So that the runs fall at different moments of a coordinator's second.
        std::thread::sleep(Duration::from_millis(130));
        elapsed.as_secs_f64() * 1e3
    };
    median((0..runs).map(once).collect())
}

/// The share of a core that a process uses while `work` runs, user and system time together.
fn cpu_share(process: &Process, work: impl FnOnce()) -> f64 {
    let (pid, began) = (process.pid(), Instant::now());
    let before = cpu_ns(pid);
    work();
    (cpu_ns(pid) - before) / began.elapsed().as_nanos() as f64
}

/// The scheduler's own count, in nanoseconds, over all threads. `/proc` has it only in ticks of 10 ms.
#[expect(unsafe_code, reason = "rustix cannot name another process's clock")]
fn cpu_ns(pid: u32) -> f64 {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: both pointers are to live locals.
    assert!(unsafe {
        libc::clock_getcpuclockid(pid as i32, &mut clock) == 0 && libc::clock_gettime(clock, &mut time) == 0
    });
    time.tv_sec as f64 * 1e9 + time.tv_nsec as f64
}
