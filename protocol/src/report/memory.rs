//! Who holds memory: by call stack (Memstat) and by business object (MemPoint).

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Apart, Frames, Globs, Origin, ProcessName, Stack, merge_by_key};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub current: u64,
    pub total: u64,
    pub allocs: u64,
    pub frees: u64,
    /// Of a merged row: the largest of its parts', unless whoever merged them knew better.
    pub peak: u64,
    /// The smallest and the largest block.
    pub sizes: Option<(u64, u64)>,
    /// By the node's wall clock.
    pub first_seen_ns: Option<u64>,
}

impl Usage {
    pub fn merge(&mut self, other: &Self) {
        fn either<T: Copy>(a: Option<T>, b: Option<T>, both: impl Fn(T, T) -> T) -> Option<T> {
            a.into_iter().chain(b).reduce(both)
        }
        *self = Self {
            current: self.current.saturating_add(other.current),
            total: self.total.saturating_add(other.total),
            allocs: self.allocs.saturating_add(other.allocs),
            frees: self.frees.saturating_add(other.frees),
            peak: self.peak.max(other.peak),
            sizes: either(self.sizes, other.sizes, |a, b| (a.0.min(b.0), a.1.max(b.1))),
            first_seen_ns: either(self.first_seen_ns, other.first_seen_ns, u64::min),
        };
    }

    pub fn sum<'a>(all: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut sum = Self::default();
        all.into_iter().for_each(|usage| sum.merge(usage));
        sum
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Grouping {
    #[default]
    ThreadAndFrame,
    Frame,
    /// A row for each thread and stack.
    Raw,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HeapRequest {
    pub grouping: Grouping,
    /// Group by whole stacks, and not by the innermost frame of the program's own.
    pub is_unfiltered: bool,
    /// Matched against a row's label.
    pub filter: Globs,
    /// Of each process. The least of the rows are merged into one, and so are the least of each row's stacks.
    pub most_rows: Option<u32>,
    /// Makes probes sample stacks from the start, about one in this many bytes.
    pub sample_bytes: Option<u32>,
}

/// How far an estimate of live bytes may be off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Doubt {
    pub variance: f64,
    /// The most that one sample of a small block stands for.
    pub sample_bytes: u64,
}

impl Doubt {
    /// The far end of the score interval at three standard deviations. Unlike 3σ it holds for few samples, or none.
    pub fn bytes(self) -> u64 {
        let half = 1.5 * self.sample_bytes as f64;
        (3.0 * (half + (self.variance + half * half).sqrt())) as u64
    }

