//! `cachestat`

use serde_json::{Map, Value, json};
use ubdiag_protocol::report::{Counters, CountersRow, Level, Software, Tally, Unavailable};

use super::observed::{origin_json, process_table};
use super::reading::reading;
use super::units::{self, count};
use super::{Column, Page, Report, Table, object};
use crate::observe::About;

pub struct Row {
    pub whole: CountersRow,
    /// Since the last report.
    pub last: Counters,
}

pub struct Counted<'a> {
    pub rows: Vec<Row>,
    /// Empty for those that were counted.
    pub asked: &'a [Level],
    pub is_delta: bool,
    pub about: &'a About,
}

fn decimal(value: Option<f64>, decimals: usize) -> String {
    value.map_or("N/A".into(), |value| format!("{value:.decimals$}"))
}

fn optional(value: Option<u64>, text: fn(u64) -> String) -> String {
    value.map_or("N/A".into(), text)
}

fn level_columns() -> [Column; 7] {
    let [references, misses, miss_rate, hit_rate, mpki, density] =
        [("References", 18), ("Misses", 18), ("MissRate(%)", 12), ("HitRate(%)", 12), ("MPKI", 10), ("LoadDens", 10)]
            .map(|(header, width)| Column::number(header, width));
    [Column::text("Level", 10), references, misses, miss_rate, hit_rate, mpki, density]
}

fn level_cells(counters: &Counters, level: Level) -> [String; 7] {
    let tally = counters.level(level).unwrap_or_default();
    let [references, misses] =
        [tally.references, tally.misses].map(|number| tally.scaled(number).map_or("unavailable".into(), count));
    let (missed, hit) =
        (tally.miss_rate().map(|rate| 100.0 * rate), tally.miss_rate().map(|rate| 100.0 - 100.0 * rate));
    [
        level.name().into(),
        references,
        misses,
        decimal(missed, 2),
        decimal(hit, 2),
        decimal(tally.mpki(), 1),
        decimal(tally.load_density(), 3),
    ]
}

/// IPC, GHz and GIPS.
fn cpu_cells(counters: &Counters) -> [String; 3] {
    [counters.ipc(), counters.per_ns(|cpu| cpu.references), counters.per_ns(|cpu| cpu.instructions)]
        .map(|value| decimal(value, 2))
}

/// Why a level, or one of its two events, is missing.
fn problem(counters: &Counters, level: Level) -> Option<Unavailable> {
    let is_partial = |tally: Tally| tally.references.is_none() || level != Level::Cpu && tally.misses.is_none();
    counters.level(level).map_or_else(Some, |tally| is_partial(tally).then_some(Unavailable::NoSuchEvent))
}

fn problem_lines<'a>(all: impl Iterator<Item = (&'a Counters, Level)>) -> Vec<String> {
    let mut by_cause = indexmap::IndexMap::<String, indexmap::IndexSet<&str>>::new();
    for (counters, level) in all {
        if let Some(why) = problem(counters, level) {
            by_cause.entry(why.to_string()).or_default().insert(if level == Level::Cpu { "IPC" } else { level.name() });
        }
    }
    by_cause
        .into_iter()
        .map(|(why, levels)| format!("{} unavailable: {why}", Vec::from_iter(levels).join(", ")))
        .collect()
}

pub fn software_line(counters: &Counters) -> String {
    let Software { task_clock_ns, page_faults, context_switches, migrations, runnable_ns, throttled_ns } =
        counters.software;
    let times = [("waiting for a CPU", runnable_ns), ("throttled", throttled_ns)].into_iter();
    let times = String::from_iter(times.filter_map(|(name, ns)| Some(format!(", {name} {}", units::short_ns(ns?)))));
    let [faults, switches, migrations] =
        [page_faults, context_switches, migrations].map(|number| optional(number, count));
    let (cpu, cores) = (optional(task_clock_ns, units::short_ns), decimal(counters.busy_cores(), 2));
    format!(
        "CPU time {cpu} ({cores} cores){times}, page faults {faults}, context switches {switches}, migrations {migrations}"
    )
}

