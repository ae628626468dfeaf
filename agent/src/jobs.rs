//! Observations. Each is a job on a thread of its own, whether the CLI runs it or the agent does for another host.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::Mutex;
use ubdiag_protocol::report::{DEFAULT_MAX_OVERHEAD, Findings, JOB_LEASE, JobId, Observation, Observed, Step, Subject};

use crate::cachestat::Cachestat;
use crate::mempoint::MemPoint;
use crate::memstat::Memstat;
use crate::perfpoint::Region;
use crate::process::{Process, find};
use crate::profile::Profiler;
use crate::timeline::TimelineObserver;

pub(crate) const EXECUTED: &str = "it has executed another program; attach again to follow that";
const TICK: Duration = Duration::from_millis(100);
/// Between two ticks a job rests for this many times as long as the last one took.
const REST: u32 = 10;
const MOST_TARGETS: usize = 16;
const MOST_JOBS: usize = 8;
/// The asker renews nothing until all nodes have started their jobs, or have had 30 s to.
const FIRST_LEASE: Duration = Duration::from_secs(35);

/// One collector on one process.
pub(crate) trait Observer {
    /// Keeps up with the process.
    fn tick(&mut self);
    /// Why there will be nothing more.
    fn end(&self) -> Option<String>;
    /// Reports can still be made.
    fn detach(&mut self);
    fn report(&mut self, subject: &Subject, notes: &mut Vec<String>) -> Result<Findings>;
}

fn observer(process: &Arc<Process>, observation: &Observation, region: &Region) -> Result<Box<dyn Observer>> {
    Ok(match &observation.subject {
        Subject::Heap(request) => Box::new(Memstat::start(process, request, observation.max_overhead)?),
        Subject::Keys(request) => Box::new(MemPoint::start(process, request, observation.max_overhead)?),
        Subject::Counters(request) => Box::new(Cachestat::start(process, &request.levels, &observation.targets)?),
        Subject::Profile(request) => Box::new(Profiler::start(process, request, observation, region)?),
        Subject::Timeline(request) => Box::new(TimelineObserver::start(process, request, observation, region)?),
        Subject::Events => bail!("listing the events is no job"),
    })
}

/// What one observer has found, or why it has not.
pub(crate) fn observe(
    process: &Process,
    observer: &mut dyn Observer,
    subject: &Subject,
    end: Option<&str>,
) -> Observed {
    let (mut notes, name) = (Vec::from_iter(end.map(String::from)), || process.name.clone());
    match observer.report(subject, &mut notes) {
        Ok(findings) => {
            let notes = notes.into_iter().map(|note| (name(), note)).collect();
            Observed { findings: Some(findings), processes: 1, notes, ..Observed::default() }
        }
        Err(error) => Observed { failures: vec![(name(), format!("{error:#}"))], ..Observed::default() },
    }
}

pub fn list_events() -> Observed {
    Observed { findings: Some(Findings::Events(crate::perf::events::list())), processes: 1, ..Observed::default() }
}

struct Target {
    process: Arc<Process>,
    observer: Box<dyn Observer>,
    is_attached: bool,
    end: Option<String>,
}

/// The job's own thread has this, since symbols cannot be shared between threads.
struct Work {
    observation: Observation,
    targets: Vec<Target>,
    failures: Observed,
    deadline: Option<Instant>,
}

type Order = (Step, mpsc::Sender<Observed>);

/// Dropping it ends the job.
#[derive(Clone)]
pub struct Job(mpsc::Sender<Order>);

impl Job {
    /// Returns once it is measuring. `watched` are the pids that `Targets::Watched` means.
    pub fn start(observation: Observation, region: &Region, watched: &[u32]) -> Result<(Self, Observed)> {
        let processes = find::targets(&observation.targets, region, watched)?;
        ensure!(
            processes.len() <= MOST_TARGETS,
            "{} processes match, and {MOST_TARGETS} can be observed at once; choose with --pid or --program",
            processes.len()
        );
        ubdiag_protocol::files::raise_descriptor_limit();
        let ((orders, incoming), region) = (mpsc::channel(), *region);
        std::thread::Builder::new()
            .name("job".into())
            .spawn(move || Work::start(observation, processes, &region).run(&incoming))?;
        let job = Self(orders);
        job.ask(Step::Renew).map(|started| (job, started))
    }

    pub fn ask(&self, step: Step) -> Result<Observed> {
        let (reply, answer) = mpsc::channel();
        self.0.send((step, reply)).ok().and_then(|()| answer.recv().ok()).context("the job has failed; see the log")
    }
}

