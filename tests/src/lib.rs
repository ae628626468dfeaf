//! The harness of the end-to-end tests and the benchmarks: real processes, on test hosts where root allows.

pub mod browser;
pub mod busy;
pub mod cgroup;
pub mod cluster;
pub mod demo;
pub mod heap;
pub mod host;
pub mod http;
pub mod network;
pub mod process;
pub mod relay;
pub mod rpc;
pub mod simulation;
pub mod stage;
mod wall_clock;

use std::time::{Duration, Instant};

pub use cluster::Cluster;
pub use host::Host;
pub use network::Network;
pub use process::{Outcome, Process};
use serde_json::Value;

/// How long anything that should happen may take on a busy machine. Speed is for the benchmarks.
pub const PATIENCE: Duration = Duration::from_secs(40);

/// Returns from a test that needs root when there is none. Under `CI=true` that is a failure.
#[macro_export]
macro_rules! needs_root {
    () => {
        if !$crate::has_root() {
            return;
        }
    };
}

pub fn has_root() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "this test needs root, and CI may not skip it");
        // Straight to the descriptor, since the test runner hides what passing tests print.
        let line = format!("skipped, as it needs root: {}\n", std::thread::current().name().unwrap_or("a test"));
        let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    }
    is_root
}

/// Whether tests should run their long forms.
pub fn is_soak() -> bool {
    std::env::var_os("UBDIAG_SOAK").is_some()
}

/// Tries until `observe` gives `expected`.
#[track_caller]
pub fn wait_for<T: PartialEq + std::fmt::Debug>(expected: T, mut observe: impl FnMut() -> T) {
    let began = Instant::now();
    loop {
        let observed = observe();
        if observed == expected || began.elapsed() > PATIENCE {
            return assert_eq!(observed, expected, "after {PATIENCE:?}");
        }
        sleep_ms(100);
    }
}

#[track_caller]
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    wait_for(true, &mut holds);
}

pub fn sleep_ms(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

#[track_caller]
pub fn list<'a>(report: &'a Value, key: &str) -> &'a [Value] {
    report[key].as_array().unwrap_or_else(|| panic!("no {key} in {report}"))
}

/// The rows of a JSON report on points.
#[track_caller]
pub fn points(report: &Value) -> &[Value] {
    list(report, "points")
}

#[track_caller]
pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a count"))
}

/// The sum of one column over all rows.
#[track_caller]
pub fn sum(report: &Value, key: &str) -> u64 {
    points(report).iter().map(|row| number(&row[key])).sum()
}

/// The one row of `point`.
#[track_caller]
pub fn row<'a>(report: &'a Value, point: &str) -> &'a Value {
    let rows: Vec<_> = points(report).iter().filter(|row| row["point"] == point).collect();
    assert_eq!(rows.len(), 1, "rows of {point} in {report}");
    rows[0]
}

/// Some keys of each row, as one line of text a row.
pub fn columns(report: &Value, keys: &[&str]) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    points(report).iter().map(|row| Vec::from_iter(keys.iter().map(|&key| text(&row[key]))).join(" ")).collect()
}
