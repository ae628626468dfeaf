//! Which series move with a target, beyond what chance explains.
//!
//! Plain correlation finds nearly everything related, for four reasons. Each is dealt with in turn:
//!
//! 1. **Series remember their past.** The target is regressed on its last values, and only what is left, its
//!    surprises, is used. Candidates go through the same filter.
//! 2. **All nodes share a load.** The call rates, and the median movement of a sample of all series, are regressed out
//!    of both. Steps in which all series are restless count for less.
//! 3. **Latencies have heavy tails**, so two chance spikes in one second would look like a law. The surprises are
//!    replaced by normal scores of their ranks. The statistic is then close to normal whatever the candidate is like.
//! 4. **Thousands of pairs are tried.** The threshold gives a 1% chance of any false finding. Where there are enough
//!    pairs, it is raised further if their statistics are spread wider than they should be.

use statrs::distribution::{ContinuousCDF, Normal};

/// Fewer steps than this can show nothing.
pub const FEWEST_STEPS: usize = 12;
/// By how many steps a candidate may lead the target. A call that spans a second's end is booked after its stages.
const LAGS: [isize; 4] = [0, 1, 2, -1];
const FALSE_ALARMS: f64 = 0.01;
/// Shorter series cannot afford as many regressors.
const LONG: usize = 60;
/// With fewer series, their median would be the very movement that is looked for.
const FEWEST_FOR_COMMON: usize = 12;
const FEWEST_FOR_SPREAD: usize = 200;
const ROBUST_PASSES: usize = 30;

pub struct Correlator {
    /// The weights of the target's last values.
    memory: Vec<f32>,
    /// An orthonormal basis of what is regressed out.
    basis: Vec<Vec<f32>>,
    /// Of unit length. It begins `memory.len()` steps into the series.
    surprises: Vec<f32>,
    freedom: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Score {
    /// At the best lag.
    pub correlation: f32,
    pub lag: isize,
    /// In standard deviations, at the best lag and at none.
    z: f32,
    z_at_once: f32,
}

/// Turns mean latencies, with NaN for a step without calls, into centred logarithms, with 0 there.
/// False if too few steps have calls.
pub fn prepare(values: &mut [f32]) -> bool {
    let (mut sum, mut count) = (0.0, 0);
    // Relative to one of them, which keeps the sum small enough for an `f32`.
    let reference = values.iter().copied().find(|value| !value.is_nan()).unwrap_or(1.0).max(1.0);
    for value in values.iter_mut().filter(|value| !value.is_nan()) {
        *value = (value.max(1.0) / reference).ln();
        (sum, count) = (sum + *value, count + 1);
    }
    let mean = sum / count.max(1) as f32;
    values.iter_mut().for_each(|value| *value = if value.is_nan() { 0.0 } else { *value - mean });
    count >= FEWEST_STEPS
}

/// Step by step, how restless the series of `sample` are, beyond what they share.
fn restlessness(sample: impl Iterator<Item = Vec<f32>>) -> Option<Vec<f32>> {
    let sample = Vec::from_iter(sample.filter_map(unit));
    let at_step = |step: usize| median(sample.iter().map(|series| series[step].abs()));
    let sizes = (sample.len() >= FEWEST_FOR_SPREAD).then(|| Vec::from_iter((0..sample[0].len()).map(at_step)))?;
    // Quiet steps are not magnified.
    let usual = Some(median(sizes.iter().copied())).filter(|&usual| usual > 0.0)?;
    Some(sizes.into_iter().map(|size| (size / usual).max(1.0)).collect())
}

/// What moves all of `sample` that the call rate does not: step by step, their median.
fn common_movement(sample: &[Vec<f32>], rate: &[f32]) -> Option<Vec<f32>> {
    let mut load = Vec::new();
    for power in 0..3 {
        extend(&mut load, rate.iter().map(|value| value.powi(power)).collect());
    }
    let sample = Vec::from_iter(sample.iter().filter_map(|series| unit(residual(&load, series.clone()))));
    let medians = |scaled: &[(&Vec<f32>, f32)]| {
        let at_step = |step: usize| median(scaled.iter().map(|(series, by)| series[step] / by));
        Vec::from_iter((0..rate.len()).map(at_step))
    };
    let mut scaled = Vec::from_iter(sample.iter().map(|series| (series, 1.0)));
    let rough = (scaled.len() >= FEWEST_FOR_COMMON).then(|| medians(&scaled))?;
    if scaled.len() < FEWEST_FOR_SPREAD {
        return Some(rough);
    }
    // A median of series that follow the movement by different amounts bends it, and thousands of pairs would show the
    // difference. So each is scaled by its own amount, and those that follow little are left out.
    scaled.iter_mut().for_each(|(series, by)| *by = dot(series, &rough));
    let least = median(scaled.iter().map(|(_, by)| *by)).max(f32::MIN_POSITIVE);
    scaled.retain(|(_, by)| *by >= least);
    (!scaled.is_empty()).then(|| medians(&scaled))
}

impl Correlator {
    /// All series have been through [`prepare`]. `sample` are candidates chosen without regard to the target.
    /// `None` if the target has no movement of its own.
    pub fn new(target: &[f32], rate: &[f32], sample: &[Vec<f32>]) -> Option<Self> {
        let order = if target.len() < LONG { 1 } else { 2 };
        let lagged = |series: &[f32], lag: usize| series[order - lag..series.len() - lag].to_vec();
        let mut basis = Vec::new();
        extend(&mut basis, vec![1.0; target.len().checked_sub(order)?]);
        for series in &Vec::from_iter([rate.to_vec()].into_iter().chain(common_movement(sample, rate))) {
            (0..=order).for_each(|lag| extend(&mut basis, lagged(series, lag)));
            if target.len() >= LONG {
                // Latency rises faster than load does.
                let squares = Vec::from_iter(series.iter().map(|value| value * value));
                (0..=order).for_each(|lag| extend(&mut basis, lagged(&squares, lag)));
            }
        }
        let own = Vec::from_iter((0..=order).map(|lag| robust_residual(&basis, lagged(target, lag))));
        // On ranks, since a few spikes would hide the memory of all the rest.
        let ranks = Vec::from_iter(own.iter().map(|series| residual(&basis, normal_scores(series))));
        let memory = regress(&ranks[0], &ranks[1..]);
        let mut surprises = own[0].clone();
        memory.iter().zip(&own[1..]).for_each(|(weight, past)| subtract(&mut surprises, *weight, past));
        remove_echoes(&mut surprises, &memory);
        let freedom = surprises.len().checked_sub(basis.len() + order + 1).filter(|&freedom| freedom >= 3)? as f32;
        if dot(&surprises, &surprises) <= 1e-8 * dot(target, target) {
            return None;
        }
        let mut correlator = Self { memory, basis, surprises: Vec::new(), freedom };
        let sizes = restlessness(sample.iter().map(|series| correlator.filter(series, Vec::new()).0));
        let calmed = |mut values: Vec<f32>| {
            values.iter_mut().zip(sizes.iter().flatten()).for_each(|(value, size)| *value /= size);
            values
        };
        correlator.surprises = unit(residual(&correlator.basis, calmed(normal_scores(&calmed(surprises)))))?;
        Some(correlator)
    }

