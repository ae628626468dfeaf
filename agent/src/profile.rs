//! Profiles: stacks sampled on an event, or the stacks of all waits.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use foldhash::HashMap;
use ubdiag_protocol::report::{
    Findings, Frame, Observation, Origin, Profile, ProfileReport, ProfileRequest, Sampled, Series, Subject, Targets,
    Weight, merge_by_key,
};

use crate::jobs::Observer;
use crate::perf::events::Event;
use crate::perf::recorder::{Listener, Plan, Present, Recorder};
use crate::perf::{Happening, StackId, Timed};
use crate::perfpoint::Region;
use crate::process::Process;
use crate::timeline::states::{Sink, States, Waited};

/// Samples that wait to be claimed by a stage: of one thread, and of all.
const MOST_WAITING: [usize; 2] = [1 << 16, 1 << 21];

pub struct Profiler {
    process: Arc<Process>,
    is_of_host: bool,
    has_offspring: bool,
    recorder: Recorder<Collector>,
}

struct Collector {
    /// For a profile of waits.
    states: Option<States>,
    sums: Sums,
}

#[derive(Default)]
struct Sums {
    weights: HashMap<Option<StackId>, Weight>,
    samples: u64,
    point: Option<String>,
    /// By thread: a time, a stack and an amount. A call is known only once it has ended.
    waiting: HashMap<u32, VecDeque<(u64, Option<StackId>, u64)>>,
    waiting_count: usize,
    calls: u64,
    other_points: Vec<String>,
}

impl Profiler {
    pub fn start(
        process: &Arc<Process>,
        request: &ProfileRequest,
        observation: &Observation,
        region: &Region,
    ) -> Result<Self> {
        let event = match &request.sampled {
            Sampled::CpuTime => Some(Event::CPU_CLOCK),
            Sampled::Event(name) => Some(Event::parse(name)?),
            Sampled::OffCpu => None,
        };
        let most = std::fs::read_to_string("/proc/sys/kernel/perf_event_max_sample_rate")
            .ok()
            .and_then(|most| most.trim().parse().ok());
        let most = most.unwrap_or(u32::MAX).min(25_000);
        ensure!((1..=most).contains(&request.frequency), "the frequency may be at most {most} here");
        let plan = Plan {
            targets: &observation.targets,
            sampled: event.map(|event| (event, request.frequency)),
            has_kernel_stacks: request.has_kernel_stacks && event.is_some(),
            counts_syscalls: false,
            stages: request.point.as_ref().map(|_| *region),
            max_overhead: observation.max_overhead,
        };
        let collector = Collector {
            states: event.is_none().then(|| States::new(0)),
            sums: Sums { point: request.point.clone(), ..Sums::default() },
        };
        let recorder = Recorder::start(process, &plan, collector)?;
        ensure!(
            event.is_some() || recorder.state().has_wakers,
            "the stacks of waits need eBPF; run as root, or use 'ubdiag timeline' for their times"
        );
        let (is_of_host, has_offspring) =
            (observation.targets == Targets::Host, matches!(observation.targets, Targets::Launched(_)));
        Ok(Self { process: process.clone(), is_of_host, has_offspring, recorder })
    }
}

impl Observer for Profiler {
    fn tick(&mut self) {
        self.recorder.name_stacks();
    }

    fn end(&self) -> Option<String> {
        self.recorder.end().or_else(|| self.process.exit())
    }

    fn detach(&mut self) {
        self.recorder.stop();
    }

