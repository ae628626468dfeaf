//! Checks an agent's batches and resolves their names.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;
use ubdiag_protocol::batch::{Batch, NameSet, NamesId};
use ubdiag_protocol::report::Series;
use ubdiag_protocol::summary::packed;

use crate::history::{Accepted, Attendance, NodeInfo};

/// The distinct points that one node may report in an hour. Further ones are merged into the "(other)" row.
pub const SERIES_PER_NODE: usize = 8192;
/// Further names are kept by each node that has them.
const MOST_SHARED: usize = 200_000;
const HOUR: u64 = 3600;
/// A batch further ahead than this was sealed by a clock that had not been set yet.
const MOST_SECONDS_AHEAD: u64 = 2;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadBatch {
    #[error("a name set is too large, or there are too many")]
    Names,
    #[error("a batch refers to names that were not sent")]
    UnknownNames,
    #[error("a batch's sequence number is out of range")]
    Sequence,
    #[error("a batch holds a {0}")]
    Histogram(#[from] packed::Malformed),
}

/// The points that a node has reported this hour. It outlives the node's connections.
#[derive(Default)]
pub struct Quota {
    hour: u64,
    series: HashSet<Arc<Series>>,
}

/// The state of one connection's stream of batches.
pub struct Decoder {
    node: Arc<NodeInfo>,
    quota: Arc<Mutex<Quota>>,
    hour: u64,
    sets: HashMap<NamesId, KnownSet>,
}

struct KnownSet {
    names: Arc<NameSet>,
    /// Filled as points are first reported, so that idle ones use up no quota.
    series: Vec<Option<Arc<Series>>>,
}

impl Decoder {
    pub fn new(node: Arc<NodeInfo>, quota: Arc<Mutex<Quota>>) -> Self {
        Self { node, quota, hour: 0, sets: HashMap::new() }
    }

    pub fn learn(&mut self, names: Arc<NameSet>) -> Result<(), BadBatch> {
        let longest = names.points.iter().flatten().map(String::len).fold(names.program.len(), usize::max);
        if self.sets.len() >= NameSet::KNOWN
            || names.points.len() > NameSet::CAPACITY
            || longest > NameSet::LONGEST_NAME
        {
            return Err(BadBatch::Names);
        }
        let id = names.id();
        self.sets.insert(id, KnownSet { series: vec![None; names.points.len()], names: share_set(id, names) });
        Ok(())
    }

    pub fn forget_names(&mut self) {
        self.sets.clear();
    }

    pub fn decode(&mut self, batch: Batch, now: u64) -> Result<Accepted, BadBatch> {
        if std::mem::replace(&mut self.hour, now / HOUR) != now / HOUR {
            self.sets.values_mut().for_each(|set| set.series.fill(None));
        }
        let second = if batch.second > now + MOST_SECONDS_AHEAD { now } else { batch.second };
        let attendance = Attendance {
            until: second + 1,
            seconds: batch.seconds,
            late_seconds: if batch.parts.is_empty() { 0 } else { batch.seconds.saturating_sub(1) },
            partial_seconds: batch.is_partial.into(),
            lost_calls: batch.lost_calls,
        };
        let sequence = Some(batch.sequence).filter(|&sequence| sequence < u64::MAX).ok_or(BadBatch::Sequence)?;
        let mut accepted = Accepted::new(self.node.clone(), batch.incarnation, sequence, attendance);
        for part in &batch.parts {
            let KnownSet { names, series } = self.sets.get_mut(&part.names).ok_or(BadBatch::UnknownNames)?;
            accepted.reserve(&part.rows);
            for row in &part.rows {
                let known = series.get_mut(row.place()).ok_or(BadBatch::UnknownNames)?;
                let named = || names.series(row.place()).unwrap_or_default();
                accepted.push(
                    known.get_or_insert_with(|| self.quota.lock().admit(named(), self.hour)).clone(),
                    part.pid,
                    row,
                )?;
            }
        }
        Ok(accepted)
    }
}

impl Quota {
    fn admit(&mut self, series: Series, hour: u64) -> Arc<Series> {
        if std::mem::replace(&mut self.hour, hour) != hour {
            self.series.clear();
        }
        let has_room = self.series.len() < SERIES_PER_NODE || self.series.contains(&series);
        let series = share(if has_room { series } else { Series::other() }, hour);
        self.series.insert(series.clone());
        series
    }
}

/// Nodes with the same points share one copy of the names, which then stays in the cache and hashes by its address.
fn share(series: Series, hour: u64) -> Arc<Series> {
    static SHARED: LazyLock<Mutex<Quota>> = LazyLock::new(Mutex::default);
    let mut shared = SHARED.lock();
    if std::mem::replace(&mut shared.hour, hour) != hour {
        shared.series.clear();
    }
    shared.series.get(&series).cloned().unwrap_or_else(|| {
        let series = Arc::new(series);
        if shared.series.len() < MOST_SHARED {
            shared.series.insert(series.clone());
        }
        series
    })
}

/// So do they of each set, of which thousands of nodes with thousands of points would otherwise hold gigabytes.
fn share_set(id: NamesId, names: Arc<NameSet>) -> Arc<NameSet> {
    static SHARED: LazyLock<Mutex<HashMap<NamesId, Weak<NameSet>>>> = LazyLock::new(Mutex::default);
    let mut shared = SHARED.lock();
    if shared.len() >= MOST_SHARED {
        shared.clear();
    }
    shared.get(&id).and_then(Weak::upgrade).filter(|known| *known == names).unwrap_or_else(|| {
        shared.insert(id, Arc::downgrade(&names));
        names
    })
}
