//! Who stands out from their peers, or from their own past, and in which steps.
//!
//! Latencies are compared as logarithms, step by step, with the median of all peers in that step. So a daily cycle or a
//! burst that all share cancels. A step is *high* if it is far out by the peers' own spread, and by a factor that
//! matters. One high step means nothing when tails are heavy, so a finding needs a run of them.

use std::ops::Range;

use crate::median;

pub const FEWEST_PEERS: usize = 3;
pub const FEWEST_STEPS: usize = 5;
pub const FEWEST_CALLS: f32 = 30.0;
/// In robust standard deviations. A large cluster has a million chances to be unlucky in each window.
const FAR: f32 = 5.0;
const BUSY_FACTOR: f32 = 2.0;
/// A point changes more from one minute to the next than from one node to the next.
const CHANGE_FACTOR: f32 = 3.0;

/// The calls of one step, and their nanoseconds.
pub type Cell = [f32; 2];

#[derive(Clone, Debug, PartialEq)]
pub struct Shift {
    pub is_busy: bool,
    pub steps: Range<usize>,
    /// Its own, and the usual: medians over those steps.
    pub mean_ns: [f32; 2],
    pub calls_per_second: [f32; 2],
}

/// The usual value, and the one above which a value is high.
fn norm(values: &[f32], least_factor: impl Fn(usize) -> f32) -> [f32; 2] {
    let count = values.iter().filter(|value| !value.is_nan()).count();
    if count < FEWEST_PEERS {
        return [f32::NAN; 2];
    }
    let usual = median(values.iter().copied());
    let spread = 1.4826 * median(values.iter().map(|value| (value - usual).abs()));
    [usual, usual + (FAR * spread).max(least_factor(count).ln())]
}

/// A few peers say little about how much peers differ: 3.2 times for three, 2 for six, and 1.5 for many.
fn slow_factor(peers: usize) -> f32 {
    1.5 * (1.5 / (peers - 1) as f32).exp()
}

/// NaN without calls.
pub fn mean_ns([calls, total_ns]: Cell) -> f32 {
    if calls > 0.0 { total_ns / calls } else { f32::NAN }
}

fn log_mean([calls, total_ns]: Cell) -> f32 {
    if calls > 0.0 { (total_ns.max(calls) / calls).ln() } else { f32::NAN }
}

fn log_rate([calls, _]: Cell, seconds: f32) -> f32 {
    if calls > 0.0 { (calls / seconds).ln() } else { f32::NAN }
}

/// The latest of the runs that have enough high steps, where an ordinary step undoes two.
fn run(excesses: impl Iterator<Item = f32>) -> Option<Range<usize>> {
    let (mut found, mut start, mut score, mut best) = (None, 0, 0, 0);
    for (step, excess) in excesses.enumerate().filter(|(_, excess)| !excess.is_nan()) {
        if score <= 0 || score + 8 <= best {
            (start, score, best) = (step, 0, 0);
        }
        score += if excess > 0.0 { 1 } else { -2 };
        best = best.max(score);
        if excess > 0.0 && score >= FEWEST_STEPS as i32 && score + 2 >= best {
            found = Some(start..step + 1);
        }
    }
    found
}

/// The end of `steps`, if that is far higher than what came before it. A node that was always a little slow would
/// otherwise hide a new fault, until that had lasted as long.
fn latest_level(steps: Range<usize>, value: impl Fn(usize) -> f32) -> Range<usize> {
    let least = median(steps.clone().rev().take(FEWEST_STEPS).map(&value)) - CHANGE_FACTOR.ln();
    let start = steps.clone().rfind(|&step| value(step) < least).map_or(steps.start, |lower| lower + 1);
    let is_new = steps.end - start >= FEWEST_STEPS && median((steps.start..start).map(&value)) < least;
    if is_new { start..steps.end } else { steps }
}

fn has_enough_calls(cells: &[Cell]) -> bool {
    cells.iter().map(|[calls, _]| calls).sum::<f32>() >= FEWEST_CALLS
}

