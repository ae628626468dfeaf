//! Reports across hosts: `correlate`, `tail` and `trace`.

use serde_json::{Value, json};
use ubdiag_protocol::capture::Outcome;
use ubdiag_protocol::report::{Cause, CorrelationReport, Series, TailReport, TailRow, Trace, TraceReport, TraceStage};

use super::frame::{coverage_json, window_json, window_line};
use super::units::{self, optional_ns, short_ns};
use super::{Column, Page, Report, Table, to_json};

const BAR: usize = 30;
/// Smaller rows of a tail are summed into one.
const TAIL_ROWS: usize = 15;
const NETWORK: &str = "(network and queueing)";
const UNATTRIBUTED: &str = "(unattributed)";

pub fn id_text(id: u64) -> String {
    format!("{id:#x}")
}

pub fn stage_name(series: &Series) -> String {
    if series.peer.is_empty() { series.name() } else { format!("{} -> {}", series.name(), series.peer) }
}

/// The keys that name a stage, and then those of `rest`.
pub fn stage_json(node: Option<&str>, series: &Series, rest: Value) -> Value {
    let peer = Some(&series.peer).filter(|peer| !peer.is_empty());
    let names = json!({ "node": node, "program": series.program, "module": series.module, "point": series.point, "peer": peer });
    [names, rest].into_iter().flat_map(|object| object.as_object().cloned().unwrap_or_default()).collect()
}

impl Report for CorrelationReport {
    fn page(&self) -> Page {
        let page =
            Page::new("ubdiag_cluster_correlate").line(window_line(self.window)).coverage(&self.coverage).line("");
        let (name, tried) =
            (self.series.name(), format!("of {} pairs of a node and a point, over {} steps", self.pairs, self.steps));
        let names = ["Node", "Program", "Module", "Point"].map(|header| Column::text(header, 0));
        let mut table = Table::numbered(
            names.into_iter().chain([Column::number("Correlation", 0), Column::number("Lead(s)", 0).flexible(1)]),
        );
        for row in &self.related {
            let Series { program, module, point, .. } = row.series.clone();
            table.push_numbered([
                row.node.clone(),
                program,
                module,
                point,
                format!("{:.2}", row.correlation),
                row.lag_seconds.to_string(),
            ]);
        }
        match self.related.len() {
            0 if self.pairs == 0 => page.line(format!("Nothing could be compared with {name}.")),
            0 => page.line(format!("Nothing is related to {name}, {tried}.")),
            count => page
                .line(format!("Moving with {name}, beyond shared load and chance: {count} {tried}."))
                .line("")
                .table(table),
        }
    }

    fn json(&self) -> String {
        let related = self.related.iter().map(|row| {
            let correlation = (f64::from(row.correlation) * 1e3).round() / 1e3;
            stage_json(
                Some(&row.node),
                &row.series,
                json!({ "correlation": correlation, "lag_ns": row.lag_seconds * 1_000_000_000 }),
            )
        });
        to_json(&json!({
            "window": window_json(self.window), "coverage": coverage_json(&self.coverage),
            "pairs": self.pairs, "steps": self.steps, "related": Vec::from_iter(related),
        }))
    }
}

/// The node, the names, and what JSON calls that kind of row.
fn describe(cause: &Cause) -> (Option<&str>, Series, &'static str) {
    let named = |point: &str| Series { point: point.into(), ..Series::default() };
    match cause {
        Cause::Stage { node, series } => (Some(node), series.clone(), "stage"),
        Cause::Network { node } => (Some(node), named(NETWORK), "network"),
        Cause::Unattributed => (None, named(UNATTRIBUTED), "unattributed"),
    }
}

fn totals<'a>(rows: impl Iterator<Item = &'a TailRow> + Clone) -> (u64, Option<u64>) {
    (rows.clone().map(|row| row.tail_ns).sum(), rows.map(|row| row.typical_ns).sum())
}

