//! Mean latency by node: of each point, or of one point's calls to each peer.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ubdiag_analysis::median;
use ubdiag_analysis::outliers::{FEWEST_CALLS, mean_ns};
use ubdiag_protocol::report::{HeatMap, HeatMapQuery, HeatRow, Series};

use super::grid::{self, Grid, Parts, Placed};
use super::peers::PeerNames;
use super::{Context, QueryError, coverage, parallel, plan};
use crate::history::{NodeInfo, View};

/// A screen shows no more. The rows with the cells that are furthest out are kept.
const MOST_CELLS: usize = 150_000;
const ROWS: std::ops::RangeInclusive<usize> = 30..=200;

type Stored<'a> = (Series, Parts<'a>);

/// A row that may be shown. Its cells are read again if it is, since those of all rows might take gigabytes.
struct Candidate<'a> {
    series: &'a Series,
    parts: &'a Parts<'a>,
    usual_ns: f32,
    /// Among the cells that have enough calls.
    highest_ns: f32,
}

pub fn heat_map(view: &View, context: &Context, query: &HeatMapQuery) -> Result<HeatMap, QueryError> {
    let whole = plan(view, context, &query.scope)?;
    let admits = |node: &NodeInfo| query.scope.admits(&node.name, &node.labels);
    let (reported, placed) = grid::place(std::slice::from_ref(&whole), admits);
    let (all, points_with_peers) = rows_asked_for(&placed, context, query)?;
    let (mut candidates, callers) = survey(&all, reported.len())?;
    let nodes: BTreeSet<_> = if query.is_of_links {
        reported.iter().zip(callers).filter(|(_, calls)| *calls).map(|(node, _)| &node.name).collect()
    } else {
        // A silent node has a column too, so that it is seen to be missing.
        let everyone = reported.iter().chain(context.members.iter().map(|member| &member.node));
        everyone.filter(|node| admits(node)).map(|node| &node.name).collect()
    };
    if query.is_of_links {
        // A slow peer is slow for all its callers, so it is compared with the other peers.
        let usual_ns = median(candidates.iter().map(|row| row.usual_ns));
        candidates.iter_mut().for_each(|row| row.usual_ns = usual_ns);
    }
    let (count, factor) = (candidates.len(), |row: &Candidate| (row.highest_ns / row.usual_ns).max(0.0));
    candidates.sort_by(|a, b| factor(b).total_cmp(&factor(a)).then(a.series.cmp(b.series)));
    candidates.truncate((MOST_CELLS / nodes.len().max(1)).clamp(*ROWS.start(), *ROWS.end()));

    let column_of = BTreeMap::from_iter(nodes.iter().copied().zip(0_usize..));
    let columns = Vec::from_iter(reported.iter().map(|node| column_of.get(&node.name).copied()));
    let work = candidates.iter().map(|row| row.parts.len() * reported.len()).sum();
    let mut rows = parallel::flat_map(
        &candidates,
        work,
        || Grid::new(reported.len(), 1),
        |grid, row| {
            let mut cells = vec![[0.0; 2]; nodes.len()];
            grid.read(row.parts, |node, own| columns[node].into_iter().for_each(|column| cells[column] = own[0]))?;
            Ok(vec![HeatRow { series: row.series.clone(), usual_ns: row.usual_ns, cells }])
        },
    )?;
    rows.sort_by(|a, b| a.series.cmp(&b.series));
    Ok(HeatMap {
        window: whole.window,
        coverage: coverage::of(view, &whole, context, &query.scope),
        rows_left_out: (count - rows.len()) as u32,
        nodes: nodes.into_iter().cloned().collect(),
        rows,
        points_with_peers,
    })
}

/// For a map of links, also the points that could have been asked for.
fn rows_asked_for<'a>(
    placed: &'a [Placed],
    context: &Context,
    query: &HeatMapQuery,
) -> Result<(Vec<Stored<'a>>, Vec<Series>), QueryError> {
    let is_asked = |series: &Series| {
        query.programs.matches(&series.program) && query.point.as_ref().is_none_or(|point| series.name() == *point)
    };
    if !query.is_of_links {
        let all = grid::by_series(placed, Series::without_peer)?;
        return Ok((all.into_iter().filter(|(series, _)| is_asked(series)).collect(), Vec::new()));
    }
    let names = PeerNames::new(&context.members);
    let mut all = grid::by_series(placed, |series| Series { peer: names.resolve(&series.peer), ..series })?;
    all.retain(|series, _| !series.peer.is_empty());
    let points = BTreeSet::from_iter(all.keys().map(|series| series.clone().without_peer()));
    let chosen = points.iter().find(|series| is_asked(series));
    all.retain(|series, _| chosen == Some(&series.clone().without_peer()));
    Ok((all.into_iter().collect(), points.into_iter().collect()))
}

/// The rows that have calls, and for each node whether it made any.
fn survey<'a>(all: &'a [Stored], nodes: usize) -> Result<(Vec<Candidate<'a>>, Vec<bool>), QueryError> {
    let callers = Vec::from_iter((0..nodes).map(|_| AtomicBool::new(false)));
    let work = all.iter().map(|(_, parts)| parts.len() * nodes).sum();
    let candidates = parallel::flat_map(
        all,
        work,
        || Grid::new(nodes, 1),
        |grid, (series, parts)| {
            let mut cells = Vec::new();
            grid.read(parts, |node, own| {
                cells.push(own[0]);
                // Read first, so that threads do not fight over the cache line.
                if !callers[node].load(Relaxed) {
                    callers[node].store(true, Relaxed);
                }
            })?;
            let usual_ns = median(cells.iter().copied().map(mean_ns));
            let highest_ns =
                cells.into_iter().filter(|[calls, _]| *calls >= FEWEST_CALLS).map(mean_ns).fold(0.0, f32::max);
            Ok(Vec::from_iter((!usual_ns.is_nan()).then_some(Candidate { series, parts, usual_ns, highest_ns })))
        },
    )?;
    Ok((candidates, callers.into_iter().map(AtomicBool::into_inner).collect()))
}
