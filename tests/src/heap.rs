//! tests/programs/heap.c, built with each allocator, and its ledger.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::Value;

use crate::{Host, Process, list, number, stage};

/// By site: current, total, allocs, frees and peak.
pub type Ledger = BTreeMap<String, [u64; 5]>;

/// With `libraries` it has the C++ commands too. There are no frame pointers.
pub fn build(name: &str, compiler: &str, libraries: Option<&[&str]>, options: &[&str]) -> String {
    let mut command = Command::new(compiler);
    command.current_dir(stage::source("")).args([
        "-O2",
        "-g",
        "-fomit-frame-pointer",
        "-Wall",
        "-Wextra",
        "-Werror",
        "heap.c",
    ]);
    if let Some(libraries) = libraries {
        command.args(["heap_new.cpp", "-Wl,--no-as-needed"]).args(libraries).args(["-lstdc++", "-lm"]);
    }
    stage::build(name, command.args(options).arg("-pthread"))
}

pub fn with_glibc() -> String {
    build("heap", "gcc", Some(&[]), &[])
}

#[track_caller]
pub fn start(command: &mut Command) -> Process {
    let mut program = Process::spawn(command);
    assert_eq!(program.ask("ready"), "ok");
    program
}

#[track_caller]
pub fn start_sampled(host: &Host, options: &str, path: &str) -> Process {
    start(&mut host.ubdiag_command(&format!("run --heap {options} -- {path}")))
}

#[track_caller]
pub fn obey(program: &mut Process, commands: &[&str]) -> Ledger {
    commands.iter().for_each(|command| drop(program.ask(command)));
    serde_json::from_str(&program.ask("ledger")).unwrap()
}

/// The rows of a report grouped by frame that are of the program's sites, in the ledger's form.
#[track_caller]
pub fn sites(report: &Value) -> Ledger {
    let site = |row: &Value| {
        let name =
            row["frame"].as_str()?.split(' ').next().filter(|name| name.starts_with("site_") || *name == "chain5")?;
        Some((name.to_owned(), ["current", "total", "allocs", "frees", "peak"].map(|key| number(&row[key]))))
    };
    list(report, "rows").iter().filter_map(site).collect()
}

#[track_caller]
pub fn row<'a>(report: &'a Value, function: &str) -> &'a Value {
    let is_it = |row: &&Value| row["frame"].as_str().unwrap().split(' ').next() == Some(function);
    list(report, "rows").iter().find(is_it).unwrap_or_else(|| panic!("no row of {function} in {report}"))
}
