//! A recording: a thread that merges perf's rings, the kernel programs' ring and the PerfPoint rings by time, and tells a
//! listener what happened.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use parking_lot::{Mutex, MutexGuard};
use ubdiag_ebpf::count;
use ubdiag_protocol::clock::monotonic_ns;
use ubdiag_protocol::report::{Series, Stack, Targets};

use super::events::{self, Event};
use super::happenings::{Happening, Interpreter, Reach, StackId};
use super::records::{Record, Timed};
use super::rings::{MOST_RECORDS, Rings, Wanted};
use super::scheduler::{self, Scheduler};
use crate::perfpoint::rings::Rings as StageRings;
use crate::perfpoint::{Region, containers};
use crate::probes::{Meter, split};
use crate::process::{Process, find};
use crate::stacks::Namer;

const ROUND: Duration = Duration::from_millis(5);
/// A record may reach its ring this long after its time.
const LATE_NS: u64 = 2_000_000;
/// What a sample and a record of a switch cost their thread, for the budget. The kernel programs time themselves.
const SAMPLE_NS: u64 = 5000;
const SWITCH_NS: u64 = 200;

pub struct Plan<'a> {
    pub targets: &'a Targets,
    /// With its frequency. Without one, the threads' states are recorded.
    pub sampled: Option<(Event, u32)>,
    pub has_kernel_stacks: bool,
    pub counts_syscalls: bool,
    /// Where to read the PerfPoint calls, if they are wanted.
    pub stages: Option<Region>,
    pub max_overhead: Option<f64>,
}

/// A thread as it was when the recording began.
pub struct Present {
    pub pid: u32,
    pub tid: u32,
    pub name: String,
    pub is_runnable: bool,
    pub stack: Option<StackId>,
}

/// Times count from the start of the recording.
pub trait Listener: Send + 'static {
    fn meet(&mut self, _: Present) {}
    fn take(&mut self, happening: Timed<Happening>);
    /// A PerfPoint call, after all that happened in it.
    fn take_stage(&mut self, tid: u32, time_ns: std::ops::Range<u64>, series: &Series);
    fn finish(&mut self, _end_ns: u64) {}
}

pub struct State<L> {
    pub listener: L,
    interpreter: Interpreter,
    /// All before this has been taken.
    pub elapsed_ns: u64,
    dropped: u64,
    lost_stages: u64,
    /// By thread and number, once the recording is over.
    pub syscalls: Option<Vec<(u32, u32, u64)>>,
    pub has_wakers: bool,
    end: Option<String>,
}

pub struct Recorder<L> {
    state: Arc<Mutex<State<L>>>,
    is_stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
    notes: Vec<String>,
    pub namer: Namer,
    /// The stacks that have been named, each with its program and whether it is whole.
    pub named: Vec<(Stack, Arc<str>, bool)>,
}

enum Raw {
    Record(Record),
    Event(ubdiag_ebpf::Event, Vec<u8>),
    Stage(u64, Arc<crate::perfpoint::rings::Names>, u16),
}

struct Reader<L> {
    state: Arc<Mutex<State<L>>>,
    rings: Rings,
    scheduler: Option<Scheduler>,
    stages: Option<StageRings>,
    process: Arc<Process>,
    /// The rings of a process in a container have its own ids.
    outer_tids: HashMap<u32, u32>,
    waiting: Vec<Timed<Raw>>,
    meter: Meter,
    spent_ns: u64,
    /// By the host's monotonic clock, which the kernel's times are in, and how far ours is ahead of that.
    began_ns: u64,
    clock_offset_ns: i64,
    only_tid: Option<u32>,
    reach: Reach,
}

