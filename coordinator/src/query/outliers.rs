//! `cluster outliers`: has each point judged, ranks what is found, and tells culprits from victims.

use std::collections::{BTreeMap, HashMap};

use ubdiag_protocol::report::{DiagnosisQuery, Labels, Outlier, OutliersReport, Series, Window};

use super::blame::blame;
use super::grid::{self, Parts, Placed};
use super::judge::{Judge, Judged, Setting};
use super::peers::PeerNames;
use super::{Context, QueryError, ROUND_STEPS, coverage, parallel, plan, step_for};
use crate::history::{Plan, View};

const MOST_OLDER_STEPS: u64 = 30;
/// At least so many of the last seconds are steps of their own, so that a new fault shows at once.
const RECENT_SECONDS: u64 = 15;
const MOST_OUTLIERS: usize = 1000;

/// With what `why` needs besides.
pub struct Survey {
    pub report: OutliersReport,
    pub points: Vec<Series>,
    /// Programs whose calls have ceased on a node while they go on elsewhere: the node, the program, and when.
    pub stopped: Vec<(String, String, u64)>,
    pub is_cut: bool,
    /// How many points each program has on a node, at the most.
    pub points_of: HashMap<String, u32>,
}

/// A point, and its calls to each peer.
type Point<'a> = (Series, Vec<(String, Parts<'a>)>);

pub fn outliers(view: &View, context: &Context, query: &DiagnosisQuery) -> Result<OutliersReport, QueryError> {
    let mut report = survey(view, context, query)?.report;
    // A change that all nodes share makes none an outlier.
    report
        .outliers
        .retain(|outlier| outlier.peers > 0 && is_asked(outlier.place.node(), &outlier.series.program, context, query));
    Ok(report)
}

/// Peers come from the whole cluster, so `--node` and `--label` only choose among the results.
pub fn is_asked(node: Option<&str>, program: &str, context: &Context, query: &DiagnosisQuery) -> bool {
    let labels =
        |node| context.members.iter().find(|member| member.node.name == node).map(|member| &member.node.labels);
    query.programs.matches(program)
        && node.is_none_or(|node| query.scope.admits(node, labels(node).unwrap_or(&Labels::new())))
}

fn steps(view: &View, window: Window) -> Vec<Plan> {
    let step = step_for(window, MOST_OLDER_STEPS, &ROUND_STEPS);
    let recent = (window.to.saturating_sub(RECENT_SECONDS) / 10 * 10).max(window.from);
    let mut steps = super::steps(view, Window { to: recent, ..window }, step);
    let from = steps.last().map_or(recent, |last| last.window.to);
    steps.extend(super::steps(view, Window { from, ..window }, 1));
    steps
}

pub fn survey(view: &View, context: &Context, query: &DiagnosisQuery) -> Result<Survey, QueryError> {
    let whole = plan(view, context, &query.scope)?;
    let steps = steps(view, whole.window);
    let (nodes, placed) = grid::place(&steps, |_| true);
    let (setting, points) = (Setting::new(&nodes, &steps), points(&placed, context)?);
    check_choice(&points, context, query)?;
    let judged =
        parallel::sum_up(&points, |(_, parts): &(_, Parts)| parts.len() * nodes.len(), || Judge::new(&setting))?;

    let mut coverage = coverage::of(view, &whole, context, &query.scope.on_all_nodes());
    let mut outliers =
        Vec::from_iter(judged.iter().flat_map(|judged| &judged.outliers).filter(|outlier| matters(outlier)).cloned());
    outliers.sort_by(|a, b| {
        a.is_over.cmp(&b.is_over).then(b.excess().total_cmp(&a.excess())).then(a.series.cmp(&b.series))
    });
    let is_cut = outliers.len() > MOST_OUTLIERS;
    coverage
        .notes
        .extend(is_cut.then(|| format!("only the largest {MOST_OUTLIERS} of {} outliers are used", outliers.len())));
    outliers.truncate(MOST_OUTLIERS);
    find_victims(&mut outliers, &setting, &judged);

    let is_wanted = |series: &Series| {
        query.programs.matches(&series.program) && query.point.as_ref().is_none_or(|point| series.name() == *point)
    };
    let wanted = judged.iter().filter(|judged| is_wanted(judged.series));
    let [compared, too_little] =
        [true, false].map(|is| wanted.clone().filter(|judged| judged.is_compared == is).count() as u32);
    let (stopped, mut points_of) = (stopped(&setting, &judged, &coverage.missing), HashMap::new());
    points.iter().for_each(|(series, _)| *points_of.entry(series.program.clone()).or_default() += 1);
    let report = OutliersReport { window: whole.window, coverage, outliers, compared, too_little };
    Ok(Survey { report, points: points.iter().map(|(series, _)| series.clone()).collect(), stopped, is_cut, points_of })
}