/// The rows that stand out, or `None` if there is too little to compare. `seconds` has each step's length.
pub fn among_peers(rows: &[&[Cell]], seconds: &[f32]) -> Option<Vec<(usize, Shift)>> {
    if rows.iter().filter(|row| has_enough_calls(row)).count() < FEWEST_PEERS {
        return None;
    }
    let table = |value: &dyn Fn(Cell, f32) -> f32| {
        Vec::from_iter(
            seconds
                .iter()
                .enumerate()
                .map(|(step, &seconds)| Vec::from_iter(rows.iter().map(|row| value(row[step], seconds)))),
        )
    };
    let (means, rates) = (table(&|cell, _| log_mean(cell)), table(&log_rate));
    let mean_norms = Vec::from_iter(means.iter().map(|step| norm(step, slow_factor)));
    let rate_norms = Vec::from_iter(rates.iter().map(|step| norm(step, |_| BUSY_FACTOR)));
    if mean_norms.iter().filter(|[usual, _]| !usual.is_nan()).count() < FEWEST_STEPS {
        return None;
    }
    let judge = |(row, cells): (usize, &&[Cell])| {
        has_enough_calls(cells).then_some(())?;
        let find = |values: &[Vec<f32>], norms: &[[f32; 2]]| {
            run(values.iter().zip(norms).map(|(step, [_, high])| step[row] - high))
                .filter(|steps| has_enough_calls(&cells[steps.clone()]))
        };
        let describe = |steps: Range<usize>, is_busy| {
            let levels = |values: &[Vec<f32>], norms: &[[f32; 2]]| {
                [
                    median(values[steps.clone()].iter().map(|step| step[row])),
                    median(norms[steps.clone()].iter().map(|norm| norm[0])),
                ]
                .map(f32::exp)
            };
            Shift {
                is_busy,
                mean_ns: levels(&means, &mean_norms),
                calls_per_second: levels(&rates, &rate_norms),
                steps,
            }
        };
        let busy = find(&rates, &rate_norms).map(|steps| describe(steps, true));
        let over_usual = |step: usize| means[step][row] - mean_norms[step][0];
        let slow = find(&means, &mean_norms).map(|steps| describe(latest_level(steps, over_usual), false));
        // Queues grow faster than load, but not without bound.
        let is_due_to_load = |slow: &Shift| {
            let [slower, busier] = [slow.mean_ns, slow.calls_per_second].map(|[own, usual]| own / usual);
            busy.is_some() && slower < busier.powi(3)
        };
        slow.filter(|slow| !is_due_to_load(slow)).or(busy.clone()).map(|shift| (row, shift))
    };
    Some(rows.iter().enumerate().filter_map(judge).collect())
}

/// A slowing that lasts to the end, against the steps before it. It needs no peers.
pub fn against_past(cells: &[Cell], seconds: &[f32]) -> Option<Shift> {
    let means = Vec::from_iter(cells.iter().copied().map(log_mean));
    let since = |start: usize| {
        let [usual, high] = norm(&means[..start], |_| CHANGE_FACTOR);
        let steps = run(means[start..].iter().map(|mean| mean - high))?;
        let rate = |steps: Range<usize>| median(steps.map(|step| log_rate(cells[step], seconds[step]))).exp();
        let is_whole = steps.start == 0 && start + steps.end + 2 > means.len();
        (is_whole && has_enough_calls(&cells[start..]) && has_enough_calls(&cells[..start])).then(|| Shift {
            is_busy: false,
            steps: start..start + steps.end,
            mean_ns: [median(means[start..].iter().copied()), usual].map(f32::exp),
            calls_per_second: [rate(start..means.len()), rate(0..start)],
        })
    };
    (FEWEST_PEERS..means.len()).find_map(since)
}

