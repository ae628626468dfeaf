//! Which stages of a request lie within which, and which of them the request really waited for.
//!
//! Stages carry no parent, so nesting is inferred. Within a process, a stage belongs to the shortest one that contains
//! it. A process's outermost stage belongs to a stage elsewhere that names its node as the peer, or else to the
//! shortest that contains it. Parallel stages contain each other by chance, so two kinds of stage that are seen to
//! overlap without nesting, in other requests, are taken to be parallel in all.
//!
//! The critical path is then found backwards from a stage's end: it waited for the inner stage that ended last, before
//! that for the one that ended last before that one began, and so on. The gaps are the stage's own time.

use std::collections::HashMap;

/// What converting one host's clock readings at different moments can amount to.
const JITTER_NS: u64 = 2000;
/// A server ends its stage after it has sent the reply, so the caller's may end first.
const LATE_END_NS: u64 = 50_000;
const FAR_SHORTER: u64 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub start_ns: u64,
    pub duration_ns: u64,
    pub clock_bound_ns: u64,
    pub node: u32,
    pub pid: u32,
    /// The same for the same point.
    pub kind: u32,
    /// The same for the same peer, and that of its node if it has one.
    pub peer: Option<Peer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    Node(u32),
    Elsewhere(u32),
}

impl Span {
    fn end_ns(&self) -> u64 {
        self.start_ns.saturating_add(self.duration_ns)
    }

    fn shares_process(&self, other: &Self) -> bool {
        (self.node, self.pid) == (other.node, other.pid)
    }

    fn tolerance_ns(&self, other: &Self) -> u64 {
        JITTER_NS.saturating_add(if self.node == other.node {
            0
        } else {
            self.clock_bound_ns.saturating_add(other.clock_bound_ns)
        })
    }

    fn overlap_ns(&self, other: &Self) -> u64 {
        self.end_ns().min(other.end_ns()).saturating_sub(self.start_ns.max(other.start_ns))
    }

    fn covers_start_of(&self, inner: &Self) -> bool {
        let tolerance_ns = self.tolerance_ns(inner);
        (self.start_ns.saturating_sub(tolerance_ns)..=self.end_ns().saturating_add(tolerance_ns))
            .contains(&inner.start_ns)
    }

    fn surely_contains(&self, inner: &Self) -> bool {
        let tolerance_ns = self.tolerance_ns(inner);
        self.start_ns.saturating_add(tolerance_ns) <= inner.start_ns
            && inner.end_ns().saturating_add(tolerance_ns) <= self.end_ns()
    }

    /// Durations need no clocks to agree, so they are held to more than the ends are.
    fn contains(&self, inner: &Self) -> bool {
        let late_ns = if self.shares_process(inner) { 0 } else { LATE_END_NS };
        self.covers_start_of(inner)
            && inner.end_ns() <= self.end_ns().saturating_add(self.tolerance_ns(inner)).saturating_add(late_ns)
            && inner.duration_ns <= self.duration_ns.saturating_add(late_ns)
            && (self.overlap_ns(inner) >= inner.duration_ns / 2 || self.node != inner.node)
    }
}

/// How kinds of stage have been seen to lie to each other.
#[derive(Default)]
pub struct Nesting {
    /// By outer kind, inner kind and whether they share a process: how often they overlapped, and how often nested.
    seen: HashMap<(u32, u32, bool), (u32, u32)>,
}

impl Nesting {
    pub fn observe(&mut self, spans: &[Span]) {
        let mut around = HashMap::new();
        for inner in spans {
            // Stages that follow each other seem to overlap a little.
            let overlaps = |outer: &&Span| outer.overlap_ns(inner) > outer.duration_ns.min(inner.duration_ns) / 2;
            // Of several stages of one kind, as in two calls to one server, only one need contain it.
            for outer in spans.iter().filter(|outer| outer.kind != inner.kind).filter(overlaps) {
                *around.entry((outer.kind, inner.kind, outer.shares_process(inner))).or_insert(false) |=
                    outer.contains(inner);
            }
            for (kinds, is_nested) in around.drain() {
                let (overlaps, nested) = self.seen.entry(kinds).or_default();
                (*overlaps, *nested) = (*overlaps + 1, *nested + u32::from(is_nested));
            }
        }
    }

