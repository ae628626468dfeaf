//! The options of the commands that run a cluster.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;
use ubdiag_protocol::report::{GroupBy, Labels};
use ubdiag_protocol::trust::Token;

use super::local::RegionChoice;
use super::{Lifetime, values};

#[derive(Args)]
pub struct Daemon {
    /// A TOML file whose keys are these options, with labels under [label]. The command line goes ahead of it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A token from 'ubdiag cluster token'. It is needed only once
    // A string, since clap would echo a value that does not parse.
    #[arg(long, value_name = "TOKEN", env = "UBDIAG_JOIN_TOKEN", hide_env_values = true)]
    join: Option<String>,
    /// DEBUG, INFO, WARN or ERROR
    #[arg(long, value_name = "LEVEL", default_value = "INFO", value_parser = values::log_level)]
    pub log_level: tracing::Level,
    /// Record this daemon's own PerfPoints, as any program's are
    #[arg(long)]
    pub measure_self: bool,
    #[command(flatten)]
    pub lifetime: Lifetime,
}

impl Daemon {
    pub fn token(&self) -> Result<Option<Token>> {
        self.join.as_deref().filter(|text| !text.is_empty()).map(str::parse).transpose().map_err(anyhow::Error::msg)
    }
}

#[derive(Args)]
pub struct Agent {
    /// Holds the node's key and its spool
    #[arg(long, value_name = "DIR")]
    pub data_dir: PathBuf,
    /// The node's name [default: the host name]
    #[arg(long)]
    pub name: Option<String>,
    /// A label of this node, for --label and --by in reports. Give them at every start
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::label)]
    pub label: Vec<(String, String)>,
    /// The most disk that batches may take while they are kept for coordinators that lack them
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = values::bytes)]
    pub spool_bytes: u64,
    #[command(flatten)]
    pub region: RegionChoice,
    #[command(flatten)]
    pub daemon: Daemon,
}

#[derive(Args)]
pub struct Coordinator {
    /// Holds the coordinator's keys, control state and history
    #[arg(long, value_name = "DIR")]
    pub data_dir: PathBuf,
    /// The UDP address to listen on
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:7420")]
    pub listen: String,
    /// The address that others dial [default: --listen, or the first interface's if that is a wildcard]
    #[arg(long, value_name = "ADDR")]
    pub advertise: Option<String>,
    /// The most disk that history may take. The oldest fine data goes first
    #[arg(long, value_name = "SIZE", default_value = "32GiB", value_parser = values::bytes)]
    pub history_bytes: u64,
    /// Serve Prometheus metrics on this TCP address, to anyone who can reach it, such as 127.0.0.1:9420
    #[arg(long, value_name = "ADDR", value_parser = values::tcp_address)]
    pub metrics: Option<String>,
    /// A histogram for each node, or value of a label, and not only for each point
    #[arg(long, value_name = "node|LABEL", value_parser = values::metrics_by, requires = "metrics")]
    pub metrics_by: Option<GroupBy>,
    /// The most histograms. Further calls are counted under (other)
    #[arg(long, value_name = "N", default_value = "2000", value_parser = clap::value_parser!(u32).range(1..=20_000))]
    pub metrics_series: u32,
    /// Prepare to be the only coordinator of the cluster in --data-dir, and exit: after a restore, or when a quorum is lost
    #[arg(long)]
    pub recover: bool,
    /// Write a usable admin.toml in --data-dir, enrolling a new admin if need be
    #[arg(long)]
    pub new_admin: bool,
    #[command(flatten)]
    pub daemon: Daemon,
}

#[derive(Args)]
pub struct Loadgen {
    /// How many nodes to simulate
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=20_000))]
    pub nodes: u32,
    /// A label of all the nodes. They also have zone (a or b) and rack (40 nodes each)
    #[arg(long, value_name = "KEY=VALUE", value_parser = values::label)]
    pub label: Vec<(String, String)>,
    #[command(flatten)]
    pub daemon: Daemon,
}

#[derive(Args)]
pub struct Demo {
    /// The fault to plant in one storage node
    #[arg(long, default_value = "slow-read")]
    pub fault: ubdiag_kvstore::Fault,
    /// Leave the cluster running, and print commands to try
    #[arg(long)]
    pub keep: bool,
    /// How long the demo runs, or with --keep, how long the cluster stays [default: 45s, or until stopped]
    #[arg(long, value_parser = values::duration)]
    pub duration: Option<std::time::Duration>,
    /// Be the process that owns the demo's cluster
    #[arg(long, hide = true)]
    pub supervise: bool,
}

pub fn labels(pairs: &[(String, String)]) -> Result<Labels> {
    let labels: Labels = pairs.iter().cloned().collect();
    match pairs.iter().find(|(key, value)| labels[key] != *value) {
        Some((key, _)) => bail!("the label {key} is given twice, with different values"),
        None => Ok(labels),
    }
}
