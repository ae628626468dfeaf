//! `cluster why`

use serde_json::json;
use ubdiag_protocol::report::{Fault, Finding, Load, Outlier, OutliersReport, Place, TcpPath, WhyReport, some_of};

use super::frame::{to_ns, window_line};
use super::memory::growth;
use super::outliers::{basis_json, basis_line, outlier_json, place_text, when_text};
use super::terminal::ALARM;
use super::{Column, Page, Report, Table, to_json, units};

const LISTED: usize = 4;

/// A finding in words.
struct Told {
    cause: &'static str,
    what: String,
    when: String,
    evidence: Vec<String>,
    same: Vec<String>,
    not_measured: Vec<&'static str>,
    next: String,
}

/// Programs choose their own names, and the command is meant to be pasted.
fn word(text: &str) -> String {
    shlex::try_quote(text).unwrap_or_default().into()
}

fn comparison(outlier: &Outlier) -> String {
    let ([mean, usual], [rate, usual_rate]) = (
        outlier.mean_ns.map(|ns| units::short_ns(ns as u64)),
        outlier.calls_per_second.map(|rate| units::rate(rate.into())),
    );
    let others = if outlier.peers == 0 { "before".into() } else { format!("for {} peers", outlier.peers) };
    format!(
        "{} ({}) takes {mean} at {rate} calls/s, against {usual} at {usual_rate} {others}",
        outlier.series.name(),
        place_text(&outlier.place)
    )
}

fn tcp_text(TcpPath { connections, round_trips_ns, segments, resent }: TcpPath) -> Option<String> {
    let round_trip = units::short_ns(round_trips_ns.checked_div(connections)?);
    Some(format!(
        "a round trip of {round_trip}, and has resent {} of {} segments since it connected",
        units::count(resent),
        units::count(segments)
    ))
}

/// The kind of cause, what is wrong, and the command to run next.
fn headline(finding: &Finding) -> (&'static str, String, String) {
    let (program, nodes) = (&finding.program, some_of(&finding.nodes, LISTED));
    let target =
        format!("--node {} --program {}", word(finding.nodes.first().map_or("", String::as_str)), word(program));
    let percent = |share: Option<f32>| format!("{:.0}%", 100.0 * share.unwrap_or(0.0));
    let (outlier, own) = match (&finding.fault, finding.outliers.first(), finding.loads[0]) {
        (Fault::Throttled, _, own) => {
            return (
                "throttled",
                format!(
                    "{program} on {nodes} is throttled by its cgroup's CPU quota, for {} of the time",
                    percent(own.throttled)
                ),
                format!("timeline {target} --duration 5s"),
            );
        }
        (Fault::WaitsForCpu, _, own) => {
            let next = format!("profile --node {} --all --duration 5s", word(&finding.nodes[0]));
            return (
                "cpu_wait",
                format!("{program} on {nodes} waits for a CPU, for {} of a core's time", percent(own.runnable)),
                next,
            );
        }
        (Fault::Stopped, ..) => {
            let what = format!(
                "{program} on {nodes} has stopped making calls, while its peers go on: it has hung or exited, or has no load"
            );
            return ("stopped", what, format!("timeline {target} --duration 5s"));
        }
        (Fault::Leak(row), ..) => {
            let limit = row
                .seconds_to_limit()
                .map(|seconds| format!(", and reaches its limit in {}", units::rough_span(seconds)))
                .unwrap_or_default();
            return (
                "leak",
                format!("{program} on {nodes} grows by {} a second{limit}", units::bytes(row.bytes_per_second as u64)),
                format!("memstat {target} --duration 10s"),
            );
        }
        (Fault::Errors { series, shares }, ..) => {
            let what = format!(
                "{} of {program} on {nodes} fails {:.1}% of its calls, against the usual {:.1}%",
                series.name(),
                100.0 * shares[0],
                100.0 * shares[1]
            );
            return ("errors", what, format!("cluster show --by node --sort bad --filter {}", word(&series.name())));
        }
        (_, None, _) => {
            return ("unknown", format!("{program} on {nodes} is unlike its peers"), "cluster outliers".into());
        }
        (_, Some(outlier), own) => (outlier, own),
    };
    let (name, factor) = (outlier.series.name(), format!("{} times", units::factor(outlier.factor().into())));
    // A stage that loses far more time than its program runs is waiting.
    let waits = if own.running.is_some_and(|cores| outlier.excess() / 1e9 > 4.0 * cores) { " --off-cpu" } else { "" };
    let (profile, point) = (format!("profile {target} --point {}{waits} --duration 5s", word(&name)), word(&name));
    match (&finding.fault, &outlier.place) {
        (Fault::Build(build), _) => {
            ("build", format!("Build {build:016x} of {program}, on {nodes}, takes {factor} as long in {name}"), profile)
        }
        _ if outlier.is_busy => (
            "busy",
            format!("{nodes} is busy: it has {factor} its peers' calls of {name}"),
            format!("cluster show --by node --filter {point}"),
        ),
        (_, Place::Node(_)) => (
            "slow_stage",
            format!(
                "{name} of {program} on {nodes} takes {factor} as long{}",
                if waits.is_empty() { "" } else { ", off the CPU" }
            ),
            profile,
        ),
        (_, Place::Target(_)) => (
            "slow_target",
            format!("{nodes} is slow for its callers, in nothing that it records: {name} takes {factor} as long"),
            format!("cluster links --filter {point}"),
        ),
        (_, Place::Link { from, to }) => (
            "slow_link",
            format!("The link from {from} to {to} is slow: {name} takes {factor} as long"),
            format!("cluster links --filter {point} --node {}", word(from)),
        ),
        (_, Place::Labelled(_) | Place::Everywhere) => (
            "slow_everywhere",
            format!("{name} of {program} has come to take {factor} as long on {}", place_text(&outlier.place)),
            format!("cluster tail {point}"),
        ),
    }
}