/// The first of the steps without a call that end a row which had steady calls.
pub fn stop(cells: &[Cell], seconds: &[f32]) -> Option<usize> {
    let end = cells.iter().rposition(|[calls, _]| *calls > 0.0)? + 1;
    let was_steady =
        (end.checked_sub(FEWEST_STEPS)?..end).all(|step| cells[step][0] > 0.0) && has_enough_calls(&cells[..end]);
    (was_steady && seconds[end..].iter().sum::<f32>() >= FEWEST_STEPS as f32).then_some(end)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn normal(random: &mut fastrand::Rng) -> f32 {
        (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (std::f32::consts::TAU * random.f32()).cos()
    }

    /// Five minutes as a query sees them.
    fn seconds() -> Vec<f32> {
        [vec![10.0; 28], vec![1.0; 20]].concat()
    }

    /// Log-normal calls, of which one in 200 has a Pareto tail with no variance. Nodes differ by 10%, and load and
    /// latency follow the day.
    fn node(random: &mut fastrand::Rng, hour: f32, [slower, busier]: [f32; 2]) -> Vec<Cell> {
        let (own, cycle) = ((0.1 * normal(random)).exp(), 1.0 + 0.8 * (hour / 24.0 * std::f32::consts::TAU).sin());
        let step = |seconds: f32| {
            let calls = (200.0 * cycle * busier * seconds * (0.1 * normal(random)).exp()).round();
            let body = calls * (1.0 + normal(random) / calls.sqrt()).max(0.1);
            let slow_calls = (calls / 200.0 + random.f32()) as usize;
            let tail: f32 = (0..slow_calls).map(|_| 10.0 * (1.0 - random.f32()).powf(-1.0 / 1.2)).sum();
            [calls, 1e4 * own * slower * (1.0 + 0.5 * cycle) * (body + tail)]
        };
        seconds().into_iter().map(step).collect()
    }

    fn verdicts(nodes: &[Vec<Cell>]) -> Option<Vec<(usize, bool, usize)>> {
        let found = among_peers(&Vec::from_iter(nodes.iter().map(Vec::as_slice)), &seconds())?;
        Some(found.into_iter().map(|(node, shift)| (node, shift.is_busy, shift.steps.start)).collect())
    }

    #[test]
    fn a_healthy_day_of_200_nodes_has_a_finding_in_at_most_one_window_of_a_hundred() {
        let mut random = fastrand::Rng::with_seed(1);
        let has_finding = |window: &u32| {
            (0..10).any(|_point| {
                let nodes = Vec::from_iter((0..200).map(|_| node(&mut random, *window as f32 / 12.0, [1.0; 2])));
                !verdicts(&nodes).unwrap().is_empty() || against_past(&nodes[0], &seconds()).is_some()
            })
        };
        let windows = (0..288).filter(has_finding).count();
        assert!(windows <= 2, "{windows} of 288");
    }

    #[test]
    fn a_busy_node_is_told_from_a_slow_one_and_a_new_fault_has_its_start() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut nodes = Vec::from_iter((0..200).map(|_| node(&mut random, 0.0, [1.0; 2])));
        (nodes[3], nodes[7]) = (node(&mut random, 0.0, [3.0, 3.0]), node(&mut random, 0.0, [4.0, 1.0]));
        nodes[9][42..].iter_mut().for_each(|cell| cell[1] *= 20.0);
        assert_eq!(verdicts(&nodes).unwrap(), [(3, true, 0), (7, false, 0), (9, false, 42)]);
        assert_eq!(against_past(&nodes[9], &seconds()).unwrap().steps, 42..48);
    }

    #[test]
    fn a_new_fault_on_a_node_that_was_always_a_little_slow_has_its_own_start_and_size() {
        let mut random = fastrand::Rng::with_seed(4);
        let mut nodes =
            Vec::from_iter((0..50).map(|at| node(&mut random, 0.0, [if at == 0 { 4.0 } else { 1.0 }, 1.0])));
        nodes[0][42..].iter_mut().for_each(|cell| cell[1] *= 100.0);
        let found = among_peers(&Vec::from_iter(nodes.iter().map(Vec::as_slice)), &seconds()).unwrap();
        let Shift { steps, mean_ns: [own, usual], .. } = &found[0].1;
        assert!(*steps == (42..48) && own / usual > 200.0, "{found:?}");
    }

    #[test]
    fn two_nodes_or_a_few_calls_are_too_little() {
        let mut random = fastrand::Rng::with_seed(3);
        assert_eq!(verdicts(&[1.0, 50.0].map(|slower| node(&mut random, 0.0, [slower, 1.0]))), None);
        let rare = |ns: f32| Vec::from_iter((0..48).map(|step| if step % 4 == 0 { [1.0, ns] } else { [0.0; 2] }));
        assert_eq!(verdicts(&[rare(1e3), rare(1e3), rare(1e3), rare(1e6)]), None);
    }
}
