//! The tables of `show` and `history`, with UbDiag's columns, and the JSON of any point.

use serde::Serialize;
use serde::ser::SerializeMap;
use ubdiag_protocol::report::{Group, LogLine, PointRow, ShowReport, Spread};
use ubdiag_protocol::summary::{Figures, Percentile};

use super::units::{datetime, optional_ns, plain_ns};
use super::{Column, Page, Report, Table, to_json};

const TAIL: [Percentile; 3] = [Percentile::P99, Percentile::P999, Percentile::P9999];

pub fn count_columns() -> impl Iterator<Item = Column> {
    let columns = [
        ("Ticks", 8),
        ("Good", 8),
        ("Bad", 8),
        ("Not", 8),
        ("Total(ns)", 14),
        ("Avg(ns)", 12),
        ("Min(ns)", 12),
        ("Max(ns)", 12),
    ];
    columns.into_iter().map(|(header, width)| Column::number(header, width))
}

pub fn count_cells(figures: &Figures) -> impl Iterator<Item = String> + use<> {
    let counts = [figures.ticks, figures.good, figures.bad, figures.not].map(|count| count.to_string());
    counts
        .into_iter()
        .chain([plain_ns(figures.total_ns, 13)])
        .chain([figures.avg_ns, figures.min_ns, figures.max_ns].map(optional_ns))
}

pub fn tail_columns() -> [Column; 3] {
    ["P99(ns)", "P999(ns)", "P9999(ns)"].map(|header| Column::number(header, 12))
}

pub fn tail_cells(figures: &Figures) -> [String; 3] {
    TAIL.map(|percentile| optional_ns(figures.percentile_ns(percentile)))
}

/// Adds the figures' keys to a JSON object.
pub fn serialize_figures<M: SerializeMap>(map: &mut M, figures: &Figures) -> Result<(), M::Error> {
    for (key, count) in [("ticks", figures.ticks), ("good", figures.good), ("bad", figures.bad), ("not", figures.not)] {
        map.serialize_entry(key, &count)?;
    }
    map.serialize_entry("total_ns", &figures.total_ns)?;
    let times = [figures.avg_ns, figures.min_ns, figures.max_ns].into_iter().chain(figures.percentiles_ns);
    let keys = ["avg_ns", "min_ns", "max_ns", "p50_ns", "p90_ns", "p99_ns", "p999_ns", "p9999_ns"];
    keys.into_iter().zip(times).try_for_each(|(key, ns)| map.serialize_entry(key, &ns))
}

/// A point as a JSON object.
pub struct PointJson<'a> {
    pub row: &'a PointRow,
    /// The key of the label that rows are grouped by.
    pub label: Option<&'a str>,
    /// The length of a cluster report's window.
    pub seconds: Option<u64>,
}

impl<'a> PointJson<'a> {
    pub fn of(row: &'a PointRow) -> Self {
        Self { row, label: None, seconds: None }
    }
}

impl Serialize for PointJson<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (PointRow { series, group, level, figures, spread }, mut map) = (self.row, serializer.serialize_map(None)?);
        for (key, name) in [("program", &series.program), ("module", &series.module), ("point", &series.point)] {
            map.serialize_entry(key, name)?;
        }
        if !series.peer.is_empty() {
            map.serialize_entry("peer", &series.peer)?;
        }
        match group {
            Group::All => {}
            Group::Core(core) => map.serialize_entry("core", core)?,
            Group::Node(node) => map.serialize_entry("node", node)?,
            Group::Process { node, pid } => {
                map.serialize_entry("node", node).and_then(|()| map.serialize_entry("pid", pid))?
            }
            Group::Label(value) => {
                map.serialize_entry("label", &self.label).and_then(|()| map.serialize_entry("value", value))?
            }
        }
        map.serialize_entry("level", level)?;
        serialize_figures(&mut map, figures)?;
        if let Some(seconds) = self.seconds {
            map.serialize_entry("calls_per_second", &(figures.ticks as f64 / seconds as f64))?;
        }
        if let Some(Spread { nodes, slowest }) = spread {
            map.serialize_entry("nodes", nodes)?;
            map.serialize_entry("slowest_node", &slowest.as_ref().map(|(node, _)| node))?;
            map.serialize_entry("slowest_avg_ns", &slowest.as_ref().map(|(_, avg_ns)| avg_ns))?;
        }
        map.end()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    Summary,
    Detail,
    Raw,
    PerfLog,
}

pub struct Show<'a>(pub &'a ShowReport, pub Layout);

