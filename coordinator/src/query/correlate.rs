//! `cluster correlate`: reads each (node, point) pair's mean latency, step by step, for the analysis.

use ubdiag_analysis::correlation::{self, Correlator, FEWEST_STEPS};
use ubdiag_protocol::report::{CorrelationReport, PointQuery, Related, Series, Window};

use super::grid::{self, Grid, add};
use super::{Context, QueryError, coverage, find_point, parallel, plan};
use crate::history::{NodeInfo, View};

const MOST_STEPS: u64 = 400;
const STEP_CHOICES: [u64; 7] = [1, 2, 10, 60, 600, 3600, 86_400];
/// The shared movement is judged from up to this many points, each on up to this many nodes.
const SAMPLED_POINTS: usize = 24;
const SAMPLED_NODES: usize = 80;
const MOST_FINDINGS: usize = 200;

/// False if too few steps have calls.
fn means(cells: &[[f32; 2]], out: &mut Vec<f32>) -> bool {
    out.clear();
    out.extend(cells.iter().map(|[calls, total_ns]| total_ns / calls));
    correlation::prepare(out)
}

pub fn correlate(view: &View, context: &Context, query: &PointQuery) -> Result<CorrelationReport, QueryError> {
    let whole = plan(view, context, &query.scope)?;
    let step = super::step_for(whole.window, MOST_STEPS, &STEP_CHOICES);
    let steps = super::steps(view, whole.window, step);
    let (nodes, placed) = grid::place(&steps, |_| true);
    let mut points = grid::by_series(&placed, Series::without_peer)?;
    let series = find_point(points.keys(), query)?;
    let (mut grid, mut latencies) = (Grid::new(nodes.len(), steps.len()), Vec::new());
    let admits = |node: &NodeInfo| query.scope.admits(&node.name, &node.labels);
    let target = grid::sum(&points.remove(&series).unwrap_or_default(), steps.len(), admits)?;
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
