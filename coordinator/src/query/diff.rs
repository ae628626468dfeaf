//! `cluster diff`: each point's figures on two sides, and in the batches that say how sure a change is.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ubdiag_analysis::change::{FEWEST_BATCHES, logarithms, margin};
use ubdiag_protocol::report::{
    Change, Coverage, DiffQuery, DiffReport, DiffRow, GroupBy, PointsQuery, Scope, Selection, Series, Side, Window,
};
use ubdiag_protocol::summary::Figures;

use super::{Context, QueryError, ROUND_STEPS, coverage, merge, parallel, plan, step_for};
use crate::history::{NodeInfo, Plan, View};
use crate::vitals::Node;

const MOST_STEPS: u64 = 30;
/// Each point has about half as many in the sample at the least, or else all of its own.
const SAMPLED_NODES: usize = 60;
/// On each side, for the mean and the median, and for the P99.
const FEWEST_CALLS: [u64; 2] = [30, 1000];
/// Each side's percentile is within 0.8% of the truth.
const BUCKET_ERROR: f64 = 0.016;

#[derive(Default)]
struct Measured {
    whole: Figures,
    by_step: Vec<Figures>,
    /// Empty unless the sides have no node in common.
    by_node: Vec<Figures>,
    /// Those that have calls.
    nodes: Vec<Arc<NodeInfo>>,
}

/// One side.
struct Read {
    whole: Plan,
    query: PointsQuery,
    coverage: Coverage,
    points: BTreeMap<Series, Measured>,
    /// Those that have calls.
    nodes: BTreeSet<String>,
}

pub fn diff(
    view: &View,
    context: &Context,
    nodes: &BTreeMap<String, Arc<Node>>,
    query: &DiffQuery,
) -> Result<DiffReport, QueryError> {
    let [before, after] = query.sides.each_ref().map(|side| read(view, context, nodes, side, &query.selection));
    let (mut before, mut after, nothing) = (before?, after?, Measured::default());
    // Where the same nodes are on both sides, their differences cancel.
    if before.nodes.is_disjoint(&after.nodes) {
        before.read_by_node()?;
        after.read_by_node()?;
    }
    let all = Vec::from_iter(BTreeSet::from_iter(before.points.keys().chain(after.points.keys())));
    let comparisons = all.len() * DiffRow::FIGURES.len();
    let row = |(): &mut (), &series: &&Series| {
        let sides = [&before, &after].map(|side| side.points.get(series).unwrap_or(&nothing));
        let changes = [0, 1, 2, 3].map(|figure| change(sides, figure, comparisons));
        let changes = changes.into_iter().collect::<Option<Vec<_>>>().and_then(|all| all.try_into().ok());
        Ok(vec![DiffRow { series: series.clone(), calls: sides.map(|side| side.whole.ticks), changes }])
    };
    let mut rows = parallel::flat_map(&all, comparisons * MOST_STEPS as usize, || (), row)?;
    rows.sort_by(|a, b| a.series.cmp(&b.series));
    Ok(DiffReport { sides: [before, after].map(|side| (side.whole.window, side.coverage)), rows })
}

fn value(figures: &Figures, figure: usize) -> Option<f64> {
    let timed = figures.good + figures.bad;
    match [figures.avg_ns, figures.percentiles_ns[0], figures.percentiles_ns[2]].get(figure) {
        Some(ns) => ns.map(|ns| ns.max(1) as f64),
        None => (timed > 0).then(|| figures.bad as f64 / timed as f64),
    }
}

fn change(sides: [&Measured; 2], figure: usize, comparisons: usize) -> Option<Change> {
    let (values, is_time) = ([value(&sides[0].whole, figure)?, value(&sides[1].whole, figure)?], figure < 3);
    let scale = |value: f64| if is_time { value.ln() } else { value };
    let margin_by = |batches: fn(&Measured) -> &[Figures], is_in_time| {
        let [before, after] = sides
            .map(|side| Vec::from_iter(batches(side).iter().filter_map(|batch| value(batch, figure))))
            .map(|values| if is_time { logarithms(&values) } else { values });
        margin([&before, &after], is_in_time, comparisons)
    };
    let calls = sides.map(|side| side.whole.good + side.whole.bad);
    let least = match figure {
        0 => 0.0,
        1 | 2 => BUCKET_ERROR,
        // Batches that all have no error say nothing of rare ones.
        _ => 3.0 / calls[0].min(calls[1]) as f64,
    };
    let across_nodes = margin_by(|side| &side.by_node, false);
    let width =
        margin_by(|side| &side.by_step, true).map(|in_time| in_time.max(across_nodes.unwrap_or(0.0)).max(least));
    let width = width.filter(|_| calls.iter().all(|&calls| calls >= FEWEST_CALLS[usize::from(figure == 2)]));
    let middle = scale(values[1]) - scale(values[0]);
    let interval =
        width.map(|width| [middle - width, middle + width].map(|end| if is_time { end.exp_m1() } else { end }));
    Some(Change { values, interval })
}

