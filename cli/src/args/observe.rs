//! The options of the commands that observe running processes.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, ValueEnum};
use ubdiag_protocol::report::{Apart, Globs, Grouping, Level, Targets};

use super::cluster::{NodeFilter, Window};
use super::local::Settings;
use super::{Format, OperatorFile, values};
use crate::export::Destination;
use crate::render::memory::{Measures, Order};

/// What every observer takes, wherever it runs.
#[derive(Args)]
pub struct Common {
    /// The process
    #[arg(long, value_name = "N", value_parser = values::pid, allow_negative_numbers = true, group = "target")]
    pub pid: Option<u32>,
    /// The processes whose program matches one of these; * and ? are wildcards
    #[arg(long, value_name = "GLOB,...", group = "target", conflicts_with = "pid")]
    pub program: Vec<Globs>,
    /// One thread; not for memory
    #[arg(long, value_name = "N", value_parser = values::pid, allow_negative_numbers = true, group = "target", conflicts_with = "program")]
    pub tid: Option<u32>,
    /// The whole host; not for memory
    #[arg(long, group = "target", conflicts_with_all = ["pid", "program", "tid"])]
    pub all: bool,
    /// Stop after this long, such as 10s
    #[arg(long, value_parser = values::duration)]
    pub duration: Option<Duration>,
    /// Stop once observing costs more of the target's time [default: 5% from another host and for mempoint, else none]
    #[arg(long, value_name = "PERCENT", value_parser = values::share)]
    pub max_overhead: Option<f64>,
    #[command(flatten)]
    pub format: Format,
}

impl Common {
    pub fn targets(&self) -> Targets {
        let named = self
            .tid
            .map(Targets::Thread)
            .or(self.pid.map(Targets::Pid))
            .or((!self.program.is_empty()).then(|| Targets::Programs(self.program[..].into())));
        named.unwrap_or(if self.all { Targets::Host } else { Targets::Watched })
    }
}

/// On this host, or on one node.
#[derive(Args)]
pub struct OneHost {
    /// Milliseconds between reports, for the commands that repeat
    #[arg(long, value_name = "MS", default_value = "1000", value_parser = values::interval, allow_negative_numbers = true)]
    pub interval: Duration,
    /// Run on this node of the cluster, through its agent
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    #[command(flatten)]
    pub operator: OperatorFile,
    #[command(flatten)]
    pub settings: Settings,
}

/// UbDiag's three observers accept one another's options.
#[derive(Args)]
#[command(group = ArgGroup::new("target").multiple(true).required(true))]
pub struct Observer {
    #[command(flatten)]
    pub common: Common,
    #[command(flatten)]
    pub host: OneHost,
    #[command(flatten)]
    pub memory: Memory,
    #[command(flatten)]
    pub caches: Caches,
    /// UbDiag needs it. The allocator is found in the process's own mappings
    #[arg(long = "libc-path", hide = true)]
    _libc_path: Option<PathBuf>,
}

/// Without --duration: what the agents collect anyway. With it: an observation on each node.
#[derive(Args)]
#[command(group = ArgGroup::new("target").multiple(true))]
pub struct Across {
    #[command(flatten)]
    pub common: Common,
    /// Rows of their own for each node or process
    #[arg(long, value_name = "node|process", value_parser = values::apart)]
    pub by: Option<Apart>,
    #[command(flatten)]
    pub nodes: NodeFilter,
    #[command(flatten)]
    pub window: Window,
}

#[derive(Args)]
#[command(next_help_heading = "Memory")]
pub struct Memory {
    /// Only rows whose CallStack or Category.Key matches one of these
    #[arg(long, value_name = "GLOB,...")]
    pub filter: Vec<Globs>,
    /// Order by current, peak, total, allocs, frees, leaked, min_size, max_size, avg_size, churn, first_seen or frame
    #[arg(short, long, value_name = "KEY[:asc|:desc],...")]
    pub sort: Option<Order>,
    /// The number of rows [default: 20, and all in JSON]
    #[arg(long, value_name = "N", value_parser = values::count, allow_negative_numbers = true)]
    pub top: Option<usize>,
    /// Exact sizes
    #[arg(long)]
    pub bytes: bool,
    /// These columns: those of --sort but frame, and churn_rate and alloc_rate
    #[arg(long, value_name = "COLUMN,...")]
    pub show: Option<Measures>,
    /// memstat: also print each row's stacks
    #[arg(short, long)]
    pub detail: bool,
    /// memstat: what a row stands for [default: tid+frame, and frame in the cluster]
    #[arg(long, value_name = "tid+frame|frame|raw", value_parser = values::grouping)]
    pub group_by: Option<Grouping>,
    /// memstat: go by whole stacks, with the standard library's frames
    #[arg(long)]
    pub no_filter: bool,
    /// memstat: make the probes take about one stack in this many bytes from the start, such as 64KiB
    #[arg(long, value_name = "SIZE", value_parser = values::sample_bytes)]
    pub sample_bytes: Option<u32>,
    /// memstat: at the end, write the stacks as pprof (.pb.gz), a flame graph (.svg), .folded or .callgrind
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<Destination>,
    /// mempoint: list the objects that live for longer than this [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    pub leak_age: Option<Duration>,
}

