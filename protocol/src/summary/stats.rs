use serde::{Deserialize, Serialize};
use ubdiag_buckets::{index, midpoint};

use super::Histogram;

/// The exact sums over some calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// Calls with a duration: Good and Bad.
    pub timed: u64,
    pub bad: u64,
    pub abandoned: u64,
    pub total_ns: u128,
}

impl Counts {
    pub fn ticks(&self) -> u64 {
        self.timed.saturating_add(self.abandoned)
    }

    pub fn avg_ns(&self) -> Option<u64> {
        self.total_ns.checked_div(self.timed.into()).map(|avg| avg.try_into().unwrap_or(u64::MAX))
    }

    pub fn merge(&mut self, other: &Self) {
        self.timed = self.timed.saturating_add(other.timed);
        self.bad = self.bad.saturating_add(other.bad);
        self.abandoned = self.abandoned.saturating_add(other.abandoned);
        self.total_ns = self.total_ns.saturating_add(other.total_ns);
    }

    /// Keeps only what exceeds `baseline`, sum by sum.
    pub fn subtract(&mut self, baseline: &Self) {
        self.timed = self.timed.saturating_sub(baseline.timed);
        self.bad = self.bad.saturating_sub(baseline.bad);
        self.abandoned = self.abandoned.saturating_sub(baseline.abandoned);
        self.total_ns = self.total_ns.saturating_sub(baseline.total_ns);
    }
}

/// All that is known of some calls of one point.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stats {
    /// The finest level among the calls, so that merging does not depend on order.
    pub level: u8,
    pub counts: Counts,
    pub histogram: Histogram,
}

impl Stats {
    /// Successful calls with these durations.
    pub fn of(durations: impl IntoIterator<Item = u64>) -> Self {
        let mut stats = Self { level: 1, ..Self::default() };
        durations.into_iter().for_each(|ns| stats.record(ns));
        stats
    }

    pub fn record(&mut self, ns: u64) {
        self.counts.merge(&Counts { timed: 1, total_ns: ns.into(), ..Counts::default() });
        self.histogram.record(ns);
    }

    pub fn merge(&mut self, other: &Self) {
        self.level = self.level.max(other.level);
        self.counts.merge(&other.counts);
        self.histogram.merge(&other.histogram);
    }

    pub fn subtract(&mut self, baseline: &Self) {
        self.histogram.subtract(&baseline.histogram);
        self.counts.subtract(&baseline.counts);
        self.counts.timed = self.histogram.count();
    }

    pub fn clear(&mut self) {
        (self.level, self.counts) = (0, Counts::default());
        self.histogram.clear();
    }

