//! `cluster show`, `nodes`, `node` and `status`.

use std::collections::HashMap;

use serde::Serialize;
use serde_json::{Value, json};
use ubdiag_protocol::report::{
    Coverage, Group, GroupBy, NodeReport, NodeRow, NodesReport, PointRow, PointsReport, StatusReport, Window,
};
use ubdiag_protocol::summary::Percentile;

use super::frame::{coverage_json, to_ns, window_json, window_line};
use super::memory::watched;
use super::points::{PointJson, count_cells, count_columns, tail_cells, tail_columns};
use super::units::{self, optional_ns};
use super::{Column, Page, Report, Table, to_json};

/// A page that begins with a report's window and coverage.
pub fn framed(name: &'static str, report: &PointsReport) -> Page {
    let is_capped = report.points.iter().any(|row| row.series == ubdiag_protocol::report::Series::other());
    let capped = is_capped.then(|| {
        "Note: (other) is the points of nodes that have more than 8,192 in an hour; --by node names them".into()
    });
    Page::new(name).line(window_line(report.window)).coverage(&report.coverage).lines(capped).line("")
}

/// The columns that say which series and group a row is of.
pub fn key_columns(by: &GroupBy) -> Vec<Column> {
    let group = match by {
        GroupBy::Nothing => vec![],
        GroupBy::Node => vec![Column::text("Node", 0)],
        GroupBy::Process => vec![Column::text("Node", 0), Column::number("PID", 0)],
        GroupBy::Peer => vec![Column::text("Peer", 0)],
        GroupBy::Link => vec![Column::text("Caller", 0), Column::text("Peer", 0)],
        GroupBy::Label(key) => vec![Column::text(key.clone(), 0)],
    };
    ["Program", "Module", "Point"].map(|header| Column::text(header, 0)).into_iter().chain(group).collect()
}

pub fn key_cells(row: &PointRow) -> Vec<String> {
    let group = match &row.group {
        Group::All | Group::Core(_) => vec![],
        Group::Node(node) => vec![node.clone()],
        Group::Process { node, pid } => vec![node.clone(), pid.map_or("several".into(), |pid| pid.to_string())],
        Group::Label(value) => vec![value.clone().unwrap_or("(none)".into())],
    };
    [&row.series.program, &row.series.module, &row.series.point]
        .into_iter()
        .cloned()
        .chain(group)
        .chain(Some(row.series.peer.clone()).filter(|peer| !peer.is_empty()))
        .collect()
}

pub fn rate_cell(row: &PointRow, window: Window) -> String {
    units::rate(row.figures.ticks as f64 / window.seconds().max(1) as f64)
}

pub fn point_json<'a>(row: &'a PointRow, by: &'a GroupBy, window: Window) -> PointJson<'a> {
    PointJson {
        row,
        label: if let GroupBy::Label(key) = by { Some(key) } else { None },
        seconds: Some(window.seconds()),
    }
}

pub struct Points<'a>(pub &'a PointsReport, pub &'a GroupBy);

