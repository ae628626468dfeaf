//! tests/programs/busy.cpp, and reading its profiles.

use serde_json::Value;

use crate::{Host, Process, heap, list, number, stage};

/// It has no frame pointers.
pub fn path(host: &Host) -> String {
    stage::compile("busy", &["-g", "-fomit-frame-pointer", "busy.cpp"]);
    host.installed("busy")
}

pub fn start(host: &Host) -> Process {
    heap::start(&mut host.command(&path(host)))
}

/// The percentage of a profile's weight whose stacks have `function`.
pub fn share(profile: &Value, function: &str) -> f64 {
    let has_it = |stack: &&Value| list(stack, "stack").contains(&function.into());
    let weight: u64 = list(profile, "stacks").iter().filter(has_it).map(|stack| number(&stack["weight"])).sum();
    100.0 * weight as f64 / number(&profile["weight"]) as f64
}

#[track_caller]
pub fn assert_shares(profile: &Value, expected: &[(&str, f64)], points: f64) {
    for &(function, expected) in expected {
        let share = share(profile, function);
        assert!(
            (share - expected).abs() <= points,
            "{function} has {share}%, not {expected}%: {}",
            profile["functions"]
        );
    }
}