impl Memory {
    pub fn refuse_output(&self) -> anyhow::Result<()> {
        anyhow::ensure!(self.output.is_none(), "-o is for memstat, profile and timeline; use --csv or --json");
        Ok(())
    }

    /// Whether rows go by thread, and so cannot be merged between processes.
    pub fn asks_for_threads(&self) -> bool {
        self.group_by.is_some_and(|grouping| grouping != Grouping::Frame)
    }
}

#[derive(Args)]
pub struct Run {
    /// Sample the heap from the start, for memstat and the agent
    #[arg(long, required = true)]
    pub heap: bool,
    /// The mean gap between samples. With 1 every block is counted, at microseconds each [default: 512KiB]
    #[arg(long, value_name = "SIZE", value_parser = values::sample_bytes)]
    pub sample_bytes: Option<u32>,
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
#[command(next_help_heading = "Counters")]
pub struct Caches {
    /// cachestat: from L1-dcache, L1-icache, LLC (these are the default), dTLB, iTLB, branch, and the generic cache
    #[arg(long, value_name = "LEVEL,...", value_delimiter = ',', value_parser = values::cache_level)]
    pub cache_levels: Vec<Level>,
    /// cachestat: the last interval, in place of the totals
    #[arg(long)]
    pub delta: bool,
}

#[derive(Args)]
#[command(group = ArgGroup::new("target").multiple(true).required(true))]
pub struct Profile {
    #[command(flatten)]
    pub common: Common,
    #[command(flatten)]
    pub host: OneHost,
    /// The events that can be sampled here
    #[arg(long, group = "target")]
    pub list_events: bool,
    #[command(flatten)]
    pub launch: Launch,
    #[command(flatten)]
    pub sampling: Sampling,
}

#[derive(Args)]
#[command(group = ArgGroup::new("target").multiple(true).required(true))]
pub struct Timeline {
    #[command(flatten)]
    pub common: Common,
    #[command(flatten)]
    pub host: OneHost,
    #[command(flatten)]
    pub launch: Launch,
    #[command(flatten)]
    pub waits: Waits,
}

#[derive(Args)]
pub struct Launch {
    /// Run this, and observe it and its children from launch to exit. --duration ends it with SIGTERM
    #[arg(value_name = "COMMAND", last = true, group = "target", conflicts_with_all = ["pid", "program", "tid", "all", "node"])]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum ProfileView {
    /// Each function's own and cumulative share
    Flat,
    /// Each function between its callers and its callees
    Callers,
    /// By source line
    Lines,
}

#[derive(Args)]
#[command(next_help_heading = "Profile")]
pub struct Sampling {
    /// Sample on this and not on CPU time: page-faults, cache-misses, or any of --list-events
    #[arg(short, long, value_name = "NAME")]
    pub event: Option<String>,
    /// The time that threads are blocked, by where
    #[arg(long, conflicts_with_all = ["event", "kernel"])]
    pub off_cpu: bool,
    /// Samples a second
    #[arg(short = 'F', long, value_name = "HZ", default_value = "99", value_parser = values::frequency, allow_negative_numbers = true)]
    pub frequency: u32,
    /// With the kernel's frames
    #[arg(long)]
    pub kernel: bool,
    /// Only what happens inside this PerfPoint
    #[arg(long, value_name = "Module.Point")]
    pub point: Option<String>,
    /// The table to print
    #[arg(long, default_value = "flat")]
    pub view: ProfileView,
    /// Only functions that match one of these
    #[arg(long, value_name = "GLOB,...")]
    pub filter: Vec<Globs>,
    /// The order of the functions
    #[arg(short, long, default_value = "self", value_parser = ["self", "cumulative"])]
    pub sort: String,
    /// The number of functions [default: 20, or 5 with their callers]
    #[arg(long, value_name = "N", value_parser = values::count, allow_negative_numbers = true)]
    pub top: Option<usize>,
    /// Also write the stacks as pprof (.pb.gz), a flame graph (.svg), .folded or .callgrind
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<Destination>,
}

#[derive(Args)]
pub struct Waits {
    /// The number of threads and of waits [default: 20 and 5]
    #[arg(long, value_name = "N", value_parser = values::count, allow_negative_numbers = true)]
    pub top: Option<usize>,
    /// Also write a JSON file that Perfetto opens, with the PerfPoint calls on their threads
    #[arg(short, long, value_name = "FILE", value_parser = crate::export::trace_path)]
    pub output: Option<PathBuf>,
}
