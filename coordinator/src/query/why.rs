//! `cluster why`: joins outliers with what the agents say of the same nodes and seconds, and ranks the result.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ubdiag_analysis::median;
use ubdiag_protocol::report::{
    Cause, Counters, DiagnosisQuery, Fault, Finding, Globs, Group, GroupBy, GrowthQuery, GrowthRow, GrowthVerdict,
    Load, Outlier, Place, PointQuery, PointRow, PointsQuery, Related, Scope, Selection, Series, TailRow, WhyReport,
    Window,
};

use super::outliers::{Survey, is_asked, survey};
use super::{Context, QueryError, find_point, merge};
use crate::capture::Round;
use crate::history::View;
use crate::vitals::{Node, Track};

/// Node evidence is of this much of the window's end.
const RECENT_SECONDS: u64 = 7;
/// Of a core. Less waiting than this is ordinary.
const LEAST_WAIT: f32 = 0.1;
/// Times as much as its peers.
const UNLIKE: f32 = 4.0;
const LONGEST_FAULT_NS: f32 = 5e4;
const FEWEST_ERRORS: u64 = 30;
/// Those with the most errors. Each takes a row for every node.
const MOST_FAILING_POINTS: usize = 50;
const MOST_FINDINGS: usize = 20;
/// Enough for a median.
const MOST_PEERS: usize = 100;
const MOST_SYMPTOMS: usize = 50;

type Nodes = BTreeMap<String, Arc<Node>>;

/// By program and node.
struct Loads<'a>(BTreeMap<&'a str, BTreeMap<&'a str, Load>>);

pub fn why(
    view: &View,
    context: &Context,
    nodes: &Nodes,
    (rounds, held_since): (&[Arc<Round>], u64),
    query: &DiagnosisQuery,
) -> Result<WhyReport, QueryError> {
    let Survey { report: mut basis, points, stopped, is_cut, points_of } = survey(view, context, query)?;
    let (scope, programs) = (query.scope.on_all_nodes(), query.programs.clone());
    let end = basis.window.to;
    let recent =
        Window { from: end.saturating_sub(RECENT_SECONDS), to: if end == view.sealed_until { u64::MAX } else { end } };
    let loads = Loads::of(nodes, recent, context);
    let mut findings = of_outliers(std::mem::take(&mut basis.outliers), &loads);
    add_starvation(&mut findings, &loads, nodes, recent);
    merge_builds(&mut findings, nodes, recent, is_cut);
    findings.extend(
        stopped.iter().map(|(node, program, since)| finding(Fault::Stopped, Some(node), program, *since, &loads)),
    );
    findings.extend(of_errors(view, basis.window, &loads, &mut basis.coverage.notes)?);
    let growth =
        super::growth(view, context, nodes, &GrowthQuery { scope: scope.clone(), programs: Default::default() })?;
    add_leaks(&mut findings, growth.rows, &loads);
    for finding in &mut findings {
        let is_its = |outlier: &&Outlier| {
            outlier.series.program == finding.program
                && matches!(&outlier.place, Place::Node(node) if finding.nodes.first() == Some(node))
        };
        let unusual = finding.outliers.iter().filter(is_its).count() as u32;
        finding.usual_points = points_of.get(&finding.program).map_or(0, |points| points.saturating_sub(unusual));
    }
    findings.retain(|finding| {
        let mut involved = finding.outliers.iter().map(|outlier| (outlier.place.node(), &outlier.series.program));
        finding.nodes.iter().any(|node| is_asked(Some(node), &finding.program, context, query))
            || involved.any(|(node, program)| is_asked(node, program, context, query))
    });
    findings.sort_by(|a, b| urgency(a).cmp(&urgency(b)).then(cost(b).total_cmp(&cost(a))));
    if let Some(point) = query.point.clone() {
        let about = PointQuery { point, programs, scope };
        let series = find_point(points.iter(), &about)?;
        if !findings.is_empty() {
            let (related, tail) = (
                super::correlate(view, context, &about)?.related,
                super::tail(view, context, rounds, held_since, &about, 99.0)?.rows,
            );
            findings.iter_mut().for_each(|finding| relate(finding, &related, &tail));
        }
        let bears_on_it = |finding: &Finding| {
            finding.correlation.is_some()
                || finding.tail_share > Some(0.3)
                || finding.outliers.iter().any(|outlier| outlier.series == series)
        };
        findings.sort_by_key(|finding| !bears_on_it(finding));
    }
    basis.coverage.notes.extend(
        (findings.len() > MOST_FINDINGS)
            .then(|| format!("only the first {MOST_FINDINGS} of {} findings are listed", findings.len())),
    );
    findings.truncate(MOST_FINDINGS);
    findings.iter_mut().for_each(|finding| finding.outliers.truncate(MOST_SYMPTOMS));
    Ok(WhyReport { basis, findings })
}

