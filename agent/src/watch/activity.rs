//! The counters that the agent keeps of a watched process. All but the hardware's come from `/proc`, and so cost the
//! process nothing.

use std::collections::HashMap;
use std::time::Instant;

use rustix::time::ClockId;
use ubdiag_protocol::report::{Counters, Level, Software, Unavailable};

use super::Pace;
use crate::perf::counters::{Counting, Unit};
use crate::process::{Process, cgroup};

/// Each takes kernel memory for each event, and time to read.
const MOST_THREADS: usize = 512;

pub struct Activity {
    began: Instant,
    pub levels: Vec<Level>,
    counting: Result<Counting, Unavailable>,
    /// Each thread's time on a run queue and its turns on a CPU, and the sums of all changes, exited threads' included.
    threads: HashMap<u32, [u64; 2]>,
    sums: [u64; 2],
    pace: Pace,
    last: Option<Counters>,
}

fn count(units: &[Unit], levels: &[Level]) -> Result<Counting, Unavailable> {
    Counting::start(units, levels, false).map_err(|_| Unavailable::Refused(libc::EAGAIN))
}

impl Activity {
    pub fn start(process: &Process, levels: Vec<Level>) -> Self {
        let units = Vec::from_iter(process.threads().into_iter().map(Unit::Family));
        let is_crowded = units.len() > MOST_THREADS;
        let counting = count(if is_crowded { &[] } else { &units }, &levels);
        Self {
            began: Instant::now(),
            levels,
            counting,
            threads: HashMap::new(),
            sums: [0; 2],
            pace: Pace::default(),
            last: None,
        }
    }

    /// Running totals, which are read anew as often as that stays cheap.
    pub fn counters(&mut self, process: &Process) -> Option<Counters> {
        let mut pace = self.pace;
        // The hardware's counters are read by other threads.
        let has_helpers = self.counting.as_ref().is_ok_and(Counting::has_helpers);
        pace.run_by(if has_helpers { ClockId::ProcessCPUTime } else { ClockId::ThreadCPUTime }, || {
            self.last = self.read(process)
        });
        self.pace = pace;
        self.last.clone()
    }

    fn read(&mut self, process: &Process) -> Option<Counters> {
        let (elapsed_ns, task_clock_ns) =
            (self.began.elapsed().as_nanos() as u64, Some(process.cpu_time()?.as_nanos() as u64));
        let threads = HashMap::from_iter(
            process
                .threads()
                .into_iter()
                .filter_map(|tid| process.schedule_of(tid).map(|[_, delay_ns, turns]| (tid, [delay_ns, turns]))),
        );
        for (tid, now) in &threads {
            let before = self.threads.get(tid).copied().unwrap_or_default();
            (0..2).for_each(|at| self.sums[at] += now[at].saturating_sub(before[at]));
        }
        if threads.len() > MOST_THREADS && self.threads.len() <= MOST_THREADS {
            self.counting = count(&[], &self.levels);
        }
        self.threads = threads;
        let [runnable_ns, context_switches] = self.sums.map(|sum| Some(sum).filter(|_| self.sums[1] > 0));
        let software = Software {
            task_clock_ns,
            page_faults: process.page_faults().map(|[minor, major]| minor + major),
            context_switches,
            migrations: None,
            runnable_ns,
            throttled_ns: cgroup::throttling(process).map(|[_, ns]| ns),
        };
        let levels = match &self.counting {
            Ok(counting) => counting.read().ok()?.0.levels,
            Err(why) => self.levels.iter().map(|&level| (level, Err(*why))).collect(),
        };
        // With no unit to count on, the levels that the PMU has come back as not collected.
        let crowded = |(level, tally): (Level, Result<_, _>)| {
            (
                level,
                tally.map_err(|why| if why == Unavailable::NotCollected { Unavailable::TooManyThreads } else { why }),
            )
        };
        Some(Counters { elapsed_ns, software, levels: levels.into_iter().map(crowded).collect() })
    }
}
