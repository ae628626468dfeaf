//! What every report on the cluster says first: which time and which nodes it really covers.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use ubdiag_protocol::clock::SECOND_NS;
use ubdiag_protocol::report::{Coverage, Window, some_of};

use super::units;

/// A line names this many nodes. The JSON has them all.
const NAMES_IN_A_LINE: usize = 20;

pub fn to_ns(second: u64) -> u64 {
    second.saturating_mul(SECOND_NS)
}

pub fn window_json(window: Window) -> Value {
    json!({ "from_ns": to_ns(window.from), "to_ns": to_ns(window.to), "duration_ns": to_ns(window.seconds()) })
}

pub fn coverage_json(coverage: &Coverage) -> Value {
    let in_ns = |seconds: &BTreeMap<String, u64>| {
        BTreeMap::from_iter(seconds.iter().map(|(node, &seconds)| (node.clone(), to_ns(seconds))))
    };
    json!({
        "reporting": coverage.reporting, "expected": coverage.expected, "missing": coverage.missing,
        "gap_ns": in_ns(&coverage.gap_seconds), "late_ns": in_ns(&coverage.late_seconds),
        "partial_ns": in_ns(&coverage.partial_seconds), "lost_calls": coverage.lost_calls, "notes": coverage.notes,
    })
}

pub fn window_line(window: Window) -> String {
    format!(
        "Window: {} to {} ({})",
        units::moment(window.from),
        units::moment(window.to),
        units::span(window.seconds())
    )
}

pub fn coverage_lines(coverage: &Coverage) -> Vec<String> {
    let list = |title: &str, names: Vec<String>| {
        (!names.is_empty()).then(|| format!("{title}: {}", some_of(&names, NAMES_IN_A_LINE)))
    };
    let amounts = |by_node: &BTreeMap<String, u64>, unit: fn(u64) -> String| {
        by_node.iter().map(|(node, &amount)| format!("{node} ({})", unit(amount))).collect()
    };
    let lines = [
        Some(format!("Nodes: {} of {} reporting", coverage.reporting, coverage.expected)),
        list("Missing", coverage.missing.clone()),
        list("Gaps, with no data", amounts(&coverage.gap_seconds, units::span)),
        list("Calls booked late, as the agent was not running", amounts(&coverage.late_seconds, units::span)),
        list(
            "Some programs unreadable, or /dev/shm full (see 'cluster node')",
            amounts(&coverage.partial_seconds, units::span),
        ),
        list("Calls that programs could not record", amounts(&coverage.lost_calls, |calls| calls.to_string())),
    ];
    lines.into_iter().flatten().chain(coverage.notes.iter().map(|note| format!("Note: {note}"))).collect()
}