    fn allows(&self, outer: &Span, inner: &Span) -> bool {
        let seen = self.seen.get(&(outer.kind, inner.kind, outer.shares_process(inner)));
        outer.kind != inner.kind && seen.is_none_or(|&(overlaps, nested)| nested * 5 >= overlaps * 4)
    }

    /// For each span, the one that it is part of.
    pub fn parents(&self, spans: &[Span]) -> Vec<Option<usize>> {
        let mut parents = vec![None; spans.len()];
        let Some(entry) = entry(spans) else { return parents };
        for (place, inner) in spans.iter().enumerate().filter(|&(place, _)| place != entry) {
            let is_below = |mut other: usize| {
                while let Some(parent) = parents[other].filter(|_| other != place) {
                    other = parent;
                }
                other == place
            };
            let shortest = |fits: &dyn Fn(&Span) -> bool| {
                (0..spans.len())
                    .filter(|&outer| fits(&spans[outer]) && !is_below(outer))
                    .min_by_key(|&outer| spans[outer].duration_ns)
            };
            let has_other_peer =
                |outer: &Span| outer.peer.is_some() && inner.peer.is_some() && outer.peer != inner.peer;
            let local = || {
                shortest(&|outer| {
                    outer.shares_process(inner)
                        && outer.contains(inner)
                        && !has_other_peer(outer)
                        && self.allows(outer, inner)
                })
            };
            let is_caller = |outer: &Span| {
                !outer.shares_process(inner)
                    && outer.peer == Some(Peer::Node(inner.node))
                    && outer.covers_start_of(inner)
            };
            let caller = || {
                let overlap_ns =
                    spans.iter().filter(|outer| is_caller(outer)).map(|outer| outer.overlap_ns(inner)).max()?;
                shortest(&|outer| is_caller(outer) && outer.overlap_ns(inner) == overlap_ns)
            };
            let is_around = |outer: &Span| {
                let is_likely = outer.shares_process(&spans[entry]) || self.allows(outer, inner);
                !outer.shares_process(inner)
                    && !inner.shares_process(&spans[entry])
                    && *outer != spans[entry]
                    && outer.contains(inner)
                    && is_likely
                    && !matches!(outer.peer, Some(Peer::Node(_)))
            };
            // All of a caller's own time is booked to the network. So where the clocks leave doubt, a long remote stage does not
            // take a callee that a short one of the entry's process may have had.
            let far_shorter = |long: &Span| {
                let is_doubtful = !long.shares_process(&spans[entry]) && !long.surely_contains(inner);
                let fits = inner.duration_ns.saturating_add(JITTER_NS)..long.duration_ns / FAR_SHORTER;
                shortest(&|outer| {
                    is_doubtful
                        && fits.contains(&outer.duration_ns)
                        && outer.shares_process(&spans[entry])
                        && is_around(outer)
                })
            };
            // Clocks are mostly far better than their bounds, within which any short stage fits any other.
            let around = || {
                shortest(&|outer| is_around(outer) && outer.overlap_ns(inner) > inner.duration_ns / 2)
                    .map(|long| far_shorter(&spans[long]).unwrap_or(long))
                    .or_else(|| shortest(&|outer| is_around(outer) && outer.shares_process(&spans[entry])))
                    .or_else(|| {
                        shortest(&|outer| {
                            is_around(outer) && outer.duration_ns >= inner.duration_ns.saturating_add(JITTER_NS)
                        })
                    })
            };
            parents[place] =
                local().or_else(caller).or_else(around).or_else(|| spans[entry].contains(inner).then_some(entry));
        }
        parents
    }
}

/// The stages that the path runs through: the entry, and where no stage is around them all, those that follow each other.
/// `spans` are by start.
pub fn roots(spans: &[Span], parents: &[Option<usize>]) -> Vec<usize> {
    let Some(entry) = entry(spans) else { return Vec::new() };
    let (mut roots, mut reached_ns) = (vec![entry], spans[entry].end_ns());
    for (place, span) in spans.iter().enumerate().filter(|&(place, _)| place != entry && parents[place].is_none()) {
        // A stage of a microsecond may have ended before the entry, which is only the first as far as the clocks tell.
        if span.end_ns() <= spans[entry].start_ns {
            roots.push(place);
        } else if span.start_ns.saturating_add(span.duration_ns.min(JITTER_NS)) >= reached_ns {
            roots.push(place);
            reached_ns = span.end_ns();
        }
    }
    roots
}

