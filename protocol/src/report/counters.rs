//! Cachestat: hardware and software counters, and what follows from them.
//!
//! Each ratio is taken within one group of events, which the processor counts together or not at all. So it holds
//! however little of the time the group had the hardware. Only counts are scaled.

use serde::{Deserialize, Serialize};

use super::{Apart, Origin, ProcessName, merge_by_key};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Level {
    L1Data,
    L1Instruction,
    LastLevel,
    DataTlb,
    InstructionTlb,
    Branch,
    /// The processor's own choice of `cache-references` and `cache-misses`.
    Generic,
    /// No cache: its references are cycles, and it has no misses.
    Cpu,
}

impl Level {
    pub const CACHES: [Self; 7] = [
        Self::L1Data,
        Self::L1Instruction,
        Self::LastLevel,
        Self::DataTlb,
        Self::InstructionTlb,
        Self::Branch,
        Self::Generic,
    ];
    pub const USUAL: [Self; 3] = [Self::L1Data, Self::L1Instruction, Self::LastLevel];

    pub fn name(self) -> &'static str {
        ["L1-dcache", "L1-icache", "LLC", "dTLB", "iTLB", "branch", "cache", "cpu"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unavailable {
    NoPmu,
    NoSuchEvent,
    Denied,
    NeverScheduled,
    NotCollected,
    TooManyThreads,
    Refused(i32),
}

impl std::fmt::Display for Unavailable {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(match *self {
            Self::NoPmu => "this machine has no PMU, as most virtual machines have not",
            Self::NoSuchEvent => "this processor's PMU has no such event",
            Self::Denied => "permission denied; run as root, or lower kernel.perf_event_paranoid",
            Self::NeverScheduled => "other users of the PMU left it no counter",
            Self::NotCollected => "the agents do not count it by themselves; add --duration",
            Self::TooManyThreads => "the process has too many threads to count all the time; add --duration",
            Self::Refused(code) => {
                return write!(formatter, "the kernel refuses it: {}", std::io::Error::from_raw_os_error(code));
            }
        })
    }
}

/// What one group of events has counted, unscaled. An event that the PMU lacks is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub references: Option<u64>,
    pub misses: Option<u64>,
    pub instructions: Option<u64>,
    pub enabled_ns: u64,
    pub running_ns: u64,
}

fn ratio(part: Option<u64>, whole: Option<u64>) -> Option<f64> {
    Some(part? as f64 / whole.filter(|&whole| whole > 0)? as f64)
}

fn both(a: Option<u64>, b: Option<u64>, combine: impl Fn(u64, u64) -> u64) -> Option<u64> {
    Some(combine(a?, b?))
}

impl Tally {
    fn with(self, other: Self, combine: impl Fn(u64, u64) -> u64 + Copy) -> Self {
        Self {
            references: both(self.references, other.references, combine),
            misses: both(self.misses, other.misses, combine),
            instructions: both(self.instructions, other.instructions, combine),
            enabled_ns: combine(self.enabled_ns, other.enabled_ns),
            running_ns: combine(self.running_ns, other.running_ns),
        }
    }

    /// Of two threads, which take turns at the hardware alike.
    pub fn plus(self, other: Self) -> Self {
        self.with(other, u64::saturating_add)
    }

    /// Of one thread on two kinds of core. Each kind's group is enabled all the time, and runs only on its own cores.
    pub fn with_other_cores(self, other: Self) -> Self {
        Self { enabled_ns: self.enabled_ns.max(other.enabled_ns), ..self.plus(other) }
    }

    pub fn since(self, earlier: Self) -> Self {
        self.with(earlier, u64::saturating_sub)
    }

    /// Of two processes, which may have had very different shares. The sum's scaled counts are the sums of theirs.
    fn merged(self, other: Self) -> Self {
        let sum = self.plus(other);
        let unscaled = |count: fn(Self) -> Option<u64>| {
            let scaled = |tally: Self| count(tally).map(|count| tally.scaled(Some(count)).unwrap_or(0));
            both(scaled(self), scaled(other), |a, b| {
                ((a as f64 + b as f64) * sum.share().unwrap_or(1.0)).round() as u64
            })
        };
        let [references, misses, instructions] =
            [unscaled(|tally| tally.references), unscaled(|tally| tally.misses), unscaled(|tally| tally.instructions)];
        Self { references, misses, instructions, ..sum }
    }

    /// Of the time that its threads ran, how much it had the hardware.
    pub fn share(self) -> Option<f64> {
        ratio(Some(self.running_ns), Some(self.enabled_ns)).map(|share| share.min(1.0))
    }

