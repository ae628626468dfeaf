//! What the agent does for processes all the time: it finds those that use the SDK or match a rule, and describes them.

mod activity;
mod holders;
mod watched;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::watch;
use ubdiag::layout::board::Subject as BoardSubject;
use ubdiag::layout::control::ControlPage;
use ubdiag::layout::text::Name;
use ubdiag_protocol::report::{JobId, Observation, Observed, Step, Subject};
use ubdiag_protocol::vitals::{INTERVAL_SECONDS, MOST_PROCESSES, MOST_RULES, Rule, RuleStatus, Vitals};

use self::watched::Watched;
use crate::jobs::Jobs;
use crate::perfpoint::{Region, containers};
use crate::process::board::Board;
use crate::process::{Process, cgroup, find};

/// Each takes a ring and a table of live blocks.
const MOST_PROBED: usize = 4;

pub struct Watch {
    pub vitals: watch::Receiver<Arc<Vitals>>,
    region: Region,
    jobs: Arc<Jobs>,
    rules: Arc<Mutex<(u64, Vec<Rule>)>>,
    questions: mpsc::SyncSender<Question>,
}

/// Keeps some work to a small share of a core, by doing it less often the more it costs.
#[derive(Clone, Copy, Default)]
struct Pace {
    due: Option<Instant>,
    last_cost: Duration,
}

impl Pace {
    /// It is due again after this many times the CPU time that it took, or after `LONGEST_REST`.
    const REST: u32 = 1500;
    const LONGEST_REST: Duration = Duration::from_secs(60);

    fn run(&mut self, work: impl FnOnce()) {
        self.run_by(ClockId::ThreadCPUTime, work);
    }

    fn run_by(&mut self, clock: ClockId, work: impl FnOnce()) {
        let cpu_time = || Duration::try_from(clock_gettime(clock)).unwrap_or_default();
        if self.due.is_none_or(|due| due <= Instant::now()) {
            let began = cpu_time();
            work();
            // The lesser of two turns, since one may have paid once for reading a binary's names.
            let cost = cpu_time() - began;
            let usual = cost.min(std::mem::replace(&mut self.last_cost, cost));
            self.due = Some(Instant::now() + (usual * Self::REST).min(Self::LONGEST_REST));
        }
    }
}

const TRIM_PAUSE: Duration = Duration::from_secs(15);

type Question = (Box<Observation>, mpsc::Sender<Observed>);

struct Watcher {
    region: Region,
    page: ControlPage,
    /// The minor number of the device that memfds are on.
    memfd_device: u32,
    /// For each locked memfd, whether it is a board of this region, and how many updates have seen it.
    memfds: HashMap<u64, (bool, u64)>,
    processes: BTreeMap<u32, Watched>,
}

impl Watch {
    pub fn start(region: Region, page: ControlPage) -> Result<Arc<Self>> {
        let probe = std::fs::File::from(rustix::fs::memfd_create("probe", rustix::fs::MemfdFlags::CLOEXEC)?);
        let memfd_device = rustix::fs::minor(probe.metadata()?.dev());
        let ((sender, vitals), (questions, incoming)) =
            (watch::channel(Arc::default()), mpsc::sync_channel::<Question>(8));
        let watch = Arc::new(Self { vitals, region, jobs: Arc::default(), rules: Arc::default(), questions });
        let (jobs, rules) = (watch.jobs.clone(), watch.rules.clone());
        std::thread::Builder::new().name("watch".into()).spawn(move || {
            let mut watcher =
                Watcher { region, page, memfd_device, memfds: HashMap::new(), processes: BTreeMap::new() };
            let (mut due, rules) = (Instant::now(), || rules.lock().1.clone());
            let mut trimmed_at = Instant::now();
            loop {
                match incoming.recv_timeout(due.saturating_duration_since(Instant::now())) {
                    Ok((observation, reply)) => {
                        watcher.update(&rules());
                        drop(reply.send(watcher.answer(&observation)));
                    }
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => {}
                }
                if due <= Instant::now() {
                    due = Instant::now() + Duration::from_secs(INTERVAL_SECONDS);
                    let stage = ubdiag::start!("Agent", "Watch");
                    jobs.expire();
                    if trimmed_at.elapsed() > TRIM_PAUSE {
                        crate::own_heap::trim();
                        trimmed_at = Instant::now();
                    }
                    sender.send_replace(Arc::new(watcher.vitals(&rules())));
                    stage.end();
                }
            }
        })?;
        Ok(watch)
    }

    pub fn offer_rules(&self, revision: u64, mut rules: Vec<Rule>) {
        let mut known = self.rules.lock();
        if revision >= known.0 {
            rules.truncate(MOST_RULES);
            *known = (revision, rules);
        }
    }

