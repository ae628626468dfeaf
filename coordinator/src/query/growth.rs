//! `cluster growth`: the processes whose memory grows, beside their peers.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ubdiag_analysis::growth::{self, Growth, Level};
use ubdiag_protocol::report::{GrowingHolder, GrowthQuery, GrowthReport, GrowthRow, GrowthVerdict, ProcessName};
use ubdiag_protocol::vitals::HolderName;

use super::{Context, QueryError};
use crate::history::View;
use crate::vitals::{Node, Sample, Track};

/// A process is unlike its peers if it grows this many times as fast as their median.
const UNLIKE: f64 = 3.0;
/// A key or a site is named if it accounts for this much of the growth.
const LEAST_SHARE: f64 = 0.1;

struct Judged<'a> {
    node: &'a str,
    track: &'a Track,
    samples: &'a [Sample],
    growth: Option<Growth>,
    is_of_key_only: bool,
}

pub fn growth(
    view: &View,
    context: &Context,
    nodes: &BTreeMap<String, Arc<Node>>,
    query: &GrowthQuery,
) -> Result<GrowthReport, QueryError> {
    let plan = super::plan(view, context, &query.scope)?;
    let mut report = GrowthReport {
        window: plan.window,
        coverage: super::coverage::of(view, &plan, context, &query.scope),
        ..Default::default()
    };
    let window = super::of_samples(&plan, &query.scope);
    let labels: HashMap<_, _> =
        context.members.iter().map(|member| (&*member.node.name, &member.node.labels)).collect();
    let is_asked = |node: &str| labels.get(node).is_some_and(|labels| query.scope.admits(node, labels));
    let mut programs = BTreeMap::<&str, Vec<Judged>>::new();
    for (name, node) in nodes.iter().filter(|(name, _)| labels.contains_key(name.as_str())) {
        for track in node.tracks.iter().filter(|track| query.programs.matches(&track.program)) {
            if let Some(judged) = judge(name, track, track.within(window)) {
                report.judged += u32::from(is_asked(name));
                programs.entry(&track.program).or_default().push(judged);
            } else {
                report.too_young += u32::from(is_asked(name) && track.life_in(window).is_some());
            }
        }
    }
    report.rows = programs.values().flat_map(|peers| rows(peers, is_asked)).collect();
    report.rows.sort_by(|a, b| a.verdict.cmp(&b.verdict).then(b.bytes_per_second.total_cmp(&a.bytes_per_second)));
    let unwatched: u64 =
        nodes.iter().filter(|(name, _)| is_asked(name)).map(|(_, node)| u64::from(node.unwatched)).sum();
    report
        .coverage
        .notes
        .extend((unwatched > 0).then(|| format!("{unwatched} processes are not watched, as there are too many")));
    Ok(report)
}

fn judge<'a>(node: &'a str, track: &'a Track, samples: &'a [Sample]) -> Option<Judged<'a>> {
    let levels = Vec::from_iter(samples.iter().map(|sample| (sample.second, sample.levels.private_bytes)));
    let own = growth::can_judge(&levels).then(|| growth::find(&levels))?;
    // Memory that is not touched, or is not the process's own, shows only under its key.
    let of_keys = || {
        let growing = holders(track, samples, true).filter_map(|(_, levels)| growth::find(&levels));
        growing.max_by(|a, b| a.bytes_per_second.total_cmp(&b.bytes_per_second))
    };
    Some(Judged { node, track, samples, growth: own.or_else(of_keys), is_of_key_only: own.is_none() })
}

/// Those of one program's processes that grow.
fn rows(peers: &[Judged], is_asked: impl Fn(&str) -> bool) -> Vec<GrowthRow> {
    let rate = |judged: &Judged| judged.growth.map_or(0.0, |growth| growth.bytes_per_second);
    let mut by_rate = Vec::from_iter(peers);
    by_rate.sort_by(|a, b| rate(a).total_cmp(&rate(b)));
    let mut places_of = HashMap::<_, Vec<usize>>::new();
    by_rate.iter().enumerate().for_each(|(place, judged)| places_of.entry(judged.node).or_default().push(place));
    let beside_other_nodes = |own: &Judged| {
        let (skipped, others) = (&places_of[own.node], by_rate.len() - places_of[own.node].len());
        // The others' middle moves up by a place for each of this node's processes at or below it.
        let middle =
            skipped.iter().fold(others.saturating_sub(1) / 2, |middle, &place| middle + usize::from(place <= middle));
        Some(row(own, own.growth?, others, by_rate.get(middle).map(|other| rate(other))))
    };
    peers.iter().filter(|own| is_asked(own.node)).filter_map(beside_other_nodes).collect()
}

/// The levels of each key, or of each site, of those that the process has now.
fn holders<'a>(
    track: &'a Track,
    samples: &'a [Sample],
    wants_keys: bool,
) -> impl Iterator<Item = (&'a Arc<HolderName>, Vec<Level>)> {
    let wanted = track.names.iter().filter(move |(_, name)| matches!(***name, HolderName::Key(_)) == wants_keys);
    wanted.map(|(id, name)| {
        let level = |sample: &Sample| Some((sample.second, sample.holders.iter().find(|(other, _)| other == id)?.1));
        (name, samples.iter().filter_map(level).collect())
    })
}

/// `median` is of the rates of the program's processes on other nodes, of which there are `peers`.
fn row(
    &Judged { node, track, samples, is_of_key_only, .. }: &Judged,
    Growth { since, bytes_per_second }: Growth,
    peers: usize,
    median: Option<f64>,
) -> GrowthRow {
    let stretch = &samples[samples.partition_point(|sample| sample.second < since)..];
    let culprit = |wants_keys| {
        let describe = |(name, levels): (&Arc<HolderName>, Vec<Level>)| {
            Some(GrowingHolder {
                name: name.clone(),
                bytes: levels.last()?.1,
                bytes_per_second: growth::slope(&levels)?,
            })
        };
        let fastest = holders(track, stretch, wants_keys)
            .filter_map(describe)
            .max_by(|a, b| a.bytes_per_second.total_cmp(&b.bytes_per_second));
        fastest.filter(|holder| holder.bytes_per_second >= bytes_per_second * LEAST_SHARE)
    };
    GrowthRow {
        process: ProcessName { node: node.into(), program: track.program.clone(), pid: track.pid },
        verdict: match median {
            None => GrowthVerdict::Alone,
            Some(median) if bytes_per_second > UNLIKE * median => GrowthVerdict::UnlikePeers,
            Some(_) => GrowthVerdict::LikePeers,
        },
        levels: stretch[stretch.len() - 1].levels,
        bytes_per_second,
        since,
        peers: peers as u32,
        peers_bytes_per_second: median,
        ceiling: track.ceiling,
        has_exited: track.has_exited,
        is_of_key_only,
        key: culprit(true),
        site: culprit(false),
        samples: samples.iter().map(|sample| (sample.second, sample.levels)).collect(),
    }
}
