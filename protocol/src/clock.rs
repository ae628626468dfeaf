//! Cluster time, and how a host finds its offset from it.
//!
//! Cluster time is the leader's monotonic clock plus a constant, which made it equal to the wall clock when the cluster
//! was created. So no step of a host's wall clock moves it. A ping sent at `t0`, answered at cluster time `c` and back at `t1`
//! proves that the offset was between `c - t1` and `c - t0`, however lopsided the delay. [`Estimator`] intersects such
//! intervals, widened by the range of drifts that they leave possible.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

pub const SECOND_NS: u64 = 1_000_000_000;
/// The most that two hosts' rates are taken to differ before it has been measured. ntpd slews by at most 500 ppm.
/// chrony may slew far faster to correct a large error, and the bound does not hold meanwhile.
const MAX_DRIFT: f64 = 1e-3;
/// Allows for a rate that changes while it is being measured.
const WANDER: f64 = 2e-6;
const SAMPLES: usize = 64;
/// Probes this close together make one sample, so that a burst of them does not push older ones out.
const BURST_NS: u64 = 2_000_000;

/// This host's monotonic clock. It counts time spent suspended.
pub fn monotonic_ns() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    now.tv_sec as u64 * SECOND_NS + now.tv_nsec as u64
}

pub fn wall_ns() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

/// Differs whenever the monotonic clock has begun anew: after a reboot, or in another time namespace.
pub fn monotonic_origin() -> String {
    ["/proc/sys/kernel/random/boot_id", "/proc/self/timens_offsets"]
        .map(|path| std::fs::read_to_string(path).unwrap_or_default())
        .concat()
}

/// What a coordinator answers to a ping.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    pub cluster_ns: u64,
    /// How far that coordinator's clock may be from the leader's.
    pub bound_ns: u64,
}

/// Cluster time less monotonic time, at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    pub at_ns: u64,
    pub offset_ns: i64,
    pub bound_ns: u64,
    /// How fast the offset changes, and how wrong that may be.
    pub drift: f64,
    pub drift_bound: f64,
}

impl Estimate {
    /// A clock that nobody has confirmed.
    pub fn guess(offset_ns: i64) -> Self {
        Self { at_ns: 0, offset_ns, bound_ns: u64::MAX, drift: 0.0, drift_bound: 0.0 }
    }

    pub fn from_wall_clock() -> Self {
        Self::guess(wall_ns().wrapping_sub(monotonic_ns()) as i64)
    }

    pub fn is_measured(&self) -> bool {
        self.bound_ns != u64::MAX
    }

    pub fn read(&self, monotonic_ns: u64) -> Reading {
        let age = monotonic_ns.wrapping_sub(self.at_ns) as i64 as f64;
        // A drift that may as well be zero is not applied: a clock that runs free for hours would multiply its error.
        let drift = if self.drift.abs() > self.drift_bound { self.drift } else { 0.0 };
        let drift_bound = self.drift_bound + (self.drift - drift).abs();
        Reading {
            cluster_ns: monotonic_ns.wrapping_add_signed(self.offset_ns.wrapping_add((age * drift) as i64)),
            bound_ns: self.bound_ns.saturating_add((age.abs() * drift_bound) as u64),
        }
    }
}

/// Estimates the offset from one coordinator's clock.
#[derive(Debug, Default)]
pub struct Estimator {
    samples: VecDeque<Sample>,
}

#[derive(Debug)]
struct Sample {
    at_ns: u64,
    lowest: i64,
    highest: i64,
}

impl Estimator {
    pub fn observe(&mut self, sent_ns: u64, reading: Reading, received_ns: u64) -> Estimate {
        let offset_at = |monotonic_ns| reading.cluster_ns.wrapping_sub(monotonic_ns) as i64;
        let sent_ns = sent_ns.min(received_ns);
        // The offset moves a little during the round trip.
        let slack = ((received_ns - sent_ns) as f64 * MAX_DRIFT) as i64;
        let (lowest, highest) =
            (offset_at(received_ns).saturating_sub(slack), offset_at(sent_ns).saturating_add(slack));
        let mut sample = Sample { at_ns: received_ns, lowest, highest: highest.max(lowest) };
        if let Some(last) = self.samples.pop_back_if(|last| received_ns.saturating_sub(last.at_ns) < BURST_NS) {
            let slack = (received_ns.saturating_sub(last.at_ns) as f64 * MAX_DRIFT) as i64 + 1;
            let both = (lowest.max(last.lowest.saturating_sub(slack)), highest.min(last.highest.saturating_add(slack)));
            if both.0 <= both.1 {
                (sample.lowest, sample.highest) = both;
            }
        }
        self.samples.push_back(sample);
        if self.samples.len() > SAMPLES {
            self.samples.pop_front();
        }
        loop {
            match self.fit(received_ns, lowest) {
                Some(estimate) => {
                    return Estimate { bound_ns: estimate.bound_ns.saturating_add(reading.bound_ns), ..estimate };
                }
                // No straight line fits: a clock stepped or changed its rate. One sample alone always fits.
                None => drop(self.samples.pop_front()),
            }
        }
    }