    pub fn sum(a: Option<Self>, b: Option<Self>) -> Option<Self> {
        let both = |a: Self, b: Self| Self {
            variance: a.variance + b.variance,
            sample_bytes: a.sample_bytes.max(b.sample_bytes),
        };
        a.into_iter().chain(b).reduce(both)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Threads {
    One(u32),
    /// 0 if it is not known how many.
    Many(u32),
}

impl Threads {
    pub fn count(self) -> u32 {
        if let Self::Many(count) = self { count } else { 1 }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeapRow {
    pub origin: Origin,
    pub threads: Threads,
    /// The frame that the row goes by, or without the filter its whole stack.
    pub frames: Stack,
    pub usage: Usage,
    /// `None` if the row is exact.
    pub doubt: Option<Doubt>,
    /// How many pairs of thread and stack it is made of.
    pub records: u64,
    /// The one with the most live bytes first.
    pub stacks: Vec<(Stack, Usage)>,
}

impl HeapRow {
    pub fn label(&self, frames: &Frames) -> String {
        Vec::from_iter(self.frames.iter().map(|&place| frames[place].label())).join(" <- ")
    }

    pub fn merge(&mut self, other: Self) {
        self.origin.merge(other.origin);
        self.threads = Threads::Many(self.threads.count().saturating_add(other.threads.count()));
        self.usage.merge(&other.usage);
        self.doubt = Doubt::sum(self.doubt, other.doubt);
        self.records = self.records.saturating_add(other.records);
        self.stacks.extend(other.stacks);
    }

    pub fn combine_stacks(&mut self) {
        merge_by_key(&mut self.stacks, |(stack, _)| stack.clone(), |own, other| own.1.merge(&other.1));
        self.stacks.sort_by_key(|(_, usage)| std::cmp::Reverse((usage.current, usage.total)));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum HeapSource {
    /// Blocks from before the attach are not known. The times are those of the probes and of the observation.
    Probes { spent_ns: u64, elapsed_ns: u64, calls: u64, unknown_frees: u64 },
    /// From the start of the process.
    Sampler { sample_bytes: u64 },
}

/// What a process's resident memory is made of. The parts add up to `total`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resident {
    pub total: u64,
    pub live_heap: u64,
    /// In the allocator's mappings but in no live block: free lists, headers and fragments.
    pub allocator_kept: u64,
    pub files: u64,
    pub shared: u64,
    pub stacks: u64,
    pub unexplained: u64,
    /// The part of `unexplained` that the allocator had before the attach.
    pub heap_before_attach: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeapProcess {
    pub name: ProcessName,
    pub source: HeapSource,
    pub totals: Usage,
    /// `None` if the totals are exact.
    pub doubt: Option<Doubt>,
    pub dropped: u64,
    /// Not all changes could be replayed.
    pub peaks_may_be_low: bool,
    /// `None` if its mappings could not be read.
    pub resident: Option<Resident>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HeapReport {
    pub frames: Frames,
    pub rows: Vec<HeapRow>,
    pub processes: Vec<HeapProcess>,
}

impl HeapReport {
    pub fn is_exact(&self) -> bool {
        self.rows.iter().all(|row| row.doubt.is_none())
            && self.processes.iter().all(|process| process.doubt.is_none() && process.dropped == 0)
    }

    pub(super) fn absorb(&mut self, mut other: Self) {
        let mut adopt = self.frames.adopter(&other.frames);
        for row in &mut other.rows {
            row.frames.iter_mut().chain(row.stacks.iter_mut().flat_map(|(stack, _)| stack)).for_each(&mut adopt);
        }
        self.rows.extend(other.rows);
        self.processes.extend(other.processes);
    }

    pub(super) fn combine(&mut self, apart: Apart) {
        if apart != Apart::Processes {
            merge_by_key(&mut self.rows, |row| (row.origin.largest.key(apart), row.frames.clone()), HeapRow::merge);
            self.rows.iter_mut().for_each(HeapRow::combine_stacks);
        }
    }

    pub(super) fn processes_mut(&mut self) -> impl Iterator<Item = &mut ProcessName> {
        let of_rows = self.rows.iter_mut().map(|row| &mut row.origin.largest);
        of_rows.chain(self.processes.iter_mut().map(|process| &mut process.name))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KeysRequest {
    /// Matched against `Category.Key`.
    pub filter: Globs,
    /// Attach to the USDT probes, and report the objects that have lived for longer than this.
    pub leak_age: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FieldRow {
    pub name: String,
    pub static_size: u32,
    pub heap_size: u32,
    pub is_string: bool,
}

/// What the fields of one object take.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Breakdown {
    pub type_name: String,
    pub fields: Vec<FieldRow>,
    pub padding: u32,
}

/// The objects that have lived for longer than was asked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Aged {
    pub objects: u64,
    pub max_age_ns: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyRow {
    pub origin: Origin,
    pub category: String,
    pub key: String,
    pub usage: Usage,
    /// How far the peak may be off in either direction.
    pub peak_bound: u64,
    pub aged: Option<Aged>,
    pub breakdown: Option<Breakdown>,
}

impl KeyRow {
    pub fn label(&self) -> String {
        format!("{}.{}", self.category, self.key)
    }

    pub fn merge(&mut self, other: Self) {
        self.origin.merge(other.origin);
        self.usage.merge(&other.usage);
        self.peak_bound = self.peak_bound.max(other.peak_bound);
        self.aged = self.aged.into_iter().chain(other.aged).reduce(|a, b| Aged {
            objects: a.objects.saturating_add(b.objects),
            max_age_ns: a.max_age_ns.max(b.max_age_ns),
        });
        self.breakdown = self.breakdown.take().or(other.breakdown);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KeysReport {
    pub rows: Vec<KeyRow>,
    pub processes: Vec<ProcessName>,
    pub dropped: u64,
}

impl KeysReport {
    pub(super) fn absorb(&mut self, other: Self) {
        self.rows.extend(other.rows);
        self.processes.extend(other.processes);
        self.dropped = self.dropped.saturating_add(other.dropped);
    }

    pub(super) fn combine(&mut self, apart: Apart) {
        let key = |row: &KeyRow| (row.origin.largest.key(apart), row.category.clone(), row.key.clone());
        merge_by_key(&mut self.rows, key, KeyRow::merge);
    }

    pub(super) fn processes_mut(&mut self) -> impl Iterator<Item = &mut ProcessName> {
        self.rows.iter_mut().map(|row| &mut row.origin.largest).chain(&mut self.processes)
    }
}
