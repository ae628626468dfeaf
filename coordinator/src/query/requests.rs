//! `cluster tail` and `cluster trace`: reports from captured requests.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use ubdiag_analysis::critical_path::{self, Nesting, Peer, Share, Span};
use ubdiag_protocol::clock::SECOND_NS;
use ubdiag_protocol::report::{Cause, PointQuery, Scope, Series, TailReport, TailRow, Trace, TraceStage, Window};
use ubdiag_protocol::summary::Stats;

use super::peers::PeerNames;
use super::{Context, QueryError, coverage, merge, plan};
use crate::capture::{Captured, Origin, Round, Stage};
use crate::history::View;

/// Of each kind. More would not change a mean.
const MOST_REQUESTS: usize = 10_000;
/// How many requests nesting is learnt from, and how many pairs of stages at the most.
const TEACHERS: usize = 500;
const TEACHING_PAIRS: usize = 2_000_000;
const EXAMPLES: usize = 5;
/// A new cluster's window begins a moment before its coordinator captures.
const SLACK_SECONDS: u64 = 2;

/// Turns stages into the numbers that the analysis works on.
struct Spans<'a> {
    peers: PeerNames<'a>,
    nodes: Vec<&'a str>,
    node_numbers: HashMap<&'a str, u32>,
    numbers: HashMap<[&'a str; 3], u32>,
    known: foldhash::HashMap<*const Origin, Span>,
    nesting: Nesting,
}

impl<'a> Spans<'a> {
    /// Learns from `teachers` which stages nest.
    fn new(context: &'a Context, teachers: impl Iterator<Item = &'a Captured>) -> Self {
        let (nodes, node_numbers, numbers, known, nesting) = Default::default();
        let (mut spans, mut pairs) =
            (Self { peers: PeerNames::new(&context.members), nodes, node_numbers, numbers, known, nesting }, 0);
        for teacher in teachers.take_while(|teacher| (pairs += teacher.stages.len().pow(2), pairs < TEACHING_PAIRS).1) {
            let observed = spans.of(teacher);
            spans.nesting.observe(&observed);
        }
        spans
    }