fn software_table(counters: &Counters) -> Table {
    let Software { task_clock_ns, page_faults, context_switches, migrations, runnable_ns, throttled_ns } =
        counters.software;
    let figures = [
        ("Elapsed(ns)", Some(counters.elapsed_ns)),
        ("CpuTime(ns)", task_clock_ns),
        ("Runnable(ns)", runnable_ns),
        ("Throttled(ns)", throttled_ns),
        ("PageFaults", page_faults),
        ("ContextSwitches", context_switches),
        ("Migrations", migrations),
    ];
    let mut table = Table::new(figures.map(|(header, _)| Column::number(header, 0)));
    table.push(figures.map(|(_, number)| optional(number, |number| number.to_string())));
    table
}

pub fn counters_json(counters: &Counters, levels: &[Level]) -> Map<String, Value> {
    let level = |&level: &Level| {
        let tally = counters.level(level).unwrap_or_default();
        json!({
            "level": level.name(), "references": tally.scaled(tally.references), "misses": tally.scaled(tally.misses),
            "unavailable": problem(counters, level).map(|why| why.to_string()), "miss_rate": tally.miss_rate(), "mpki": tally.mpki(),
            "load_density": tally.load_density(), "running_share": tally.share(),
        })
    };
    let cpu = counters.level(Level::Cpu).unwrap_or_default();
    object(json!({
        "elapsed_ns": counters.elapsed_ns, "levels": Vec::from_iter(levels.iter().map(level)), "ipc": counters.ipc(),
        "cycles": cpu.scaled(cpu.references), "instructions": cpu.scaled(cpu.instructions), "running_share": cpu.share(),
        "ghz": counters.per_ns(|cpu| cpu.references), "gips": counters.per_ns(|cpu| cpu.instructions), "software": counters.software,
    }))
}

pub fn counted_levels(counters: &Counters) -> Vec<Level> {
    Level::CACHES.into_iter().filter(|level| counters.levels.iter().any(|(counted, _)| counted == level)).collect()
}