    /// A candidate's surprises, in `buffer`, and the sum of their squares before what is shared was taken out.
    fn filter(&self, candidate: &[f32], mut buffer: Vec<f32>) -> (Vec<f32>, f32) {
        let order = self.memory.len();
        buffer.clear();
        buffer.extend_from_slice(&candidate[order..]);
        self.memory.iter().zip(1..).for_each(|(weight, lag)| subtract(&mut buffer, *weight, &candidate[order - lag..]));
        let whole = dot(&buffer, &buffer);
        (residual(&self.basis, buffer), whole)
    }

    /// `scratch` saves an allocation for each of many candidates.
    pub fn score(&self, candidate: &[f32], scratch: &mut Vec<f32>) -> Option<Score> {
        let (steps, whole);
        (steps, (*scratch, whole)) = (self.surprises.len(), self.filter(candidate, std::mem::take(scratch)));
        let length = Some(dot(scratch, scratch)).filter(|&left| left > 1e-6 * whole)?.sqrt();
        let at_lag = |lag: isize| {
            let (early, late) =
                if lag >= 0 { (&scratch[..], &self.surprises[..]) } else { (&self.surprises[..], &scratch[..]) };
            (dot(&early[..steps - lag.unsigned_abs()], &late[lag.unsigned_abs()..]) / length, lag)
        };
        let all = LAGS.map(at_lag);
        let (correlation, lag) = all.into_iter().max_by(|a, b| a.0.total_cmp(&b.0))?;
        // Student's t, as the normal deviate with the same tail.
        let z = |r: f32| (-(self.freedom - 0.5) * (-(r * r).min(0.999_999)).ln_1p()).sqrt().copysign(r);
        // Bartlett's allowance for the memory that is left in both. It matters only near the threshold.
        let mut variance = 1.0;
        if z(correlation) > 2.0 {
            let memory_at = |series: &[f32], lag: usize| dot(&series[lag..], &series[..steps - lag]);
            let shared = (1..=steps.isqrt()).map(|lag| memory_at(scratch, lag) * memory_at(&self.surprises, lag));
            // Series that move together also share the errors of these estimates.
            let by_chance = correlation.powi(2) * steps.isqrt() as f32 / steps as f32;
            variance += 2.0 * (shared.sum::<f32>() / (length * length) - by_chance).max(0.0);
        }
        Some(Score { correlation, lag, z: z(correlation) / variance.sqrt(), z_at_once: z(all[0].0) })
    }
}

/// Keeps the candidates that chance does not explain, the strongest first.
pub fn significant<T>(mut scored: Vec<(T, Score)>) -> Vec<(T, Score)> {
    let tests = (scored.len() * LAGS.len()).max(1) as f64;
    let mut threshold = -Normal::standard().inverse_cdf(FALSE_ALARMS / tests) as f32;
    if scored.len() >= FEWEST_FOR_COMMON {
        let mut values = Vec::from_iter(scored.iter().map(|(_, score)| score.z_at_once));
        let centre = median(values.iter().copied());
        values.iter_mut().for_each(|value| *value -= centre);
        // A median and a spread are themselves uncertain, by about this much.
        let doubt = 1.2 / (values.len() as f32).sqrt();
        threshold = (centre - doubt).max(0.0) + threshold * (spread(&values) - doubt).max(1.0);
    }
    scored.retain(|(_, score)| score.z > threshold);
    scored.sort_by(|(_, a), (_, b)| b.correlation.total_cmp(&a.correlation));
    scored
}

/// As [`residual`], but spikes do not pull the fit, and so do not leave their mark on all other steps.
fn robust_residual(basis: &[Vec<f32>], values: Vec<f32>) -> Vec<f32> {
    let mut left = residual(basis, values);
    for _ in 0..ROBUST_PASSES {
        let limit = 2.0 * spread(&left);
        let clipped = Vec::from_iter(left.iter().map(|value| value.clamp(-limit, limit)));
        basis.iter().for_each(|direction| subtract(&mut left, dot(&clipped, direction), direction));
    }
    left
}

/// The standard deviation about 0 that values would have without their spikes.
fn spread(values: &[f32]) -> f32 {
    median(values.iter().map(|value| value.abs())) / 0.6745
}

/// The filter expects a spike to linger, so one that does not is followed by a surprise the other way. A candidate that
/// spikes in the same step by chance would match twice.
fn remove_echoes(surprises: &mut [f32], memory: &[f32]) {
    let least_spike = 4.0 * spread(surprises);
    for step in 0..surprises.len() {
        let spike = surprises[step];
        for (later, weight) in surprises[step + 1..].iter_mut().zip(memory).filter(|_| spike.abs() > least_spike) {
            *later = std::cmp::min_by(*later, *later + weight * spike, |a, b| a.abs().total_cmp(&b.abs()));
        }
    }
}

/// In eight sums, which the compiler can keep in vectors.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a_chunks, a_rest), (b_chunks, b_rest), mut sums) = (a.as_chunks::<8>(), b.as_chunks::<8>(), [0.0; 8]);
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    sums.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

fn subtract(values: &mut [f32], weight: f32, other: &[f32]) {
    values.iter_mut().zip(other).for_each(|(value, other)| *value -= weight * other);
}

fn residual(basis: &[Vec<f32>], mut values: Vec<f32>) -> Vec<f32> {
    for direction in basis {
        let weight = dot(&values, direction);
        subtract(&mut values, weight, direction);
    }
    values
}

fn unit(mut values: Vec<f32>) -> Option<Vec<f32>> {
    let length = Some(dot(&values, &values).sqrt()).filter(|&length| length > 0.0)?;
    values.iter_mut().for_each(|value| *value /= length);
    Some(values)
}

/// Adds the part of `values` that the basis lacks, if that is more than rounding.
fn extend(basis: &mut Vec<Vec<f32>>, values: Vec<f32>) {
    let whole = dot(&values, &values);
    let left = residual(basis, residual(basis, values));
    basis.extend(Some(left).filter(|left| dot(left, left) > 1e-6 * whole).and_then(unit));
}

/// The least-squares weights of one or two regressors.
fn regress(values: &[f32], regressors: &[Vec<f32>]) -> Vec<f32> {
    let ratio = |above: f32, below: f32| if below > 0.0 { above / below } else { 0.0 };
    let first = &regressors[0];
    let (aa, ay) = (dot(first, first), dot(first, values));
    let Some(second) = regressors.get(1) else { return vec![ratio(ay, aa)] };
    let (ab, bb, by) = (dot(first, second), dot(second, second), dot(second, values));
    [bb * ay - ab * by, aa * by - ab * ay].map(|above| ratio(above, aa * bb - ab * ab)).into()
}

fn normal_scores(values: &[f32]) -> Vec<f32> {
    let mut order = Vec::from_iter(0..values.len());
    order.sort_by(|&a, &b| values[a].total_cmp(&values[b]));
    let (mut scores, mut below) = (vec![0.0; values.len()], 0);
    for ties in order.chunk_by(|&a, &b| values[a] == values[b]) {
        let score = Normal::standard().inverse_cdf((below as f64 + ties.len() as f64 / 2.0) / values.len() as f64);
        ties.iter().for_each(|&place| scores[place] = score as f32);
        below += ties.len();
    }
    scores
}

/// The upper one, so that spreads and thresholds err on the high side.
fn median(values: impl Iterator<Item = f32>) -> f32 {
    -crate::median(values.map(|value| -value))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A cluster in which everything drifts, spikes now and then, and follows a shared load, part of which the call
    /// rates do not show. Noise grows with the load too.
    struct World {
        random: fastrand::Rng,
        load: Vec<f32>,
        hidden: Vec<f32>,
    }

    impl World {
        fn new(seed: u64, steps: usize) -> Self {
            let mut world = Self { random: fastrand::Rng::with_seed(seed), load: vec![0.0; steps], hidden: Vec::new() };
            (world.load, world.hidden) = (world.drift(0.95, 0.1), world.drift(0.7, 0.1));
            world
        }

        fn noise(&mut self) -> f32 {
            (self.random.u64(..).to_le_bytes().into_iter().map(f32::from).sum::<f32>() - 1020.0) / 209.0
        }

        fn drift(&mut self, memory: f32, size: f32) -> Vec<f32> {
            let mut value = self.noise() * size / (1.0 - memory * memory).sqrt();
            (0..self.load.len()).map(|_| (value = value * memory + size * self.noise(), value).1).collect()
        }

        fn latencies(&mut self) -> Vec<f32> {
            let [memory, to_load, to_hidden] = [(); 3].map(|()| self.random.f32());
            let mut own = self.drift(0.95 * memory, 0.05);
            for (step, value) in own.iter_mut().enumerate() {
                let (load, spike) =
                    (self.load[step], if self.random.u8(..) < 2 { 20.0 * self.random.f32() } else { 0.0 });
                *value = 1e5
                    * ((*value * (1.0 + load.max(-0.5))
                        + to_load * (load + load * load)
                        + to_hidden * self.hidden[step])
                        .exp()
                        + spike);
            }
            own
        }

        /// The candidates found. With `cause`, number 7 is slow now and then, and the target that much later.
        fn findings(&mut self, pairs: usize, cause: Option<usize>) -> Vec<(usize, Score)> {
            let (mut target, mut candidates) = (self.latencies(), Vec::from_iter((0..pairs).map(|_| self.latencies())));
            for step in (0..target.len() - 2).filter(|_| cause.is_some()) {
                let extra = if self.random.f32() < 0.3 { self.random.f32() } else { 0.0 };
                candidates[7][step] += 2e5 * extra;
                target[step + cause.unwrap()] += 3e4 * extra;
            }
            let mut rate = Vec::from_iter(self.load.iter().map(|load| 1e4 * load.exp()));
            assert!([&mut target, &mut rate].into_iter().chain(&mut candidates).all(|series| prepare(series)));

            let (correlator, mut scratch) =
                (Correlator::new(&target, &rate, &candidates[..pairs.min(2000)]).unwrap(), Vec::new());
            significant(
                candidates
                    .iter()
                    .enumerate()
                    .filter_map(|(number, series)| Some((number, correlator.score(series, &mut scratch)?)))
                    .collect(),
            )
        }
    }

    fn runs_in_a_hundred(holds: impl Fn(u64) -> bool) -> usize {
        let count = (0..100).filter(|&seed| holds(seed)).count();
        println!("{count} of 100");
        count
    }

    #[test]
    fn a_planted_cause_comes_first_among_200_nodes_of_120_points_with_its_lag() {
        let is_first = |seed| {
            let lag = seed as usize % 3;
            World::new(seed, 300)
                .findings(24_000, Some(lag))
                .first()
                .is_some_and(|(number, score)| (*number, score.lag) == (7, lag as isize))
        };
        assert!(runs_in_a_hundred(is_first) >= 95);
    }

    #[test]
    fn without_a_cause_nothing_is_found_in_large_clusters_or_small_and_long_windows_or_short() {
        let alarms = [(24_000, 300), (2000, 60), (30, 300), (30, 20)].map(|(pairs, steps)| {
            runs_in_a_hundred(|seed| !World::new(1000 + seed, steps).findings(pairs, None).is_empty())
        });
        assert!(alarms.iter().all(|&runs| runs <= 5), "{alarms:?}");
    }

    #[test]
    fn a_series_that_never_moves_relates_to_nothing() {
        let (mut flat, mut moving) = (vec![500.0; 100], World::new(1, 100).latencies());
        assert!(prepare(&mut flat) && prepare(&mut moving) && Correlator::new(&flat, &flat, &[]).is_none());
        assert_eq!(Correlator::new(&moving, &flat, &[]).unwrap().score(&flat, &mut Vec::new()), None);
    }
}
