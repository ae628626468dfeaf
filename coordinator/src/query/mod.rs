//! Reports from history. These are functions of the stored blocks and of who is enrolled, and of nothing else.

mod blame;
mod correlate;
mod counters;
mod coverage;
mod diff;
mod grid;
mod growth;
mod heat_map;
mod history;
mod judge;
mod merge;
mod outliers;
mod parallel;
mod parts;
pub(crate) mod peers;
mod requests;
mod why;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ubdiag_protocol::report::{Group, GroupBy, Moment, PointQuery, PointsQuery, PointsReport, Scope, Series, Window};
use ubdiag_protocol::summary::Stats;

pub use correlate::correlate;
pub use counters::counters;
pub use coverage::Member;
pub use diff::diff;
pub use growth::growth;
pub use heat_map::heat_map;
pub use history::history;
pub use outliers::outliers;
pub use requests::{tail, traces};
pub use why::why;

use self::peers::PeerNames;
use crate::history::{Block, Plan, ReadError, View};

const ROUND_STEPS: [u64; 15] = [1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21_600, 86_400];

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

/// All the calls in `blocks`.
pub(crate) fn totals(blocks: &[Arc<Block>], by: &GroupBy) -> Result<BTreeMap<(Series, Group), Box<Stats>>, QueryError> {
    let query = PointsQuery { scope: Scope::last(0), selection: Default::default(), by: by.clone() };
    let rows = merge::rows(blocks, &None, &query, merge::Wanted::Stats)?.into_iter();
    Ok(rows.map(|merged| ((merged.row.series, merged.row.group), merged.stats.unwrap_or_default())).collect())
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