impl Report for Show<'_> {
    fn page(&self) -> Page {
        let Self(report, layout) = *self;
        let (name, names) = match layout {
            Layout::PerfLog if report.log.is_empty() => return Page::new("ubdiag_perflog"),
            Layout::PerfLog => return Page::new("ubdiag_perflog").table(log_table(&report.log)),
            Layout::Summary => {
                ("ubdiag_perfpoint_summary", ["Program", "Module", "Point"].map(|header| Column::text(header, 8)))
            }
            Layout::Detail | Layout::Raw => (
                if layout == Layout::Raw { "ubdiag_rawtable" } else { "ubdiag_perfpoint_detail" },
                [Column::number("Core", 4), Column::text("Program", 8), Column::text("Name", 8)],
            ),
        };
        let tail = if layout == Layout::Raw { 0 } else { TAIL.len() };
        let mut table = Table::numbered(
            names
                .into_iter()
                .chain([Column::number("Lvl", 3)])
                .chain(count_columns())
                .chain(tail_columns().into_iter().take(tail)),
        );
        for PointRow { series, group, level, figures, .. } in &report.points {
            let names = match group {
                Group::Core(core) => [core.to_string(), series.program.clone(), series.name()],
                _ => [series.program.clone(), series.module.clone(), series.point.clone()],
            };
            table.push_numbered(
                names
                    .into_iter()
                    .chain([level.to_string()])
                    .chain(count_cells(figures))
                    .chain(tail_cells(figures).into_iter().take(tail)),
            );
        }
        Page::new(name).table(table)
    }

    fn json(&self) -> String {
        #[derive(Serialize)]
        struct Json<'a> {
            #[serde(skip_serializing_if = "Option::is_none")]
            points: Option<Vec<PointJson<'a>>>,
            #[serde(skip_serializing_if = "Option::is_none")]
            calls: Option<Vec<serde_json::Value>>,
            notes: &'a [String],
        }
        let call = |LogLine { series, wall_ns, pid, tid, cpu, level, duration_ns }: &LogLine| {
            serde_json::json!({
                "program": series.program, "module": series.module, "point": series.point, "level": level,
                "end_ns": wall_ns, "pid": pid, "tid": tid, "cpu": cpu, "duration_ns": duration_ns,
            })
        };
        let (report, is_log) = (self.0, self.1 == Layout::PerfLog);
        let points = (!is_log).then(|| report.points.iter().map(PointJson::of).collect());
        to_json(&Json { points, calls: is_log.then(|| report.log.iter().map(call).collect()), notes: &report.notes })
    }
}

fn log_table(lines: &[LogLine]) -> Table {
    let numbers =
        [("PID", 6), ("TID", 8), ("CPU", 5), ("Level", 5)].map(|(header, width)| Column::number(header, width));
    let rest = [Column::text("Program", 14), Column::text("Module.Point", 28), Column::number("Cost(ns)", 10)];
    let (mut table, zone) = (
        Table::new([Column::text("Datetime", 34)].into_iter().chain(numbers).chain(rest)).fixed(),
        jiff::tz::TimeZone::system(),
    );
    for line in lines {
        let numbers = [line.pid, line.tid, line.cpu.into(), line.level.into()].map(|number| number.to_string());
        let rest = [line.series.program.clone(), line.series.name(), line.duration_ns.to_string()];
        table.push([datetime(line.wall_ns, &zone)].into_iter().chain(numbers).chain(rest));
    }
    table
}

/// Records of `ubdiag history`, newest first: each a monotonic time and its rows. In full, there is only one.
pub struct Records<'a> {
    pub records: &'a [(u64, Vec<PointRow>)],
    pub is_in_full: bool,
}

impl Report for Records<'_> {
    fn page(&self) -> Page {
        let Some((newest_ns, newest)) = self.records.first() else {
            return Page::new("ubdiag_history").line("No dump history available");
        };
        if self.is_in_full {
            let names = [Column::text("Module", 8), Column::text("Point", 8), Column::number("Lvl", 3)];
            let mut table = Table::numbered(names.into_iter().chain(count_columns()).chain(tail_columns()));
            for PointRow { series, level, figures, .. } in newest {
                let names = [series.module.clone(), series.point.clone(), level.to_string()];
                table.push_numbered(names.into_iter().chain(count_cells(figures)).chain(tail_cells(figures)));
            }
            return Page::new("ubdiag_history_detail")
                .line(format!("Dump Record - Timestamp: {newest_ns}"))
                .table(table);
        }
        let columns = [
            Column::number("Timestamp(ns)", 18),
            Column::text("Module.Point", 8),
            Column::number("Lvl", 3),
            Column::number("DeltaTicks", 10),
            Column::number("Avg(ns)", 12),
        ];
        let mut table = Table::numbered(columns.into_iter().chain(tail_columns()));
        for (timestamp_ns, rows) in self.records {
            for PointRow { series, level, figures, .. } in rows {
                let cells = [
                    timestamp_ns.to_string(),
                    series.name(),
                    level.to_string(),
                    figures.ticks.to_string(),
                    optional_ns(figures.avg_ns),
                ];
                table.push_numbered(cells.into_iter().chain(tail_cells(figures)));
            }
        }
        Page::new("ubdiag_history").table(table)
    }

    fn json(&self) -> String {
        #[derive(Serialize)]
        struct Record<'a> {
            timestamp_ns: u64,
            points: Vec<PointJson<'a>>,
        }
        let records = self.records.iter().map(|(timestamp_ns, rows)| Record {
            timestamp_ns: *timestamp_ns,
            points: rows.iter().map(PointJson::of).collect(),
        });
        to_json(&std::collections::BTreeMap::from([("records", Vec::from_iter(records))]))
    }
}
