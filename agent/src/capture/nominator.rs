//! Decides which requests are worth capturing. Each point is its own yardstick, so there is no threshold to set.

use std::collections::HashMap;

use ubdiag_protocol::capture::{Nominations, Nominee, Outcome, Reason, choose};
use ubdiag_protocol::report::Series;
use ubdiag_protocol::summary::Histogram;

use crate::perfpoint::rings::{Drained, Stage};

/// A call is slow if no more than this share of its point's recent calls were as slow.
const SLOW_SHARE: f32 = 0.01;
/// Recent calls are those of the last one to two such periods.
const PERIOD_SECONDS: u64 = 30;
/// For each point and second.
const ORDINARY: usize = 16;
const CANDIDATES: usize = 1024;
const POINTS: usize = 8192;

#[derive(Default)]
pub struct Nominator {
    places: HashMap<Series, usize>,
    points: Vec<Point>,
    period: u64,
    passed_over: u64,
    overwritten: u64,
}

#[derive(Default)]
struct Point {
    /// This period's durations, and the last one's.
    recent: [Histogram; 2],
    /// Shorter calls cannot be slow, as far as was known a second ago.
    threshold_ns: u64,
    slow: Vec<(u64, Stage)>,
    /// The durations of the calls that `slow` had no room for. Only some will turn out to be slow.
    crowded_out: Histogram,
    least_kept_ns: u64,
    failed: Vec<(u64, Stage)>,
    /// Those with the lowest hashes.
    ordinary: Vec<(u64, Stage)>,
    ordinary_below: Option<u64>,
}