impl Report for Points<'_> {
    fn page(&self) -> Page {
        let Self(report, by) = *self;
        let merges_nodes = by.merges_nodes();
        let measures = [Column::number("Lvl", 0)]
            .into_iter()
            .chain(count_columns())
            .chain([Column::number("P50(ns)", 0)])
            .chain(tail_columns())
            .chain([Column::number("Calls/s", 0)]);
        // Lvl, Ticks, Good, Bad, Not, Total, Avg, Min, Max, P50, P99, P999, P9999, Calls/s.
        let ranked =
            measures.zip([10, 5, 12, 3, 8, 13, 7, 11, 6, 1, 0, 6, 9, 2]).map(|(column, rank)| column.flexible(rank));
        let spread =
            [Column::number("Nodes", 0).flexible(4), Column::text("Slowest", 0)].into_iter().filter(|_| merges_nodes);
        let mut table = Table::numbered(key_columns(by).into_iter().chain(ranked).chain(spread));
        for row in &report.points {
            let spread = row.spread.iter().flat_map(|spread| {
                [spread.nodes.to_string(), spread.slowest.as_ref().map_or("N/A".into(), |(node, _)| node.clone())]
            });
            let measures = [row.level.to_string()]
                .into_iter()
                .chain(count_cells(&row.figures))
                .chain([optional_ns(row.figures.percentile_ns(Percentile::P50))]);
            table.push_numbered(
                key_cells(row)
                    .into_iter()
                    .chain(measures)
                    .chain(tail_cells(&row.figures))
                    .chain([rate_cell(row, report.window)])
                    .chain(spread),
            );
        }
        framed("ubdiag_cluster_show", report).table(table)
    }

    fn json(&self) -> String {
        #[derive(Serialize)]
        struct Json<'a> {
            window: Value,
            coverage: Value,
            points: Vec<PointJson<'a>>,
        }
        let Self(PointsReport { window, coverage, points }, by) = *self;
        let points = points.iter().map(|row| point_json(row, by, *window)).collect();
        to_json(&Json { window: window_json(*window), coverage: coverage_json(coverage), points })
    }
}

fn node_json(node: &NodeRow) -> Value {
    json!({
        "name": node.name, "connected": node.connected, "revoked": node.revoked, "labels": node.labels,
        "version": node.version, "address": node.address, "silent_ns": node.silent_seconds.map(to_ns),
        "clock_offset_ns": node.clock.map(|clock| clock.offset_ns),
        "clock_bound_ns": node.clock.map(|clock| clock.bound_ns),
        "clock_drift_ppb": node.clock.and_then(|clock| clock.drift_ppb),
        "certificate_expires_ns": node.certificate_expires_at.map(to_ns),
    })
}

