//! Reports that relate stages to each other, across hosts.

use serde::{Deserialize, Serialize};

use super::{Coverage, Globs, Scope, Series, Window};
use crate::capture::Outcome;

/// A question about one point. The scope's nodes and labels choose among that point's calls only.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PointQuery {
    /// `Module.Point`.
    pub point: String,
    pub programs: Globs,
    pub scope: Scope,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Related {
    pub node: String,
    pub series: Series,
    /// From 0 to 1, after what the past and the shared load explain has been taken out.
    pub correlation: f32,
    /// How long before the point it moves.
    pub lag_seconds: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CorrelationReport {
    pub window: Window,
    pub coverage: Coverage,
    pub series: Series,
    pub pairs: u64,
    pub steps: u64,
    /// Only those that chance does not explain, the strongest first.
    pub related: Vec<Related>,
}

/// What a request's time is put down to.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Cause {
    /// The stage itself, and not the stages within it.
    Stage {
        node: String,
        series: Series,
    },
    /// The time between a caller's stage and that of the callee on this node.
    Network {
        node: String,
    },
    Unattributed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TailRow {
    pub cause: Cause,
    pub tail_ns: u64,
    /// `None` if no ordinary request was captured.
    pub typical_ns: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TailReport {
    pub window: Window,
    pub coverage: Coverage,
    pub series: Series,
    pub percentile: f64,
    pub threshold_ns: u64,
    /// The calls at or over the threshold, and how many of them were captured, and of those in part only.
    pub slow_calls: u64,
    pub requests: u64,
    pub partial_requests: u64,
    pub ordinary_requests: u64,
    /// The largest excess first. They add up to the mean of the requests.
    pub rows: Vec<TailRow>,
    pub examples: Vec<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TraceStage {
    pub node: String,
    pub pid: u32,
    pub series: Series,
    pub start_ns: u64,
    pub duration_ns: u64,
    /// How far `start_ns` may be off. The duration is as measured.
    pub clock_bound_ns: u64,
    pub outcome: Outcome,
    /// The place of the stage that it is taken to be part of.
    pub parent: Option<u32>,
    /// The part of its time on the critical path that no stage within it accounts for.
    pub critical_ns: u64,
    /// For a caller's stage: its time outside the callee's.
    pub network_ns: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    /// Each stage comes before those within it.
    pub stages: Vec<TraceStage>,
    /// Why stages may be missing.
    pub partial: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TraceReport {
    pub id: u64,
    pub coverage: Coverage,
    /// One for each time that the id was used, oldest first.
    pub traces: Vec<Trace>,
}