impl<L: Listener> Recorder<L> {
    pub fn start(process: &Arc<Process>, plan: &Plan, mut listener: L) -> Result<Self> {
        let (reach, only_tid) = match *plan.targets {
            Targets::Host => (Reach::Host, None),
            Targets::Launched(_) => (Reach::Offspring, None),
            Targets::Thread(tid) => (Reach::One, Some(tid)),
            _ => (Reach::One, None),
        };
        process.maps()?;
        let (with_kernel, mut notes) = (events::may_see_kernel(), Vec::new());
        ensure!(
            with_kernel || !plan.has_kernel_stacks,
            "kernel stacks are denied; run as root, or lower kernel.perf_event_paranoid to 1"
        );
        notes.extend(
            (!with_kernel && plan.sampled.is_some())
                .then(|| "what it does in the kernel is left out; run as root to have that too".into()),
        );
        let mut rings =
            Rings::new(Wanted { sampled: plan.sampled, has_kernel_stacks: plan.has_kernel_stacks, with_kernel })?;
        let pid = if reach == Reach::Host { 0 } else { process.pid() };
        notes.extend(open_events(
            &mut rings,
            process,
            pid,
            reach,
            plan.sampled.is_some_and(|(event, frequency)| event.is_clock() || event.fixed_period(frequency) > Some(1)),
        )?);
        let may_attach = plan.sampled.is_none() && scheduler::can_see(process);
        let scheduler = may_attach
            .then(|| {
                Scheduler::attach(pid, plan.counts_syscalls, reach == Reach::Offspring)
                    .inspect_err(|error| tracing::debug!("{error:#}"))
                    .ok()
            })
            .flatten();
        notes.extend(match &scheduler {
            None if plan.sampled.is_none() => Some(
                "the stacks of waits, their wakers and system calls are not measured; they need eBPF, so run as root"
                    .into(),
            ),
            Some(scheduler) if !scheduler.has_stacks => {
                Some("the stacks of waits are not measured; they need Linux 5.15 with BTF".into())
            }
            _ => None,
        });
        let stages = plan.stages.map(|region| {
            containers::include(&region, process.pid());
            StageRings::of_all_calls(region, (reach == Reach::One).then_some(pid))
        });

        // A thread that wakes after this is seen to. One that blocks before the events are on is set right by its next.
        let others = if reach == Reach::Host && plan.sampled.is_none() { find::everything() } else { Vec::new() };
        let all = || others.iter().chain((reach != Reach::Host).then_some(&**process));
        let mut present = Vec::from_iter(
            all()
                .filter(|_| plan.sampled.is_none())
                .flat_map(|process| threads(process, only_tid).map(move |thread| (process, thread))),
        );
        present.retain(|(_, thread)| rings.sees(thread.tid));
        rings.enable()?;
        let clock_offset_ns = clock_offset_ns();
        let began_ns = monotonic_ns().saturating_add_signed(-clock_offset_ns);
        let mut interpreter = Interpreter::new(process, reach);
        all().for_each(|process| interpreter.introduce(process, true));
        for (process, thread) in
            present.iter_mut().filter(|(_, thread)| !thread.is_runnable && reach != Reach::Offspring)
        {
            thread.stack = interpreter.of_blocked(process, thread.tid);
        }
        present.into_iter().for_each(|(_, thread)| listener.meet(thread));

        let has_wakers = scheduler.is_some();
        let state = Arc::new(Mutex::new(State {
            listener,
            interpreter,
            elapsed_ns: 0,
            dropped: 0,
            lost_stages: 0,
            syscalls: None,
            has_wakers,
            end: None,
        }));
        let meter = Meter::new(process.clone(), plan.max_overhead.filter(|_| reach != Reach::Host));
        let reader = Reader {
            state: state.clone(),
            rings,
            scheduler,
            stages,
            process: process.clone(),
            outer_tids: process.outer_tids(),
            waiting: Vec::new(),
            meter,
            spent_ns: 0,
            began_ns,
            clock_offset_ns,
            only_tid,
            reach,
        };
        let (is_stopping, counts_syscalls) = (Arc::new(AtomicBool::new(false)), plan.counts_syscalls);
        let stop = is_stopping.clone();
        let thread =
            std::thread::Builder::new().name("recorder".into()).spawn(move || reader.run(&stop, counts_syscalls))?;
        let mut namer = Namer::default();
        namer.is_by_function = true;
        Ok(Self { state, is_stopping, thread: Some(thread), notes, namer, named: Vec::new() })
    }
}