    /// Works relative to `origin`, since offsets are too large for an `f64` to hold to the nanosecond.
    fn fit(&self, now_ns: u64, origin: i64) -> Option<Estimate> {
        let relative = |sample: &Sample| {
            let from_origin = |offset: i64| offset.wrapping_sub(origin) as f64;
            (now_ns.saturating_sub(sample.at_ns) as f64, from_origin(sample.lowest), from_origin(sample.highest))
        };
        let samples: Vec<_> = self.samples.iter().map(relative).collect();
        let (mut slowest, mut fastest) = (-MAX_DRIFT, MAX_DRIFT);
        for (at, &(age, lowest, highest)) in samples.iter().enumerate() {
            for &(later_age, later_lowest, later_highest) in samples[at + 1..].iter().filter(|later| later.0 < age) {
                slowest = slowest.max((later_lowest - highest) / (age - later_age) - WANDER);
                fastest = fastest.min((later_highest - lowest) / (age - later_age) + WANDER);
            }
        }
        let lowest = samples.iter().map(|(age, lowest, _)| lowest + age * slowest).fold(f64::MIN, f64::max);
        let highest = samples.iter().map(|(age, _, highest)| highest + age * fastest).fold(f64::MAX, f64::min);
        (samples.len() == 1 || slowest <= fastest && lowest <= highest).then(|| Estimate {
            at_ns: now_ns,
            offset_ns: origin.wrapping_add(lowest.midpoint(highest) as i64),
            bound_ns: ((highest - lowest) / 2.0) as u64 + 1,
            drift: slowest.midpoint(fastest),
            drift_bound: (fastest - slowest) / 2.0,
        })
    }
}

/// A host's best knowledge of cluster time.
#[derive(Debug)]
pub struct ClusterClock(Mutex<Estimate>);

impl ClusterClock {
    pub fn new(estimate: Estimate) -> Self {
        Self(Mutex::new(estimate))
    }

    pub fn estimate(&self) -> Estimate {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set(&self, estimate: Estimate) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = estimate;
    }

    /// Takes `estimate` if it is tighter than what is known, or contradicts it.
    pub fn offer(&self, estimate: Estimate) {
        let (known, offered) = (self.estimate().read(estimate.at_ns), estimate.read(estimate.at_ns));
        let contradicts =
            known.cluster_ns.abs_diff(offered.cluster_ns) > known.bound_ns.saturating_add(offered.bound_ns);
        if offered.bound_ns <= known.bound_ns || contradicts {
            self.set(estimate);
        }
    }

    pub fn read(&self) -> Reading {
        self.estimate().read(monotonic_ns())
    }

    pub fn now_ns(&self) -> u64 {
        self.read().cluster_ns
    }

    pub fn second(&self) -> u64 {
        self.now_ns() / SECOND_NS
    }

    /// How long until the clock next shows `phase` past a whole second.
    pub fn until_next(&self, phase: Duration) -> Duration {
        Duration::from_nanos(SECOND_NS - self.now_ns().wrapping_sub(phase.as_nanos() as u64) % SECOND_NS)
    }
}

/// A clock's offset as it is kept on disk, to go on from after a restart.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedClock {
    origin: String,
    offset_ns: i64,
}

impl SavedClock {
    pub fn of(clock: &ClusterClock) -> Self {
        Self { origin: monotonic_origin(), offset_ns: clock.now_ns().wrapping_sub(monotonic_ns()) as i64 }
    }

    /// After a reboot only the wall clock is left to go by.
    pub fn restore(&self) -> Estimate {
        let is_usable = !self.origin.is_empty() && self.origin == monotonic_origin();
        if is_usable { Estimate::guess(self.offset_ns) } else { Estimate::from_wall_clock() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Pings once a second, and checks each bound against the truth, also just before the next ping.
    fn last_estimate(truth: impl Fn(u64) -> u64, out_ns: u64, back_ns: u64, step_at: Option<u64>) -> Estimate {
        let (mut estimator, mut random) = (Estimator::default(), fastrand::Rng::with_seed(3));
        let estimates = (1..120).map(|second| {
            let sent = second * SECOND_NS;
            let answered = sent + out_ns + random.u64(..out_ns);
            let received = answered + back_ns + random.u64(..back_ns);
            let estimate = estimator.observe(sent, Reading { cluster_ns: truth(answered), bound_ns: 0 }, received);
            for now in [received, sent + SECOND_NS - 1].into_iter().filter(|_| step_at != Some(second)) {
                let reading = estimate.read(now);
                assert!(reading.cluster_ns.abs_diff(truth(now)) <= reading.bound_ns, "second {second}: {reading:?}");
            }
            estimate
        });
        estimates.reduce(|_, later| later).unwrap()
    }

    const EPOCH: u64 = 1_800_000_000 * SECOND_NS;

    #[test]
    fn the_bound_holds_under_drift_and_lopsided_delay() {
        let drifting = |now| EPOCH + now + now / 10_000;
        assert!(last_estimate(drifting, 1_000_000, 9_000_000, None).bound_ns < 10_000_000);
        let quiet = last_estimate(drifting, 20_000, 20_000, None);
        assert!(quiet.bound_ns < 50_000 && (quiet.drift - 1e-4).abs() < 5e-6, "{quiet:?}");
    }

    #[test]
    fn a_step_is_followed_at_the_next_ping() {
        let stepping = |now| EPOCH + now + if now > 60_500_000_000 { 3600 * SECOND_NS } else { 0 };
        assert!(last_estimate(stepping, 20_000, 20_000, Some(60)).bound_ns < 50_000);
    }
}
