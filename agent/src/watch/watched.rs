//! One process that the agent watches, with the collectors that run on it.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ubdiag_protocol::report::{Findings, Grouping, HeapRequest, KeysRequest, Level, Observed, ProcessName, Subject};
use ubdiag_protocol::vitals::{Ceiling, Collector, HolderName, Levels, ProcessVitals, Rule};

use super::Pace;
use super::activity::Activity;
use super::holders::Holders;
use crate::jobs::{self, EXECUTED, Observer};
use crate::mempoint::MemPoint;
use crate::memstat::Memstat;
use crate::process::{Process, cgroup, program_names, value};

/// After probes have failed or gone past their budget.
const RETRY: Duration = Duration::from_secs(300);
const FRAMES_OF_A_SITE: usize = 8;

pub struct Watched {
    process: Arc<Process>,
    /// It may be named by the SDK after it was found.
    program: String,
    life: u32,
    build: Option<u64>,
    boards: usize,
    keys: Option<MemPoint>,
    heap: Option<Memstat>,
    /// Why the probes are not in, and since when.
    heap_failure: Option<(String, Instant)>,
    budget: Option<f64>,
    holders: [Holders; 2],
    sites_pace: Pace,
    activity: Option<Activity>,
}

impl Watched {
    pub fn new(process: Process) -> Self {
        Self {
            program: process.name.program.clone(),
            // So that a restarted agent goes on with the same history.
            life: foldhash::fast::FixedState::default()
                .hash_one((process.stat::<u64>(22), program_names(process.pid()).pop())) as u32,
            build: crate::stacks::short_build_id(&process),
            process: Arc::new(process),
            boards: 0,
            keys: None,
            heap: None,
            heap_failure: None,
            budget: None,
            holders: Default::default(),
            sites_pace: Pace::default(),
            activity: None,
        }
    }

    pub fn names(&self) -> Vec<String> {
        [self.program.clone()].into_iter().chain(program_names(self.process.pid())).collect()
    }

    pub fn has_ended(&self) -> bool {
        let ends = [self.keys.as_ref().and_then(Observer::end), self.heap.as_ref().and_then(Observer::end)];
        !self.process.is_running() || ends.iter().flatten().any(|end| end == EXECUTED)
    }

    pub fn is_probed(&self) -> bool {
        self.heap.as_ref().is_some_and(Memstat::is_probing) && self.heap_failure.is_none()
    }

    /// Starts and stops collectors, to fit its boards and the rules that match it.
    pub fn follow(&mut self, named: Option<&String>, boards: usize, rules: &[&Rule], may_probe: bool) {
        named.into_iter().for_each(|name| name.clone_into(&mut self.program));
        let wants_levels = rules.iter().any(|rule| rule.collectors.contains(&Collector::Cachestat));
        let levels =
            Vec::from_iter(Level::USUAL.into_iter().filter(|_| wants_levels).chain([Level::Generic, Level::Cpu]));
        if self.activity.as_ref().is_none_or(|activity| activity.levels != levels) {
            self.activity = Some(Activity::start(&self.process, levels));
        }
        if std::mem::replace(&mut self.boards, boards) != boards {
            self.keys = MemPoint::start(&self.process, &KeysRequest::default(), None).ok();
            if self.heap.is_none() {
                self.heap = Memstat::of_sampler(&self.process).ok().flatten();
            }
        }
        if self.heap.as_ref().is_some_and(|heap| !heap.is_probing()) {
            return;
        }
        let budget = rules
            .iter()
            .filter(|rule| rule.collectors.contains(&Collector::Memstat))
            .map(|rule| rule.max_overhead)
            .reduce(f64::max);
        if std::mem::replace(&mut self.budget, budget) != budget {
            (self.heap, self.heap_failure, self.holders[1]) = (None, None, Holders::default());
        }
        let is_due = self.heap_failure.as_ref().map_or(self.heap.is_none(), |(_, since)| since.elapsed() > RETRY);
        if budget.is_some() && is_due {
            let started = match may_probe {
                true => {
                    Memstat::start(&self.process, &HeapRequest::default(), budget).map_err(|error| format!("{error:#}"))
                }
                false => Err("the node has probes in as many processes as it allows; narrow the rule".into()),
            };
            self.heap_failure = started.as_ref().err().map(|failure| (failure.clone(), Instant::now()));
            (self.heap, self.holders[1]) = (started.ok(), Holders::default());
        } else if let Some(heap) = self.heap.as_mut().filter(|_| self.heap_failure.is_none())
            && let Some(end) = heap.end()
        {
            heap.detach();
            self.heap_failure = Some((end, Instant::now()));
        }
    }

