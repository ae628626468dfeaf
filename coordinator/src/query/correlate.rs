//! `cluster correlate`: reads each (node, point) pair's mean latency, step by step, for the analysis.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ubdiag_analysis::correlation::{self, Correlator, FEWEST_STEPS};
use ubdiag_protocol::report::{CorrelationReport, PointQuery, Related, Series, Window};

use super::{Context, QueryError, coverage, find_point, parallel, plan};
use crate::history::{Block, NodeInfo, ReadError, Sections, View};

const MOST_STEPS: u64 = 400;
const STEP_CHOICES: [u64; 7] = [1, 2, 10, 60, 600, 3600, 86_400];
/// The shared movement is judged from up to this many points, each on up to this many nodes.
const SAMPLED_POINTS: usize = 24;
const SAMPLED_NODES: usize = 80;
const MOST_FINDINGS: usize = 200;

/// A block, the step that it lies in, and for each of its sources the number of the node.
struct Placed {
    block: Arc<Block>,
    step: usize,
    nodes: Vec<u32>,
}

type Parts<'a> = Vec<(&'a Placed, Sections)>;

/// One point's calls and nanoseconds, by node and step.
struct Grid {
    steps: usize,
    cells: Vec<[f32; 2]>,
    has_calls: Vec<bool>,
    buffer: Vec<u8>,
}

impl Grid {
    fn new(nodes: usize, steps: usize) -> Self {
        Self { steps, cells: vec![[0.0; 2]; nodes * steps], has_calls: vec![false; nodes], buffer: Vec::new() }
    }

    /// Calls `visit` with each node that has calls, and its cells.
    fn read(&mut self, parts: &Parts, mut visit: impl FnMut(usize, &[[f32; 2]])) -> Result<(), ReadError> {
        for (Placed { block, step, nodes }, sections) in parts {
            let columns = block.columns(sections, &mut self.buffer)?;
            let [sources, timed, total_ns, ..] = columns.columns;
            for row in 0..columns.rows {
                let node = *nodes.get(sources.get(row) as usize).ok_or_else(|| block.damaged())? as usize;
                let cell = &mut self.cells[node * self.steps + step];
                *cell =
                    [cell[0] + timed.get(row) as i64 as f32, cell[1] + (total_ns.get(row) >> 1) as i64 as f32 * 2.0];
                self.has_calls[node] = true;
            }
        }
        for (node, cells) in
            self.cells.chunks_mut(self.steps).enumerate().filter(|(node, _)| std::mem::take(&mut self.has_calls[*node]))
        {
            visit(node, cells);
            cells.fill([0.0; 2]);
        }
        Ok(())
    }
}

/// False if too few steps have calls.
fn means(cells: &[[f32; 2]], out: &mut Vec<f32>) -> bool {
    out.clear();
    out.extend(cells.iter().map(|[calls, total_ns]| total_ns / calls));
    correlation::prepare(out)
}

fn add(sums: &mut [[f32; 2]], cells: &[[f32; 2]]) {
    sums.iter_mut().zip(cells).for_each(|(sum, cell)| *sum = [sum[0] + cell[0], sum[1] + cell[1]]);
}

