//! `cluster outliers`

use serde_json::{Value, json};
use ubdiag_protocol::report::{Outlier, OutliersReport, Place};

use super::frame::{coverage_json, to_ns, window_json, window_line};
use super::requests::stage_json;
use super::{Column, Page, Report, Table, to_json, units};

pub fn place_text(place: &Place) -> String {
    match place {
        Place::Node(node) => node.clone(),
        Place::Target(peer) => format!("calls to {peer}"),
        Place::Link { from, to } => format!("{from} -> {to}"),
        Place::Labelled(labels) if labels.is_empty() => "nodes without labels".into(),
        Place::Labelled(labels) => format!("nodes with {labels}"),
        Place::Everywhere => "most nodes".into(),
    }
}

fn verdict(outlier: &Outlier) -> &'static str {
    if outlier.is_busy { "busy" } else { "slow" }
}

pub fn outlier_json(outlier: &Outlier) -> Value {
    let (kind, caller) = match &outlier.place {
        Place::Node(_) => ("node", None),
        Place::Target(_) => ("target", None),
        Place::Link { from, .. } => ("link", Some(from)),
        Place::Labelled(_) => ("labelled", None),
        Place::Everywhere => ("everywhere", None),
    };
    let victim_of = outlier.victim_of.as_ref().map(|(place, series)| stage_json(place.node(), series, json!({})));
    let rest = json!({
        "verdict": verdict(outlier), "kind": kind, "caller": caller, "peers": outlier.peers, "victim_of": victim_of,
        "avg_ns": outlier.mean_ns[0] as u64, "usual_avg_ns": outlier.mean_ns[1] as u64,
        "calls_per_second": outlier.calls_per_second[0], "usual_calls_per_second": outlier.calls_per_second[1],
        "since_ns": to_ns(outlier.when.from), "until_ns": outlier.is_over.then(|| to_ns(outlier.when.to)),
    });
    stage_json(outlier.place.node(), &outlier.series, rest)
}

pub fn when_text(report: &OutliersReport, since: u64, until: Option<u64>) -> String {
    let start = format!("{}{}", units::moment(since), if since <= report.window.from { " or earlier" } else { "" });
    until.map_or(format!("since {start}"), |until| format!("from {start} until {}", units::moment(until)))
}

pub fn basis_line(report: &OutliersReport) -> String {
    let needs = "calls on at least 3 nodes, for 5 seconds";
    match (report.compared, report.too_little) {
        (0, _) => format!("There is too little to compare across nodes: a point needs {needs}."),
        (compared, 0) => format!("{compared} points were compared across nodes."),
        (compared, rest) => {
            format!("{compared} points were compared across nodes; {rest} had too little to compare, lacking {needs}.")
        }
    }
}

pub fn basis_json(report: &OutliersReport) -> serde_json::Map<String, Value> {
    super::object(json!({
        "window": window_json(report.window), "coverage": coverage_json(&report.coverage),
        "compared": report.compared, "too_little_to_compare": report.too_little,
    }))
}

impl Report for OutliersReport {
    fn page(&self) -> Page {
        let page = Page::new("ubdiag_cluster_outliers")
            .line(window_line(self.window))
            .coverage(&self.coverage)
            .line(basis_line(self));
        if self.outliers.is_empty() {
            return page.lines((self.compared > 0).then(|| "No node stands out from its peers.".into()));
        }
        let texts = [("Where", 0), ("Verdict", 0), ("Program", 4), ("Point", 0)]
            .map(|(header, rank)| Column::text(header, 0).flexible(rank));
        let numbers = [("Avg", 0), ("PeersAvg", 0), ("Calls/s", 3), ("PeersCalls/s", 3)]
            .map(|(header, rank)| Column::number(header, 0).flexible(rank));
        let mut table = Table::numbered(
            texts
                .into_iter()
                .chain(numbers)
                .chain([Column::text("VictimOf", 0).flexible(1), Column::text("When", 0).flexible(2)]),
        );
        for outlier in &self.outliers {
            let verdict = if outlier.victim_of.is_some() && !outlier.is_busy { "victim" } else { verdict(outlier) };
            let names =
                [place_text(&outlier.place), verdict.into(), outlier.series.program.clone(), outlier.series.name()];
            let culprit = outlier
                .victim_of
                .as_ref()
                .map_or("-".into(), |(place, series)| format!("{} {}", place_text(place), series.name()));
            let (means, rates) = (
                outlier.mean_ns.map(|ns| units::short_ns(ns as u64)),
                outlier.calls_per_second.map(|rate| units::rate(rate.into())),
            );
            let when = when_text(self, outlier.when.from, outlier.is_over.then_some(outlier.when.to));
            table.push_numbered(names.into_iter().chain(means).chain(rates).chain([culprit, when]));
        }
        page.line("").table(table)
    }

    fn csv_table(&self) -> Option<Table> {
        let keys = [
            "node",
            "kind",
            "caller",
            "verdict",
            "program",
            "module",
            "point",
            "avg_ns",
            "usual_avg_ns",
            "calls_per_second",
            "usual_calls_per_second",
            "since_ns",
            "until_ns",
        ];
        let mut table = Table::new(keys.into_iter().chain(["victim_of"]).map(|key| Column::text(key, 0)));
        let cell = |value: &Value| {
            value.as_str().map_or_else(|| if value.is_null() { String::new() } else { value.to_string() }, String::from)
        };
        for row in self.outliers.iter().map(outlier_json) {
            table.push(keys.map(|key| cell(&row[key])).into_iter().chain([cell(&row["victim_of"]["node"])]));
        }
        Some(table)
    }

    fn json(&self) -> String {
        let mut json = basis_json(self);
        json.insert("outliers".into(), self.outliers.iter().map(outlier_json).collect());
        to_json(&json)
    }
}