/// Returns notes on the threads that are left out.
fn open_events(rings: &mut Rings, process: &Process, pid: u32, reach: Reach, has_period: bool) -> Result<Vec<String>> {
    let mut threads = process.threads();
    let (count, is_crowded) = (threads.len(), threads.len() > rings.most_threads());
    if reach == Reach::Host || is_crowded || has_period {
        // A child may be sampled before anything could tell the filter of it.
        let has_filter = reach != Reach::Offspring && scheduler::can_see(process);
        let filter = has_filter.then(|| scheduler::sample_filter(pid).ok()).flatten();
        if filter.is_some() || reach != Reach::One || is_crowded {
            match rings.watch_cpus(filter.as_ref().map(AsFd::as_fd)) {
                Ok(()) => return Ok(Vec::new()),
                Err(error) if reach == Reach::Host => {
                    bail!("cannot record the whole host: {}", events::explain(&error))
                }
                Err(_) => {}
            }
        }
    }
    if is_crowded {
        threads.sort_by_cached_key(|&tid| std::cmp::Reverse(process.schedule_of(tid)));
        threads.truncate(rings.most_threads());
    }
    rings.follow(&threads).map_err(|error| anyhow!("cannot record: {}", events::explain(&error)))?;
    let crowded = format!(
        "only the busiest {} of its {count} threads are followed; run as root outside any container",
        threads.len()
    );
    let brief = "threads and children that run for less than one sampling period are missed; run as root outside any container, or raise --frequency";
    Ok([(is_crowded, crowded), (has_period, brief.into())]
        .into_iter()
        .filter_map(|(holds, note)| holds.then_some(note))
        .collect())
}

fn threads(process: &Process, only_tid: Option<u32>) -> impl Iterator<Item = Present> {
    process.threads().into_iter().filter(move |&tid| only_tid.is_none_or(|only| only == tid)).filter_map(|tid| {
        let stat = process.text(&format!("task/{tid}/stat")).ok()?;
        let (name, rest) =
            stat.split_once('(')?.1.rsplit_once(") ").filter(|(_, rest)| !rest.starts_with(['Z', 'X']))?;
        Some(Present { pid: process.pid(), tid, name: name.into(), is_runnable: rest.starts_with('R'), stack: None })
    })
}

fn clock_offset_ns() -> i64 {
    let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
    let line = offsets.lines().find(|line| line.starts_with("monotonic")).unwrap_or_default();
    line.split_whitespace()
        .flat_map(str::parse::<i64>)
        .zip([1_000_000_000, 1])
        .map(|(number, unit)| number * unit)
        .sum()
}

impl<L> Recorder<L> {
    pub fn state(&self) -> MutexGuard<'_, State<L>> {
        self.state.lock()
    }

    /// Names the stacks that are new. Done on the way, it leaves little for the end.
    pub fn name_stacks(&mut self) {
        let (new, binaries) = {
            let stacks = &self.state().interpreter.stacks;
            (Vec::from_iter(stacks.all.iter().skip(self.named.len()).cloned()), stacks.binaries())
        };
        self.named.extend(
            new.into_iter()
                .map(|unwound| (self.namer.stack(&binaries, &unwound.places), unwound.program, unwound.is_whole)),
        );
    }

    /// Why it has stopped by itself.
    pub fn end(&self) -> Option<String> {
        self.state().end.clone()
    }

    pub fn stop(&mut self) {
        self.is_stopping.store(true, Relaxed);
        if self.thread.take().is_some_and(|thread| thread.join().is_err()) {
            self.state().end = Some("the recording failed, so the figures are incomplete".into());
        }
    }

    pub fn lost(&self) -> u64 {
        let state = self.state();
        state.interpreter.lost + state.dropped
    }

    pub fn notes(&self) -> Vec<String> {
        let state = self.state();
        let throttled =
            state.interpreter.is_throttled.then(|| "the kernel held back some samples; lower --frequency".into());
        let stages = (state.lost_stages > 0)
            .then(|| format!("{} PerfPoint calls were lost, as they came too fast", state.lost_stages));
        self.notes.iter().cloned().chain(throttled).chain(stages).collect()
    }
}

impl<L> Drop for Recorder<L> {
    fn drop(&mut self) {
        self.stop();
    }
}

