//! Reports from history. These are functions of the stored blocks and of who is enrolled, and of nothing else.

mod blame;
mod correlate;
mod counters;
mod coverage;
mod diff;
mod grid;
mod growth;
mod merge;
mod outliers;
mod parallel;
pub(crate) mod peers;
mod requests;
mod why;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use ubdiag_protocol::report::{
    GroupBy, HistoryReport, Moment, PointQuery, PointsQuery, PointsReport, Scope, Series, Window,
};
use ubdiag_protocol::summary::Figures;

pub use correlate::correlate;
pub use counters::counters;
pub use coverage::Member;
pub use diff::diff;
pub use growth::growth;
pub use outliers::outliers;
pub use requests::{tail, traces};
pub use why::why;

use self::peers::PeerNames;
use crate::history::{Plan, ReadError, View};

/// About as many steps as fit a line of a terminal.
const STEPS: u64 = 60;
const ROUND_STEPS: [u64; 15] = [1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21_600, 86_400];
const MOST_STEPS: u64 = 2000;
const MOST_CELLS: u64 = 1_000_000;

#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Read(#[from] ReadError),
}

/// What a query needs besides history.
#[derive(Default)]
pub struct Context {
    pub members: Vec<Member>,
    pub marks: BTreeMap<String, u64>,
    /// How far sealing lags behind the clock, if that is more than usual.
    pub behind_seconds: Option<u64>,
}

pub fn points(view: &View, context: &Context, query: &PointsQuery) -> Result<PointsReport, QueryError> {
    let (plan, peers) = (plan(view, context, &query.scope)?, peer_names(context, query));
    let points: Vec<_> =
        merge::rows(&plan.blocks, &peers, query, merge::Wanted::Spread)?.into_iter().map(|merged| merged.row).collect();
    Ok(PointsReport {
        window: plan.window,
        coverage: coverage::of_points(view, &plan, context, query, &points),
        points,
    })
}

pub fn coverage(
    view: &View,
    context: &Context,
    scope: &Scope,
) -> Result<ubdiag_protocol::report::Coverage, QueryError> {
    Ok(coverage::of(view, &plan(view, context, scope)?, context, scope))
}

pub fn history(
    view: &View,
    context: &Context,
    query: &PointsQuery,
    step: Option<u64>,
) -> Result<HistoryReport, QueryError> {
    let (whole, peers) = (plan(view, context, &query.scope)?, peer_names(context, query));
    let seconds = whole.window.seconds();
    let step = step.unwrap_or_else(|| step_for(whole.window, STEPS, &ROUND_STEPS)).max(1);
    let rows = merge::rows(&whole.blocks, &peers, query, merge::Wanted::Nodes)?;
    if seconds / step > MOST_STEPS || seconds / step * rows.len() as u64 > MOST_CELLS {
        let advice = "choose a longer --step, or narrow the report with --filter or --node";
        return Err(QueryError::Refused(format!(
            "a history has at most {MOST_STEPS} steps and {MOST_CELLS} values; {advice}"
        )));
    }
    let mut report = HistoryReport {
        whole: PointsReport { window: whole.window, coverage: Default::default(), points: Vec::new() },
        steps: Vec::new(),
        series: BTreeMap::new(),
        marks: context
            .marks
            .iter()
            .filter(|(_, at)| (whole.window.from..=whole.window.to).contains(at))
            .map(|(name, &at)| (name.clone(), at))
            .collect(),
    };
    let mut series = vec![Vec::new(); rows.len()];
    for part in steps(view, whole.window, step) {
        let present: HashSet<&str> =
            part.blocks.iter().flat_map(|block| &block.index.nodes).map(|(node, _)| &*node.name).collect();
        let found = merge::rows(&part.blocks, &peers, query, merge::Wanted::Figures)?;
        let mut found: BTreeMap<_, _> =
            found.into_iter().map(|merged| ((merged.row.series, merged.row.group), merged.row.figures)).collect();
        for (merged, steps) in rows.iter().zip(&mut series) {
            let was_measured = || merged.nodes.iter().any(|node| present.contains(&*node.name));
            let figures = found.remove(&(merged.row.series.clone(), merged.row.group.clone()));
            steps.push(figures.or_else(|| was_measured().then(Figures::default)));
        }
        report.steps.push(part.window);
    }
    report.whole.points = rows.into_iter().map(|merged| merged.row).collect();
    report.whole.coverage = coverage::of_points(view, &whole, context, query, &report.whole.points);
    report.series = report.whole.points.iter().map(|row| (row.series.clone(), row.group.clone())).zip(series).collect();
    Ok(report)
}

