//! The part of `cluster node` on the processes that its agent watches.

use serde_json::{Value, json};
use ubdiag_protocol::report::{Level, WatchedRow};
use ubdiag_protocol::vitals::HolderName;

use super::growth::{SOURCES_OF_SITES, label, stack};
use crate::render::counters::{counted_levels, counters_json, software_line};
use crate::render::reading::reading;
use crate::render::{Column, Page, Table, units};

fn holders(process: &WatchedRow, wants_keys: bool) -> impl Iterator<Item = (&HolderName, u64)> {
    let all = process.holders.iter().map(|(name, bytes)| (&**name, *bytes));
    all.filter(move |(name, _)| matches!(name, HolderName::Key(_)) == wants_keys)
}

pub fn add_to(page: Page, processes: &[WatchedRow]) -> Page {
    let columns =
        [Column::number("PID", 0), Column::text("Program", 0), Column::number("Memory", 0), Column::text("Holder", 0)];
    let mut table = Table::new(columns);
    for process in processes {
        let mut push = |bytes: Option<u64>, holder| {
            table.push([
                process.pid.to_string(),
                process.program.clone(),
                bytes.map_or("N/A".into(), units::bytes),
                holder,
            ])
        };
        push(Some(process.levels.resident_bytes), "RSS".into());
        for (wants_keys, kind, absent) in [
            (true, "key", "no keys: it has no MemPoint".into()),
            (false, "site", format!("no heap sites so far; they come from {SOURCES_OF_SITES}")),
        ] {
            holders(process, wants_keys).for_each(|(name, bytes)| push(Some(bytes), format!("{kind} {}", label(name))));
            holders(process, wants_keys).next().is_none().then(|| push(None, absent));
        }
    }
    if processes.is_empty() {
        page.line("Memory: no process is watched").line("")
    } else {
        page.table(table).lines(processes.iter().map(counters_line)).line("")
    }
}

fn counters_line(WatchedRow { pid, program, counters, .. }: &WatchedRow) -> String {
    let Some(counters) = counters else { return format!("{program} (pid {pid}): no counters in this window yet") };
    let hardware = counters
        .level(Level::Cpu)
        .map_or_else(|why| Some(format!("no hardware counters: {why}")), |_| reading(counters, counters));
    format!(
        "{program} (pid {pid}): {}; {}",
        software_line(counters),
        hardware.as_deref().unwrap_or("too few instructions to judge")
    )
}

pub fn json(processes: &[WatchedRow]) -> Value {
    let describe = |process: &WatchedRow| {
        let keys = holders(process, true).map(|(name, bytes)| json!({ "key": label(name), "current": bytes }));
        let sites = holders(process, false)
            .map(|(name, bytes)| json!({ "frame": label(name), "stack": stack(name), "current": bytes }));
        let [keys, sites] =
            [Vec::from_iter(keys), Vec::from_iter(sites)].map(|list| Some(list).filter(|list| !list.is_empty()));
        json!({
            "pid": process.pid, "program": process.program, "rss": process.levels.resident_bytes, "keys": keys, "sites": sites,
            "counters": process.counters.as_ref().map(|counters| counters_json(counters, &counted_levels(counters))),
            "samples": super::growth::samples_json(&process.samples),
        })
    };
    processes.iter().map(describe).collect()
}
