//! How sure a difference between two periods, or two sets of nodes, is.
//!
//! Calls are not independent, so counting them would claim far too much. The error is taken from how much the figure
//! varies between *batches*: stretches of time, or nodes.

use statrs::distribution::{ContinuousCDF, StudentsT};

pub const FEWEST_BATCHES: usize = 4;
/// For all the comparisons of a report together. Less than 5%, since batches are not quite independent either.
const FALSE_ALARMS: f64 = 0.01;

/// The variance of the batches' mean, and its degrees of freedom.
fn variance(batches: &[f64], is_in_time: bool) -> (f64, f64) {
    let count = batches.len() as f64;
    let mean = batches.iter().sum::<f64>() / count;
    let squares: f64 = batches.iter().map(|value| (value - mean).powi(2)).sum();
    let neighbours: f64 = batches.windows(2).map(|pair| (pair[0] - mean) * (pair[1] - mean)).sum();
    // A figure that drifts is worth fewer batches. The estimate from a short series is low, by a known amount.
    let memory = neighbours / squares;
    let memory =
        if is_in_time && squares > 0.0 { (memory + (1.0 + 3.0 * memory) / count).clamp(0.0, 0.9) } else { 0.0 };
    // The degrees of freedom pay for a drift already. Unbounded, the two together would let a drift of a third hide a
    // tenfold rise.
    let worth = (count * (1.0 - memory) / (1.0 + memory)).max((count / 3.0).min(3.0));
    (squares / (count - 1.0) / worth, (worth - 1.0).max(FEWEST_BATCHES as f64 - 1.0))
}

/// The logarithms of times. A batch far below the others, as when a slow node's second came late, hardly moves the whole
/// period's figure, so it counts as no more than 2.7 times below. One far above may be all of it, and counts in full.
pub fn logarithms(times: &[f64]) -> Vec<f64> {
    let least = f64::from(crate::median(times.iter().map(|&time| time as f32))).ln() - 1.0;
    times.iter().map(|time| time.ln().max(least)).collect()
}

/// Half the width of the interval of the two sides' difference (Welch's), as one of `comparisons`.
pub fn margin(sides: [&[f64]; 2], is_in_time: bool, comparisons: usize) -> Option<f64> {
    if sides.iter().any(|side| side.len() < FEWEST_BATCHES) {
        return None;
    }
    let [(first, first_freedom), (second, second_freedom)] = sides.map(|side| variance(side, is_in_time));
    if first + second == 0.0 {
        return Some(0.0);
    }
    let freedom = (first + second).powi(2) / (first.powi(2) / first_freedom + second.powi(2) / second_freedom);
    let quantile = StudentsT::new(0.0, 1.0, freedom).ok()?.inverse_cdf(1.0 - FALSE_ALARMS / 2.0 / comparisons as f64);
    Some(quantile * (first + second).sqrt())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The logarithms of 30 batches' medians, which vary by 1% and drift.
    fn period(random: &mut fastrand::Rng, factor: f64) -> Vec<f64> {
        let mut drift = 0.0;
        let batch = |_| {
            drift = 0.4 * drift + 0.01 * ((0..12).map(|_| random.f64()).sum::<f64>() - 6.0);
            factor.ln() + drift
        };
        (0..30).map(batch).collect()
    }

    fn reports_of_a_change(factor: f64) -> usize {
        let mut random = fastrand::Rng::with_seed(1);
        let mut differs = |factor| {
            let (before, after) = (period(&mut random, 1.0), period(&mut random, factor));
            (after.iter().sum::<f64>() - before.iter().sum::<f64>()).abs() / 30.0
                > margin([&before, &after], true, 30).unwrap()
        };
        (0..1000).filter(|_| differs(factor) || (1..30).any(|_| differs(1.0))).count()
    }

    #[test]
    fn like_periods_rarely_differ_and_a_twentieth_more_is_found() {
        let [false_alarms, found] = [1.0, 1.05].map(reports_of_a_change);
        println!("{false_alarms} and {found} of 1000");
        assert!(false_alarms <= 50 && found >= 900);
    }

    #[test]
    fn one_quiet_second_does_not_hide_a_large_rise_and_one_spike_is_none() {
        let usual = [7.0, 8.0, 9.0, 7.5, 8.5, 7.0, 8.0, 9.0, 7.5, 8.5];
        let width = |after: [f64; 10]| margin([&logarithms(&usual), &logarithms(&after)], true, 8).unwrap();
        let (mut slow, mut spiked) = (usual.map(|time| 600.0 * time), usual);
        (slow[0], spiked[4]) = (8.0, 5000.0);
        assert!(width(slow) < 2.0 && width(spiked) > 2.0, "{} {}", width(slow), width(spiked));
    }

    #[test]
    fn a_drift_within_ten_seconds_does_not_hide_a_tenfold_rise() {
        let drifting = logarithms(&[75.0, 80.0, 78.0, 74.0, 66.0, 60.0, 52.0, 47.0, 45.0, 46.0]);
        let steady = logarithms(&[600.0, 610.0, 590.0, 605.0, 595.0, 600.0, 610.0, 590.0, 605.0, 595.0]);
        assert!(margin([&drifting, &steady], true, 8).unwrap() < 10_f64.ln());
    }

    #[test]
    fn three_batches_are_too_few() {
        assert_eq!(margin([&[1.0, 1.1, 1.2], &[9.0; 9]], true, 1), None);
    }
}
