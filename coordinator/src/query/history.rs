//! `cluster history`: each row's figures, step by step.

use std::collections::{BTreeMap, HashSet};

use ubdiag_protocol::report::{Bins, HistoryQuery, HistoryReport, PointsReport};
use ubdiag_protocol::summary::{Figures, Stats};

use super::merge::{self, Wanted};
use super::{Context, QueryError, ROUND_STEPS, coverage, peer_names, plan, step_for, steps};
use crate::history::View;

/// About as many steps as fit a line of a terminal.
const STEPS: u64 = 60;
const MOST_STEPS: u64 = 2000;
const MOST_CELLS: u64 = 1_000_000;
const MOST_HISTOGRAMS: u64 = 20_000;

pub fn history(view: &View, context: &Context, asked: &HistoryQuery) -> Result<HistoryReport, QueryError> {
    let query = &asked.points;
    let (whole, peers) = (plan(view, context, &query.scope)?, peer_names(context, query));
    let step = asked.step_seconds.unwrap_or_else(|| step_for(whole.window, STEPS, &ROUND_STEPS)).max(1);
    let (rows, step_count) = (merge::rows(&whole.blocks, &peers, query, Wanted::Nodes)?, whole.window.seconds() / step);
    let (wanted, most_cells) =
        if asked.wants_histograms { (Wanted::Stats, MOST_HISTOGRAMS) } else { (Wanted::Figures, MOST_CELLS) };
    if step_count > MOST_STEPS || step_count * rows.len() as u64 > most_cells {
        let advice = "choose a longer --step, or narrow the report with --filter or --node";
        return Err(QueryError::Refused(format!(
            "a history has at most {MOST_STEPS} steps and {most_cells} values; {advice}"
        )));
    }
    let keys = Vec::from_iter(rows.iter().map(|merged| (merged.row.series.clone(), merged.row.group.clone())));
    let (steps, mut figures, mut histograms) =
        (steps(view, whole.window, step), vec![Vec::new(); rows.len()], vec![Vec::new(); rows.len()]);
    for part in &steps {
        let present: HashSet<&str> =
            part.blocks.iter().flat_map(|block| &block.index.nodes).map(|(node, _)| &*node.name).collect();
        let found = merge::rows(&part.blocks, &peers, query, wanted)?.into_iter();
        let mut found = BTreeMap::from_iter(
            found.map(|merged| ((merged.row.series, merged.row.group), (merged.row.figures, merged.stats))),
        );
        for (place, key) in keys.iter().enumerate() {
            let was_measured = || rows[place].nodes.iter().any(|node| present.contains(&*node.name));
            let (own, stats) = found.remove(key).unzip();
            figures[place].push(own.or_else(|| was_measured().then(Figures::default)));
            histograms[place].extend(asked.wants_histograms.then(|| bins(&stats.flatten().unwrap_or_default())));
        }
    }
    let (window, points) = (whole.window, Vec::from_iter(rows.into_iter().map(|merged| merged.row)));
    let marks = context.marks.iter().filter(|(_, at)| (window.from..=window.to).contains(at));
    Ok(HistoryReport {
        whole: PointsReport { window, coverage: coverage::of_points(view, &whole, context, query, &points), points },
        steps: steps.iter().map(|part| part.window).collect(),
        histograms: keys.iter().cloned().zip(histograms).filter(|_| asked.wants_histograms).collect(),
        series: keys.into_iter().zip(figures).collect(),
        marks: marks.map(|(name, &at)| (name.clone(), at)).collect(),
    })
}

fn bins(stats: &Stats) -> Bins {
    let mut bins = BTreeMap::<u16, u64>::new();
    for (bucket, calls) in stats.histogram.buckets() {
        *bins.entry((bucket / HistoryReport::BUCKETS_PER_BIN) as u16).or_default() += calls;
    }
    bins.into_iter().collect()
}