/// Adds how the finding bears on the point that `related` and `tail` are of.
fn relate(finding: &mut Finding, related: &[Related], tail: &[TailRow]) {
    let is_its = |node: &String, series: &Series| finding.nodes.contains(node) && series.program == finding.program;
    finding.correlation = related.iter().find(|row| is_its(&row.node, &row.series)).map(|row| row.correlation);
    let own = tail.iter().filter(|row| match &row.cause {
        Cause::Stage { node, series } => is_its(node, series),
        Cause::Network { node } => finding.nodes.contains(node),
        Cause::Unattributed => false,
    });
    let (own_ns, whole_ns): (u64, u64) = (own.map(|row| row.tail_ns).sum(), tail.iter().map(|row| row.tail_ns).sum());
    // A link's or a target's time is booked to the callers, wherever they are.
    finding.tail_share = (whole_ns > 0 && !finding.is_seen_by_callers()).then(|| own_ns as f32 / whole_ns as f32);
}

fn add_leaks(findings: &mut Vec<Finding>, growing: Vec<GrowthRow>, loads: &Loads) {
    for row in growing.into_iter().filter(|row| {
        row.verdict == GrowthVerdict::UnlikePeers || row.seconds_to_limit().is_some_and(|seconds| seconds < 3600)
    }) {
        let (process, since) = (row.process.clone(), row.since);
        let leak = finding(Fault::Leak(Box::new(row)), Some(&process.node), &process.program, since, loads);
        // New memory costs page faults, so it accounts for what those slow down.
        let [own, peers] = leak.loads.map(|load| load.faults_per_second);
        let is_faulting = own > peers.map(|rate| UNLIKE * rate);
        let is_due_to_it = |other: &mut Finding| {
            is_faulting
                && is_lasting_latency(other)
                && (&other.nodes, &other.program) == (&leak.nodes, &leak.program)
                && cost(other) < own.unwrap_or(0.0) * LONGEST_FAULT_NS
        };
        let outliers = findings.extract_if(.., is_due_to_it).flat_map(|finding| finding.outliers).collect();
        findings.push(Finding { outliers, ..leak });
    }
}

/// What slows calls now, then what will or may, then mere load, then what is over.
fn urgency(finding: &Finding) -> u8 {
    match finding.outliers.first() {
        Some(outlier) if outlier.is_over => 3,
        Some(outlier) if outlier.is_busy => 2,
        Some(_) => 0,
        None => 1,
    }
}

fn is_lasting_latency(finding: &Finding) -> bool {
    finding.fault == Fault::Latency
        && finding.outliers.first().is_some_and(|outlier| !outlier.is_over && !outlier.is_busy)
}

fn cost(finding: &Finding) -> f32 {
    finding.outliers.iter().map(Outlier::excess).fold(0.0, f32::max) * finding.nodes.len().max(1) as f32
}

