//! Reports on the whole cluster.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Globs, Group, PointRow, ProcessReport, Selection, Series};
use crate::summary::Figures;

pub type Labels = BTreeMap<String, String>;

/// An end of a window. The coordinator resolves it, so the operator's clock does not matter.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Moment {
    /// Seconds before the end of the newest sealed second.
    Ago(u64),
    /// Seconds since 1970, in cluster time.
    At(u64),
    Mark(String),
}

/// A mark's name begins with a letter, so it cannot be taken for a time.
pub fn check_mark_name(name: &str) -> Result<(), String> {
    let is_valid = name.starts_with(char::is_alphabetic)
        && name.len() <= 128
        && name != "now"
        && !name.contains(char::is_control)
        && !name.contains("..");
    if is_valid {
        Ok(())
    } else {
        Err(format!(
            "invalid mark {name:?}: it begins with a letter, has up to 128 bytes and no '..', and is not 'now'"
        ))
    }
}

/// Which nodes and which time a report is about.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scope {
    pub from: Moment,
    pub to: Moment,
    pub nodes: Globs,
    /// A node must have all of these.
    pub labels: Labels,
}

impl Scope {
    pub fn last(seconds: u64) -> Self {
        Self { from: Moment::Ago(seconds), to: Moment::Ago(0), nodes: Globs::default(), labels: Labels::new() }
    }

    pub fn on_all_nodes(&self) -> Self {
        Self { nodes: Globs::default(), labels: Labels::new(), ..self.clone() }
    }

    pub fn admits(&self, node: &str, labels: &Labels) -> bool {
        self.nodes.matches(node) && self.labels.iter().all(|(key, value)| labels.get(key) == Some(value))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum GroupBy {
    #[default]
    Nothing,
    Node,
    Process,
    Label(String),
    /// Only the calls that have a peer.
    Peer,
    /// The same, by calling node too.
    Link,
}

impl GroupBy {
    pub fn merges_nodes(&self) -> bool {
        matches!(self, Self::Nothing | Self::Label(_) | Self::Peer)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PointsQuery {
    pub scope: Scope,
    pub selection: Selection,
    pub by: GroupBy,
}

/// The seconds of cluster time that a report really covers: from `from` up to, but not including, `to`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Window {
    pub from: u64,
    pub to: u64,
}

impl Window {
    pub fn seconds(self) -> u64 {
        self.to.saturating_sub(self.from)
    }

    pub fn contains(self, other: Self) -> bool {
        self.from <= other.from && other.to <= self.to
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.from.max(other.from) < self.to.min(other.to)
    }

    pub fn hull(self, other: Self) -> Self {
        Self { from: self.from.min(other.from), to: self.to.max(other.to) }
    }
}

pub fn check_labels(labels: &Labels) -> Result<(), String> {
    if labels.len() > 32 {
        return Err("a node may have at most 32 labels".into());
    }
    match labels.iter().find(|(key, value)| !(1..=63).contains(&key.len()) || value.len() > 255) {
        Some((key, _)) => Err(format!("invalid label {key:?}: a key has 1 to 63 bytes, and a value up to 255")),
        None => Ok(()),
    }
}

/// How far to trust a report.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coverage {
    pub reporting: u32,
    pub expected: u32,
    /// Nodes that were silent at the end of the window. What they sent before is counted.
    pub missing: Vec<String>,
    /// Nodes that reported, but not for this many of the window's seconds.
    pub gap_seconds: BTreeMap<String, u64>,
    /// Nodes whose figures include calls from this many seconds in which their agent was not running.
    pub late_seconds: BTreeMap<String, u64>,
    /// Nodes that could not see all their programs for this many seconds.
    pub partial_seconds: BTreeMap<String, u64>,
    /// Calls that programs could not record, by node.
    pub lost_calls: BTreeMap<String, u64>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PointsReport {
    pub window: Window,
    pub coverage: Coverage,
    pub points: Vec<PointRow>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HistoryReport {
    /// The whole window, with a row for each series.
    pub whole: PointsReport,
    pub steps: Vec<Window>,
    /// For each row of `whole`, its figures in each step. `None` is a gap: none of its nodes reported.
    pub series: BTreeMap<(Series, Group), Vec<Option<Figures>>>,
    /// If they were asked for: for each row and step, its bins and their calls.
    pub histograms: BTreeMap<(Series, Group), Vec<Bins>>,
    pub marks: Vec<(String, u64)>,
}

/// A bin is [`HistoryReport::BUCKETS_PER_BIN`] neighbouring buckets.
pub type Bins = Vec<(u16, u64)>;

impl HistoryReport {
    pub const BUCKETS_PER_BIN: usize = 16;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HistoryQuery {
    pub points: PointsQuery,
    pub step_seconds: Option<u64>,
    pub wants_histograms: bool,
}

/// What an agent says of itself, now and then.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeClock {
    /// The node's wall clock less cluster time.
    pub offset_ns: i64,
    pub bound_ns: u64,
    /// How much faster the node's clock runs, in parts per billion, once that is known.
    pub drift_ppb: Option<i32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeRow {
    pub name: String,
    pub connected: bool,
    pub revoked: bool,
    pub labels: Labels,
    pub version: Option<String>,
    pub address: Option<String>,
    /// Seconds since the end of the newest second that it reported.
    pub silent_seconds: Option<u64>,
    pub clock: Option<NodeClock>,
    pub certificate_expires_at: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodesReport {
    pub coverage: Coverage,
    pub nodes: Vec<NodeRow>,
}

/// One node beside the cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeReport {
    pub node: NodeRow,
    /// Or why the node could not be asked.
    pub processes: Result<ProcessReport, String>,
    pub watched: Vec<super::WatchedRow>,
    pub own: PointsReport,
    pub cluster: Vec<PointRow>,
}

/// What one coordinator says of itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CoordinatorHealth {
    pub version: String,
    pub connected_nodes: u32,
    pub history: Option<Window>,
    pub history_bytes: u64,
    pub history_cap_bytes: u64,
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CoordinatorRow {
    pub address: String,
    pub voter: bool,
    /// Or why it could not be reached.
    pub health: Result<CoordinatorHealth, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StatusReport {
    pub answered_by: String,
    /// `None` without a quorum.
    pub leader: Option<String>,
    pub coordinators: Vec<CoordinatorRow>,
    /// Operators' names and roles, and whether each is revoked.
    pub operators: Vec<(String, crate::trust::Role, bool)>,
    pub marks: Vec<(String, u64)>,
    pub coverage: Coverage,
}