impl Work {
    fn start(observation: Observation, processes: Vec<Process>, region: &Region) -> Self {
        let (mut targets, mut failures) = (Vec::new(), Observed::default());
        for process in processes.into_iter().map(Arc::new) {
            match observer(&process, &observation, region) {
                Ok(observer) => targets.push(Target { process, observer, is_attached: true, end: None }),
                Err(error) => failures.failures.push((process.name.clone(), format!("{error:#}"))),
            }
        }
        let deadline = observation.duration.and_then(|duration| Instant::now().checked_add(duration));
        Self { observation, targets, failures, deadline }
    }

    fn run(mut self, orders: &mpsc::Receiver<Order>) {
        let mut tick_at = Instant::now() + TICK;
        loop {
            let wake_at = self.deadline.map_or(tick_at, |deadline| deadline.min(tick_at));
            match orders.recv_timeout(wake_at.saturating_duration_since(Instant::now())) {
                Ok((step, reply)) => drop(reply.send(self.answer(&step))),
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    let began = Instant::now();
                    let is_due = self.deadline.take_if(|deadline| *deadline <= began).is_some();
                    self.detach_ended(is_due);
                    self.targets
                        .iter_mut()
                        .filter(|target| target.is_attached)
                        .for_each(|target| target.observer.tick());
                    tick_at = Instant::now() + (began.elapsed() * REST).clamp(TICK, Duration::from_secs(1));
                }
            }
        }
    }

    fn detach_ended(&mut self, is_over: bool) {
        for target in self.targets.iter_mut().filter(|target| target.is_attached) {
            target.end = target.observer.end();
            if is_over || target.end.is_some() {
                target.observer.detach();
                target.is_attached = false;
            }
        }
    }

    fn answer(&mut self, step: &Step) -> Observed {
        self.detach_ended(matches!(step, Step::Finish(_)));
        let mut observed = self.failures.clone();
        if let Step::Look(apart) | Step::Finish(apart) = step {
            for Target { process, observer, end, .. } in &mut self.targets {
                observed.absorb(observe(process, &mut **observer, &self.observation.subject, end.as_deref()));
            }
            observed.combine(*apart);
        } else {
            observed.processes = self.targets.len() as u32;
        }
        Observed { running: self.targets.iter().filter(|target| target.is_attached).count() as u32, ..observed }
    }
}

/// An agent's jobs. A finished one stays for its lease, since its asker may not have got the report.
#[derive(Default)]
pub(crate) struct Jobs(Mutex<HashMap<JobId, Leased>>);

struct Leased {
    /// `None` while it starts.
    job: Option<Job>,
    is_finished: bool,
    until: Instant,
}

impl Jobs {
    pub fn take(&self, id: JobId, step: Step, region: &Region, watched: &[u32]) -> Result<Observed> {
        let mut jobs = self.lock();
        let (job, step) = match (jobs.get_mut(&id), step) {
            (None, Step::Start(mut observation)) => {
                if jobs.len() >= 2 * MOST_JOBS {
                    jobs.retain(|_, leased| !leased.is_finished);
                }
                let running = jobs.values().filter(|leased| !leased.is_finished).count();
                ensure!(running < MOST_JOBS, "{MOST_JOBS} jobs are running already; wait for one to end");
                jobs.insert(id, Leased { job: None, is_finished: false, until: Instant::now() + FIRST_LEASE });
                drop(jobs);
                observation.max_overhead.get_or_insert(DEFAULT_MAX_OVERHEAD);
                tracing::info!("starting {} of {}", observation.subject.command(), observation.targets);
                let started = Job::start(*observation, region, watched);
                // One with nothing to observe takes no place.
                match started
                    .as_ref()
                    .ok()
                    .filter(|(_, observed)| observed.processes + observed.failures.len() as u32 > 0)
                {
                    Some((job, _)) => self.lock().insert(
                        id,
                        Leased { job: Some(job.clone()), is_finished: false, until: Instant::now() + FIRST_LEASE },
                    ),
                    None => self.lock().remove(&id),
                };
                return started.map(|(_, observed)| observed);
            }
            (None, _) => return Ok(Observed::default()),
            (Some(_), Step::Standing(_)) => bail!("that is no step of a job"),
            (Some(leased), step) => {
                leased.until = Instant::now() + JOB_LEASE;
                leased.is_finished |= matches!(step, Step::Finish(_));
                (leased.job.clone().ok_or(anyhow!("the job is still starting"))?, step)
            }
        };
        drop(jobs);
        let observed = job.ask(step);
        self.lock().get_mut(&id).into_iter().for_each(|leased| leased.until = Instant::now() + JOB_LEASE);
        observed
    }

    /// Ends the jobs whose askers have gone.
    pub fn expire(&self) {
        self.lock().retain(|_, leased| leased.until > Instant::now());
    }

    fn lock(&self) -> parking_lot::MutexGuard<'_, HashMap<JobId, Leased>> {
        self.0.lock()
    }
}