fn points<'a>(placed: &'a [Placed], context: &Context) -> Result<Vec<Point<'a>>, QueryError> {
    let (names, mut points) = (PeerNames::new(&context.members), BTreeMap::<Series, BTreeMap<String, Parts>>::new());
    for (series, parts) in
        grid::by_series(placed, |series| series)?.into_iter().filter(|(series, _)| *series != Series::other())
    {
        let peer = names.resolve(&series.peer);
        points.entry(series.without_peer()).or_default().entry(peer).or_default().extend(parts);
    }
    Ok(points.into_iter().map(|(series, by_peer)| (series, by_peer.into_iter().collect())).collect())
}

/// A mistyped name must not pass for a healthy cluster.
fn check_choice(points: &[Point], context: &Context, query: &DiagnosisQuery) -> Result<(), QueryError> {
    let matches_none = !context.members.iter().any(|member| query.scope.admits(&member.node.name, &member.node.labels));
    if matches_none && query.scope != query.scope.on_all_nodes() {
        Err(QueryError::Refused("no node matches; 'ubdiag cluster nodes' lists them".into()))
    } else if !query.programs.is_empty() && !points.iter().any(|(series, _)| query.programs.matches(&series.program)) {
        Err(QueryError::Refused("no such program has calls in this window; 'ubdiag cluster show' lists them".into()))
    } else {
        Ok(())
    }
}

fn find_victims(outliers: &mut [Outlier], setting: &Setting, judged: &[Judged]) {
    let mut calls = HashMap::<_, Vec<_>>::new();
    for Judged { series, calls: own, .. } in judged {
        own.iter().for_each(|(peer, callers)| calls.entry((&*series.program, *peer)).or_default().push(callers));
    }
    let numbers = HashMap::<&str, usize>::from_iter(setting.nodes.iter().map(|node| &*node.name).zip(0..));
    blame(outliers, |node, program, peer| {
        let callers = calls.get(&(program, peer)).into_iter().flatten();
        numbers.get(node).is_some_and(|node| callers.into_iter().any(|callers| callers.binary_search(node).is_ok()))
    });
}

/// Caches alone make a stage of microseconds take twice as long on one node as on the next. So an outlier must lose a
/// millisecond each second, or be far out and lose 10 µs each call.
fn matters(outlier: &Outlier) -> bool {
    outlier.is_busy
        || outlier.excess() >= 1e6
        || outlier.factor() >= 5.0 && outlier.mean_ns[0] - outlier.mean_ns[1] >= 1e4
}

/// The programs that have ceased to make calls on a node that still reports, while they go on elsewhere.
fn stopped(setting: &Setting, judged: &[Judged], silent: &[String]) -> Vec<(String, String, u64)> {
    let mut programs = BTreeMap::<&str, Vec<(Option<usize>, bool)>>::new();
    for judged in judged {
        let ends = programs.entry(&judged.series.program).or_insert_with(|| vec![(None, false); setting.nodes.len()]);
        for &(node, end) in &judged.ends {
            ends[node] = (ends[node].0.max(end.ok()), ends[node].1 || end == Err(true));
        }
    }
    programs.retain(|_, ends| ends.iter().any(|(_, is_active)| *is_active));
    let all = programs
        .iter()
        .flat_map(|(program, ends)| setting.nodes.iter().zip(ends).map(move |(node, end)| (program, node, end)));
    let stopped = all.filter_map(|(&program, node, &(last, is_active))| {
        let step = last.filter(|_| !is_active && silent.binary_search(&node.name).is_err())?;
        Some((node.name.clone(), program.to_owned(), setting.steps[step].window.from))
    });
    stopped.collect()
}
