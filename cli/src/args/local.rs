//! The options of the commands that UbDiag has too.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::Args;
use ubdiag_agent::perfpoint::Region;
use ubdiag_protocol::report::parse_cores;

use super::{Format, OperatorFile, Refresh, Rows, values};

#[derive(Args, Clone, Default)]
pub struct RegionChoice {
    /// The region, ahead of UBDIAG_SHM_PATH and ubdiag.conf: NAME, /NAME or /dev/shm/NAME
    #[arg(long, value_name = "PATH", value_parser = Region::parse)]
    pub shm_path: Option<Region>,
    /// The same as --shm-path
    #[arg(long, value_name = "UBDIAG_SHM_PATH=PATH", value_parser = values::export, conflicts_with = "shm_path")]
    pub export: Option<Region>,
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Settings")]
pub struct Settings {
    #[command(flatten)]
    pub region: RegionChoice,
    /// Where the records of 'ubdiag history' are kept [default: /tmp/ubdiag_data]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// How many records are kept [default: 30]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub history_size: Option<u32>,
    /// ERROR leaves out warnings
    #[arg(long, value_name = "LEVEL", value_parser = values::log_level)]
    pub log_level: Option<tracing::Level>,
}

#[derive(Args)]
pub struct Start {
    /// Keep the last 100 calls of each point, for 'show --perflog'
    #[arg(long)]
    pub perflog: bool,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(Args)]
pub struct Stop {
    /// Remove the region's file even if it is not one that this ubdiag made
    #[arg(long)]
    pub force_remove: bool,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(Args)]
pub struct Restart {
    /// Keep the last 100 calls of each point, for 'show --perflog'
    #[arg(long)]
    pub perflog: bool,
    #[command(flatten)]
    pub stop: Stop,
}

#[derive(Args)]
pub struct Status {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(Args)]
pub struct Clear {
    /// Also delete the records of 'ubdiag history', after asking
    #[arg(short = 'H', long)]
    pub clear_history: bool,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(Args)]
pub struct Show {
    /// A row for each core
    #[arg(short, long)]
    pub detail: bool,
    /// Only these cores. Without --detail, a row for each core in core order
    #[arg(short, long, value_name = "N[-M]", value_parser = parse_cores, allow_negative_numbers = true)]
    pub core: Option<RangeInclusive<u16>>,
    /// The last 100 calls of each point, in place of totals
    #[arg(long)]
    pub perflog: bool,
    /// Fail if any process's counters could not be read
    #[arg(long, conflicts_with = "node")]
    pub strict_snapshot: bool,
    #[command(flatten)]
    pub rows: Rows,
    #[command(flatten)]
    pub format: Format,
    /// Run on this node of the cluster, through its agent
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    #[command(flatten)]
    pub operator: OperatorFile,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(Args)]
pub struct Watch {
    #[command(flatten)]
    pub refresh: Refresh,
    #[command(flatten)]
    pub show: Show,
}

#[derive(Args)]
pub struct History {
    /// Only the newest N records
    #[arg(short = 'n', value_name = "N", allow_negative_numbers = true)]
    pub newest: Option<usize>,
    /// One record in full; 0 is the newest
    #[arg(short, value_name = "N", allow_negative_numbers = true)]
    pub index: Option<i64>,
    /// UbDiag takes it here and does nothing
    #[arg(short = 'H', long = "clear-history", hide = true)]
    _clear_history: bool,
    #[command(flatten)]
    pub rows: Rows,
    #[command(flatten)]
    pub format: Format,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(Args)]
pub struct Doctor {
    /// Ask the agent of this node of the cluster
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    #[command(flatten)]
    pub operator: OperatorFile,
    #[command(flatten)]
    pub region: RegionChoice,
    #[command(flatten)]
    pub format: Format,
}