impl Counted<'_> {
    fn shown<'r>(&self, row: &'r Row) -> &'r Counters {
        if self.is_delta { &row.last } else { &row.whole.counters }
    }

    fn levels(&self, counters: &Counters) -> Vec<Level> {
        if self.asked.is_empty() {
            counted_levels(counters)
        } else {
            Level::CACHES.into_iter().filter(|level| self.asked.contains(level)).collect()
        }
    }

    fn problems(&self, rows: &[Row]) -> Vec<String> {
        let counters = rows.iter().map(|row| self.shown(row));
        problem_lines(counters.flat_map(|counters| {
            self.levels(counters).into_iter().chain([Level::Cpu]).map(move |level| (counters, level))
        }))
    }

    fn of_process(&self, page: Page, row: &Row) -> Page {
        let (counters, levels) = (self.shown(row), self.levels(self.shown(row)));
        let mut table = Table::numbered(level_columns()).fixed();
        levels.iter().for_each(|&level| table.push_numbered(level_cells(counters, level)));
        let mut cpu = Table::new([
            Column::text("", 10),
            Column::number("IPC", 8),
            Column::number("Eff.Freq(GHz)", 14),
            Column::number("GIPS", 10),
        ])
        .fixed();
        for (name, counters) in [("Delta", &row.last), ("Avg", &row.whole.counters)] {
            cpu.push([name.to_owned()].into_iter().chain(cpu_cells(counters)));
        }
        let (events, hardware) = (2 * levels.len() as u32 + 2, row.whole.pmu_counters);
        let multiplexed = if hardware.is_some_and(|hardware| events > hardware) { " -- MULTIPLEXED" } else { "" };
        let shares = Vec::from_iter(levels.iter().chain([&Level::Cpu]).filter_map(|&level| {
            Some(format!("{} {:.0}%", level.name(), 100.0 * counters.level(level).ok()?.share()?))
        }));
        let page = page
            .lines((self.rows.len() > 1).then(|| row.whole.origin.largest.to_string()))
            .for_csv((self.rows.len() > 1).then(|| process_table(&row.whole.origin.largest)))
            .table(table)
            .line("")
            .table(cpu)
            .for_csv(Some(software_table(counters)))
            .line("");
        page.line(format!(
            "Counters: {events}/{} (events/PMU){multiplexed}",
            hardware.map_or("?".into(), |hardware| hardware.to_string())
        ))
        .lines(
            (!shares.is_empty())
                .then(|| format!("Counts are scaled from this share of the time: {}", shares.join(", "))),
        )
        .lines(self.problems(std::slice::from_ref(row)))
        .line(format!("Software: {}", software_line(counters)))
        .lines(reading(counters, &row.last).map(|reading| format!("Reading: {reading}")))
        .line("")
    }

    fn of_cluster(&self, page: Page) -> Page {
        let about = self.about;
        let headers = [
            ("Cores", 0),
            ("Runnable", 1),
            ("Throttled", 3),
            ("Faults/s", 4),
            ("Switches/s", 5),
            ("IPC", 0),
            ("GHz", 7),
            ("GIPS", 6),
        ];
        let figures = headers.map(|(header, rank)| Column::number(header, 0).flexible(rank));
        let mut summary =
            Table::numbered(about.origin_columns().into_iter().chain(figures).chain(about.spread_columns()));
        let mut levels = Table::numbered(
            about
                .origin_columns()
                .into_iter()
                .chain(level_columns().map(|column| column.flexible(0)))
                .chain([Column::number("Counted", 0).flexible(1)]),
        );
        for CountersRow { origin, counters, .. } in self.rows.iter().map(|row| &row.whole) {
            let (software, per_ns) =
                (counters.software, |amount: Option<u64>| Some(amount? as f64 / counters.elapsed_ns.max(1) as f64));
            let threads =
                [software.task_clock_ns, software.runnable_ns, software.throttled_ns].map(|ns| decimal(per_ns(ns), 2));
            let rates = [software.page_faults, software.context_switches]
                .map(|number| per_ns(number).map_or("N/A".into(), |rate| units::rate(rate * 1e9)));
            let spread = about.spread_cells(origin, decimal(per_ns(Some(origin.largest_part)), 2));
            summary.push_numbered(
                about
                    .origin_cells(&origin.largest)
                    .into_iter()
                    .chain(threads)
                    .chain(rates)
                    .chain(cpu_cells(counters))
                    .chain(spread),
            );
            for level in self.levels(counters) {
                let share = counters
                    .level(level)
                    .ok()
                    .and_then(Tally::share)
                    .map_or("N/A".into(), |share| format!("{:.0}%", 100.0 * share));
                levels.push_numbered(
                    about.origin_cells(&origin.largest).into_iter().chain(level_cells(counters, level)).chain([share]),
                );
            }
        }
        let readings = self.rows.iter().take(10).filter_map(|row| {
            Some(format!(
                "{}: {}",
                about.origin_cells(&row.whole.origin.largest).join(" "),
                reading(&row.whole.counters, &row.last)?
            ))
        });
        page.table(summary).table(levels).lines(self.problems(&self.rows)).lines(readings)
    }
}

impl Report for Counted<'_> {
    fn page(&self) -> Page {
        let page = self.about.page(["ubdiag_cachestat", "ubdiag_cluster_cachestat"]);
        let page = if self.about.coverage.is_some() {
            self.of_cluster(page)
        } else {
            self.rows.iter().fold(page, |page, row| self.of_process(page, row))
        };
        page.lines(self.about.note_lines())
    }

    /// The sum of all rows is at the top.
    fn json(&self) -> String {
        let describe = |counters: &Counters, last: &Counters| {
            let mut json = counters_json(counters, &self.levels(counters));
            json.insert("reading".into(), reading(counters, last).into());
            json
        };
        let rows = self.rows.iter().map(|row| {
            origin_json(&row.whole.origin)
                .into_iter()
                .chain(describe(self.shown(row), &row.last))
                .collect::<Map<_, _>>()
        });
        let sum = self
            .rows
            .iter()
            .map(|row| self.shown(row).clone())
            .reduce(|sum, other| sum.beside(&other))
            .unwrap_or_default();
        let mut json = describe(&sum, &sum);
        json.insert("rows".into(), rows.collect());
        self.about.json(json.into())
    }
}
