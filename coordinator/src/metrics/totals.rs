//! Running totals of all that has been sealed since the coordinator started. Programs and agents come and go without a
//! trace in them.

use std::collections::BTreeMap;

use ubdiag_protocol::report::{Group, Series};
use ubdiag_protocol::summary::Stats;

use super::exposition::{Family, Kind, Label, label};

/// A series that has had no call for this long gives up its place, if another needs it.
const IDLE_SECONDS: u64 = 86_400;

pub struct Totals {
    most_series: usize,
    /// With the second of the last call.
    series: BTreeMap<(Series, Group), (Stats, u64)>,
    /// The calls that found no place.
    other: Stats,
    /// When idle series were last looked for.
    swept_at: u64,
}

impl Totals {
    pub fn new(most_series: usize) -> Self {
        Self { most_series, series: BTreeMap::new(), other: Stats::default(), swept_at: 0 }
    }

    pub fn add(&mut self, key: (Series, Group), stats: &Stats, now: u64) {
        let has_place = |totals: &Self| totals.series.len() < totals.most_series || totals.series.contains_key(&key);
        if !has_place(self) && std::mem::replace(&mut self.swept_at, now) != now {
            self.series.retain(|_, (_, last)| *last + IDLE_SECONDS > now);
        }
        if has_place(self) && key.0 != Series::other() {
            let (total, last) = self.series.entry(key).or_default();
            total.merge(stats);
            *last = now;
        } else {
            self.other.merge(stats);
        }
    }

    /// `group_label` names the label that holds a series' group.
    pub fn families(&self, group_label: &str) -> [Family; 5] {
        let labels = |(series, group): &(Series, Group)| -> Vec<Label> {
            let names = [("program", &series.program), ("module", &series.module), ("point", &series.point)];
            let group = match group {
                Group::Node(value) | Group::Label(Some(value)) => Some((group_label, value)),
                _ => None,
            };
            names.into_iter().chain(group).map(|(name, value)| label(name, value)).collect()
        };
        let other = (self.other.counts.ticks() > 0).then(|| (labels(&(Series::other(), Group::All)), &self.other));
        let all = Vec::from_iter(self.series.iter().map(|(key, (stats, _))| (labels(key), stats)).chain(other));
        let counter = |name, help, count: fn(&Stats) -> u64| {
            Family::values(
                Kind::Counter,
                name,
                help,
                all.iter().map(|(labels, stats)| (labels.clone(), count(stats) as f64)),
            )
        };
        let gauge = |name, help, value: usize| Family::values(Kind::Gauge, name, help, [(Vec::new(), value as f64)]);
        [
            Family::histograms(
                "point_duration_seconds",
                "The calls of a PerfPoint, Good and Bad.",
                all.iter().cloned(),
            ),
            counter("point_failed_total", "The Bad calls of a PerfPoint.", |stats| stats.counts.bad),
            counter("point_abandoned_total", "The calls that were started and not ended.", |stats| {
                stats.counts.abandoned
            }),
            gauge("metrics_series", "The histograms that are exported.", self.series.len()),
            gauge("metrics_series_limit", "Past this many, calls are counted under (other).", self.most_series),
        ]
    }
}

#[test]
fn calls_past_the_limit_are_counted_under_other_until_a_series_has_been_idle_for_a_day() {
    let mut totals = Totals::new(2);
    let key = |point: &str| (Series { point: point.into(), ..Series::default() }, Group::All);
    for (point, now) in [("a", 1), ("b", 1), ("c", 2), ("a", 3), ("c", 1 + IDLE_SECONDS)] {
        totals.add(key(point), &Stats::of([5]), now);
    }
    let counts = totals.series.iter().map(|((series, _), (stats, _))| (&*series.point, stats.counts.timed));
    assert_eq!((Vec::from_iter(counts), totals.other.counts.timed), (vec![("a", 2), ("c", 1)], 1));
}
