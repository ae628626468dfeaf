//! Observing running processes. An observation is a *job* on each node, which its asker starts, looks at and finishes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    CountersReport, CountersRequest, Coverage, Globs, HeapReport, HeapRequest, KeysReport, KeysRequest, ListedEvent,
    ProfileReport, ProfileRequest, Scope, Timeline, TimelineRequest, Window,
};

/// A job on a node ends when nobody has asked after it for this long.
pub const JOB_LEASE: Duration = Duration::from_secs(15);
/// The share of a program's time that probes started from another host may take.
pub const DEFAULT_MAX_OVERHEAD: f64 = 0.05;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Targets {
    Pid(u32),
    Programs(Globs),
    /// Those that the agent watches anyway.
    Watched,
    Thread(u32),
    /// A process that is about to execute a program, and all that it starts.
    Launched(u32),
    Host,
}

impl Targets {
    /// Whether a watched process with these names is among them.
    pub fn admit(&self, pid: u32, names: impl IntoIterator<Item: AsRef<str>>) -> bool {
        match self {
            Self::Pid(wanted) => pid == *wanted,
            Self::Programs(globs) => names.into_iter().any(|name| globs.matches(name.as_ref())),
            Self::Watched => true,
            Self::Thread(_) | Self::Launched(_) | Self::Host => false,
        }
    }
}