fn finding(fault: Fault, node: Option<&str>, program: &str, since: u64, loads: &Loads) -> Finding {
    Finding {
        fault,
        nodes: node.into_iter().map(String::from).collect(),
        program: program.into(),
        since,
        outliers: Vec::new(),
        loads: node.map(|node| loads.beside_peers(program, node)).unwrap_or_default(),
        usual_points: 0,
        correlation: None,
        tail_share: None,
        tcp: Default::default(),
    }
}

/// The culprits come first in `outliers`.
fn of_outliers(outliers: Vec<Outlier>, loads: &Loads) -> Vec<Finding> {
    let mut findings = Vec::<Finding>::new();
    for outlier in outliers {
        let is_culprit = |other: &&mut Finding| {
            outlier
                .victim_of
                .as_ref()
                .is_some_and(|(place, series)| (place, series) == (&other.outliers[0].place, &other.outliers[0].series))
        };
        if let Some(culprit) = findings.iter_mut().find(is_culprit) {
            culprit.outliers.push(outlier);
        } else {
            let mut found =
                finding(Fault::Latency, outlier.place.node(), &outlier.series.program, outlier.when.from, loads);
            if let Place::Link { from, .. } = &outlier.place {
                found.nodes.push(from.clone());
            }
            findings.push(Finding { outliers: vec![outlier], ..found });
        }
    }
    findings
}

/// The points that fail far more often on a node than on its peers, or in the last seconds than before.
fn of_errors(view: &View, window: Window, loads: &Loads, notes: &mut Vec<String>) -> Result<Vec<Finding>, QueryError> {
    let rows = |window, names: &Globs, by| {
        let query = PointsQuery {
            scope: Scope::last(0),
            selection: Selection { names: names.clone(), ..Selection::default() },
            by,
        };
        merge::rows(&view.catalog.plan(window).blocks, &None, &query, merge::Wanted::Figures)
            .map(|rows| Vec::from_iter(rows.into_iter().map(|merged| merged.row)))
    };
    let (all, share) = (rows(window, &Globs::default(), GroupBy::Nothing)?, |row: &PointRow| {
        row.figures.bad as f32 / row.figures.ticks as f32
    });
    let mut failing = Vec::from_iter(all.iter().filter(|row| row.figures.bad >= FEWEST_ERRORS));
    notes.extend((failing.len() > MOST_FAILING_POINTS).then(|| {
        format!(
            "errors were compared for only the {MOST_FAILING_POINTS} of {} failing points that have most",
            failing.len()
        )
    }));
    failing.sort_by_key(|row| std::cmp::Reverse(row.figures.bad));
    let failing = Globs::from(Vec::from_iter(failing.iter().take(MOST_FAILING_POINTS).map(|row| row.series.name())));
    if failing.is_empty() {
        return Ok(Vec::new());
    }
    let (by_node, mut shares) = (rows(window, &failing, GroupBy::Node)?, BTreeMap::<Series, Vec<f32>>::new());
    by_node.iter().for_each(|row| shares.entry(row.series.clone()).or_default().push(share(row)));
    let of_peers = BTreeMap::from_iter(shares.into_iter().map(|(series, shares)| (series, median(shares))));
    let split = window.to.saturating_sub(2 * RECENT_SECONDS).max(window.from.midpoint(window.to));
    let before = rows(Window { to: split, ..window }, &failing, GroupBy::Nothing)?;
    let of_past = BTreeMap::from_iter(before.iter().map(|row| (row.series.clone(), share(row))));
    let recent = rows(Window { from: split, ..window }, &failing, GroupBy::Node)?;
    let mut worst = BTreeMap::<_, (f32, Finding)>::new();
    for (rows, usual, since) in [(by_node, of_peers, window.from), (recent, of_past, split)] {
        for row in rows.iter().filter(|row| row.figures.bad >= FEWEST_ERRORS) {
            let (Group::Node(node), Some(&usual)) = (&row.group, usual.get(&row.series)) else { continue };
            let key = (node.clone(), row.series.program.clone());
            if share(row) > UNLIKE * usual && worst.get(&key).is_none_or(|(most, _)| share(row) > *most) {
                let found = finding(
                    Fault::Errors { series: row.series.clone(), shares: [share(row), usual] },
                    Some(node),
                    &key.1,
                    since,
                    loads,
                );
                worst.insert(key, (share(row), found));
            }
        }
    }
    let mut worst = Vec::from_iter(worst.into_values());
    worst.sort_by(|a, b| b.0.total_cmp(&a.0));
    Ok(worst.into_iter().map(|(_, finding)| finding).collect())
}