    fn report(&mut self, subject: &Subject, notes: &mut Vec<String>) -> Result<Findings> {
        let Subject::Profile(request) = subject else { bail!("the job is of profile") };
        self.recorder.stop();
        self.recorder.name_stacks();
        notes.extend(self.recorder.notes());
        let mut report = ProfileReport { lost: self.recorder.lost(), ..ProfileReport::default() };
        let (state, named) = (self.recorder.state(), &self.recorder.named);
        let sums = &state.listener.sums;
        sums.check_point()?;
        let mut stacks =
            Vec::from_iter(sums.weights.iter().map(|(id, &weight)| (id.map(|id| &named[id as usize]), weight)));
        report.partial = Weight::sum(
            stacks.iter().filter(|(named, _)| named.is_none_or(|named| !named.2)).map(|(_, weight)| *weight),
        )
        .samples;
        // Where there are several programs, each stack ends in its own.
        let has_roots = self.is_of_host
            || self.has_offspring
                && stacks
                    .iter()
                    .filter_map(|(named, _)| Some(&named.as_ref()?.1))
                    .collect::<foldhash::HashSet<_>>()
                    .len()
                    > 1;
        stacks.sort_by_key(|(_, weight)| Reverse(weight.amount));
        let mut stacks = Vec::from_iter((0..).zip(stacks).map(|(place, (named, weight))| {
            let (frames, is_kept) =
                (named.map_or(&[][..], |named| &named.0), request.most_stacks.is_none_or(|most| place < most));
            let mut stack = Vec::from_iter(
                frames
                    .iter()
                    .take(if is_kept { usize::MAX } else { 1 })
                    .map(|&frame| report.frames.adopt(&self.recorder.namer.frames, frame)),
            );
            let ends = [
                (!is_kept).then_some("(other)"),
                (frames.is_empty() && !has_roots).then_some("(no stack)"),
                named.filter(|_| has_roots).map(|named| &*named.1),
            ];
            stack.extend(ends.into_iter().flatten().map(|name| report.frames.add(Frame::called(name))));
            (stack, weight)
        }));
        merge_by_key(&mut stacks, |(stack, _)| stack.clone(), |own, other| own.1.add(other.1));
        let sum = Weight::sum(stacks.iter().map(|(_, weight)| *weight));
        (report.elapsed_ns, report.outside) = (state.elapsed_ns, sums.samples - sum.samples);
        report.profiles.push(Profile { origin: Origin::of(&self.process.name, sum.amount), stacks });
        Ok(Findings::Profile(report))
    }
}

impl Listener for Collector {
    fn meet(&mut self, thread: Present) {
        self.states.iter_mut().zip([thread]).for_each(|(states, thread)| states.meet(thread));
    }

    fn take(&mut self, happening: Timed<Happening>) {
        match (&mut self.states, &happening.what) {
            (Some(states), _) => states.take(happening, &mut self.sums),
            (None, &Happening::Sample { weight, stack }) => {
                self.sums.add(happening.tid, happening.time_ns, Some(stack), weight)
            }
            _ => {}
        }
    }

    fn take_stage(&mut self, tid: u32, time_ns: Range<u64>, series: &Series) {
        self.sums.claim(tid, time_ns, series);
    }

    fn finish(&mut self, end_ns: u64) {
        self.states.iter_mut().for_each(|states| states.finish(end_ns, &mut self.sums));
    }
}

impl Sink for Sums {
    fn wait(&mut self, wait: Waited) {
        self.add(wait.tid, wait.start_ns, wait.stack, wait.end_ns - wait.start_ns);
    }
}

impl Sums {
    fn add(&mut self, tid: u32, time_ns: u64, stack: Option<StackId>, amount: u64) {
        self.samples += 1;
        if self.point.is_none() {
            return self.weights.entry(stack).or_default().add(Weight { samples: 1, amount });
        }
        if self.waiting_count >= MOST_WAITING[1] {
            self.waiting.clear();
            self.waiting_count = 0;
        }
        let waiting = self.waiting.entry(tid).or_default();
        waiting.push_back((time_ns, stack, amount));
        self.waiting_count += usize::from(waiting.len() <= MOST_WAITING[0] || waiting.pop_front().is_none());
    }

    /// What lies before the call stays, since an outer call of the same point may claim it.
    fn claim(&mut self, tid: u32, time_ns: Range<u64>, series: &Series) {
        let Some(point) = &self.point else { return };
        if point.strip_prefix(&series.module).and_then(|rest| rest.strip_prefix('.')) != Some(&series.point) {
            if self.calls == 0 && self.other_points.len() < 10 && !self.other_points.contains(&series.name()) {
                self.other_points.push(series.name());
            }
            return;
        }
        self.calls += 1;
        let Some(waiting) = self.waiting.get_mut(&tid) else { return };
        let [first, last] =
            [time_ns.start, time_ns.end].map(|bound| waiting.partition_point(|&(time_ns, ..)| time_ns < bound));
        self.waiting_count -= last - first;
        for (_, stack, amount) in waiting.drain(first..last) {
            self.weights.entry(stack).or_default().add(Weight { samples: 1, amount });
        }
    }

    fn check_point(&self) -> Result<()> {
        match self.point.as_ref().filter(|_| self.calls == 0) {
            Some(point) if self.other_points.is_empty() => {
                bail!(
                    "no call of {point} or of any other PerfPoint ended meanwhile; programs record only after 'ubdiag start', or beside an agent"
                )
            }
            Some(point) => {
                bail!("no call of {point} ended meanwhile; there were calls of {}", self.other_points.join(", "))
            }
            None => Ok(()),
        }
    }
}