    pub fn scaled(self, count: Option<u64>) -> Option<u64> {
        let share = Some(self.share().unwrap_or(1.0)).filter(|&share| share > 0.0)?;
        Some((count? as f64 / share).round() as u64)
    }

    /// Some processors count prefetches as misses but not as references.
    pub fn miss_rate(self) -> Option<f64> {
        ratio(self.misses, self.references).map(|rate| rate.min(1.0))
    }

    pub fn mpki(self) -> Option<f64> {
        ratio(self.misses, self.instructions).map(|share| share * 1000.0)
    }

    pub fn load_density(self) -> Option<f64> {
        ratio(self.references, self.instructions)
    }

    /// Of the level `Cpu`.
    pub fn ipc(self) -> Option<f64> {
        ratio(self.instructions, self.references)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Software {
    pub task_clock_ns: Option<u64>,
    pub page_faults: Option<u64>,
    pub context_switches: Option<u64>,
    pub migrations: Option<u64>,
    /// The time that threads have waited for a CPU.
    pub runnable_ns: Option<u64>,
    /// By the quota of its cgroup.
    pub throttled_ns: Option<u64>,
}

impl Software {
    fn with(self, other: Self, combine: impl Fn(u64, u64) -> u64 + Copy) -> Self {
        Self {
            task_clock_ns: both(self.task_clock_ns, other.task_clock_ns, combine),
            page_faults: both(self.page_faults, other.page_faults, combine),
            context_switches: both(self.context_switches, other.context_switches, combine),
            migrations: both(self.migrations, other.migrations, combine),
            runnable_ns: both(self.runnable_ns, other.runnable_ns, combine),
            throttled_ns: both(self.throttled_ns, other.throttled_ns, combine),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub elapsed_ns: u64,
    pub software: Software,
    pub levels: Vec<(Level, Result<Tally, Unavailable>)>,
}

impl Counters {
    pub fn level(&self, level: Level) -> Result<Tally, Unavailable> {
        let found = self.tally(level)?;
        if found.share() == Some(0.0) { Err(Unavailable::NeverScheduled) } else { Ok(found) }
    }

    fn tally(&self, level: Level) -> Result<Tally, Unavailable> {
        self.levels
            .iter()
            .find(|(other, _)| *other == level)
            .map_or(Err(Unavailable::NotCollected), |&(_, tally)| tally)
    }

    fn with(
        &self,
        other: &Self,
        combine: impl Fn(u64, u64) -> u64 + Copy,
        tallies: impl Fn(Tally, Tally) -> Tally,
    ) -> Self {
        Self {
            elapsed_ns: combine(self.elapsed_ns, other.elapsed_ns),
            software: self.software.with(other.software, combine),
            levels: self
                .levels
                .iter()
                .map(|&(level, own)| (level, own.and_then(|own| Ok(tallies(own, other.tally(level)?)))))
                .collect(),
        }
    }

    pub fn since(&self, earlier: &Self) -> Self {
        self.with(earlier, u64::saturating_sub, Tally::since)
    }

    /// Of two stretches of time.
    pub fn then(&self, later: &Self) -> Self {
        self.with(later, u64::saturating_add, Tally::merged)
    }

    /// As of `whole_ns`, if it ran at these rates for `running_ns` of them.
    pub fn within(&self, running_ns: u64, whole_ns: u64) -> Self {
        let factor = running_ns as f64 / self.elapsed_ns.max(1) as f64;
        let scale = |count, _| (count as f64 * factor).round() as u64;
        let mut all = Self { elapsed_ns: whole_ns, ..self.with(self, scale, |tally, _| tally.with(tally, scale)) };
        // It is not summed between processes, so it keeps its share of the time.
        let share = ratio(self.software.throttled_ns, Some(self.elapsed_ns));
        all.software.throttled_ns = share.map(|share| (share * whole_ns as f64).round() as u64);
        all
    }

    /// Of two processes at the same time.
    pub fn beside(&self, other: &Self) -> Self {
        let mut sum = Self { elapsed_ns: self.elapsed_ns.max(other.elapsed_ns), ..self.then(other) };
        // They may be in one cgroup.
        sum.software.throttled_ns = both(self.software.throttled_ns, other.software.throttled_ns, u64::max);
        sum
    }

    /// Cycles or instructions for each nanosecond of wall time, over all threads.
    pub fn per_ns(&self, count: fn(Tally) -> Option<u64>) -> Option<f64> {
        let cpu = self.level(Level::Cpu).ok()?;
        ratio(cpu.scaled(count(cpu)), Some(self.elapsed_ns))
    }

    pub fn ipc(&self) -> Option<f64> {
        self.level(Level::Cpu).ok()?.ipc()
    }

    pub fn busy_cores(&self) -> Option<f64> {
        ratio(self.software.task_clock_ns, Some(self.elapsed_ns))
    }

    fn available(&self) -> Vec<Level> {
        self.levels.iter().map(|&(level, _)| level).filter(|&level| self.level(level).is_ok()).collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CountersRequest {
    pub levels: Vec<Level>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CountersRow {
    /// By CPU time.
    pub origin: Origin,
    pub counters: Counters,
    /// How many events the PMU can count at once, besides any that it has fixed counters for.
    pub pmu_counters: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CountersReport {
    pub rows: Vec<CountersRow>,
}

impl CountersReport {
    pub fn of(process: &ProcessName, counters: Counters, pmu_counters: Option<u32>) -> Self {
        let origin = Origin::of(process, counters.software.task_clock_ns.unwrap_or(0));
        Self { rows: vec![CountersRow { origin, counters, pmu_counters }] }
    }

    /// Nodes that lack a level keep a row of their own, and do not blank the others'.
    pub(super) fn combine(&mut self, apart: Apart) {
        merge_by_key(
            &mut self.rows,
            |row| (row.origin.largest.key(apart), row.counters.available()),
            |own, other| {
                own.origin.merge(other.origin);
                (own.counters, own.pmu_counters) =
                    (own.counters.beside(&other.counters), own.pmu_counters.min(other.pmu_counters));
            },
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tally([references, misses, instructions]: [u64; 3], enabled_ns: u64, running_ns: u64) -> Tally {
        Tally {
            references: Some(references),
            misses: Some(misses),
            instructions: Some(instructions),
            enabled_ns,
            running_ns,
        }
    }

    #[test]
    fn counts_are_scaled_by_running_time_and_ratios_are_not() {
        let quarter = tally([2000, 100, 5000], 800, 200);
        assert_eq!(
            (quarter.share(), quarter.scaled(quarter.references), quarter.scaled(quarter.misses)),
            (Some(0.25), Some(8000), Some(400))
        );
        assert_eq!((quarter.miss_rate(), quarter.mpki(), quarter.load_density()), (Some(0.05), Some(20.0), Some(0.4)));
        let last = tally([3000, 400, 6000], 900, 300).since(quarter);
        assert_eq!((last.share(), last.miss_rate()), (Some(1.0), Some(0.3)));
    }

    #[test]
    fn a_thread_that_moves_between_kinds_of_core_is_not_scaled_for_that() {
        let both = tally([700, 7, 1400], 1000, 700).with_other_cores(tally([150, 30, 100], 1000, 300));
        assert_eq!(
            (both.share(), both.scaled(both.references), both.scaled(both.misses)),
            (Some(1.0), Some(850), Some(37))
        );
    }

    #[test]
    fn processes_merge_by_their_scaled_counts() {
        let sum = tally([1000, 500, 1000], 100, 100).merged(tally([1000, 0, 1000], 100, 25));
        assert_eq!(
            (sum.scaled(sum.references), sum.miss_rate().map(|rate| (rate * 1000.0).round())),
            (Some(5000), Some(100.0))
        );
    }

    #[test]
    fn a_process_that_never_had_the_hardware_does_not_water_down_one_that_had() {
        let of = |running_ns| {
            let levels = vec![(Level::Cpu, Ok(tally([running_ns * 3, 0, running_ns], 100, running_ns)))];
            CountersReport::of(
                &ProcessName::default(),
                Counters { elapsed_ns: 100, levels, ..Counters::default() },
                None,
            )
            .rows
        };
        let mut report = CountersReport { rows: [of(100), of(0)].concat() };
        report.combine(Apart::Programs);
        assert_eq!(
            Vec::from_iter(report.rows.iter().map(|row| row.counters.per_ns(|cpu| cpu.references))),
            [Some(3.0), None]
        );
    }

    #[test]
    fn what_was_not_counted_is_neither_zero_nor_all() {
        let counters = Counters { levels: vec![(Level::LastLevel, Ok(tally([0; 3], 500, 0)))], ..Counters::default() };
        assert_eq!(
            [Level::LastLevel, Level::Branch].map(|level| counters.level(level)),
            [Err(Unavailable::NeverScheduled), Err(Unavailable::NotCollected)]
        );
        let idle = tally([0; 3], 0, 0);
        assert_eq!((idle.scaled(idle.references), idle.miss_rate(), idle.ipc()), (Some(0), None, None));
    }
}