/// A node that is denied the CPU accounts for whatever is slow on it, to it or from it.
fn add_starvation(findings: &mut Vec<Finding>, loads: &Loads, nodes: &Nodes, recent: Window) {
    let mut starved = BTreeMap::<&str, (f32, Finding)>::new();
    for (program, by_node) in &loads.0 {
        for (node, load) in by_node
            .iter()
            .filter(|(_, load)| [load.throttled, load.runnable].iter().any(|share| *share >= Some(LEAST_WAIT)))
        {
            let peers = loads.beside_peers(program, node)[1];
            let is_unlike =
                |own: Option<f32>, peers: Option<f32>| own >= Some(LEAST_WAIT.max(UNLIKE * peers.unwrap_or(0.0)));
            // A program that keeps more threads busy than there are cores waits for itself.
            let (fault, share, of): (_, _, fn(Load) -> Option<f32>) = if is_unlike(load.throttled, peers.throttled) {
                (Fault::Throttled, 1e3, |load| load.throttled)
            } else if is_unlike(load.runnable, peers.runnable.or(load.running)) {
                (Fault::WaitsForCpu, load.runnable.unwrap_or(0.0), |load| load.runnable)
            } else {
                continue;
            };
            if starved.get(node).is_none_or(|(most, _)| share > *most) {
                let since = running(nodes, node, program, recent)
                    .map(|track| onset(track, recent, of))
                    .min()
                    .unwrap_or(recent.from);
                starved.insert(node, (share, finding(fault, Some(node), program, since, loads)));
            }
        }
    }
    for (node, (_, mut cause)) in starved {
        let is_due_to_it =
            |other: &mut Finding| is_lasting_latency(other) && other.nodes.iter().any(|other| other == node);
        cause.outliers = findings.extract_if(.., is_due_to_it).flat_map(|finding| finding.outliers).collect();
        findings.push(cause);
    }
}

/// The start of the last stretch of samples in which the share was high.
fn onset(track: &Track, recent: Window, share: fn(Load) -> Option<f32>) -> u64 {
    let stretches = track
        .within(Window { from: 0, ..recent })
        .windows(2)
        .rev()
        .map(|pair| Window { from: pair[0].second, to: pair[1].second + 1 });
    let is_high = |stretch: &Window| {
        track.counters(*stretch).is_none_or(|counters| share(load(&counters)) >= Some(LEAST_WAIT / 2.0))
    };
    stretches.take_while(is_high).last().map_or(recent.from, |stretch| stretch.from)
}

fn running<'a>(
    nodes: &'a Nodes,
    node: &str,
    program: &'a str,
    recent: Window,
) -> impl Iterator<Item = &'a Track> + use<'a> {
    nodes
        .get(node)
        .into_iter()
        .flat_map(|node| &node.tracks)
        .filter(move |track| track.program == program && !track.within(recent).is_empty())
}