impl std::fmt::Display for Targets {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Pid(pid) | Self::Launched(pid) => write!(formatter, "pid {pid}"),
            Self::Thread(tid) => write!(formatter, "thread {tid}"),
            Self::Host => write!(formatter, "the whole host"),
            Self::Programs(globs) => write!(formatter, "{:?}", Vec::<String>::from(globs.clone()).join(",")),
            Self::Watched => write!(formatter, "the watched processes"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Subject {
    Heap(HeapRequest),
    Keys(KeysRequest),
    Counters(CountersRequest),
    Profile(ProfileRequest),
    Timeline(TimelineRequest),
    /// The events that a profile can sample.
    Events,
}

impl Subject {
    pub fn command(&self) -> &'static str {
        match self {
            Self::Heap(_) => "memstat",
            Self::Keys(_) => "mempoint",
            Self::Counters(_) => "cachestat",
            Self::Profile(_) | Self::Events => "profile",
            Self::Timeline(_) => "timeline",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Observation {
    pub targets: Targets,
    pub subject: Subject,
    /// Without one it goes on until it is finished.
    pub duration: Option<Duration>,
    /// As a share of the target's time.
    pub max_overhead: Option<f64>,
    pub apart: Apart,
}

/// Which processes keep rows of their own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Apart {
    #[default]
    Programs,
    Nodes,
    Processes,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// No job: what the agent has collected by itself.
    Standing(Box<Observation>),
    Start(Box<Observation>),
    /// Only renews the lease.
    Renew,
    Look(Apart),
    /// Detaches, and gives the last report.
    Finish(Apart),
}

impl Step {
    pub fn apart(&self) -> Apart {
        match self {
            Self::Standing(observation) | Self::Start(observation) => observation.apart,
            Self::Renew => Apart::default(),
            Self::Look(apart) | Self::Finish(apart) => *apart,
        }
    }

    /// Whether it may put probes into a program.
    pub fn is_for_admins(&self) -> bool {
        let may_probe =
            |subject: &Subject| !matches!(subject, Subject::Keys(KeysRequest { leak_age: None, .. }) | Subject::Events);
        matches!(self, Self::Start(observation) if may_probe(&observation.subject))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Nodes {
    One(String),
    In(Scope),
}

/// The id is the asker's secret, and all that it needs to go on through another coordinator.
pub type JobId = u128;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessName {
    /// Empty on this host.
    pub node: String,
    pub program: String,
    /// 0 for the whole host.
    pub pid: u32,
}

impl ProcessName {
    /// What must be equal for two processes to share rows.
    pub fn key(&self, apart: Apart) -> Self {
        match apart {
            Apart::Programs => Self { program: self.program.clone(), ..Self::default() },
            Apart::Nodes => Self { pid: 0, ..self.clone() },
            Apart::Processes => self.clone(),
        }
    }
}

impl std::fmt::Display for ProcessName {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.pid {
            0 => formatter.write_str(&self.program)?,
            pid => write!(formatter, "{} (pid {pid})", self.program)?,
        }
        if self.node.is_empty() { Ok(()) } else { write!(formatter, " on {}", self.node) }
    }
}

/// The processes behind a row.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub processes: u32,
    /// The one with the largest part of it, and that part.
    pub largest: ProcessName,
    pub largest_part: u64,
}

impl Origin {
    pub fn of(process: &ProcessName, part: u64) -> Self {
        Self { processes: 1, largest: process.clone(), largest_part: part }
    }

    pub fn merge(&mut self, other: Self) {
        self.processes = self.processes.saturating_add(other.processes);
        if (other.largest_part, &self.largest) > (self.largest_part, &other.largest) {
            (self.largest, self.largest_part) = (other.largest, other.largest_part);
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Findings {
    Heap(HeapReport),
    Keys(KeysReport),
    Counters(CountersReport),
    Profile(ProfileReport),
    Timelines(Vec<Timeline>),
    Events(Vec<ListedEvent>),
}

impl Findings {
    fn absorb(&mut self, other: Self) {
        match (self, other) {
            (Self::Heap(own), Self::Heap(other)) => own.absorb(other),
            (Self::Keys(own), Self::Keys(other)) => own.absorb(other),
            (Self::Counters(own), Self::Counters(other)) => own.rows.extend(other.rows),
            (Self::Profile(own), Self::Profile(other)) => own.absorb(other),
            (Self::Timelines(own), Self::Timelines(other)) => own.extend(other),
            _ => {}
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Observed {
    pub findings: Option<Findings>,
    /// The processes that are or were observed, and those that still are.
    pub processes: u32,
    pub running: u32,
    /// The processes that could not be, each with the cause.
    pub failures: Vec<(ProcessName, String)>,
    pub notes: Vec<(ProcessName, String)>,
}

impl Observed {
    /// Rows pile up until [`combine`](Self::combine).
    pub fn absorb(&mut self, other: Self) {
        match (&mut self.findings, other.findings) {
            (Some(own), Some(other)) => own.absorb(other),
            (own @ None, other) => *own = other,
            (Some(_), None) => {}
        }
        self.processes = self.processes.saturating_add(other.processes);
        self.running = self.running.saturating_add(other.running);
        self.failures.extend(other.failures);
        self.notes.extend(other.notes);
    }

    /// Merges the rows that are not to be kept apart.
    pub fn combine(&mut self, apart: Apart) {
        match &mut self.findings {
            Some(Findings::Heap(report)) => report.combine(apart),
            Some(Findings::Keys(report)) => report.combine(apart),
            Some(Findings::Counters(report)) => report.combine(apart),
            Some(Findings::Profile(report)) => report.combine(apart),
            Some(Findings::Timelines(_) | Findings::Events(_)) | None => {}
        }
    }

    pub fn rename(&mut self, mut rename: impl FnMut(&mut ProcessName)) {
        self.failures.iter_mut().chain(&mut self.notes).for_each(|(process, _)| rename(process));
        match &mut self.findings {
            Some(Findings::Heap(report)) => report.processes_mut().for_each(rename),
            Some(Findings::Keys(report)) => report.processes_mut().for_each(rename),
            Some(Findings::Counters(report)) => {
                report.rows.iter_mut().map(|row| &mut row.origin.largest).for_each(rename)
            }
            Some(Findings::Profile(report)) => {
                report.profiles.iter_mut().map(|profile| &mut profile.origin.largest).for_each(rename)
            }
            Some(Findings::Timelines(timelines)) => {
                timelines.iter_mut().map(|timeline| &mut timeline.process).for_each(rename)
            }
            Some(Findings::Events(_)) | None => {}
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ObservedNodes {
    pub observed: Observed,
    pub coverage: Coverage,
    /// Of what comes from history.
    pub window: Option<Window>,
}

/// Merges the items of `list` that have equal keys.
pub fn merge_by_key<T, K: std::hash::Hash + Eq>(list: &mut Vec<T>, key: impl Fn(&T) -> K, merge: impl Fn(&mut T, T)) {
    let mut places = foldhash::HashMap::default();
    for item in std::mem::take(list) {
        match *places.entry(key(&item)).or_insert(list.len()) {
            place if place < list.len() => merge(&mut list[place], item),
            _ => list.push(item),
        }
    }
}