fn tell(finding: &Finding, basis: &OutliersReport) -> Told {
    let ((cause, what, next), first) = (headline(finding), finding.outliers.first());
    let when = when_text(basis, finding.since, first.filter(|outlier| outlier.is_over).map(|outlier| outlier.when.to));
    let when = if matches!(finding.fault, Fault::Errors { .. }) { format!("counted {when}") } else { when };
    let mut told = Told {
        cause,
        what,
        when,
        evidence: Vec::from_iter(first.map(comparison)),
        same: Vec::new(),
        not_measured: Vec::new(),
        next: format!("ubdiag {next}"),
    };
    let others = Vec::from_iter(
        finding
            .outliers
            .iter()
            .skip(1)
            .map(|outlier| format!("{} ({})", outlier.series.name(), place_text(&outlier.place))),
    );
    told.evidence.extend((!others.is_empty()).then(|| format!("It also shows in {}", some_of(&others, LISTED))));
    if let Fault::Leak(row) = &finding.fault {
        told.evidence.extend(growth::explain(row).iter().skip(1).map(|line| line.trim().to_owned()));
    }
    told.evidence.extend(
        finding
            .correlation
            .map(|correlation| format!("It moves with the point asked about (correlation {correlation:.2})")),
    );
    told.evidence.extend(
        finding
            .tail_share
            .map(|share| format!("It has {:.0}% of the time of that point's slowest requests", 100.0 * share)),
    );
    // Each with the least difference that is worth telling.
    let figures = |load: Load| {
        [
            ("cores in use", load.running, 0.05_f32),
            ("threads waiting for a CPU", load.runnable, 0.05),
            ("share of time throttled", load.throttled, 0.02),
            ("page faults a second", load.faults_per_second, 100.0),
            ("IPC", load.ipc, 0.2),
            ("round trip to the coordinator in ms", load.round_trip_ns.map(|ns| ns / 1e6), 5.0),
        ]
    };
    for ((name, own, least), (_, peers, _)) in figures(finding.loads[0]).into_iter().zip(figures(finding.loads[1])) {
        match (own, peers) {
            (None, _) => told.not_measured.push(name),
            (Some(own), Some(peers)) if (own - peers).abs() < least.max(own.min(peers)) => told.same.push(name.into()),
            (Some(own), Some(peers)) => {
                told.evidence.push(format!("Its {name}: {own:.2}, against {peers:.2} for its peers"))
            }
            (Some(_), None) => {}
        }
    }
    if finding.is_seen_by_callers() {
        // The figures are of the callers' program, which says nothing of the other end.
        (told.same, told.not_measured) = (Vec::new(), Vec::new());
        told.evidence.retain(|line| !line.starts_with("Its "));
        match finding.tcp.map(tcp_text) {
            [Some(own), Some(others)] => {
                told.evidence.push(format!("TCP between them has {own}; to other nodes, {others}"))
            }
            [Some(own), None] => told.evidence.push(format!("TCP there has {own}")),
            [None, _] => told.not_measured.push("loss and round-trip time between the nodes"),
        }
    } else if finding.usual_points > 0 && first.is_some_and(|outlier| outlier.peers > 0) {
        told.same.push(format!("{} other points", finding.usual_points));
    }
    told
}

