//! Capture after the fact. Agents nominate requests that have turned out slow, and a coordinator then fetches their
//! stages from the buffers of all nodes.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use crate::report::Series;

/// The requests a second that a coordinator captures, in the whole cluster.
pub const BUDGET: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Reason {
    /// Chosen by a hash of its id, so that all hosts agree, and without regard to how long it took.
    Ordinary,
    Failed,
    Slow,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Nominee {
    pub id: u64,
    pub reason: Reason,
    /// Lower goes first. For a slow stage it is the share of its point's recent calls that were as slow.
    pub rank: f32,
    /// When the stage that was noticed began and ended, in cluster time.
    pub from_ns: u64,
    pub to_ns: u64,
}

/// A node sends these each second while it sees request ids.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Nominations {
    pub nominees: Vec<Nominee>,
    /// Slow or failed stages that did not fit the node's share.
    pub passed_over: u64,
    /// Stages that were overwritten before the agent came for them.
    pub overwritten: u64,
}

/// Keeps at most `budget` requests, and returns how many slow or failed ones that leaves out. Ordinary and failed
/// requests have a part of the budget each, and slow ones the rest.
pub fn choose(nominees: &mut Vec<Nominee>, budget: usize) -> u64 {
    // A request may be nominated for each of its stages, and an id may be in use again.
    nominees.sort_unstable_by_key(|nominee| (nominee.id, nominee.reason));
    nominees.dedup_by(|other, kept| {
        let is_same = (other.id, other.reason) == (kept.id, kept.reason);
        if is_same {
            (kept.from_ns, kept.to_ns) = (kept.from_ns.min(other.from_ns), kept.to_ns.max(other.to_ns));
            kept.rank = kept.rank.min(other.rank);
        }
        is_same
    });
    nominees.sort_unstable_by(|a, b| a.reason.cmp(&b.reason).then(a.rank.total_cmp(&b.rank)));
    let (mut chosen, mut left_out, mut taken) = (HashSet::new(), HashSet::new(), [0; 3]);
    nominees.retain(|nominee| {
        let (taken, part) =
            (&mut taken[nominee.reason as usize], [budget / 10, budget / 5, budget][nominee.reason as usize].max(1));
        let is_kept = chosen.contains(&nominee.id) || *taken < part && chosen.len() < budget;
        if is_kept {
            *taken += usize::from(chosen.insert(nominee.id));
        } else if nominee.reason != Reason::Ordinary {
            left_out.insert(nominee.id);
        }
        is_kept
    });
    left_out.difference(&chosen).count() as u64
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fetch {
    pub ids: Vec<u64>,
    /// Stages that ended before this are not wanted.
    pub since_ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Good,
    Bad,
    Abandoned,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FetchedStage {
    pub id: u64,
    /// A place in [`Fetched::sources`].
    pub source: u32,
    pub start_ns: u64,
    pub duration_ns: u64,
    pub outcome: Outcome,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fetched {
    /// Each a point and a pid.
    pub sources: Vec<(Series, u32)>,
    pub stages: Vec<FetchedStage>,
    /// Stretches of cluster time of which stages may be missing.
    pub blind_ns: Vec<(u64, u64)>,
    pub clock_bound_ns: u64,
}

impl Fetched {
    /// An answer has at most this many stages. The time of those beyond is marked as blind.
    pub const MOST_STAGES: usize = 100_000;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_failures_leaves_room_for_the_slowest_and_the_rest_is_counted() {
        let nominee = |id, reason| Nominee { id, reason, rank: id as f32, from_ns: 0, to_ns: 0 };
        let mut nominees = Vec::from_iter(
            [(0, Reason::Slow), (100, Reason::Failed), (200, Reason::Ordinary)]
                .into_iter()
                .flat_map(|(first, reason)| (first..first + 50).flat_map(move |id| [nominee(id, reason); 80])),
        );
        assert_eq!(choose(&mut nominees, 10), 91);
        assert_eq!(Vec::from_iter(nominees.iter().map(|nominee| nominee.id)), [200, 100, 101, 0, 1, 2, 3, 4, 5, 6]);
    }
}