    fn of(&mut self, trace: &'a Captured) -> Vec<Span> {
        let span = |Stage { origin, start_ns, duration_ns, clock_bound_ns, .. }: &'a Stage| {
            let known = self.known.get(&Arc::as_ptr(origin)).copied().unwrap_or_else(|| self.learn(origin));
            Span { start_ns: *start_ns, duration_ns: *duration_ns, clock_bound_ns: (*clock_bound_ns).into(), ..known }
        };
        trace.stages.iter().map(span).collect()
    }

    fn learn(&mut self, origin: &'a Origin) -> Span {
        let Series { program, module, point, peer } = &origin.series;
        let mut number = |names| {
            let next = self.numbers.len() as u32;
            *self.numbers.entry(names).or_insert(next)
        };
        let mut node_number =
            |name| *self.node_numbers.entry(name).or_insert_with(|| super::push(&mut self.nodes, name));
        let peer = (!peer.is_empty()).then(|| {
            self.peers
                .node_of(peer)
                .map_or_else(|| Peer::Elsewhere(number(["", "", peer])), |node| Peer::Node(node_number(node)))
        });
        let (node, kind) = (node_number(&origin.node.name), number([program, module, point]));
        *self.known.entry(origin).or_insert(Span {
            start_ns: 0,
            duration_ns: 0,
            clock_bound_ns: 0,
            node,
            pid: origin.pid,
            kind,
            peer,
        })
    }

    fn series_of(&self, origin: &Origin) -> Series {
        let peer = self.peers.resolve(&origin.series.peer);
        Series { peer, ..origin.series.clone() }
    }

    /// The mean time that `requests` spent on each cause. Each is a trace and the place of the stage asked about.
    fn mean_by_cause(
        &mut self,
        requests: &[(&'a Captured, usize)],
        all_calls: &[(usize, u64)],
    ) -> BTreeMap<Cause, u64> {
        let weights =
            weights(&Vec::from_iter(requests.iter().map(|(trace, place)| trace.stages[*place].duration_ns)), all_calls);
        let (mut by_origin, mut by_callee, mut total_ns) =
            (foldhash::HashMap::default(), HashMap::<u32, u128>::new(), 0);
        let (mut last, mut spans, mut parents) = (std::ptr::null(), Vec::new(), Vec::new());
        for (&(trace, root), &weight) in requests.iter().zip(&weights) {
            // The calls of a point in a loop are of one trace, and follow each other.
            if !std::ptr::eq(std::mem::replace(&mut last, trace), trace) {
                spans = self.of(trace);
                parents = self.nesting.parents(&spans);
            }
            total_ns += weight * u128::from(spans[root].duration_ns);
            // A stage with none within it, or a call to a peer that records nothing, is all that there is to know.
            let is_root_a_cause = spans[root].peer.is_some() || !parents.contains(&Some(root));
            for (place, Share { ns, is_waiting_for }) in
                critical_path::shares(&spans, &parents, root).into_iter().enumerate()
            {
                let origin = &trace.stages[place].origin;
                match is_waiting_for {
                    Some(callee) => *by_callee.entry(callee).or_default() += weight * u128::from(ns),
                    None if ns > 0 && (place != root || is_root_a_cause) => {
                        by_origin.entry(Arc::as_ptr(origin)).or_insert((origin, 0)).1 += weight * u128::from(ns)
                    }
                    None => {}
                }
            }
        }
        let stages = by_origin
            .into_values()
            .map(|(origin, ns)| (Cause::Stage { node: origin.node.name.clone(), series: self.series_of(origin) }, ns));
        let networks = by_callee
            .into_iter()
            .map(|(callee, ns)| (Cause::Network { node: self.nodes[callee as usize].to_owned() }, ns));
        let mut sums = BTreeMap::<_, u128>::new();
        stages.chain(networks).for_each(|(cause, ns)| *sums.entry(cause).or_default() += ns);
        let whole = weights.iter().sum::<u128>().max(1);
        let mean = |ns: u128| (ns / whole) as u64;
        let mut means: BTreeMap<_, _> = sums.into_iter().map(|(cause, ns)| (cause, mean(ns))).collect();
        means.insert(Cause::Unattributed, means.values().fold(mean(total_ns), |left, ns| left.saturating_sub(*ns)));
        means
    }
}

/// How many calls each captured one stands for, in proportion. Capture favours what is slow for its own node, so the
/// calls of each bucket of `all_calls` are shared out among the captured ones whose durations are nearest.
fn weights(durations_ns: &[u64], all_calls: &[(usize, u64)]) -> Vec<u128> {
    const PRECISION: u128 = 1 << 16;
    let mut strata = BTreeMap::<usize, (u128, u128)>::new();
    durations_ns.iter().for_each(|&ns| strata.entry(ubdiag_buckets::index(ns)).or_default().0 += 1);
    for &(bucket, calls) in all_calls {
        let neighbours = strata.range(..bucket).next_back().into_iter().chain(strata.range(bucket..).next());
        if let Some(nearest) = neighbours.map(|(&other, _)| other).min_by_key(|other| other.abs_diff(bucket)) {
            strata.entry(nearest).or_default().1 += u128::from(calls.min(1 << 40));
        }
    }
    let weight = |(captured, calls): (u128, u128)| PRECISION * calls.max(captured) / captured;
    durations_ns.iter().map(|&ns| weight(strata[&ubdiag_buckets::index(ns)])).collect()
}

/// At most `count`, spread evenly.
fn thin<T: Copy>(items: &[T], count: usize) -> Vec<T> {
    items.iter().copied().step_by(items.len().div_ceil(count).max(1)).collect()
}

/// The newest first.
fn since(rounds: &[Arc<Round>], window: Window) -> impl Iterator<Item = &Arc<Round>> {
    rounds.iter().rev().take_while(move |round| round.second >= window.from)
}

/// The slow and the ordinary calls of `series`: each a trace, and the place of the call in it.
fn captured_calls<'a>(
    rounds: &'a [Arc<Round>],
    window: Window,
    series: &Series,
    scope: &Scope,
    threshold_ns: u64,
) -> [Vec<(&'a Captured, usize)>; 2] {
    let ends_ns = window.from * SECOND_NS..window.to * SECOND_NS;
    let (mut slow, mut ordinary) = (Vec::new(), Vec::new());
    let (mut is_asked_about, mut seen) = (foldhash::HashMap::default(), foldhash::HashSet::default());
    // The newest first, since a request that was fetched twice is more complete the second time.
    for trace in since(rounds, window).flat_map(|round| &round.traces) {
        for (place, stage) in
            trace.stages.iter().enumerate().filter(|(_, stage)| trace.is_ordinary || stage.duration_ns >= threshold_ns)
        {
            let Origin { node, series: own, .. } = &*stage.origin;
            let is_it = || {
                (&own.program, &own.module, &own.point) == (&series.program, &series.module, &series.point)
                    && scope.admits(&node.name, &node.labels)
            };
            if *is_asked_about.entry(Arc::as_ptr(&stage.origin)).or_insert_with(is_it)
                && stage.outcome != ubdiag_protocol::capture::Outcome::Abandoned
                && ends_ns.contains(&stage.end_ns())
                && seen.insert((
                    trace.id,
                    Arc::as_ptr(&stage.origin),
                    stage.duration_ns,
                    stage.start_ns / (100 * SECOND_NS),
                ))
            {
                if stage.duration_ns >= threshold_ns { &mut slow } else { &mut ordinary }.push((trace, place));
            }
        }
    }
    [slow, ordinary]
}

/// How many of `slow` are whole, and the ids of a few.
fn examples(slow: &mut [(&Captured, usize)]) -> (usize, Vec<u64>) {
    slow.sort_by_key(|(trace, place)| (trace.partial.is_some(), std::cmp::Reverse(trace.stages[*place].duration_ns)));
    let whole = slow.iter().filter(|(trace, _)| trace.partial.is_none()).count();
    // From the middle of the slow ones outwards they are typical of the tail; the slowest of all comes last.
    let shown = &slow[..if whole > 0 { whole } else { slow.len() }];
    let mut examples = Vec::from_iter(
        shown[shown.len() / 2..].iter().take(EXAMPLES - 1).chain(shown.first()).map(|(trace, _)| trace.id),
    );
    examples.dedup();
    (whole, examples)
}

pub fn tail(
    view: &View,
    context: &Context,
    rounds: &[Arc<Round>],
    held_since: u64,
    query: &PointQuery,
    percentile: f64,
) -> Result<TailReport, QueryError> {
    if !(0.0..100.0).contains(&percentile) {
        return Err(QueryError::Refused("the percentile must be at least 0 and below 100".into()));
    }
    let plan = plan(view, context, &query.scope)?;
    let (series, Stats { histogram, counts, .. }) = merge::one_point(&plan.blocks, query)?;
    let rank = counts.timed - (counts.timed as f64 * (100.0 - percentile) / 100.0 + 1e-6) as u64;
    let first_slow = histogram.buckets_at([rank])[0].unwrap_or(0);
    let (slow_buckets, other_buckets): (Vec<_>, Vec<_>) =
        histogram.buckets().partition(|&(bucket, _)| bucket >= first_slow);
    let (threshold_ns, slow_calls) =
        (ubdiag_buckets::lowest(first_slow), slow_buckets.iter().map(|(_, calls)| calls).sum());

    let [mut slow, ordinary] = captured_calls(rounds, plan.window, &series, &query.scope, threshold_ns);
    let teachers = thin(&ordinary, TEACHERS).into_iter().chain(thin(&slow, TEACHERS.min(ordinary.len().max(10))));
    let mut spans = Spans::new(context, teachers.map(|(trace, _)| trace));
    let (tail, typical) = (
        spans.mean_by_cause(&thin(&slow, MOST_REQUESTS), &slow_buckets),
        spans.mean_by_cause(&thin(&ordinary, MOST_REQUESTS), &other_buckets),
    );
    let row = |cause: &Cause| TailRow {
        cause: cause.clone(),
        tail_ns: tail.get(cause).copied().unwrap_or(0),
        typical_ns: (!ordinary.is_empty()).then(|| typical.get(cause).copied().unwrap_or(0)),
    };
    let mut rows = Vec::from_iter(
        std::collections::BTreeSet::from_iter(tail.keys().chain(typical.keys()))
            .into_iter()
            .map(row)
            .filter(|_| !slow.is_empty()),
    );
    rows.sort_by_key(|row| i128::from(row.typical_ns.unwrap_or(0)) - i128::from(row.tail_ns));
    let (whole, examples) = examples(&mut slow);

    let mut coverage = coverage::of(view, &plan, context, &query.scope.on_all_nodes());
    coverage.notes.extend(gaps(rounds, held_since, plan.window, [slow.is_empty(), ordinary.is_empty()]));
    let [requests, partial_requests, ordinary_requests] =
        [slow.len(), slow.len() - whole, ordinary.len()].map(|count| count as u64);
    Ok(TailReport {
        window: plan.window,
        coverage,
        series,
        percentile,
        threshold_ns,
        slow_calls,
        requests,
        partial_requests,
        ordinary_requests,
        rows,
        examples,
    })
}

/// Why requests are missing.
fn gaps(
    rounds: &[Arc<Round>],
    held_since: u64,
    window: Window,
    [lacks_slow, lacks_ordinary]: [bool; 2],
) -> Vec<String> {
    let in_window = || since(rounds, window).filter(|round| round.second <= window.to + 1);
    let [missed, overwritten] = [|round: &Round| round.missed, |round: &Round| round.overwritten]
        .map(|of| in_window().fold(0_u64, |sum, round| sum.saturating_add(of(round))));
    let no_ids = "no call of this point was captured with a request id; without ids, 'ubdiag cluster correlate' finds the stages that move with it";
    let notes = [
        (
            held_since > window.from + SLACK_SECONDS,
            format!(
                "no requests are held from the first {} s of the window: they have expired, or the coordinator has restarted",
                held_since.min(window.to).saturating_sub(window.from)
            ),
        ),
        (lacks_slow && lacks_ordinary && held_since < window.to, no_ids.into()),
        (lacks_slow && !lacks_ordinary, "none of its slow calls was captured; try a lower --percentile".into()),
        (
            missed > 0,
            format!(
                "{missed} slow or failed requests, of all points, were over the budget for capture; the slowest were kept"
            ),
        ),
        (overwritten > 0, format!("{overwritten} stages were overwritten before an agent came for them")),
    ];
    notes.into_iter().filter(|(holds, _)| *holds).map(|(_, note)| note).collect()
}

/// One for each time that `id` was captured, oldest first.
pub fn traces(context: &Context, rounds: &[Arc<Round>], id: u64) -> Vec<Trace> {
    const MOST_TRACES: usize = 100;
    let (newest_first, mut found) = (|| rounds.iter().rev().flat_map(|round| &round.traces), Vec::<&Captured>::new());
    for trace in newest_first().filter(|trace| trace.id == id) {
        let (from_ns, to_ns) = trace.stretch_ns();
        if found.len() < MOST_TRACES
            && found.iter().map(|newer| newer.stretch_ns()).all(|newer| newer.1 < from_ns || to_ns < newer.0)
        {
            found.push(trace);
        }
    }
    found.sort_by_key(|trace| trace.stretch_ns());
    let points: HashSet<_> =
        found.iter().flat_map(|trace| &trace.stages).map(|stage| &stage.origin.series.point).collect();
    let teachers = newest_first()
        .filter(|trace| trace.is_ordinary && points.contains(&trace.stages[0].origin.series.point))
        .take(TEACHERS);
    let mut spans = Spans::new(context, teachers);
    found.into_iter().map(|trace| waterfall(trace, &mut spans)).collect()
}

fn waterfall<'a>(trace: &'a Captured, all_spans: &mut Spans<'a>) -> Trace {
    let spans = all_spans.of(trace);
    let parents = all_spans.nesting.parents(&spans);
    let within =
        |parent: Option<usize>| Vec::from_iter((0..spans.len()).rev().filter(|&place| parents[place] == parent));
    let (mut critical_ns, mut stages) = (vec![0; spans.len()], Vec::new());
    for root in critical_path::roots(&spans, &parents) {
        critical_ns
            .iter_mut()
            .zip(critical_path::shares(&spans, &parents, root))
            .for_each(|(ns, share)| *ns += share.ns);
    }
    let mut unseen = Vec::from_iter(within(None).into_iter().map(|place| (place, None)));
    while let Some((place, parent)) = unseen.pop() {
        let (Stage { origin, start_ns, duration_ns, clock_bound_ns, outcome }, own) =
            (&trace.stages[place], critical_path::shares(&spans, &parents, place)[place]);
        unseen.extend(within(Some(place)).into_iter().map(|inner| (inner, Some(stages.len() as u32))));
        stages.push(TraceStage {
            node: origin.node.name.clone(),
            pid: origin.pid,
            series: all_spans.series_of(origin),
            start_ns: *start_ns,
            duration_ns: *duration_ns,
            clock_bound_ns: (*clock_bound_ns).into(),
            outcome: *outcome,
            parent,
            critical_ns: critical_ns[place],
            network_ns: own.is_waiting_for.map(|_| own.ns),
        });
    }
    Trace { stages, partial: trace.partial.as_deref().unwrap_or_default().to_vec() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_few_captures_of_a_node_that_is_always_slow_outweigh_many_of_rare_spikes() {
        let [always, beside_it, spike] = [20_000_000, 21_000_000, 90_000_000];
        let all_calls =
            [(always, 900), (beside_it, 100), (spike, 2)].map(|(ns, calls)| (ubdiag_buckets::index(ns), calls));
        let weights = weights(&[spike, always, spike], &all_calls);
        assert_eq!(weights, [1, 1000, 1].map(|calls| calls * weights[0]));
    }
}