/// What having no finding means.
fn verdict(basis: &OutliersReport) -> &'static str {
    match (basis.compared, basis.coverage.missing.is_empty()) {
        (0, _) => "Nothing was found in the rest.",
        _ if basis.window.seconds() < 10 => "Nothing stands out, but so few seconds cannot show much.",
        (_, false) => "Nothing stands out on the nodes that report, but some are silent.",
        _ => "All is well: nothing stands out from its peers or from its own past.",
    }
}

impl Report for WhyReport {
    fn page(&self) -> Page {
        let basis = &self.basis;
        let mut page = Page::new("ubdiag_cluster_why")
            .line(window_line(basis.window))
            .coverage(&basis.coverage)
            .line(basis_line(basis));
        for (number, finding) in (1..).zip(&self.findings) {
            let told = tell(finding, basis);
            let line = |title: &str, text: String| (!text.is_empty()).then(|| format!("   {title:<14}{text}"));
            let evidence = told
                .evidence
                .into_iter()
                .enumerate()
                .filter_map(|(at, text)| line(if at == 0 { "Evidence" } else { "" }, text));
            page = page
                .line("")
                .styled(ALARM, [format!("{number}. {}", told.what)])
                .lines(line("When", told.when))
                .lines(evidence);
            let rest = [
                ("As on peers", told.same.join(", ")),
                ("Not measured", told.not_measured.join(", ")),
                ("Next", told.next),
            ];
            page = page.lines(rest.into_iter().filter_map(|(title, text)| line(title, text)));
        }
        page.lines(self.findings.is_empty().then(|| verdict(basis).into()))
    }

    fn json(&self) -> String {
        let finding = |finding: &Finding| {
            let (told, series) = (
                tell(finding, &self.basis),
                match &finding.fault {
                    Fault::Errors { series, .. } => Some(series),
                    _ => finding.outliers.first().map(|outlier| &outlier.series),
                },
            );
            json!({
                "cause": told.cause, "node": finding.nodes.first(), "nodes": finding.nodes, "program": finding.program,
                "module": series.map(|series| &series.module), "point": series.map(|series| &series.point),
                "summary": told.what, "since_ns": to_ns(finding.since), "when": told.when, "evidence": told.evidence, "same_as_peers": told.same,
                "not_measured": told.not_measured, "next": told.next, "outliers": Vec::from_iter(finding.outliers.iter().map(outlier_json)),
            })
        };
        let mut json = basis_json(&self.basis);
        json.insert("findings".into(), self.findings.iter().map(finding).collect());
        json.insert("basis".into(), basis_line(&self.basis).into());
        json.insert("verdict".into(), self.findings.is_empty().then(|| verdict(&self.basis)).into());
        to_json(&json)
    }

    fn csv_table(&self) -> Option<Table> {
        let mut table = Table::numbered(
            ["Cause", "Nodes", "Summary", "When", "Evidence", "Next"].map(|header| Column::text(header, 0)),
        );
        for finding in &self.findings {
            let told = tell(finding, &self.basis);
            table.push_numbered([
                told.cause.into(),
                finding.nodes.join(" "),
                told.what,
                told.when,
                told.evidence.join("; "),
                told.next,
            ]);
        }
        Some(table)
    }
}