fn read(
    view: &View,
    context: &Context,
    nodes: &BTreeMap<String, Arc<Node>>,
    side: &Side,
    selection: &Selection,
) -> Result<Read, QueryError> {
    let whole = plan(view, context, &side.scope)?;
    let mut query = PointsQuery { scope: side.scope.clone(), selection: selection.clone(), by: GroupBy::Nothing };
    if let Some(build) = &side.build {
        narrow_to_build(&mut query, nodes, build, super::of_samples(&whole, &side.scope))?;
    }
    let (mut points, mut callers) = (BTreeMap::new(), foldhash::HashMap::default());
    for merge::Merged { row, nodes, .. } in merge::rows(&whole.blocks, &None, &query, merge::Wanted::Nodes)? {
        nodes.iter().for_each(|node| _ = callers.entry(Arc::as_ptr(node)).or_insert_with(|| node.name.clone()));
        points.insert(row.series, Measured { whole: row.figures, nodes, ..Measured::default() });
    }
    let (mut coverage, nodes) =
        (coverage::of(view, &whole, context, &query.scope), BTreeSet::from_iter(callers.into_values()));
    let step = step_for(whole.window, MOST_STEPS, &ROUND_STEPS);
    let steps = super::steps(view, whole.window, step);
    for step in &steps {
        for merged in merge::rows(&step.blocks, &None, &query, merge::Wanted::Figures)? {
            points.entry(merged.row.series).or_default().by_step.push(merged.row.figures);
        }
    }
    coverage.notes.extend(
        (steps.len() < FEWEST_BATCHES)
            .then(|| format!("too little to compare: history has this period in fewer than {FEWEST_BATCHES} steps")),
    );
    let is_a_set = side.build.is_some() || !side.scope.labels.is_empty();
    coverage.notes.extend(
        (is_a_set && nodes.len() < FEWEST_BATCHES)
            .then(|| format!("with fewer than {FEWEST_BATCHES} nodes, the intervals leave out how much nodes differ")),
    );
    Ok(Read { whole, query, coverage, points, nodes })
}

impl Read {
    /// A sample of nodes says as well how much they differ, and a row for each point of each might be millions.
    fn read_by_node(&mut self) -> Result<(), QueryError> {
        let mut sample = foldhash::HashSet::default();
        for Measured { nodes, .. } in self.points.values() {
            let names = nodes.iter().map(|node| &node.name);
            if names.clone().filter(|name| sample.contains(name)).nth(SAMPLED_NODES / 2 - 1).is_none() {
                sample.extend(names.step_by(nodes.len().div_ceil(SAMPLED_NODES).max(1)));
            }
        }
        let scope = Scope { nodes: Vec::from_iter(sample.into_iter().cloned()).into(), ..self.query.scope.clone() };
        let query = PointsQuery { scope, by: GroupBy::Node, ..self.query.clone() };
        for merged in merge::rows(&self.whole.blocks, &None, &query, merge::Wanted::Figures)? {
            self.points.entry(merged.row.series).or_default().by_node.push(merged.row.figures);
        }
        Ok(())
    }
}

/// To the programs that have the build, on the nodes that ran no other build of them in the window.
fn narrow_to_build(
    query: &mut PointsQuery,
    nodes: &BTreeMap<String, Arc<Node>>,
    build: &str,
    window: Window,
) -> Result<(), QueryError> {
    let id = |track: &crate::vitals::Track| track.build.map(|build| format!("{build:016x}")).unwrap_or_default();
    let (mut names, mut programs, mut known) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
    for (name, node) in nodes.iter().filter(|(name, _)| query.scope.nodes.matches(name)) {
        let tracks = node
            .tracks
            .iter()
            .filter(|track| query.selection.programs.matches(&track.program) && !track.within(window).is_empty());
        known.extend(
            tracks
                .clone()
                .filter(|track| track.build.is_some())
                .map(|track| format!("{} ({})", id(track), track.program)),
        );
        let (its, others): (Vec<_>, Vec<_>) = tracks.partition(|track| id(track).starts_with(build));
        if !its.is_empty() && !others.iter().any(|other| its.iter().any(|track| track.program == other.program)) {
            names.push(name.clone());
            programs.extend(its.iter().map(|track| track.program.clone()));
        }
    }
    if names.is_empty() {
        let known = Vec::from_iter(known.into_iter().take(10)).join(", ");
        return Err(QueryError::Refused(format!(
            "no node ran only the build {build} in this window; the builds are: {known}"
        )));
    }
    (query.scope.nodes, query.selection.programs) = (names.into(), Vec::from_iter(programs).into());
    Ok(())
}
