//! What one reading of a segment found.

use std::collections::BTreeMap;

use ubdiag::layout::event::Tag;
use ubdiag::layout::text::Name;
use ubdiag_protocol::report::Series;
use ubdiag_protocol::summary::{Counts, Stats};

/// The calls of each point that PerfLog shows.
pub const LOGGED_CALLS: usize = 100;

#[derive(Default)]
pub struct Snapshot {
    pub pid: u32,
    /// How many other processes wrote the segment before this one.
    pub predecessors: u32,
    pub program: String,
    pub executable: String,
    /// By [`Loss`](ubdiag::layout::segment::Loss).
    pub lost: [u64; 2],
    pub bytes: u64,
    /// The same in two readings only if no call ended between them. `None` if calls ended during this one.
    pub progress: Option<u64>,
    /// By slot.
    pub points: Vec<Point>,
}

#[derive(Default)]
pub struct Point {
    /// Module, point and peer. Missing only in a damaged segment.
    pub name: Option<[Name; 3]>,
    pub defined_as: u32,
    pub stats: Stats,
    /// It was not read, since the sums have not changed.
    pub lacks_histogram: bool,
    pub extremes: Extremes,
    pub cores: BTreeMap<u16, Core>,
    pub log: Vec<LoggedCall>,
}

#[derive(Clone, Copy, Default)]
pub struct Core {
    pub counts: Counts,
    pub extremes: Extremes,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extremes {
    pub min_ns: Option<u64>,
    pub max_ns: Option<u64>,
}

#[derive(Clone, Copy)]
pub struct LoggedCall {
    pub wall_ns: u64,
    pub duration_ns: u64,
    pub thread: u64,
    pub tag: Tag,
}

impl Extremes {
    /// Nothing, if `min_ns` is above `max_ns`, which is how a writer says that there has been no call.
    pub fn between(min_ns: u64, max_ns: u64) -> Self {
        if min_ns <= max_ns { Self { min_ns: Some(min_ns), max_ns: Some(max_ns) } } else { Self::default() }
    }

    pub fn merge(&mut self, other: Self) {
        self.min_ns = self.min_ns.into_iter().chain(other.min_ns).min();
        self.max_ns = self.max_ns.max(other.max_ns);
    }
}

impl Core {
    pub fn merge(&mut self, other: &Self) {
        self.counts.merge(&other.counts);
        self.extremes.merge(other.extremes);
    }
}

impl Snapshot {
    /// An unnamed program goes by its pid on its own host. `+N` says that N earlier processes are counted in.
    pub fn local_program(&self) -> String {
        match (self.program.is_empty(), self.predecessors) {
            (false, _) => self.program.clone(),
            (true, 0) => format!("proc_{}", self.pid),
            (true, earlier) => format!("proc_{}+{earlier}", self.pid),
        }
    }

    /// An unnamed program goes by its executable in the cluster, so that it merges.
    pub fn cluster_program(&self) -> &str {
        if self.program.is_empty() { &self.executable } else { &self.program }
    }

    pub fn lost_calls(&self) -> u64 {
        self.lost[0].saturating_add(self.lost[1])
    }
}

impl Point {
    pub fn names(&self) -> [String; 3] {
        self.name.as_ref().map(|names| names.each_ref().map(text)).unwrap_or_default()
    }

    pub fn series(&self, program: &str) -> Series {
        let [module, point, peer] = self.names();
        Series { program: program.to_owned(), module, point, peer }
    }

    pub fn log_call(&mut self, call: LoggedCall) {
        self.log.push(call);
        if self.log.len() == 4 * LOGGED_CALLS {
            self.log.sort_by_key(|call| call.wall_ns);
            self.log.drain(..3 * LOGGED_CALLS);
        }
    }
}

pub fn text(name: &Name) -> String {
    String::from_utf8_lossy(name.as_bytes()).into_owned()
}