impl Report for TailReport {
    fn page(&self) -> Page {
        let page = Page::new("ubdiag_cluster_tail").line(window_line(self.window)).coverage(&self.coverage);
        if self.requests == 0 {
            return page;
        }
        let numbers = [("Tail(ns)", 0), ("Typical(ns)", 2), ("Excess(ns)", 0), ("Share", 1)]
            .map(|(header, rank)| Column::number(header, 0).flexible(rank));
        let mut table = Table::numbered(
            [Column::text("Node", 0), Column::text("Program", 0).flexible(3), Column::text("Stage", 0)]
                .into_iter()
                .chain(numbers),
        );
        let excess =
            |(tail_ns, typical_ns): (u64, Option<u64>)| i128::from(tail_ns) - i128::from(typical_ns.unwrap_or(0));
        let whole = totals(self.rows.iter());
        let cells = |names: [&str; 3], times: (u64, Option<u64>)| {
            let share = format!("{}%", (100.0 * excess(times) as f64 / excess(whole).max(1) as f64).round() as i64);
            names.map(String::from).into_iter().chain([
                times.0.to_string(),
                optional_ns(times.1),
                excess(times).to_string(),
                share,
            ])
        };
        let size = |row: &TailRow| row.tail_ns.max(row.typical_ns.unwrap_or(0));
        let mut sizes = Vec::from_iter(self.rows.iter().map(size));
        sizes.sort_unstable_by(|a, b| b.cmp(a));
        let is_shown = |row: &&TailRow| {
            sizes.get(TAIL_ROWS).is_none_or(|&next| size(row) > next) || row.cause == Cause::Unattributed
        };
        let (shown, rest): (Vec<_>, Vec<_>) = self.rows.iter().partition(is_shown);
        for row in shown {
            let (node, series, _) = describe(&row.cause);
            let name =
                if matches!(row.cause, Cause::Stage { .. }) { stage_name(&series) } else { series.point.clone() };
            table.push_numbered(cells(
                [node.unwrap_or_default(), &series.program, &name],
                (row.tail_ns, row.typical_ns),
            ));
        }
        if !rest.is_empty() {
            table.push_numbered(cells(["", "", &format!("({} more)", rest.len())], totals(rest.iter().copied())));
        }
        table.push([String::new()].into_iter().chain(cells(["", "", "Total"], whole)));
        let partial = if self.partial_requests > 0 {
            format!(", {} of them in part", self.partial_requests)
        } else {
            String::new()
        };
        page.line("")
            .line(format!(
                "{} at P{} or slower, from {}. Calls: {}",
                self.series.name(),
                self.percentile,
                short_ns(self.threshold_ns),
                self.slow_calls
            ))
            .line(format!(
                "Mean time on the critical path in {} captured{partial}, and in {} ordinary ones:",
                self.requests, self.ordinary_requests
            ))
            .line("")
            .table(table)
            .line(format!(
                "Examples, for 'ubdiag cluster trace': {}",
                Vec::from_iter(self.examples.iter().map(|&id| id_text(id))).join(" ")
            ))
    }

    fn json(&self) -> String {
        let stages = self.rows.iter().map(|row| {
            let (node, series, kind) = describe(&row.cause);
            stage_json(node, &series, json!({ "kind": kind, "tail_ns": row.tail_ns, "typical_ns": row.typical_ns }))
        });
        let (tail_ns, typical_ns) = Some(totals(self.rows.iter())).filter(|_| self.requests > 0).unzip();
        to_json(&json!({
            "window": window_json(self.window), "coverage": coverage_json(&self.coverage),
            "percentile": self.percentile, "threshold_ns": self.threshold_ns, "slow_calls": self.slow_calls,
            "requests": self.requests, "partial_requests": self.partial_requests, "ordinary_requests": self.ordinary_requests,
            "tail_ns": tail_ns, "typical_ns": typical_ns, "stages": Vec::from_iter(stages),
            "examples": Vec::from_iter(self.examples.iter().map(|&id| id_text(id))),
        }))
    }
}

pub fn outcome_name(outcome: Outcome) -> &'static str {
    ["good", "bad", "not"][outcome as usize]
}

pub fn end_ns(stage: &TraceStage) -> u64 {
    stage.start_ns.saturating_add(stage.duration_ns)
}