fn nodes_table(nodes: &[NodeRow]) -> Table {
    let texts = |columns: &[(&'static str, u8)]| {
        Vec::from_iter(columns.iter().map(|&(header, rank)| Column::text(header, 0).flexible(rank)))
    };
    let clocks =
        [("ClockOffset", 1), ("Bound", 2), ("Drift", 5)].map(|(header, rank)| Column::number(header, 0).flexible(rank));
    let mut table = Table::numbered(
        [texts(&[("Node", 0), ("State", 0), ("Address", 3), ("Version", 4)]), clocks.into(), texts(&[("Labels", 0)])]
            .concat(),
    );
    for node in nodes {
        let state = match node.silent_seconds {
            _ if node.revoked => "revoked".into(),
            Some(seconds) if seconds > 3 => format!("silent for {}", units::span(seconds)),
            _ if node.connected => "connected".into(),
            Some(_) => "disconnected".into(),
            None => "not heard from".into(),
        };
        let unknown = |cell: Option<String>| cell.unwrap_or("N/A".into());
        table.push_numbered([
            node.name.clone(),
            state,
            unknown(node.address.clone()),
            unknown(node.version.clone()),
            unknown(node.clock.map(|clock| units::signed_ns(clock.offset_ns))),
            unknown(node.clock.map(|clock| units::short_ns(clock.bound_ns))),
            unknown(
                node.clock.and_then(|clock| clock.drift_ppb).map(|ppb| format!("{:+.0} ppm", f64::from(ppb) / 1e3)),
            ),
            Vec::from_iter(node.labels.iter().map(|(key, value)| format!("{key}={value}"))).join(" "),
        ]);
    }
    table
}

impl Report for NodesReport {
    fn page(&self) -> Page {
        Page::new("ubdiag_cluster_nodes").coverage(&self.coverage).line("").table(nodes_table(&self.nodes))
    }

    fn json(&self) -> String {
        to_json(
            &json!({ "coverage": coverage_json(&self.coverage), "nodes": Vec::from_iter(self.nodes.iter().map(node_json)) }),
        )
    }
}

/// Each of the node's rows with the cluster's row for the same point.
fn beside_cluster(report: &NodeReport) -> impl Iterator<Item = (&PointRow, Option<&PointRow>)> {
    let cluster: HashMap<_, _> = report.cluster.iter().map(|row| (&row.series, row)).collect();
    report.own.points.iter().map(move |row| (row, cluster.get(&row.series).copied()))
}

impl Report for NodeReport {
    fn page(&self) -> Page {
        let page = framed("ubdiag_cluster_node", &self.own).table(nodes_table(std::slice::from_ref(&self.node)));
        let page = match &self.processes {
            Err(reason) => page.line(format!("Processes: not known, since {reason}")).line(""),
            Ok(report) => {
                let numbers = ["Points", "SharedMemory", "LostCalls"].map(|header| Column::number(header, 0));
                let mut table = Table::numbered(
                    [Column::number("PID", 0), Column::text("Program", 0), Column::text("State", 0)]
                        .into_iter()
                        .chain(numbers),
                );
                for process in &report.processes {
                    let state = if process.running { "running" } else { "exited" }.into();
                    table.push_numbered([
                        process.pid.to_string(),
                        process.program.clone(),
                        state,
                        process.points.to_string(),
                        units::bytes(process.shared_bytes),
                        process.lost_calls.to_string(),
                    ]);
                }
                page.lines(report.notes.iter().map(|note| format!("Note: {note}"))).table(table)
            }
        };
        let page = watched::add_to(page, &self.watched);
        let measures = [
            ("Ticks", 6),
            ("Bad", 4),
            ("Calls/s", 3),
            ("Avg(ns)", 5),
            ("ClusterAvg", 5),
            ("P50(ns)", 2),
            ("ClusterP50", 2),
            ("P99(ns)", 0),
            ("ClusterP99", 1),
            ("Avg/Cluster", 0),
        ];
        let mut table = Table::numbered(
            key_columns(&GroupBy::Nothing)
                .into_iter()
                .chain(measures.map(|(header, rank)| Column::number(header, 0).flexible(rank))),
        );
        for (own, cluster) in beside_cluster(self) {
            let times = |row: &PointRow| {
                [
                    row.figures.avg_ns,
                    row.figures.percentile_ns(Percentile::P50),
                    row.figures.percentile_ns(Percentile::P99),
                ]
            };
            let (own_ns, cluster_ns) = (times(own), cluster.map(times).unwrap_or_default());
            let pairs = own_ns.into_iter().zip(cluster_ns).flat_map(|(own, cluster)| [own, cluster]).map(optional_ns);
            let ratio = own_ns[0]
                .zip(cluster_ns[0].filter(|&ns| ns > 0))
                .map_or("N/A".into(), |(own, cluster)| format!("{:.2}", own as f64 / cluster as f64));
            let counts = [own.figures.ticks.to_string(), own.figures.bad.to_string(), rate_cell(own, self.own.window)];
            table.push_numbered(key_cells(own).into_iter().chain(counts).chain(pairs).chain([ratio]));
        }
        page.table(table)
    }

    fn json(&self) -> String {
        #[derive(Serialize)]
        struct Beside<'a> {
            #[serde(flatten)]
            own: PointJson<'a>,
            cluster: Option<PointJson<'a>>,
        }
        #[derive(Serialize)]
        struct Json<'a> {
            #[serde(flatten)]
            about: Value,
            points: Vec<Beside<'a>>,
        }
        let point = |row| point_json(row, &GroupBy::Nothing, self.own.window);
        let about = json!({
            "window": window_json(self.own.window), "coverage": coverage_json(&self.own.coverage), "node": node_json(&self.node),
            "processes": self.processes.as_ref().ok().map(|report| &report.processes),
            "watched": watched::json(&self.watched),
            "notes": self.processes.as_ref().map_or_else(|reason| vec![reason.clone()], |report| report.notes.clone()),
        });
        to_json(&Json {
            about,
            points: beside_cluster(self)
                .map(|(own, cluster)| Beside { own: point(own), cluster: cluster.map(point) })
                .collect(),
        })
    }
}

