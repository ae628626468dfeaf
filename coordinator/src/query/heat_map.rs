//! Mean latency by node: of each point, or of one point's calls to each peer.

use std::collections::{BTreeMap, BTreeSet};

use ubdiag_analysis::outliers::{Cell, FEWEST_CALLS, median};
use ubdiag_protocol::report::{HeatMap, HeatMapQuery, HeatRow, Series};

use super::grid::{self, Grid, Parts};
use super::peers::PeerNames;
use super::{Context, QueryError, coverage, parallel, plan};
use crate::history::{NodeInfo, View};

/// A screen shows no more. The rows with the cells that are furthest out are kept.
const MOST_CELLS: usize = 150_000;
const ROWS: std::ops::RangeInclusive<usize> = 30..=200;

pub fn heat_map(view: &View, context: &Context, query: &HeatMapQuery) -> Result<HeatMap, QueryError> {
    let whole = plan(view, context, &query.scope)?;
    let admits = |node: &NodeInfo| query.scope.admits(&node.name, &node.labels);
    let (reported, placed) = grid::place(std::slice::from_ref(&whole), admits);
    let names = query.is_of_links.then(|| PeerNames::new(&context.members));
    let mut all = grid::by_series(&placed, |series| match &names {
        Some(names) => Series { peer: names.resolve(&series.peer), ..series },
        None => series.without_peer(),
    })?;
    all.retain(|series, _| !query.is_of_links || !series.peer.is_empty());
    let points =
        BTreeSet::from_iter(all.keys().filter(|_| query.is_of_links).map(|series| series.clone().without_peer()));
    let is_asked = |series: &Series| {
        query.programs.matches(&series.program) && query.point.as_ref().is_none_or(|point| series.name() == *point)
    };
    let chosen = points.iter().find(|series| is_asked(series));
    all.retain(|series, _| is_asked(series) && chosen.is_none_or(|chosen| *chosen == series.clone().without_peer()));

    // A silent node has a column too, so that it is seen to be missing.
    let everyone = reported.iter().chain(context.members.iter().map(|member| &member.node));
    let mut nodes = BTreeSet::from_iter(everyone.filter(|node| admits(node)).map(|node| &node.name));
    if query.is_of_links {
        let (mut grid, mut callers) = (Grid::new(reported.len(), 1), BTreeSet::new());
        all.values().try_for_each(|parts| grid.read(parts, |node, _| _ = callers.insert(&reported[node].name)))?;
        nodes.retain(|name| callers.contains(name));
    }
    let column_of = BTreeMap::from_iter(nodes.iter().copied().zip(0..));
    let columns = Vec::from_iter(reported.iter().map(|node| column_of.get(&node.name).copied()));
    let read = |grid: &mut Grid, series: &Series, parts: &Parts| {
        let mut cells = vec![[0.0; 2]; nodes.len()];
        grid.read(parts, |node, own| columns[node].into_iter().for_each(|column: usize| cells[column] = own[0]))?;
        Ok::<_, QueryError>(HeatRow { series: series.clone(), usual_ns: median(means(&cells)), cells })
    };

    let (all, new_grid) = (Vec::from_iter(all), || Grid::new(reported.len(), 1));
    let (mut kept, work) = (Vec::from_iter(&all), all.len() * reported.len() * placed.len());
    let most_rows = (MOST_CELLS / nodes.len().max(1)).clamp(*ROWS.start(), *ROWS.end());
    let mut usual_of_all = None;
    if all.len() > most_rows || query.is_of_links {
        let mut ranked = parallel::flat_map(&all, work, new_grid, |grid, item| {
            let row = read(grid, &item.0, &item.1)?;
            let sure = Vec::from_iter(row.cells.iter().copied().filter(|[calls, _]| *calls >= FEWEST_CALLS));
            Ok(vec![(item, means(&sure).fold(0.0, f32::max), row.usual_ns)])
        })?;
        // A slow peer is slow for all its callers, so it is compared with the other peers.
        usual_of_all = query.is_of_links.then(|| median(ranked.iter().map(|(_, _, usual)| *usual)));
        let factor = |(_, highest, usual): &(_, f32, f32)| (highest / usual_of_all.unwrap_or(*usual)).max(0.0);
        ranked.sort_by(|a, b| factor(b).total_cmp(&factor(a)).then(a.0.0.cmp(&b.0.0)));
        kept = ranked.into_iter().take(most_rows).map(|(item, ..)| item).collect();
    }
    let mut rows =
        parallel::flat_map(&kept, work, new_grid, |grid, (series, parts)| Ok(vec![read(grid, series, parts)?]))?;
    rows.retain(|row| !row.usual_ns.is_nan());
    rows.iter_mut().for_each(|row| row.usual_ns = usual_of_all.unwrap_or(row.usual_ns));
    rows.sort_by(|a, b| a.series.cmp(&b.series));
    Ok(HeatMap {
        window: whole.window,
        coverage: coverage::of(view, &whole, context, &query.scope),
        rows_left_out: (all.len() - kept.len()) as u32,
        nodes: nodes.iter().copied().cloned().collect(),
        rows,
        points_with_peers: points.iter().cloned().collect(),
    })
}

fn means(cells: &[Cell]) -> impl Iterator<Item = f32> {
    cells.iter().filter(|[calls, _]| *calls > 0.0).map(|[calls, total_ns]| total_ns / calls)
}