/// Slow nodes that have one build, which few of the others have, are one finding. With `is_cut`, not all slow nodes are known.
fn merge_builds(findings: &mut Vec<Finding>, nodes: &Nodes, recent: Window, is_cut: bool) {
    let key = |finding: &Finding| {
        let outlier = finding
            .outliers
            .first()
            .filter(|outlier| finding.fault == Fault::Latency && !outlier.is_busy && outlier.peers > 0)?;
        let Place::Node(node) = &outlier.place else { return None };
        Some((finding.program.clone(), running(nodes, node, &finding.program, recent).next()?.build?))
    };
    let mut slow = BTreeMap::<_, Vec<String>>::new();
    findings
        .iter()
        .filter_map(|finding| Some((key(finding)?, finding)))
        .for_each(|(key, finding)| slow.entry(key).or_default().extend(finding.nodes.clone()));
    for ((program, build), mut names) in slow {
        names.sort();
        names.dedup();
        let mut builds = HashMap::<bool, usize>::new();
        nodes
            .keys()
            .filter_map(|node| running(nodes, node, &program, recent).next())
            .for_each(|track| *builds.entry(track.build == Some(build)).or_default() += 1);
        if names.len() < 2 || builds.len() < 2 || !is_cut && 3 * names.len() < 2 * builds[&true] {
            continue;
        }
        let wanted = Some((program, build));
        let merged = findings.extract_if(.., |finding| key(finding) == wanted).reduce(|mut first, other| {
            first.since = first.since.min(other.since);
            first.outliers.extend(other.outliers);
            first
        });
        findings.extend(merged.map(|merged| Finding { fault: Fault::Build(build), nodes: names, ..merged }));
    }
}

fn load(counters: &Counters) -> Load {
    let (software, share) =
        (counters.software, |amount: Option<u64>| Some(amount? as f32 / counters.elapsed_ns as f32));
    Load {
        running: share(software.task_clock_ns),
        runnable: share(software.runnable_ns),
        throttled: share(software.throttled_ns),
        faults_per_second: share(software.page_faults).map(|rate| rate * 1e9),
        ipc: counters.ipc().map(|ipc| ipc as f32),
        round_trip_ns: None,
    }
}

impl<'a> Loads<'a> {
    fn of(nodes: &'a Nodes, recent: Window, context: &Context) -> Self {
        // Only that of now is known.
        let live = context.members.iter().filter(|_| recent.to == u64::MAX);
        let round_trips = HashMap::<_, _>::from_iter(
            live.filter_map(|member| Some((&*member.node.name, member.round_trip?.as_nanos() as f32))),
        );
        let mut sums = BTreeMap::<_, Counters>::new();
        let tracks = nodes
            .iter()
            .flat_map(|(name, node)| node.tracks.iter().map(|track| ((&*track.program, name.as_str()), track)));
        for (&key, counters) in super::counters::aligned(&Vec::from_iter(tracks), |key| key, recent) {
            sums.entry(key).and_modify(|sum| *sum = sum.beside(&counters)).or_insert(counters);
        }
        let mut loads = BTreeMap::<_, BTreeMap<_, _>>::new();
        for ((program, node), sum) in sums {
            let round_trip_ns = round_trips.get(node).copied();
            loads.entry(program).or_default().insert(node, Load { round_trip_ns, ..load(&sum) });
        }
        Self(loads)
    }

    fn beside_peers(&self, program: &str, node: &str) -> [Load; 2] {
        let Some(by_node) = self.0.get(program) else { return Default::default() };
        let usual = |figure: fn(&Load) -> Option<f32>| {
            Some(median(
                by_node
                    .iter()
                    .step_by(by_node.len().div_ceil(MOST_PEERS))
                    .filter(|(other, _)| **other != node)
                    .filter_map(|(_, load)| figure(load)),
            ))
            .filter(|value| !value.is_nan())
        };
        let peers = Load {
            running: usual(|load| load.running),
            runnable: usual(|load| load.runnable),
            throttled: usual(|load| load.throttled),
            faults_per_second: usual(|load| load.faults_per_second),
            ipc: usual(|load| load.ipc),
            round_trip_ns: usual(|load| load.round_trip_ns),
        };
        [by_node.get(node).copied().unwrap_or_default(), peers]
    }
}
