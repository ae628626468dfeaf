//! Cachestat: hardware and software counters of a thread, a process or the whole host. The kernel saves and restores the
//! counters at each switch, which is all that it costs the target.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, bail};
use ubdiag_protocol::report::{Counters, CountersReport, Findings, Level, Subject, Targets, Unavailable};

use crate::jobs::Observer;
use crate::perf::counters::{Counting, Unit};
use crate::perf::events;
use crate::process::Process;

pub struct Cachestat {
    process: Arc<Process>,
    is_of_host: bool,
    /// The last reading, once it is detached.
    counting: Result<Counting, Counters>,
    began: Instant,
    /// What was counted while the other threads' counters were being opened.
    first: Counters,
    notes: Vec<String>,
}

impl Cachestat {
    pub fn start(process: &Arc<Process>, levels: &[Level], targets: &Targets) -> Result<Self> {
        process.maps()?;
        let units = match *targets {
            Targets::Host => Vec::from_iter(events::pmus().into_iter().flat_map(|pmu| pmu.cpus).map(Unit::Cpu)),
            Targets::Thread(tid) => vec![Unit::Thread(tid)],
            _ => process.threads().into_iter().map(Unit::Family).collect(),
        };
        let levels =
            Vec::from_iter(Level::CACHES.into_iter().filter(|level| levels.contains(level)).chain([Level::Cpu]));
        let counting = Counting::start(&units, &levels, true)?;
        let (first, missing) = counting.read()?;
        if let Some(why) = missing.filter(|_| first.software.task_clock_ns.is_none()) {
            bail!("cannot count: {why}");
        }
        let notes = [
            (!counting.with_kernel).then(|| {
                "only user space is counted, and no context switches or migrations; run as root for those".into()
            }),
            missing
                .filter(|&why| why != Unavailable::Denied)
                .map(|why| format!("a software counter is missing: {why}")),
            (counting.counts_children && matches!(units[..], [Unit::Family(_), ..]))
                .then(|| "this kernel also counts the processes that it forks".into()),
        ];
        let notes = notes.into_iter().flatten().collect();
        Ok(Self {
            process: process.clone(),
            is_of_host: *targets == Targets::Host,
            counting: Ok(counting),
            began: Instant::now(),
            first,
            notes,
        })
    }

    fn read(&self) -> Result<Counters> {
        match &self.counting {
            Ok(counting) => {
                let mut counters =
                    Counters { elapsed_ns: self.began.elapsed().as_nanos() as u64, ..counting.read()?.0 };
                // On a whole CPU the clock runs while it is idle too.
                counters.software.task_clock_ns.take_if(|_| self.is_of_host);
                Ok(counters.since(&self.first))
            }
            Err(last) => Ok(last.clone()),
        }
    }
}

impl Observer for Cachestat {
    fn tick(&mut self) {}

    fn end(&self) -> Option<String> {
        self.process.exit()
    }

    fn detach(&mut self) {
        self.counting = Err(self.read().unwrap_or_default());
    }

    fn report(&mut self, subject: &Subject, notes: &mut Vec<String>) -> Result<Findings> {
        let Subject::Counters(_) = subject else { bail!("the job is of cachestat") };
        notes.extend(self.notes.iter().cloned());
        Ok(Findings::Counters(CountersReport::of(&self.process.name, self.read()?, events::pmu_counters())))
    }
}