/// Where the request came in: the longest of the stages that may have been the first, as far as the clocks tell.
fn entry(spans: &[Span]) -> Option<usize> {
    let is_called = |inner: &Span| {
        spans.iter().any(|outer| {
            outer.peer == Some(Peer::Node(inner.node)) && !outer.shares_process(inner) && outer.covers_start_of(inner)
        })
    };
    let may_be_first = |span: &Span| {
        spans.iter().all(|other| span.start_ns <= other.start_ns.saturating_add(span.tolerance_ns(other)))
    };
    // A hedged call may outlast the request that made it.
    let makes_calls = |span: &Span| {
        span.peer.is_none()
            && spans.iter().any(|call| call.peer.is_some() && call.shares_process(span) && span.contains(call))
    };
    let rank = |span: &Span| (may_be_first(span), !is_called(span), makes_calls(span), span.duration_ns);
    (0..spans.len()).max_by_key(|&place| rank(&spans[place]))
}

/// A span's own time on the critical path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Share {
    pub ns: u64,
    /// Set if the span is a call that waited for stages in another process, the last of them on this node.
    pub is_waiting_for: Option<u32>,
}

/// The shares add up to the duration of `root`.
pub fn shares(spans: &[Span], parents: &[Option<usize>], root: usize) -> Vec<Share> {
    let mut shares = vec![Share::default(); spans.len()];
    // Each with the part of it that is on the path, by its own clock.
    let mut unseen = vec![(root, spans[root].start_ns, spans[root].end_ns())];
    while let Some((place, from_ns, mut cursor_ns)) = unseen.pop() {
        let (span, share) = (&spans[place], &mut shares[place]);
        // A clock's error may put a callee partly outside its caller. It is moved inside, and never resized.
        let placed = |inner: &Span| {
            let latest_ns = span
                .end_ns()
                .saturating_sub(inner.duration_ns)
                .max(inner.start_ns.saturating_sub(span.tolerance_ns(inner)));
            let start_ns = inner.start_ns.min(latest_ns).max(span.start_ns);
            (start_ns, start_ns.saturating_add(inner.duration_ns))
        };
        let mut inners: Vec<_> = (0..spans.len())
            .filter(|&inner| parents[inner] == Some(place))
            .map(|inner| (inner, placed(&spans[inner])))
            .collect();
        inners.sort_by_key(|&(inner, (_, end_ns))| std::cmp::Reverse((end_ns, spans[inner].duration_ns)));
        let is_callee = |inner: usize| !spans[inner].shares_process(span);
        let (is_call, to_ns) = (span.peer.is_some() || inners.iter().all(|&(inner, _)| is_callee(inner)), cursor_ns);
        share.ns = cursor_ns - from_ns;
        for (inner, (start_ns, end_ns)) in inners {
            // A callee may outlast a caller that gave up, and so may the stage that the callee was then in. Anything else
            // that ends after the cursor ran beside the path.
            let was_waited_for = end_ns <= cursor_ns.saturating_add(span.tolerance_ns(&spans[inner]))
                || cursor_ns == to_ns && (to_ns < span.end_ns() || is_call && is_callee(inner));
            let (begin_ns, finish_ns) = (start_ns.max(from_ns), end_ns.min(cursor_ns));
            if was_waited_for && begin_ns < finish_ns {
                let own_clock = |ns: u64| spans[inner].start_ns.saturating_add(ns - start_ns);
                unseen.push((inner, own_clock(begin_ns), own_clock(finish_ns)));
                share.is_waiting_for =
                    share.is_waiting_for.or((is_call && is_callee(inner)).then_some(spans[inner].node));
                (share.ns, cursor_ns) = (share.ns - (finish_ns - begin_ns), begin_ns);
            }
        }
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    /// Each a node, a kind, a start and an end in milliseconds, and a peer's node.
    fn request(stages: &[(u32, u32, u64, u64, Option<u32>)]) -> Vec<Span> {
        let span = |&(node, kind, start, end, peer): &(_, _, u64, u64, Option<u32>)| Span {
            start_ns: (1000 + start) * MS,
            duration_ns: (end - start) * MS,
            clock_bound_ns: 20_000,
            node,
            pid: 1,
            kind,
            peer: peer.map(Peer::Node),
        };
        stages.iter().map(span).collect()
    }

    fn shares_ms(nesting: &Nesting, spans: &[Span]) -> Vec<u64> {
        shares(spans, &nesting.parents(spans), 0).iter().map(|share| (share.ns + MS / 2) / MS).collect()
    }

    #[test]
    fn a_chain_of_calls_splits_into_own_time_and_network() {
        let spans = request(&[
            (0, 0, 0, 100, None),
            (0, 1, 5, 95, None),
            (1, 2, 10, 90, None),
            (1, 3, 20, 80, None),
            (2, 4, 30, 70, None),
        ]);
        let nesting = Nesting::default();
        assert_eq!(shares_ms(&nesting, &spans), [10, 10, 20, 20, 40]);
        let waits: Vec<_> =
            shares(&spans, &nesting.parents(&spans), 0).iter().map(|share| share.is_waiting_for).collect();
        assert_eq!(waits, [None, Some(1), None, Some(2), None]);
    }

    #[test]
    fn in_a_fan_out_with_peers_only_the_last_to_answer_is_on_the_path() {
        let spans = request(&[
            (0, 0, 0, 30, None),
            (0, 1, 1, 29, Some(1)),
            (0, 1, 2, 25, Some(2)),
            (1, 2, 3, 28, None),
            (2, 3, 4, 24, None),
        ]);
        assert_eq!(shares_ms(&Nesting::default(), &spans), [2, 3, 0, 25, 0]);
    }

    #[test]
    fn without_peers_other_requests_show_what_is_parallel() {
        let slow = request(&[(0, 0, 0, 30, None), (1, 1, 2, 28, None), (2, 2, 3, 24, None)]);
        let mut nesting = Nesting::default();
        assert_eq!(shares_ms(&nesting, &slow), [4, 5, 21], "alone, it looks like a chain");
        nesting.observe(&slow);
        nesting.observe(&request(&[(0, 0, 0, 9, None), (1, 1, 2, 6, None), (2, 2, 3, 7, None)]));
        assert_eq!(shares_ms(&nesting, &slow), [4, 26, 0]);
    }

    #[test]
    fn work_that_nobody_waits_for_is_not_on_the_path() {
        for peer in [None, Some(1)] {
            let spans = request(&[(0, 0, 0, 10, None), (0, 1, 1, 3, peer), (1, 2, 2, 40, None), (0, 3, 3, 9, None)]);
            assert_eq!(shares_ms(&Nesting::default(), &spans)[2..], [u64::from(peer.is_some()), 6]);
        }
    }

    #[test]
    fn a_callee_on_a_clock_that_is_off_keeps_its_duration() {
        let mut spans = request(&[(0, 0, 0, 22, Some(1)), (1, 1, 5, 25, None), (1, 2, 6, 24, None)]);
        spans[1..].iter_mut().for_each(|span| span.clock_bound_ns = 5 * MS);
        assert_eq!(shares_ms(&Nesting::default(), &spans), [2, 2, 18]);
    }

    #[test]
    fn a_short_stage_is_not_put_within_another_that_only_the_clocks_bounds_allow() {
        let mut spans = request(&[(0, 0, 0, 30, None), (0, 1, 0, 5, None), (1, 2, 2, 3, None), (2, 3, 7, 9, None)]);
        spans.iter_mut().for_each(|span| span.clock_bound_ns = 4 * MS);
        assert_eq!(Nesting::default().parents(&spans)[2], Some(1));
    }

    #[test]
    fn a_caller_that_gives_up_has_waited_for_the_stage_that_the_callee_was_in() {
        let spans = request(&[(0, 0, 0, 11, Some(1)), (1, 1, 1, 42, None), (1, 2, 2, 41, None)]);
        assert_eq!(shares_ms(&Nesting::default(), &spans), [1, 1, 9]);
    }

    #[test]
    fn a_hedged_call_that_lost_is_not_where_the_request_came_in() {
        let spans =
            request(&[(0, 0, 0, 15, None), (0, 1, 0, 25, Some(2)), (0, 1, 1, 15, Some(1)), (2, 2, 1, 24, None)]);
        assert_eq!((entry(&spans), shares_ms(&Nesting::default(), &spans)), (Some(0), vec![1, 0, 14, 0]));
    }

    #[test]
    fn two_calls_to_one_server_each_keep_their_stages() {
        let spans = request(&[(0, 0, 0, 22, Some(1)), (1, 1, 1, 21, None), (1, 2, 2, 20, None), (1, 1, 3, 6, None)]);
        let mut nesting = Nesting::default();
        nesting.observe(&spans);
        assert_eq!(shares_ms(&nesting, &spans), [2, 2, 18, 0]);
    }

    #[test]
    fn work_during_a_call_does_not_hide_the_network() {
        let spans = request(&[(0, 0, 0, 10, Some(1)), (0, 1, 1, 3, None), (1, 2, 2, 8, None)]);
        assert_eq!(
            shares(&spans, &Nesting::default().parents(&spans), 0)[0],
            Share { ns: 4 * MS, is_waiting_for: Some(1) }
        );
    }

    #[test]
    fn any_spans_give_a_forest_and_shares_that_add_up() {
        let (mut random, mut nesting) = (fastrand::Rng::with_seed(1), Nesting::default());
        for _ in 0..20_000 {
            let span = |_| Span {
                start_ns: random.u64(..300_000),
                duration_ns: random.u64(..) >> random.choice([0, 46, 48, 63]).unwrap(),
                clock_bound_ns: random.choice([0, 30_000, u64::MAX]).unwrap(),
                node: random.u32(..3),
                pid: random.u32(..2),
                kind: random.u32(..5),
                peer: random
                    .choice([None, Some(Peer::Node(0)), Some(Peer::Node(1)), Some(Peer::Elsewhere(0))])
                    .unwrap(),
            };
            let spans: Vec<_> = (0..8).map(span).collect();
            nesting.observe(&spans);
            let parents = nesting.parents(&spans);
            assert!((0..8).all(|place| std::iter::successors(Some(place), |&place| parents[place]).nth(8).is_none()));
            assert_eq!(
                shares(&spans, &parents, 0).iter().map(|share| share.ns).sum::<u64>(),
                spans[0].end_ns() - spans[0].start_ns
            );
        }
    }

    #[test]
    fn a_slow_stage_does_not_take_in_an_earlier_call_that_only_a_poor_clock_puts_there() {
        let span = |kind, node, start_ns, duration_ns, peer: Option<u32>| Span {
            start_ns,
            duration_ns,
            clock_bound_ns: 350_000,
            node,
            pid: 1,
            kind,
            peer: peer.map(Peer::Node),
        };
        let parent_of_a_lookup_at = |start_ns| {
            let (get, locate) = (span(0, 3, 123_000, 50_150_000, None), span(1, 3, 123_100, 17_800, None));
            let (transfer, read) = (span(2, 3, 141_000, 50_120_000, Some(2)), span(3, 2, 0, 50_100_000, None));
            Nesting::default().parents(&[get, locate, transfer, read, span(4, 1, start_ns, 190, None)])[4]
        };
        assert_eq!([176_000, 25_000_000].map(parent_of_a_lookup_at), [Some(1), Some(3)]);
    }

    #[test]
    fn stages_of_a_microsecond_that_follow_each_other_are_all_on_the_path() {
        let stage = |start_ns, duration_ns| Span {
            start_ns,
            duration_ns,
            clock_bound_ns: 0,
            node: 0,
            pid: 1,
            kind: 0,
            peer: None,
        };
        let spans = [stage(0, 1080), stage(1080, 1710), stage(2790, 500)];
        assert_eq!(roots(&spans, &[None; 3]), [1, 0, 2]);
    }
}