    /// `min_ns` and `max_ns` are exact extremes, if known. They are used where the histogram bears them out.
    pub fn figures(&self, min_ns: Option<u64>, max_ns: Option<u64>) -> Figures {
        let mut figures = Figures::without_histogram(&self.counts, None, None);
        let mut buckets = self.histogram.buckets().map(|(bucket, _)| bucket);
        let (Some(first), Some(avg_ns)) = (buckets.next(), figures.avg_ns) else { return figures };
        let last = buckets.next_back().unwrap_or(first);
        let refine = |exact: Option<u64>, bucket, estimate| exact.filter(|&ns| index(ns) == bucket).unwrap_or(estimate);
        // The mean is exact. It lies between the extremes, and in a lone bucket it beats the midpoint.
        let in_bucket = |bucket| if first == last && index(avg_ns) == bucket { avg_ns } else { midpoint(bucket) };
        let mean_within = |bucket| avg_ns.clamp(ubdiag_buckets::lowest(bucket), ubdiag_buckets::highest(bucket));
        let min_ns = refine(min_ns, first, in_bucket(first).min(mean_within(first)));
        let max_ns = refine(max_ns, last, in_bucket(last).max(mean_within(last))).max(min_ns);
        let ranks = Percentile::ALL.map(|percentile| percentile.rank(self.counts.timed));
        let buckets = self.histogram.buckets_at(ranks);
        (figures.min_ns, figures.max_ns) = (Some(min_ns), Some(max_ns));
        figures.percentiles_ns = std::array::from_fn(|at| match buckets[at] {
            Some(_) if ranks[at] == self.counts.timed => Some(max_ns),
            bucket => bucket.map(|bucket| in_bucket(bucket).clamp(min_ns, max_ns)),
        });
        figures
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Percentile {
    P50,
    P90,
    P99,
    P999,
    P9999,
}

impl Percentile {
    pub const ALL: [Self; 5] = [Self::P50, Self::P90, Self::P99, Self::P999, Self::P9999];

    /// The nearest rank among `count` values, from 1.
    pub fn rank(self, count: u64) -> u64 {
        let one_in = [2, 10, 100, 1000, 10_000][self as usize];
        count - count / one_in
    }
}

/// The numbers of one table row. What was not measured is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Figures {
    pub ticks: u64,
    pub good: u64,
    pub bad: u64,
    pub not: u64,
    pub total_ns: u128,
    pub avg_ns: Option<u64>,
    pub min_ns: Option<u64>,
    pub max_ns: Option<u64>,
    /// In the order of [`Percentile::ALL`].
    pub percentiles_ns: [Option<u64>; 5],
}

impl Figures {
    pub fn without_histogram(counts: &Counts, min_ns: Option<u64>, max_ns: Option<u64>) -> Self {
        // A reader that raced with a writer may have seen a failure before the call's duration.
        let bad = counts.bad.min(counts.timed);
        Self {
            ticks: counts.ticks(),
            good: counts.timed - bad,
            bad,
            not: counts.abandoned,
            total_ns: counts.total_ns,
            avg_ns: counts.avg_ns(),
            min_ns,
            max_ns,
            percentiles_ns: [None; 5],
        }
    }

    pub fn percentile_ns(&self, percentile: Percentile) -> Option<u64> {
        self.percentiles_ns[percentile as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_within_one_percent(found: Option<u64>, expected: u64) {
        assert!(found.unwrap().abs_diff(expected) <= expected / 100, "{found:?} is not near {expected}");
    }

    #[test]
    fn merged_figures_agree_with_the_sorted_data_and_with_hdrhistogram() {
        let mut random = fastrand::Rng::with_seed(7);
        for count in [1, 2, 3, 99, 100, 101, 20_000] {
            let mut durations: Vec<u64> = (0..count).map(|_| (50.0 * (random.f64() * 25.7).exp()) as u64).collect();
            let mut merged = Stats::default();
            durations.chunks(37).for_each(|part| merged.merge(&Stats::of(part.iter().copied())));
            let mut oracle = hdrhistogram::Histogram::<u64>::new(3).unwrap();
            durations.iter().for_each(|&ns| oracle.record(ns).unwrap());
            durations.sort();
            let figures = merged.figures(None, None);
            assert_eq!(figures.total_ns, durations.iter().map(|&ns| u128::from(ns)).sum());
            assert_within_one_percent(figures.min_ns, durations[0]);
            assert_within_one_percent(figures.max_ns, durations[count - 1]);
            for (found, per_10_000) in figures.percentiles_ns.into_iter().zip([5000, 9000, 9900, 9990, 9999]) {
                assert_within_one_percent(found, durations[(count * per_10_000).div_ceil(10_000) - 1]);
                assert_within_one_percent(found, oracle.value_at_quantile(per_10_000 as f64 / 1e4 - 1e-9));
            }
        }
    }

    #[test]
    fn equal_durations_read_exactly() {
        let figures = Stats::of([5_000_000_000; 3]).figures(None, None);
        assert_eq!([figures.min_ns, figures.max_ns, figures.percentiles_ns[0]], [Some(5_000_000_000); 3]);
    }

    #[test]
    fn extremes_that_the_histogram_does_not_bear_out_are_ignored() {
        let figures = Stats::of([1001, 9001]).figures(Some(7), Some(9001));
        assert_eq!((figures.min_ns, figures.max_ns), (Some(1003), Some(9001)));
    }

    #[test]
    fn abandoned_calls_alone_have_no_times() {
        let stats = Stats { counts: Counts { abandoned: 2, ..Counts::default() }, ..Stats::default() };
        assert_eq!(stats.figures(None, None), Figures { ticks: 2, not: 2, ..Figures::default() });
    }
}