/// The shortest of `choices` that cuts `window` into at most `most` parts, or else the longest.
fn step_for(window: Window, most: u64, choices: &[u64]) -> u64 {
    choices.iter().copied().find(|step| window.seconds() <= step * most).unwrap_or(choices[choices.len() - 1])
}

/// `window` in parts that end at multiples of `step`. A part grows where history is coarser than that.
fn steps(view: &View, window: Window, step: u64) -> Vec<Plan> {
    let part = |from: u64| {
        (from < window.to)
            .then(|| view.catalog.plan(Window { from, to: (from / step + 1).saturating_mul(step).min(window.to) }))
    };
    std::iter::successors(part(window.from), |last| part(last.window.to)).collect()
}

/// `None` for a report that merges all peers.
fn peer_names<'a>(context: &'a Context, query: &PointsQuery) -> Option<PeerNames<'a>> {
    matches!(query.by, GroupBy::Peer | GroupBy::Link).then(|| PeerNames::new(&context.members))
}

/// The one series that `query` names.
fn find_point<'a>(known: impl Iterator<Item = &'a Series>, query: &PointQuery) -> Result<Series, QueryError> {
    let (point, known) =
        (&query.point, BTreeSet::from_iter(known.filter(|series| query.programs.matches(&series.program))));
    let matching = Vec::from_iter(known.iter().filter(|series| series.name() == *point));
    let list = |names: BTreeSet<String>| Vec::from_iter(names.into_iter().take(10)).join(", ");
    Err(QueryError::Refused(match matching[..] {
        [&only] => return Ok(only.clone()),
        [] => match list(
            known
                .iter()
                .map(|series| series.name())
                .filter(|name| name.to_lowercase().contains(&point.to_lowercase()))
                .collect(),
        ) {
            _ if !query.programs.is_empty() || query.scope != query.scope.on_all_nodes() => no_calls_there(query),
            similar if similar.is_empty() => {
                format!("no point named {point} has calls in this window; 'ubdiag cluster show' lists them")
            }
            similar => format!("no point named {point} has calls in this window; did you mean {similar}?"),
        },
        _ => format!(
            "several programs have the point {point}; choose with --program among {}",
            list(matching.iter().map(|series| series.program.clone()).collect())
        ),
    }))
}

fn no_calls_there(query: &PointQuery) -> String {
    let point = &query.point;
    format!(
        "{point} has no calls in this window on the chosen nodes and programs; 'ubdiag cluster show --by node' says where it has"
    )
}

/// The window for the agents' vitals, which need not wait for a second to be sealed.
fn of_samples(plan: &Plan, scope: &Scope) -> Window {
    Window { to: if scope.to == Moment::Ago(0) { u64::MAX } else { plan.window.to }, ..plan.window }
}

/// Returns the item's place.
fn push<T>(list: &mut Vec<T>, item: T) -> u32 {
    list.push(item);
    list.len() as u32 - 1
}

/// The window is cut to the time for which there can be data, so that rates are not watered down.
fn plan(view: &View, context: &Context, scope: &Scope) -> Result<Plan, QueryError> {
    let resolve = |moment: &Moment| match moment {
        Moment::Ago(seconds) => Ok(view.sealed_until.saturating_sub(*seconds)),
        Moment::At(second) => Ok(*second),
        Moment::Mark(name) => context.marks.get(name).copied().ok_or_else(|| {
            QueryError::Refused(format!("there is no mark named {name:?}; 'ubdiag cluster status' lists the marks"))
        }),
    };
    let (from, to) = (resolve(&scope.from)?, resolve(&scope.to)?);
    if from > to && scope.to != Moment::Ago(0) {
        return Err(QueryError::Refused(format!("the window ends {} s before it begins", from - to)));
    }
    // A mark lies up to two seconds ahead of what has been sealed.
    if from > view.sealed_until + 2 {
        return Err(QueryError::Refused(format!("the window begins {} s in the future", from - view.sealed_until)));
    }
    let to = to.min(view.sealed_until);
    let from = from.max(view.catalog.span().map_or(to, |span| span.from)).min(to);
    Ok(view.catalog.plan(Window { from, to }))
}