impl<L: Listener> Reader<L> {
    fn run(mut self, is_stopping: &AtomicBool, counts_syscalls: bool) {
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), -15);
        let round =
            if self.rings.has_bursts() || self.scheduler.is_some() || self.stages.is_some() || self.reach != Reach::One
            {
                ROUND
            } else {
                4 * ROUND
            };
        while !is_stopping.load(Relaxed) && self.read(self.now_ns() - LATE_NS).end.is_none() {
            std::thread::sleep(round);
        }
        let end_ns = self.now_ns();
        self.rings.disable();
        let syscalls = self.scheduler.as_mut().filter(|_| counts_syscalls).map(|scheduler| scheduler.syscalls());
        self.scheduler.iter_mut().for_each(|scheduler| scheduler.programs = None);
        let lost = self.rings.lost();
        let mut state = self.read(end_ns);
        state.interpreter.lost = state.interpreter.lost.max(lost);
        let elapsed_ns = state.elapsed_ns;
        state.listener.finish(elapsed_ns);
        state.syscalls = syscalls;
    }

    fn now_ns(&self) -> u64 {
        monotonic_ns().saturating_add_signed(-self.clock_offset_ns)
    }

    /// Takes all that happened before `until_ns`.
    fn read(&mut self, until_ns: u64) -> MutexGuard<'_, State<L>> {
        let lost_stages = self.gather();
        let mut guard = self.state.lock();
        let State { listener, interpreter, .. } = &mut *guard;
        self.waiting.sort_by_key(|timed| timed.time_ns);
        for Timed { time_ns, pid, tid, what } in
            self.waiting.drain(..self.waiting.partition_point(|timed| timed.time_ns < until_ns))
        {
            let (is_early, time_ns, is_wanted) = (
                time_ns < self.began_ns,
                time_ns.saturating_sub(self.began_ns),
                self.only_tid.is_none_or(|only| only == tid),
            );
            let happening = match (what, &mut self.scheduler) {
                (Raw::Record(what), _) => interpreter.record(Timed { time_ns, pid, tid, what }),
                (Raw::Event(event, stack), Some(scheduler)) => interpreter.event(&event, &stack, &mut scheduler.maps),
                (Raw::Stage(duration_ns, names, slot), _)
                    if is_wanted && !is_early && (self.reach != Reach::Offspring || interpreter.is_target(pid)) =>
                {
                    listener.take_stage(
                        tid,
                        time_ns.saturating_sub(duration_ns)..time_ns,
                        &names.series[usize::from(slot)],
                    );
                    None
                }
                _ => None,
            };
            let Some(what) = happening else { continue };
            self.spent_ns += match what {
                Happening::Sample { .. } => SAMPLE_NS,
                Happening::Ran | Happening::Stopped { .. } => SWITCH_NS,
                _ => 0,
            };
            if is_wanted || matches!(what, Happening::Woken(..)) {
                listener.take(Timed { time_ns, pid, tid, what });
            }
        }
        guard.elapsed_ns = until_ns.saturating_sub(self.began_ns);
        guard.dropped = self.scheduler.as_ref().map_or(0, |scheduler| {
            scheduler.maps.count(count::DROPPED) + scheduler.maps.count(count::UNCOUNTED_SYSCALLS)
        });
        guard.lost_stages += lost_stages;
        guard.end = guard.end.take().or_else(|| self.meter.check(self.spent_ns));
        guard
    }

    /// Returns how many PerfPoint calls have been lost.
    fn gather(&mut self) -> u64 {
        let mut lost = 0;
        for drained in self.stages.as_mut().map(StageRings::drain_all_calls).unwrap_or_default() {
            lost += drained.lost.map_or(0, |(calls, _)| calls);
            let is_new = |tid| tid != 0 && !self.outer_tids.is_empty() && !self.outer_tids.contains_key(&tid);
            if drained.stages.iter().any(|stage| is_new(stage.tid)) {
                self.outer_tids.extend(self.process.outer_tids());
                // So that a thread that has gone is not looked for again.
                drained.stages.iter().for_each(|stage| _ = self.outer_tids.entry(stage.tid).or_insert(stage.tid));
            }
            self.waiting.extend(drained.stages.iter().filter(|stage| stage.tid != 0).map(|stage| Timed {
                time_ns: stage.end_ns.saturating_add_signed(-self.clock_offset_ns),
                pid: drained.names.pid,
                tid: self.outer_tids.get(&stage.tid).copied().unwrap_or(stage.tid),
                what: Raw::Stage(stage.duration_ns, drained.names.clone(), stage.slot),
            }));
        }
        self.rings.drain(|Timed { time_ns, pid, tid, what }| {
            self.waiting.push(Timed { time_ns, pid, tid, what: Raw::Record(what) })
        });
        for ring in self.scheduler.iter_mut().map(|scheduler| &mut scheduler.ring) {
            for _ in 0..MOST_RECORDS {
                let Some(record) = ring.next() else { break };
                let (event, stack) = split(&record);
                self.spent_ns += u64::from(event.spent_ns);
                self.waiting.push(Timed {
                    time_ns: event.size,
                    pid: event.pid,
                    tid: event.tid,
                    what: Raw::Event(event, stack.to_vec()),
                });
            }
        }
        lost
    }
}
