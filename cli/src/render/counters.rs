//! `cachestat`

use serde_json::{Map, Value, json};
use ubdiag_protocol::report::{Counters, CountersRow, Level, Software, Tally, Unavailable};

use super::observed::origin_json;
use super::units::{self, count};
use super::{Column, Page, Report, Table, object};
use crate::observe::About;

/// Fewer say nothing.
const LEAST_INSTRUCTIONS: u64 = 100_000;
const STALLED_IPC: f64 = 0.7;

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

fn ipc(counters: &Counters) -> Option<f64> {
    counters.level(Level::Cpu).ok()?.ipc()
}

/// IPC, GHz and GIPS.
fn cpu_cells(counters: &Counters) -> [String; 3] {
    [ipc(counters), counters.per_ns(|cpu| cpu.references), counters.per_ns(|cpu| cpu.instructions)]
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

/// What the numbers say, in one line. `last` is of the last interval.
pub fn reading(whole: &Counters, last: &Counters) -> Option<String> {
    let telling = |level| {
        whole.level(level).ok().filter(|tally| tally.instructions.is_none_or(|count| count >= LEAST_INSTRUCTIONS))
    };
    let judge = |level: Level| {
        let (tally, name) = (telling(level)?, level.name());
        let rate = tally.miss_rate().map(|rate| {
            let (rank, word) = [(0.10, (3, "bad")), (0.05, (2, "worth a look")), (0.02, (1, "fair"))]
                .into_iter()
                .find(|&(least, _)| rate > least)
                .map_or((0, "good"), |(_, verdict)| verdict);
            (rank, format!("miss rate {:.1}% ({word})", 100.0 * rate))
        });
        let mpki = tally.mpki().map(|mpki| {
            let (rank, word) = [(30.0, (3, "very high")), (15.0, (2, "high")), (5.0, (1, "moderate"))]
                .into_iter()
                .find(|&(least, _)| mpki >= least)
                .map_or((0, "good"), |(_, verdict)| verdict);
            (rank, format!("MPKI {mpki:.1} ({word})"))
        });
        let (ranks, texts): (Vec<u8>, Vec<String>) = rate.into_iter().chain(mpki).unzip();
        Some((ranks.into_iter().max()?, format!("{name} {}", texts.join(", "))))
    };
    let judged = Vec::from_iter(Level::CACHES.into_iter().filter_map(judge));
    let mut parts = Vec::from_iter(judged.iter().filter(|(rank, _)| *rank > 0).map(|(_, text)| text.clone()));
    if parts.is_empty() && !judged.is_empty() {
        parts.push("miss rates and MPKI are good".into());
    }
    let own_ipc = telling(Level::Cpu).and_then(Tally::ipc);
    let is_stalled = own_ipc.is_some_and(|ipc| ipc < STALLED_IPC) && ipc(last).is_none_or(|ipc| ipc < STALLED_IPC);
    parts.extend(own_ipc.map(|ipc| format!("IPC {ipc:.2}{}", if is_stalled { " suggests stalls" } else { "" })));
    // Several cores stall on lines that miss the first cache, and yet do not come from memory: they come from each other.
    let mpki = |level| telling(level).and_then(Tally::mpki);
    let stays_on_chip = |first: f64| {
        first >= 5.0
            && mpki(Level::LastLevel).is_some_and(|last| last < first / 5.0)
            && mpki(Level::DataTlb).is_none_or(|tlb| tlb < first / 5.0)
    };
    if is_stalled
        && whole.busy_cores().is_some_and(|cores| cores > 1.3)
        && mpki(Level::L1Data).is_some_and(stays_on_chip)
    {
        parts.push("false sharing is a suspect".into());
    }
    (!parts.is_empty()).then(|| parts.join("; "))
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
        "elapsed_ns": counters.elapsed_ns, "levels": Vec::from_iter(levels.iter().map(level)), "ipc": ipc(counters),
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
            .table(table)
            .line("")
            .table(cpu)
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Each level has its references and misses for 1,000 million instructions.
    fn read(cores: u64, cycles: u64, levels: &[(Level, u64, u64)]) -> Option<String> {
        let tally = |references: u64, misses: Option<u64>| {
            Ok(Tally {
                references: Some(references * 1_000_000),
                misses: misses.map(|misses| misses * 1_000_000),
                instructions: Some(1_000_000_000),
                enabled_ns: 9,
                running_ns: 9,
            })
        };
        let levels = levels
            .iter()
            .map(|&(level, references, misses)| (level, tally(references, Some(misses))))
            .chain([(Level::Cpu, tally(cycles, None))]);
        let counters = Counters {
            elapsed_ns: 100,
            software: Software { task_clock_ns: Some(cores * 100), ..Software::default() },
            levels: levels.collect(),
        };
        reading(&counters, &counters)
    }

    #[test]
    fn the_reading_follows_the_thresholds() {
        assert_eq!(read(1, 400, &[(Level::L1Data, 300, 3)]).unwrap(), "miss rates and MPKI are good; IPC 2.50");
        assert_eq!(
            read(1, 1000, &[(Level::L1Data, 300, 18)]).unwrap(),
            "L1-dcache miss rate 6.0% (worth a look), MPKI 18.0 (high); IPC 1.00"
        );
        assert_eq!(
            read(1, 2000, &[(Level::LastLevel, 100, 40)]).unwrap(),
            "LLC miss rate 40.0% (bad), MPKI 40.0 (very high); IPC 0.50 suggests stalls"
        );
        assert_eq!(reading(&Counters::default(), &Counters::default()), None);
    }

    #[test]
    fn false_sharing_is_suspected_only_of_several_stalled_cores_whose_misses_stay_on_the_chip() {
        let suspects = |cores, cycles, far| {
            read(cores, cycles, &[(Level::L1Data, 300, 40), (Level::LastLevel, 40, far)])
                .unwrap()
                .contains("false sharing")
        };
        assert_eq!(
            [suspects(2, 5000, 0), suspects(1, 5000, 0), suspects(2, 500, 0), suspects(2, 5000, 35)],
            [true, false, false, false]
        );
    }
}
