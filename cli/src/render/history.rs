//! `cluster history`: a sparkline for each row, and in CSV and JSON every step's figures.

use serde::Serialize;
use serde::ser::SerializeMap;
use serde_json::Value;
use ubdiag_protocol::report::{Bins, GroupBy, HistoryReport, PointRow, Window};
use ubdiag_protocol::summary::{Figures, Percentile};

use super::cluster::{framed, key_cells, key_columns, marks_json, point_json};
use super::frame::{coverage_json, to_ns, window_json};
use super::points::{PointJson, count_cells, count_columns, serialize_figures, tail_cells, tail_columns};
use super::units::{self, NOT_MEASURED, optional_ns};
use super::{Column, Page, Report, Table, to_json};

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const GAP: char = '?';
const NO_CALLS: char = '·';

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    Calls,
    Bad,
    Avg,
    P50,
    P99,
    P999,
    Max,
}

impl Metric {
    /// `None` in a step without calls to measure.
    fn of(self, figures: &Figures, step: Window) -> Option<f64> {
        let per_second = |count: u64| Some(count as f64 / step.seconds() as f64);
        let ns = match self {
            Self::Calls => return per_second(figures.ticks),
            Self::Bad => return per_second(figures.bad),
            Self::Avg => figures.avg_ns,
            Self::P50 => figures.percentile_ns(Percentile::P50),
            Self::P99 => figures.percentile_ns(Percentile::P99),
            Self::P999 => figures.percentile_ns(Percentile::P999),
            Self::Max => figures.max_ns,
        };
        ns.map(|ns| ns as f64)
    }

    fn is_rate(self) -> bool {
        matches!(self, Self::Calls | Self::Bad)
    }

    fn format(self, value: Option<f64>) -> String {
        value.map_or("N/A".into(), |value| {
            if self.is_rate() { format!("{}/s", units::rate(value)) } else { units::short_ns(value as u64) }
        })
    }
}

pub struct History<'a> {
    pub report: &'a HistoryReport,
    pub by: &'a GroupBy,
    pub metric: Metric,
}

impl History<'_> {
    fn steps_of(&self, row: &PointRow) -> impl Iterator<Item = (Window, Option<&Figures>)> {
        let figures = self.report.series.get(&(row.series.clone(), row.group.clone())).map_or(&[][..], Vec::as_slice);
        self.report.steps.iter().copied().zip(figures.iter().map(Option::as_ref))
    }
}

/// Its least and greatest nanoseconds, and its calls.
fn bin_json(&(bin, calls): &(u16, u64)) -> [u64; 3] {
    let first =
        (usize::from(bin) * HistoryReport::BUCKETS_PER_BIN).min(ubdiag_buckets::COUNT - HistoryReport::BUCKETS_PER_BIN);
    [ubdiag_buckets::lowest(first), ubdiag_buckets::highest(first + HistoryReport::BUCKETS_PER_BIN - 1), calls]
}

impl Report for History<'_> {
    fn page(&self) -> Page {
        let (HistoryReport { whole, steps, marks, .. }, metric) = (self.report, self.metric);
        let measures = [
            Column::number("Overall", 0).flexible(3),
            Column::number("Lowest", 0).flexible(2),
            Column::number("Highest", 0).flexible(1),
        ];
        let mut table = Table::numbered(
            key_columns(self.by).into_iter().chain(measures).chain([Column::text(format!("{metric:?}"), 0).uncut()]),
        );
        for row in &whole.points {
            let values: Vec<_> =
                self.steps_of(row).map(|(step, figures)| figures.map(|figures| metric.of(figures, step))).collect();
            let [lowest, highest] =
                [f64::min, f64::max].map(|pick| values.iter().flatten().flatten().copied().reduce(pick));
            let bar = |value: f64| BARS[(value / highest.unwrap_or(0.0).max(f64::MIN_POSITIVE) * 7.0).round() as usize];
            let sparkline = values.iter().map(|value| value.map_or(GAP, |value| value.map_or(NO_CALLS, bar))).collect();
            let measures = [metric.of(&row.figures, whole.window), lowest, highest].map(|value| metric.format(value));
            table.push_numbered(key_cells(row).into_iter().chain(measures).chain([sparkline]));
        }
        let longest = steps.iter().map(|step| step.seconds()).max().unwrap_or(0);
        let legend = format!(
            "A step is up to {}. Bars run from 0 to Highest; {NO_CALLS} is no calls, and {GAP} a gap with no data.",
            units::span(longest)
        );
        let marks = marks.iter().map(|(name, second)| format!("Mark {name}: {}", units::moment(*second)));
        framed("ubdiag_cluster_history", whole).table(table).line(legend).lines(marks)
    }

    fn csv_table(&self) -> Option<Table> {
        let times = [Column::text("From", 0), Column::text("To", 0)];
        let measures = count_columns().chain([Column::number("P50(ns)", 0)]).chain(tail_columns());
        let mut table = Table::numbered(key_columns(self.by).into_iter().chain(times).chain(measures));
        for row in &self.report.whole.points {
            for (step, figures) in self.steps_of(row) {
                let known = figures.cloned().unwrap_or_default();
                let measures = count_cells(&known)
                    .chain([optional_ns(known.percentile_ns(Percentile::P50))])
                    .chain(tail_cells(&known));
                let measures = measures.map(|cell| if figures.is_some() { cell } else { NOT_MEASURED.into() });
                table.push_numbered(
                    key_cells(row).into_iter().chain([step.from, step.to].map(units::moment)).chain(measures),
                );
            }
        }
        Some(table)
    }

    fn json(&self) -> String {
        /// A gap is `null`.
        struct Step<'a>(Window, &'a Figures, Option<&'a Bins>);
        impl Serialize for Step<'_> {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let mut map = serializer.serialize_map(None)?;
                map.serialize_entry("from_ns", &to_ns(self.0.from))?;
                serialize_figures(&mut map, self.1)?;
                if let Some(bins) = self.2 {
                    map.serialize_entry("histogram", &Vec::from_iter(bins.iter().map(bin_json)))?;
                }
                map.end()
            }
        }
        #[derive(Serialize)]
        struct Row<'a> {
            #[serde(flatten)]
            whole: PointJson<'a>,
            series: Vec<Option<Step<'a>>>,
        }
        #[derive(Serialize)]
        struct Json<'a> {
            window: Value,
            coverage: Value,
            steps: Vec<Value>,
            marks: Vec<Value>,
            points: Vec<Row<'a>>,
        }
        let HistoryReport { whole, steps, marks, .. } = self.report;
        let row = |row| {
            let (whole, steps) = (point_json(row, self.by, whole.window), self.steps_of(row).enumerate());
            let bins = self.report.histograms.get(&(row.series.clone(), row.group.clone()));
            let step = |(at, (step, figures)): (usize, (_, Option<_>))| {
                Some(Step(step, figures?, bins.and_then(|bins| bins.get(at))))
            };
            Row { whole, series: steps.map(step).collect() }
        };
        to_json(&Json {
            window: window_json(whole.window),
            coverage: coverage_json(&whole.coverage),
            steps: steps.iter().copied().map(window_json).collect(),
            marks: marks_json(marks),
            points: whole.points.iter().map(row).collect(),
        })
    }
}