    pub fn failure(&self, rule: &Rule) -> Option<String> {
        let of_heap = self.heap_failure.as_ref().filter(|_| rule.collectors.contains(&Collector::Memstat));
        of_heap.map(|(failure, _)| format!("memstat: {failure}"))
    }

    pub fn vitals(&mut self, host: Option<Ceiling>) -> Option<ProcessVitals> {
        let status = self.process.text("status").ok()?;
        let bytes = |key| value::<u64>(&status, key).map(|kib| kib << 10);
        let levels =
            Levels { resident_bytes: bytes("VmRSS")?, private_bytes: bytes("RssAnon")? + bytes("VmSwap").unwrap_or(0) };
        if let Some(report) = self.keys.as_mut().and_then(|keys| keys.rows(&KeysRequest::default()).ok()) {
            self.holders[0].update(report.rows.iter().map(|row| (HolderName::Key(row.label()), row.usage.current)));
        }
        let mut pace = self.sites_pace;
        pace.run(|| self.update_sites());
        self.sites_pace = pace;
        Some(ProcessVitals {
            pid: self.process.pid(),
            life: self.life,
            build: self.build,
            program: self.program.clone(),
            levels,
            ceiling: cgroup::ceiling(&self.process, host),
            counters: self.activity.as_mut().and_then(|activity| activity.counters(&self.process)),
            holders: self.holders.iter().flat_map(|holders| holders.chosen.clone()).collect(),
        })
    }

    fn update_sites(&mut self) {
        let Some(heap) = &mut self.heap else { return };
        if heap.advance().is_ok() {
            let report = heap.rows(&HeapRequest { grouping: Grouping::Frame, ..HeapRequest::default() });
            let short = |name: std::borrow::Cow<str>| name[..name.floor_char_boundary(256)].to_owned();
            self.holders[1].update(report.rows.iter().map(|row| {
                let own = row.stacks[0].0.iter().skip_while(|&&frame| frame != row.frames[0]).take(FRAMES_OF_A_SITE);
                let stack = own.map(|&frame| short(report.frames[frame].name())).collect();
                (HolderName::Site { frame: short(row.label(&report.frames).into()), stack }, row.usage.current)
            }));
        }
        heap.rest();
    }

    pub fn observe(&mut self, subject: &Subject) -> Observed {
        let failure = self.heap_failure.as_ref().map(|(failure, _)| failure.as_str());
        let mut observed = match (subject, &mut self.heap, &mut self.keys) {
            (Subject::Heap(_), Some(heap), _) => {
                let observed = jobs::observe(&self.process, heap, subject, failure);
                heap.rest();
                observed
            }
            (Subject::Heap(_), None, _) => {
                let failures = failure.map(|failure| (self.process.name.clone(), failure.to_owned()));
                Observed { failures: failures.into_iter().collect(), ..Observed::default() }
            }
            (Subject::Keys(_), _, Some(keys)) => Some(jobs::observe(&self.process, keys, subject, None))
                .filter(
                    |observed| !matches!(&observed.findings, Some(Findings::Keys(report)) if report.rows.is_empty()),
                )
                .unwrap_or_default(),
            _ => Observed::default(),
        };
        if observed.processes > 0 && matches!(subject, Subject::Keys(KeysRequest { leak_age: Some(_), .. })) {
            observed
                .notes
                .push((self.process.name.clone(), "the ages of objects are not measured: add --duration".into()));
        }
        observed.rename(|process: &mut ProcessName| self.program.clone_into(&mut process.program));
        observed
    }
}
