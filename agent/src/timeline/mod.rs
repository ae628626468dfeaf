//! Timelines: when each thread ran, waited for a CPU or was blocked, and who woke it. It costs each of the target's
//! switches about a microsecond, and each switch and system call on the host some tens of nanoseconds.

pub mod states;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail};
use indexmap::IndexSet;
use ubdiag_protocol::report::{
    Activity, Findings, Frames, Interval, Observation, Series, Subject, Surroundings, Targets, ThreadState, Timeline,
    TimelineRequest, Wait, Waker,
};

use self::states::{Sink, States, Waited};
use crate::jobs::Observer;
use crate::perf::recorder::{Listener, Plan, Present, Recorder};
use crate::perf::{Happening, StackId, Timed, Woke, events};
use crate::perfpoint::Region;
use crate::process::{Process, cgroup};

const MOST_WAITS: usize = 1000;
const MOST_INTERVALS: usize = 2_000_000;

pub struct TimelineObserver {
    process: Arc<Process>,
    targets: Targets,
    recorder: Recorder<Collector>,
    /// At the start, and as last seen.
    surroundings: [Surroundings; 2],
    /// At the start and at the end.
    thermal: [Vec<Option<u64>>; 2],
    /// The same for each thread's time on a run queue, if wake-ups cannot be seen.
    run_delays: HashMap<u32, [u64; 2]>,
}

struct Collector {
    states: States,
    kept: Kept,
}

#[derive(Default)]
struct Kept {
    waits: Vec<Waited>,
    /// No wait that is shorter can be among the longest.
    shortest_ns: u64,
    intervals: Option<Vec<Interval>>,
    stages: IndexSet<String>,
    left_out: u64,
}

impl TimelineObserver {
    pub fn start(
        process: &Arc<Process>,
        request: &TimelineRequest,
        observation: &Observation,
        region: &Region,
    ) -> Result<Self> {
        let plan = Plan {
            targets: &observation.targets,
            sampled: None,
            has_kernel_stacks: false,
            counts_syscalls: true,
            stages: request.wants_intervals.then_some(*region),
            max_overhead: observation.max_overhead,
        };
        let status = process.text("status").map_err(|error| process.explain(&error))?;
        let cores =
            events::numbers(&crate::process::value::<String>(&status, "Cpus_allowed_list").unwrap_or_default()).len();
        let kept = Kept { intervals: request.wants_intervals.then(Vec::new), ..Kept::default() };
        let recorder = Recorder::start(process, &plan, Collector { states: States::new(cores as u32), kept })?;
        let first = surroundings(process, &observation.targets);
        let mut observer = Self {
            process: process.clone(),
            targets: observation.targets.clone(),
            recorder,
            surroundings: [first.clone(), first],
            thermal: [thermal_throttlings(), Vec::new()],
            run_delays: HashMap::new(),
        };
        observer.look_around(true);
        Ok(observer)
    }

    fn look_around(&mut self, is_first: bool) {
        let now = surroundings(&self.process, &self.targets);
        if now.page_faults.is_some() {
            self.surroundings[1] = now;
        }
        let threads = if self.recorder.state().has_wakers { Vec::new() } else { self.process.threads() };
        for (tid, [_, delay_ns, _]) in threads.into_iter().filter_map(|tid| Some((tid, self.process.schedule_of(tid)?)))
        {
            self.run_delays.entry(tid).or_insert([if is_first { delay_ns } else { 0 }; 2])[1] = delay_ns;
        }
    }
}

fn page_faults(process: &Process, targets: &Targets) -> Option<[u64; 2]> {
    match *targets {
        Targets::Host => {
            let text = std::fs::read_to_string("/proc/vmstat").ok()?;
            let [all, major] = ["pgfault", "pgmajfault"].map(|key| crate::process::value::<u64>(&text, key));
            Some([all?.saturating_sub(major?), major?])
        }
        // With the children that have been waited for.
        Targets::Launched(_) => {
            let [minor, children_minor, major, children_major]: [u64; 4] =
                process.stats_in("stat", [10, 11, 12, 13])?;
            Some([minor + children_minor, major + children_major])
        }
        Targets::Thread(tid) => process.stats_in(&format!("task/{tid}/stat"), [10, 12]),
        _ => process.page_faults(),
    }
}