impl Report for StatusReport {
    fn page(&self) -> Page {
        let texts = |headers: &[&'static str]| Table::numbered(headers.iter().map(|&header| Column::text(header, 0)));
        let (mut coordinators, mut problems) = (
            Table::numbered(
                [
                    ("Coordinator", 0),
                    ("Role", 0),
                    ("Version", 3),
                    ("Nodes", 0),
                    ("HistorySince", 2),
                    ("HistorySize", 1),
                ]
                .map(|(header, rank)| Column::text(header, 0).flexible(rank)),
            ),
            Vec::new(),
        );
        for row in &self.coordinators {
            let role = match &row.health {
                Err(_) => "unreachable",
                _ if self.leader.as_ref() == Some(&row.address) => "leader",
                _ if row.voter => "voter",
                _ => "learner",
            };
            let health = row.health.as_ref().map_or(["N/A"; 4].map(String::from), |health| {
                let size =
                    format!("{} of {}", units::bytes(health.history_bytes), units::bytes(health.history_cap_bytes));
                [
                    health.version.clone(),
                    health.connected_nodes.to_string(),
                    health.history.map_or("N/A".into(), |span| units::moment(span.from)),
                    size,
                ]
            });
            coordinators.push_numbered([row.address.clone(), role.into()].into_iter().chain(health));
            let own = row.health.as_ref().map_or_else(std::slice::from_ref, |health| &health.problems);
            problems.extend(own.iter().map(|problem| format!("Problem: {}: {problem}", row.address)));
        }
        let voters = || self.coordinators.iter().filter(|row| row.voter);
        let has_quorum = voters().filter(|row| row.health.is_ok()).count() * 2 > voters().count();
        let leader = self.leader.as_deref().unwrap_or(if has_quorum {
            "none yet (an election is under way)"
        } else {
            "none (no quorum: reports work, but nothing can enrol or change)"
        });
        let coverage = Coverage { notes: Vec::new(), ..self.coverage.clone() };
        let page =
            Page::new("ubdiag_cluster_status").line(format!("Leader: {leader}")).coverage(&coverage).lines(problems);
        let (mut operators, mut marks) = (texts(&["Operator", "Role"]), texts(&["Mark", "Time"]));
        for (name, role, is_revoked) in &self.operators {
            operators.push_numbered([name.clone(), if *is_revoked { "revoked".into() } else { role.to_string() }]);
        }
        self.marks.iter().for_each(|(name, second)| marks.push_numbered([name.clone(), units::moment(*second)]));
        [operators, marks]
            .into_iter()
            .filter(|table| !table.cells.is_empty())
            .fold(page.line("").table(coordinators), Page::table)
    }

    fn json(&self) -> String {
        let coordinators = self.coordinators.iter().map(|row| {
            let health = row.health.as_ref().ok();
            json!({
                "address": row.address, "reachable": health.is_some(), "voter": row.voter,
                "version": health.map(|health| &health.version), "connected_nodes": health.map(|health| health.connected_nodes),
                "history": health.and_then(|health| health.history).map(window_json), "history_bytes": health.map(|health| health.history_bytes),
                "problems": row.health.as_ref().map_or_else(std::slice::from_ref, |health| &health.problems),
            })
        });
        let operators = self
            .operators
            .iter()
            .map(|(name, role, revoked)| json!({ "name": name, "role": role, "revoked": revoked }));
        to_json(&json!({
            "leader": self.leader, "answered_by": self.answered_by, "coordinators": Vec::from_iter(coordinators),
            "operators": Vec::from_iter(operators), "marks": marks_json(&self.marks), "coverage": coverage_json(&self.coverage),
        }))
    }
}

pub fn marks_json(marks: &[(String, u64)]) -> Vec<Value> {
    marks.iter().map(|(name, second)| json!({ "name": name, "time_ns": to_ns(*second) })).collect()
}
