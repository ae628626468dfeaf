//! The command line.

pub mod cluster;
pub mod daemons;
mod file;
mod grammar;
pub mod local;
pub mod observe;
mod values;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser};
pub use grammar::{Parsed, parse};
use ubdiag_protocol::report::{Globs, Selection, Sort, parse_levels};

/// Which stage is slow, on which host, and why.
#[derive(Parser)]
#[command(name = "ubdiag", args_override_self = true, disable_help_subcommand = true)]
#[command(after_help = "Options may come before or after the command. 'ubdiag COMMAND --help' lists them.\n\n\
    Example: ubdiag start && ./my_service && ubdiag show --sort p99")]
pub enum Command {
    /// Make programs on this host record their PerfPoints
    #[command(after_help = "Example: ubdiag start --perflog")]
    Start(local::Start),
    /// End the local view. The agent, if any, goes on collecting
    #[command(after_help = "Example: ubdiag stop")]
    Stop(local::Stop),
    /// Begin the local view anew, whether it is running or not
    #[command(after_help = "Example: ubdiag restart --perflog")]
    Restart(local::Restart),
    /// Say whether the local view is running
    #[command(after_help = "Example: ubdiag status || ubdiag start")]
    Status(local::Status),
    /// Set the local view's totals to zero
    #[command(after_help = "Example: ubdiag clear")]
    Clear(local::Clear),
    /// Print this host's totals since start or clear
    #[command(after_help = "Example: ubdiag show --filter 'Store.*' --sort p99")]
    Show(local::Show),
    /// Repeat show
    #[command(after_help = "Example: ubdiag watch --interval 1000 --csv")]
    Watch(local::Watch),
    /// Print what earlier runs of show and watch saw
    #[command(after_help = "Example: ubdiag history -n 5")]
    History(local::History),
    /// Who holds a process's heap, by call stack
    #[command(after_help = "Example: ubdiag memstat --pid 1234 --duration 10s --group-by frame -o heap.svg")]
    Memstat(observe::Observer),
    /// A process's memory by business object
    #[command(after_help = "Example: ubdiag mempoint --program my_service --sort peak")]
    Mempoint(observe::Observer),
    /// A process's cache misses, IPC and software counters
    #[command(after_help = "Example: ubdiag cachestat --pid 1234 --cache-levels L1-dcache,LLC,dTLB --delta")]
    Cachestat(observe::Observer),
    /// Where a process spends its CPU time, meets an event, or waits
    #[command(after_help = "Example: ubdiag profile --pid 1234 --point Store.Read --duration 10s -o read.svg")]
    Profile(observe::Profile),
    /// When each thread ran, and why it did not
    #[command(after_help = "Example: ubdiag timeline -o timeline.json -- ./my_service")]
    Timeline(observe::Timeline),
    /// Stops itself, and then becomes the command
    #[command(hide = true)]
    Launch {
        #[arg(last = true, required = true)]
        command: Vec<std::ffi::OsString>,
    },
    /// Start a program under the heap sampler
    #[command(after_help = "Example: ubdiag run --heap -- ./my_service --port 80")]
    Run(observe::Run),
    /// What this host can measure, why not, and the command that fixes it
    #[command(after_help = "Example: ubdiag doctor --node store-7")]
    Doctor(local::Doctor),
    /// Writes the man pages, the shell completions and the command reference
    #[command(hide = true)]
    Manual { directory: PathBuf },
    /// Reports on the whole cluster, and its administration
    #[command(after_help = "Example: ubdiag cluster show --by node --last 1m")]
    Cluster(cluster::Cluster),
    /// Collect on this node, and stream to the coordinators
    #[command(
        after_help = "Example: UBDIAG_JOIN_TOKEN=... ubdiag agent --data-dir /var/lib/ubdiag/agent --label rack=r7"
    )]
    Agent(daemons::Agent),
    /// Merge the nodes' summaries, keep their history and answer queries
    #[command(after_help = "Example: ubdiag coordinator --data-dir /var/lib/ubdiag/coordinator --listen 10.0.0.1:7420")]
    Coordinator(daemons::Coordinator),
    /// Simulate nodes with the reference workload, for sizing
    #[command(after_help = "Example: ubdiag loadgen --join TOKEN --nodes 1000 --duration 5m")]
    Loadgen(daemons::Loadgen),
    /// Run a small cluster with a planted fault on this host, and find the fault
    #[command(after_help = "Example: ubdiag demo --keep")]
    Demo(daemons::Demo),
    /// The example store that the demo runs
    #[command(hide = true)]
    Kvstore {
        #[command(subcommand)]
        role: ubdiag_kvstore::Role,
    },
}

#[derive(Args, Clone, Default)]
pub struct Format {
    /// Print JSON in place of the table
    #[arg(long)]
    pub json: bool,
    /// Also write the table as a CSV file in DIR
    #[arg(long, value_name = "DIR", num_args = 0..=1, default_missing_value = "./results")]
    pub csv: Option<PathBuf>,
}

#[derive(Args, Clone, Default)]
pub struct Rows {
    /// Only points whose Module.Point matches one of these; * and ? are wildcards
    #[arg(long, value_name = "GLOB,...")]
    pub filter: Vec<Globs>,
    /// Only programs that match one of these
    #[arg(long, value_name = "GLOB,...")]
    pub program: Vec<Globs>,
    /// Only these levels: N (at most N), <N, <=N, =N, >=N, >N or N-M
    #[arg(short, long, value_name = "EXPR", value_parser = parse_levels)]
    pub level: Option<RangeInclusive<u8>>,
    /// Order by name, lvl, ticks, good, bad, not, total, avg, min, max, p50, p90, p99, p999 or p9999
    #[arg(short, long, value_name = "KEY[:asc|:desc],...")]
    pub sort: Option<Sort>,
}

impl Rows {
    pub fn selection(&self) -> Selection {
        let (names, programs) = (self.filter[..].into(), self.program[..].into());
        Selection { names, programs, levels: self.level.clone(), cores: None }
    }

    pub fn sort(&self) -> Sort {
        self.sort.clone().unwrap_or_default()
    }
}

#[derive(Args, Clone, Copy)]
pub struct Refresh {
    /// Milliseconds between refreshes
    #[arg(long, value_name = "MS", default_value = "2000", value_parser = values::interval, allow_negative_numbers = true)]
    pub interval: Duration,
    #[command(flatten)]
    pub lifetime: Lifetime,
}

#[derive(Args, Clone, Copy)]
pub struct Lifetime {
    /// Stop after this long, such as 10s
    #[arg(long, value_parser = values::duration)]
    pub duration: Option<Duration>,
}

#[derive(Args, Clone, Default)]
pub struct OperatorFile {
    /// The operator's file [default: ~/.config/ubdiag/cluster.toml]
    #[arg(long = "cluster", value_name = "FILE", env = "UBDIAG_CLUSTER", global = true)]
    pub path: Option<PathBuf>,
}
