//! Reports on what the agents stream about their processes.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Coverage, Globs, ProcessName, Scope, Window};
use crate::vitals::{Ceiling, HolderName, Levels, Rule, RuleStatus};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GrowthQuery {
    pub scope: Scope,
    pub programs: Globs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum GrowthVerdict {
    UnlikePeers,
    /// No other node runs the program.
    Alone,
    LikePeers,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GrowingHolder {
    pub name: Arc<HolderName>,
    pub bytes: u64,
    pub bytes_per_second: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GrowthRow {
    pub process: ProcessName,
    pub verdict: GrowthVerdict,
    pub levels: Levels,
    pub bytes_per_second: f64,
    /// The first second of the stretch that the rate is of.
    pub since: u64,
    /// How many processes of the program other nodes have, and their median.
    pub peers: u32,
    pub peers_bytes_per_second: Option<f64>,
    pub ceiling: Option<Ceiling>,
    pub has_exited: bool,
    /// Its private memory does not grow, so the rate is that of a MemPoint key.
    pub is_of_key_only: bool,
    pub key: Option<GrowingHolder>,
    pub site: Option<GrowingHolder>,
    /// Over the window, by second.
    pub samples: Vec<(u64, Levels)>,
}

impl GrowthRow {
    pub fn seconds_to_limit(&self) -> Option<u64> {
        self.ceiling
            .filter(|_| !self.has_exited && !self.is_of_key_only)
            .map(|ceiling| (ceiling.free_bytes as f64 / self.bytes_per_second) as u64)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GrowthReport {
    pub window: Window,
    pub coverage: Coverage,
    pub rows: Vec<GrowthRow>,
    /// The processes that have enough samples in the window to judge, and those that have not.
    pub judged: u32,
    pub too_young: u32,
}

/// A watched process as its agent last described it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WatchedRow {
    pub pid: u32,
    pub program: String,
    pub levels: Levels,
    pub holders: Vec<(Arc<HolderName>, u64)>,
    /// Over the window.
    pub counters: Option<super::Counters>,
    pub samples: Vec<(u64, Levels)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RulesReport {
    pub coverage: Coverage,
    /// Each with what the nodes say of it.
    pub rules: Vec<(Rule, Vec<(String, RuleStatus)>)>,
}