/// Ids are often counters, and the sample must not follow any pattern in them.
fn hash(id: u64) -> u64 {
    let mixed = (id ^ id >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}

impl Nominator {
    pub fn observe(&mut self, Drained { names, ids, stages, lost }: &Drained) {
        self.overwritten = self.overwritten.saturating_add(lost.map_or(0, |(stages, _)| stages));
        let mut by_slot = vec![None; names.series.len()];
        for (&id, stage) in ids.iter().zip(stages) {
            let slot = usize::from(stage.slot);
            let place = *by_slot[slot].get_or_insert_with(|| self.place_of(&names.series[slot]));
            self.passed_over += self.points[place].observe(id, *stage);
        }
    }

    /// All peers share a yardstick, so that the calls to a slow one stand out.
    fn place_of(&mut self, series: &Series) -> usize {
        let series = series.clone().without_peer();
        let has_room = self.points.len() < POINTS || self.places.contains_key(&series);
        *self.places.entry(if has_room { series } else { Series::other() }).or_insert_with(|| {
            self.points.push(Point::default());
            self.points.len() - 1
        })
    }

    /// For the calls since the last time.
    pub fn nominate(&mut self, share: usize, second: u64) -> Nominations {
        let mut nominees = Vec::new();
        self.passed_over += self.points.iter_mut().map(|point| point.nominate(&mut nominees)).sum::<u64>();
        if std::mem::replace(&mut self.period, second / PERIOD_SECONDS) != second / PERIOD_SECONDS {
            let mut points = std::mem::take(&mut self.points);
            self.places.retain(|_, place| {
                let Point { recent: [this, _], threshold_ns, .. } = std::mem::take(&mut points[*place]);
                *place = self.points.len();
                (this.count() > 0)
                    .then(|| {
                        self.points.push(Point {
                            recent: [Histogram::default(), this],
                            threshold_ns,
                            ..Point::default()
                        })
                    })
                    .is_some()
            });
        }
        let passed_over = std::mem::take(&mut self.passed_over) + choose(&mut nominees, share);
        Nominations { nominees, passed_over, overwritten: std::mem::take(&mut self.overwritten) }
    }
}

impl Point {
    /// Returns how many failed calls it had no room for.
    #[inline(always)]
    fn observe(&mut self, id: u64, stage: Stage) -> u64 {
        self.recent[0].record(stage.duration_ns);
        if stage.duration_ns >= self.threshold_ns {
            self.keep_if_room(id, stage);
        }
        if self.ordinary_below.is_none_or(|limit| hash(id) < limit) {
            self.ordinary.push((id, stage));
            if self.ordinary.len() == 2 * ORDINARY {
                self.ordinary.sort_unstable_by_key(|&(id, _)| hash(id));
                self.ordinary.truncate(ORDINARY);
                self.ordinary_below = Some(hash(self.ordinary[ORDINARY - 1].0));
            }
        }
        match stage.outcome {
            Outcome::Good => {}
            _ if self.failed.len() < CANDIDATES => self.failed.push((id, stage)),
            _ => return 1,
        }
        0
    }

    fn keep_if_room(&mut self, id: u64, stage: Stage) {
        if stage.duration_ns < self.least_kept_ns {
            return self.crowded_out.record(stage.duration_ns);
        }
        self.slow.push((id, stage));
        if self.slow.len() == 2 * CANDIDATES {
            let (_, least, rest) =
                self.slow.select_nth_unstable_by_key(CANDIDATES - 1, |(_, stage)| !stage.duration_ns);
            self.least_kept_ns = least.1.duration_ns.saturating_add(1);
            rest.iter().for_each(|(_, stage)| self.crowded_out.record(stage.duration_ns));
            self.slow.truncate(CANDIDATES);
        }
    }

    /// Returns how many slow calls it had no room for.
    fn nominate(&mut self, nominees: &mut Vec<Nominee>) -> u64 {
        if self.ordinary.is_empty() {
            return 0;
        }
        let mut nominate = |(id, stage): (u64, Stage), reason, rank| {
            nominees.push(Nominee {
                id,
                reason,
                rank,
                from_ns: stage.end_ns.saturating_sub(stage.duration_ns),
                to_ns: stage.end_ns,
            });
        };
        let mut recent = self.recent[0].clone();
        recent.merge(&self.recent[1]);
        // From the slowest down: each slow bucket, and the share of calls above its middle.
        let (calls, mut above, mut slow_buckets) = (recent.count() as f32, 0, Vec::new());
        for (bucket, count) in recent.buckets().rev() {
            self.threshold_ns = ubdiag_buckets::highest(bucket).saturating_add(1);
            let share = (above as f32 + count as f32 / 2.0) / calls;
            if share > SLOW_SHARE.max(1.0 / calls) {
                break;
            }
            slow_buckets.push((bucket, share));
            above += count;
        }
        for (id, stage) in self.slow.drain(..) {
            if let Ok(place) =
                slow_buckets.binary_search_by(|(bucket, _)| ubdiag_buckets::index(stage.duration_ns).cmp(bucket))
            {
                nominate((id, stage), Reason::Slow, slow_buckets[place].1);
            }
        }
        self.failed.drain(..).zip(0_u16..).for_each(|(call, place)| nominate(call, Reason::Failed, place.into()));
        self.ordinary.sort_unstable_by_key(|&(id, _)| hash(id));
        self.ordinary.drain(..).take(ORDINARY).for_each(|call| nominate(call, Reason::Ordinary, hash(call.0) as f32));
        (self.ordinary_below, self.least_kept_ns) = (None, 0);
        let is_slow = |&(bucket, _): &(_, u64)| slow_buckets.last().is_some_and(|&(least, _)| bucket >= least);
        std::mem::take(&mut self.crowded_out).buckets().filter(is_slow).map(|(_, calls)| calls).sum()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::perfpoint::rings::Names;

    #[test]
    fn each_call_of_a_stall_is_nominated_or_counted() {
        let stage = |id| Stage {
            tid: 0,
            end_ns: id,
            duration_ns: if id < 5000 { 1 << 20 } else { 100 },
            slot: 0,
            outcome: Outcome::Good,
        };
        let (mut nominator, names) = (Nominator::default(), Arc::new(Names { series: vec![Series::other()], pid: 1 }));
        nominator.observe(&Drained {
            names,
            ids: (0..1_000_000).collect(),
            stages: (0..1_000_000).map(stage).collect(),
            lost: None,
        });
        let Nominations { nominees, passed_over, .. } = nominator.nominate(1000, 0);
        assert_eq!(nominees.iter().filter(|nominee| nominee.reason == Reason::Slow).count() as u64 + passed_over, 5000);
    }
}