    /// It blocks.
    pub fn observe(&self, job: JobId, step: Step) -> Result<Observed> {
        if let Step::Standing(observation) = step {
            if observation.subject == Subject::Events {
                return Ok(crate::list_events());
            }
            let (reply, answer) = mpsc::channel();
            return self
                .questions
                .try_send((observation, reply))
                .ok()
                .and_then(|()| answer.recv().ok())
                .context("the agent is busy; try again");
        }
        let watched = Vec::from_iter(self.vitals.borrow().processes.iter().map(|process| process.pid));
        self.jobs.take(job, step, &self.region, &watched)
    }
}

impl Watcher {
    /// Returns how many processes there was no room for, and the pids that match each rule.
    fn update(&mut self, rules: &[Rule]) -> (u32, Vec<Vec<u32>>) {
        let locks = find::lock_holders();
        containers::update(&self.region, &self.page, &locks);
        let (named, with_boards) = (find::named_by_sdk(&self.region, &locks), self.with_boards(&locks));
        let all = if rules.is_empty() { Vec::new() } else { find::all(&named) };
        let matches = |rule: &Rule| {
            rule.globs().map(|globs| find::matching(&all, &globs, &self.region).collect()).unwrap_or_default()
        };
        let matched: Vec<Vec<u32>> = rules.iter().map(matches).collect();
        let wanted =
            BTreeSet::from_iter(named.keys().chain(with_boards.keys()).chain(matched.iter().flatten()).copied());
        self.processes.retain(|pid, watched| wanted.contains(pid) && !watched.has_ended());
        let mut unwatched = 0;
        for pid in wanted {
            if !self.processes.contains_key(&pid) {
                if self.processes.len() >= MOST_PROCESSES {
                    unwatched += 1;
                } else if let Ok(process) = find::open(pid, &named) {
                    self.processes.insert(pid, Watched::new(process));
                }
            }
            let may_probe = self.processes.values().filter(|watched| watched.is_probed()).count() < MOST_PROBED;
            if let Some(watched) = self.processes.get_mut(&pid) {
                let own_rules =
                    rules.iter().zip(&matched).filter(|(_, pids)| pids.contains(&pid)).map(|(rule, _)| rule);
                watched.follow(
                    named.get(&pid),
                    with_boards.get(&pid).copied().unwrap_or(0),
                    &Vec::from_iter(own_rules),
                    may_probe,
                );
            }
        }
        (unwatched, matched)
    }

    /// The processes that have boards, and how many.
    fn with_boards(&mut self, locks: &HashMap<(u32, u64), u32>) -> HashMap<u32, usize> {
        let (region, mut counts) = (Name::new(self.region.name().as_bytes()), HashMap::new());
        self.memfds.retain(|&inode, _| locks.contains_key(&(self.memfd_device, inode)));
        for (&(_, inode), &pid) in locks.iter().filter(|((device, _), _)| *device == self.memfd_device) {
            let (is_ours, updates) = self.memfds.entry(inode).or_default();
            *updates += 1;
            // A board may be in the making, and its program may choose its region later. Both get less likely with time.
            if updates.is_power_of_two()
                && let Ok(process) = Process::open(pid)
            {
                let mut boards = [BoardSubject::MemPoint, BoardSubject::Heap]
                    .into_iter()
                    .flat_map(|subject| Board::find(&process, subject, &[]).unwrap_or_default());
                *is_ours = boards.find(|board| board.inode == inode).map_or(*is_ours, |board| board.region == region);
            }
            if *is_ours {
                *counts.entry(pid).or_default() += 1;
            }
        }
        counts
    }

    fn vitals(&mut self, rules: &[Rule]) -> Vitals {
        let (unwatched, matched) = self.update(rules);
        let host = if self.processes.is_empty() { None } else { cgroup::host_ceiling() };
        let processes = self.processes.values_mut().filter_map(|watched| watched.vitals(host)).collect();
        let status = |(rule, mut pids): (&Rule, Vec<u32>)| {
            pids.truncate(MOST_PROCESSES);
            let failure = |&pid: &u32| match self.processes.get(&pid) {
                Some(watched) => watched.failure(rule).map(|failure| (pid, failure)),
                None => (unwatched > 0).then(|| (pid, format!("the node watches {MOST_PROCESSES} processes already"))),
            };
            RuleStatus { programs: rule.programs.clone(), failures: pids.iter().filter_map(failure).collect(), pids }
        };
        Vitals {
            processes,
            unwatched,
            rules: rules.iter().zip(matched).filter(|(_, pids)| !pids.is_empty()).map(status).collect(),
        }
    }

    fn answer(&mut self, observation: &Observation) -> Observed {
        let mut observed = Observed::default();
        for (&pid, watched) in &mut self.processes {
            if observation.targets.admit(pid, watched.names()) {
                observed.absorb(watched.observe(&observation.subject));
            }
        }
        observed.combine(observation.apart);
        observed
    }
}