/// Its start and its length.
fn extent_ns(trace: &Trace) -> (u64, u64) {
    let start_ns = trace.stages.iter().map(|stage| stage.start_ns).min().unwrap_or(0);
    (start_ns, trace.stages.iter().map(end_ns).max().unwrap_or(0) - start_ns)
}

fn waterfall(trace: &Trace) -> Table {
    let numbers = [("Start", 2), ("Clock", 3), ("Duration", 0), ("Critical", 1)]
        .map(|(header, rank)| Column::number(header, 0).flexible(rank));
    let mut table = Table::numbered(
        [Column::text("Node", 0), Column::text("Stage", 0)].into_iter().chain(numbers).chain([Column::text(
            "Timeline", 0,
        )
        .flexible(4)
        .uncut()]),
    );
    let (origin_ns, length_ns) = extent_ns(trace);
    let column = |ns: u64| ((ns - origin_ns) as f64 / length_ns.max(1) as f64 * BAR as f64).round() as usize;
    for stage in &trace.stages {
        let depth =
            std::iter::successors(stage.parent, |&parent| trace.stages.get(parent as usize)?.parent).take(32).count();
        let (from, mark) = (
            column(stage.start_ns).min(BAR - 1),
            if stage.outcome == Outcome::Good { String::new() } else { format!(" [{}]", outcome_name(stage.outcome)) },
        );
        let bar = " ".repeat(from) + &"█".repeat(column(end_ns(stage)).saturating_sub(from).max(1));
        let name = format!("{}{}{mark}", "  ".repeat(depth), stage_name(&stage.series));
        let (clock, critical) = (
            format!("±{}", short_ns(stage.clock_bound_ns)),
            if stage.network_ns.is_some() { 0 } else { stage.critical_ns },
        );
        table.push_numbered([
            stage.node.clone(),
            name,
            short_ns(stage.start_ns - origin_ns),
            clock,
            short_ns(stage.duration_ns),
            short_ns(critical),
            bar,
        ]);
        if let Some(network_ns) = stage.network_ns {
            let name = format!("{}{NETWORK}", "  ".repeat(depth + 1));
            table.push_numbered([
                String::new(),
                name,
                String::new(),
                String::new(),
                short_ns(network_ns),
                short_ns(stage.critical_ns),
                String::new(),
            ]);
        }
    }
    table
}

impl Report for TraceReport {
    fn page(&self) -> Page {
        let page = Page::new("ubdiag_cluster_trace").coverage(&self.coverage).line("");
        self.traces.iter().zip(1..).fold(page, |page, (trace, number)| {
            let (start_ns, length_ns) = extent_ns(trace);
            let which =
                if self.traces.len() > 1 { format!(", use {number} of {}", self.traces.len()) } else { String::new() };
            let title = format!(
                "Request {}{which}, at {}: {}",
                id_text(self.id),
                units::moment(start_ns / 1_000_000_000),
                short_ns(length_ns)
            );
            page.line(title)
                .lines(trace.partial.iter().map(|reason| format!("Partial: {reason}")))
                .line("")
                .table(waterfall(trace))
        })
    }

    fn json(&self) -> String {
        let stage = |stage: &TraceStage| {
            let rest = json!({
                "pid": stage.pid, "start_ns": stage.start_ns, "duration_ns": stage.duration_ns, "clock_bound_ns": stage.clock_bound_ns,
                "outcome": outcome_name(stage.outcome), "parent": stage.parent, "critical_ns": stage.critical_ns, "network_ns": stage.network_ns,
            });
            stage_json(Some(&stage.node), &stage.series, rest)
        };
        let trace = |trace: &Trace| json!({ "partial": !trace.partial.is_empty(), "reasons": trace.partial, "stages": Vec::from_iter(trace.stages.iter().map(stage)) });
        let traces = Vec::from_iter(self.traces.iter().map(trace));
        let newest = traces.last().unwrap_or(&Value::Null);
        to_json(
            &json!({ "id": id_text(self.id), "coverage": coverage_json(&self.coverage), "partial": newest["partial"], "stages": newest["stages"], "traces": traces }),
        )
    }
}