/// By CPU, where the kernel counts them.
fn thermal_throttlings() -> Vec<Option<u64>> {
    let count = |cpu: usize, kind| {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/thermal_throttle/{kind}_throttle_count");
        std::fs::read_to_string(path).ok()?.trim().parse::<u64>().ok()
    };
    let both = |cpu| ["core", "package"].into_iter().filter_map(|kind| count(cpu, kind)).reduce(|a, b| a + b);
    events::pmus().into_iter().flat_map(|pmu| pmu.cpus).map(both).collect()
}

fn surroundings(process: &Process, targets: &Targets) -> Surroundings {
    Surroundings {
        page_faults: page_faults(process, targets),
        cgroup_throttling: cgroup::throttling(process).filter(|_| *targets != Targets::Host),
        thermal_throttlings: None,
    }
}

fn change([first, last]: &[Surroundings; 2], thermal: &[Vec<Option<u64>>; 2]) -> Surroundings {
    let pairs = |first: Option<[u64; 2]>, last: Option<[u64; 2]>| {
        first.zip(last).map(|(first, last)| [0, 1].map(|at| last[at].saturating_sub(first[at])))
    };
    Surroundings {
        page_faults: pairs(first.page_faults, last.page_faults),
        cgroup_throttling: pairs(first.cgroup_throttling, last.cgroup_throttling),
        // Of the CPU that had most, since those of a package or a core share their counts.
        thermal_throttlings: thermal[0]
            .iter()
            .zip(&thermal[1])
            .filter_map(|(first, last)| last.as_ref()?.checked_sub((*first)?))
            .max(),
    }
}

impl Observer for TimelineObserver {
    fn tick(&mut self) {
        self.recorder.name_stacks();
        self.look_around(false);
    }

    fn end(&self) -> Option<String> {
        self.recorder.end().or_else(|| self.process.exit())
    }

    fn detach(&mut self) {
        self.recorder.stop();
        self.thermal[1] = thermal_throttlings();
        self.look_around(false);
    }