pub fn correlate(view: &View, context: &Context, query: &PointQuery) -> Result<CorrelationReport, QueryError> {
    let whole = plan(view, context, &query.scope)?;
    let step = STEP_CHOICES.into_iter().find(|step| whole.window.seconds() <= step * MOST_STEPS).unwrap_or(86_400);
    let steps = super::steps(view, whole.window, step);
    let (mut nodes, mut numbers, mut by_address) =
        (Vec::<Arc<NodeInfo>>::new(), HashMap::new(), foldhash::HashMap::default());
    let mut placed = Vec::new();
    for (step, block) in
        steps.iter().enumerate().flat_map(|(step, plan)| plan.blocks.iter().map(move |block| (step, block)))
    {
        let number = |source: &crate::history::Source| {
            let node = &block.index.nodes[source.node as usize].0;
            *by_address
                .entry(Arc::as_ptr(node))
                .or_insert_with(|| *numbers.entry(&node.name).or_insert_with(|| super::push(&mut nodes, node.clone())))
        };
        placed.push(Placed { block: block.clone(), step, nodes: block.index.sources.iter().map(number).collect() });
    }
    let mut points = BTreeMap::<Series, Parts>::new();
    for placed in &placed {
        placed
            .block
            .directory()?
            .into_iter()
            .for_each(|(series, sections)| points.entry(series.without_peer()).or_default().push((placed, sections)));
    }
    let series = find_point(points.keys(), query)?;
    let (mut grid, mut target, mut latencies) =
        (Grid::new(nodes.len(), steps.len()), vec![[0.0; 2]; steps.len()], Vec::new());
    grid.read(&points.remove(&series).unwrap_or_default(), |node, cells| {
        if query.scope.admits(&nodes[node].name, &nodes[node].labels) {
            add(&mut target, cells);
        }
    })?;
    if query.scope != query.scope.on_all_nodes() && target.iter().all(|[calls, _]| *calls == 0.0) {
        return Err(QueryError::Refused(super::no_calls_there(query)));
    }
    let coverage = coverage::of(view, &whole, context, &query.scope.on_all_nodes());
    let mut report = CorrelationReport {
        window: whole.window,
        coverage,
        series,
        pairs: 0,
        steps: steps.len() as u64,
        related: Vec::new(),
    };
    if !means(&target, &mut latencies) {
        report.coverage.notes.push(format!(
            "too little to compare: the point needs calls in at least {FEWEST_STEPS} steps of the window"
        ));
        return Ok(report);
    }

    let (mut sample, mut all_calls) = (Vec::new(), target.clone());
    for parts in points.values().step_by(points.len().div_ceil(SAMPLED_POINTS).max(1)) {
        let (mut seen, stride) = (sample.len(), nodes.len().div_ceil(SAMPLED_NODES));
        grid.read(parts, |_, cells| {
            let mut series = Vec::new();
            seen += 1;
            add(&mut all_calls, cells);
            sample.extend((seen % stride == 0 && means(cells, &mut series)).then_some(series));
        })?;
    }
    let rate = |cells: &[[f32; 2]]| {
        let mut rates = Vec::from_iter(
            cells.iter().zip(&steps).map(|([calls, _], step)| 1e3 * calls / step.window.seconds() as f32),
        );
        correlation::prepare(&mut rates);
        rates
    };

    let Some(correlator) = Correlator::new(&latencies, &rate(&all_calls), &sample) else {
        report
            .coverage
            .notes
            .push("the point's latency has no movement of its own in this window, or the window is too short".into());
        return Ok(report);
    };

    let points = Vec::from_iter(points);
    let work = points.len() * nodes.len() * steps.len();
    let scored = parallel::flat_map(
        &points,
        work,
        || Grid::new(nodes.len(), steps.len()),
        |grid, (series, parts)| {
            let (mut scored, mut latencies, mut scratch) = (Vec::new(), Vec::new(), Vec::new());
            grid.read(parts, |node, cells| {
                let score = means(cells, &mut latencies).then(|| correlator.score(&latencies, &mut scratch)).flatten();
                scored.extend(score.map(|score| ((node, series), score)));
            })?;
            Ok(scored)
        },
    )?;
    report.pairs = scored.len() as u64;
    let usual_step = steps.get(steps.len() / 2).map_or(Window::default(), |step| step.window).seconds() as i64;
    let related = correlation::significant(scored);
    if related.len() > MOST_FINDINGS {
        report
            .coverage
            .notes
            .push(format!("only the strongest {MOST_FINDINGS} of {} related pairs are listed", related.len()));
    }
    report.related.extend(related.into_iter().take(MOST_FINDINGS).map(|((node, series), score)| Related {
        node: nodes[node].name.clone(),
        series: series.clone(),
        correlation: score.correlation,
        lag_seconds: score.lag as i64 * usual_step,
    }));
    Ok(report)
}
