//! Uprobes in one process: loading the kernel programs, attaching them, and reading their events on a thread.
//!
//! All is held by descriptors, so however this process ends, the kernel takes the probes out.

mod cost;
mod kernel;
mod meter;
mod programs;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use parking_lot::{Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec};
use ubdiag_ebpf::{Event, count, site};

use self::cost::Traps;
use self::kernel::Attached;
pub use self::kernel::{Probe, verdict};
pub use self::meter::Meter;
pub use self::programs::{Maps, Programs, in_namespace, split};
use crate::process::Process;

const POLL: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };
/// Between two looks at the budget and at whether to stop.
const EVENTS_AT_ONCE: usize = 4096;

/// In this process. Each has a ring that the kernel pins, and a table that may grow large.
const MOST_ATTACHED: usize = 24;
static ATTACHED: AtomicUsize = AtomicUsize::new(0);

pub fn attached() -> usize {
    ATTACHED.load(Relaxed)
}

pub trait Consumer: Send + 'static {
    fn take(&mut self, event: &Event, stack: &[u8], maps: &mut Maps);
    /// Events have been lost before the next one.
    fn note_gap(&mut self) {}
}

#[derive(Clone, Copy)]
pub struct Options {
    pub ring_bytes: u32,
    pub sample_bytes: u32,
    pub always_samples: bool,
    pub max_overhead: Option<f64>,
}

pub struct State<C> {
    pub consumer: C,
    pub dropped: u64,
    pub spent_ns: u64,
    pub elapsed: Duration,
    /// Why the probes came out by themselves.
    pub end: Option<String>,
}

pub struct Probes<C> {
    state: Arc<Mutex<State<C>>>,
    is_stopping: Arc<AtomicBool>,
    /// The reader says when it has begun, and when it has taken the last event.
    progress: Receiver<Result<()>>,
}

impl<C: Consumer> Probes<C> {
    pub fn attach(process: &Arc<Process>, probes: &[Probe], options: Options, consumer: C) -> Result<Self> {
        ensure!(process.pid() != std::process::id(), "ubdiag cannot probe itself; run another ubdiag for that");
        ensure!(attached() < MOST_ATTACHED, "{MOST_ATTACHED} processes are being probed already; choose fewer");
        let (attached, traps) = Attached::new(process, probes, options)?;
        let state =
            Arc::new(Mutex::new(State { consumer, dropped: 0, spent_ns: 0, elapsed: Duration::ZERO, end: None }));
        let is_stopping = Arc::new(AtomicBool::new(false));
        let meter = Meter::new(process.clone(), options.max_overhead);
        let mut reader = Reader {
            attached,
            traps,
            has_executed: false,
            dropped: 0,
            meter,
            state: state.clone(),
            began: Instant::now(),
            hits: Default::default(),
        };
        let (stop, (reading, progress)) = (is_stopping.clone(), mpsc::channel());
        std::thread::Builder::new().name("probes".into()).spawn(move || {
            // If it falls behind, stacks are sampled and then events are lost. It takes little time in all.
            let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), -15);
            let _ = reading.send(reader.attached.maps.set_gate(true));
            reader.run(&stop);
            let _ = reading.send(Ok(()));
            reader.attached.links.close_busiest_first(|address| reader.hits.get(&address).copied().unwrap_or(0));
        })?;
        ATTACHED.fetch_add(1, Relaxed);
        let probes = Self { state, is_stopping, progress };
        probes.progress.recv()??;
        Ok(probes)
    }
}

impl<C> Probes<C> {
    pub fn state(&self) -> MutexGuard<'_, State<C>> {
        self.state.lock()
    }

    /// Returns once all events have been taken. The probes are out within a second of that.
    pub fn detach(&mut self) {
        if !self.is_stopping.swap(true, Relaxed) && self.progress.recv().is_err() {
            self.state().end = Some("reading the probes failed, so the figures are incomplete".into());
        }
    }
}

impl<C> Drop for Probes<C> {
    fn drop(&mut self) {
        self.detach();
        ATTACHED.fetch_sub(1, Relaxed);
    }
}

struct Reader<C> {
    attached: Attached,
    traps: Traps,
    has_executed: bool,
    dropped: u16,
    meter: Meter,
    state: Arc<Mutex<State<C>>>,
    began: Instant,
    /// By address.
    hits: foldhash::HashMap<u64, u64>,
}

impl<C: Consumer> Reader<C> {
    fn run(&mut self, is_stopping: &AtomicBool) {
        while !is_stopping.load(Relaxed) {
            match self.read(true) {
                None => break,
                Some(EVENTS_AT_ONCE) => {}
                Some(_) => {
                    let _ = rustix::event::poll(&mut [PollFd::new(&self.attached.ring, PollFlags::IN)], Some(&POLL));
                }
            }
        }
        // All probes fall silent at once. Were those of `free` to come out first, the last blocks would look leaked.
        let _ = self.attached.maps.set_gate(false);
        while self.read(false) == Some(EVENTS_AT_ONCE) {}
    }

    /// How many events it took, or `None` if the observation is over.
    fn read(&mut self, is_open: bool) -> Option<usize> {
        let (Attached { ring, maps, .. }, mut taken) = (&mut self.attached, 0);
        let mut state = self.state.lock();
        while taken < EVENTS_AT_ONCE
            && !self.has_executed
            && let Some(record) = ring.next()
        {
            let (event, stack) = split(&record);
            self.has_executed = event.site.kind == site::EXEC;
            state.spent_ns += self.traps.cost_ns(&event);
            if std::mem::replace(&mut self.dropped, event.dropped) != event.dropped {
                state.consumer.note_gap();
            }
            state.consumer.take(&event, stack, maps);
            if event.site.kind != site::RETURN {
                *self.hits.entry(event.registers.ip).or_default() += 1;
            }
            taken += 1;
        }
        state.dropped = maps.count(count::DROPPED);
        if is_open {
            state.elapsed = self.began.elapsed();
            state.end =
                if self.has_executed { Some(crate::jobs::EXECUTED.into()) } else { self.meter.check(state.spent_ns) };
        }
        (!is_open || state.end.is_none()).then_some(taken)
    }
}