    fn report(&mut self, subject: &Subject, notes: &mut Vec<String>) -> Result<Findings> {
        let Subject::Timeline(_) = subject else { bail!("the job is of timeline") };
        self.recorder.name_stacks();
        notes.extend(self.recorder.notes());
        let (lost, mut state, mut frames) = (self.recorder.lost(), self.recorder.state(), Frames::default());
        state.listener.kept.keep_longest();
        let (Collector { states, kept }, mut adopt) = (&state.listener, frames.adopter(&self.recorder.namer.frames));
        let mut stack = |id: Option<StackId>| {
            let mut stack = id.map(|id| self.recorder.named[id as usize].0.clone()).unwrap_or_default();
            stack.iter_mut().for_each(&mut adopt);
            stack
        };
        let wait = |&Waited { tid, start_ns, end_ns, began_earlier, is_over, stack: own, ref woke }| {
            let waker = match woke {
                Some(Woke::Thread { pid, tid, program, stack: theirs }) => Waker::Thread {
                    pid: *pid,
                    tid: *tid,
                    name: states.name_of(*tid).unwrap_or(program).into(),
                    stack: stack(Some(*theirs)),
                },
                Some(Woke::Timer) => Waker::Timer,
                Some(Woke::Interrupt) => Waker::Interrupt,
                None if is_over => Waker::Unknown,
                None => Waker::Nobody,
            };
            Wait { tid, start_ns, duration_ns: end_ns - start_ns, began_earlier, stack: stack(own), waker }
        };
        let (waits, (threads, demand)) = (kept.waits.iter().map(wait).collect(), states.summary());
        drop(adopt);
        let (mut threads, mut by_thread, mut by_number) =
            (threads.to_vec(), HashMap::<u32, u64>::new(), BTreeMap::<u32, u64>::new());
        for &(tid, number, count) in state
            .syscalls
            .iter()
            .flatten()
            .filter(|(tid, ..)| !matches!(self.targets, Targets::Thread(only) if only != *tid))
        {
            *by_thread.entry(tid).or_default() += count;
            *by_number.entry(number).or_default() += count;
        }
        for thread in &mut threads {
            thread.syscalls = state.syscalls.as_ref().map(|_| by_thread.get(&thread.tid).copied().unwrap_or(0));
            // Without wake-ups, the time after one looks blocked. The scheduler's own sum tells how much that is.
            let [_, preempted, woken, blocked] = &mut thread.ns;
            let unseen = self
                .run_delays
                .get(&thread.tid)
                .map_or(0, |[first, last]| last.saturating_sub(*first + *preempted + *woken))
                .min(*blocked);
            (*woken, *blocked) = (*woken + unseen, *blocked - unseen);
        }
        let name =
            |number: u32| syscalls::Sysno::new(number as usize).map_or(number.to_string(), |call| call.name().into());
        notes.extend(
            (kept.left_out > 0)
                .then(|| format!("the file lacks the last {} intervals, as it holds {MOST_INTERVALS}", kept.left_out)),
        );
        Ok(Findings::Timelines(vec![Timeline {
            process: self.process.name.clone(),
            elapsed_ns: state.elapsed_ns,
            threads,
            waits,
            frames,
            demand,
            surroundings: change(&self.surroundings, &self.thermal),
            syscalls: state
                .syscalls
                .as_ref()
                .map(|_| by_number.into_iter().map(|(number, count)| (name(number), count)).collect()),
            lost,
            intervals: kept.intervals.clone().unwrap_or_default(),
            stages: kept.stages.iter().cloned().collect(),
        }]))
    }
}

impl Listener for Collector {
    fn meet(&mut self, thread: Present) {
        self.states.meet(thread);
    }

    fn take(&mut self, happening: Timed<Happening>) {
        self.states.take(happening, &mut self.kept);
    }

    fn take_stage(&mut self, tid: u32, time_ns: Range<u64>, series: &Series) {
        if self.states.name_of(tid).is_some() {
            let stage = self.kept.stages.insert_full(series.name()).0;
            self.kept.add(tid, time_ns, Activity::Stage(stage as u32));
        }
    }

    fn finish(&mut self, end_ns: u64) {
        self.states.finish(end_ns, &mut self.kept);
    }
}

impl Kept {
    fn add(&mut self, tid: u32, time_ns: Range<u64>, activity: Activity) {
        match &mut self.intervals {
            Some(intervals) if intervals.len() < MOST_INTERVALS => intervals.push(Interval {
                tid,
                start_ns: time_ns.start,
                duration_ns: time_ns.end - time_ns.start,
                activity,
            }),
            Some(_) => self.left_out += 1,
            None => {}
        }
    }

    /// Threads that did nothing all the time come last, or a pool of idle ones would hide the rest.
    fn rank(wait: &Waited) -> Reverse<(bool, u64)> {
        Reverse((wait.is_over || !wait.began_earlier, wait.end_ns - wait.start_ns))
    }

    fn keep_longest(&mut self) {
        self.waits.sort_by_key(Self::rank);
        self.waits.truncate(MOST_WAITS);
        self.shortest_ns =
            self.waits.get(MOST_WAITS - 1).filter(|wait| wait.is_over).map_or(0, |wait| wait.end_ns - wait.start_ns);
    }
}

impl Sink for Kept {
    fn wait(&mut self, wait: Waited) {
        if wait.end_ns - wait.start_ns > self.shortest_ns {
            self.waits.push(wait);
            if self.waits.len() >= 2 * MOST_WAITS {
                self.keep_longest();
            }
        }
    }

    fn interval(&mut self, tid: u32, time_ns: Range<u64>, state: ThreadState) {
        self.add(tid, time_ns, Activity::State(state));
    }
}
