//! Captured requests. Each second the coordinator chooses among the agents' nominations, fetches those requests' stages
//! from every node that sees ids, and joins them into traces. Each coordinator does so for itself, and keeps the
//! traces in memory only.

mod assemble;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use ubdiag_protocol::capture::{BUDGET, Fetch, Nominations, Nominee, choose};
use ubdiag_protocol::clock::SECOND_NS;
use ubdiag_protocol::link;
use ubdiag_protocol::message::{NodeRequest, Response};

pub use self::assemble::{Answers, Captured, Origin, Origins, Stage, assemble};
use crate::query::Member;
use crate::query::peers::PeerNames;
use crate::serve::Coordinator;

const CAP_BYTES: usize = 192 << 20;
/// Two sets of this many ids are remembered after their traces have gone.
const EXPIRED_IDS: usize = 450_000;
/// Nominations come early in a second. By this moment, what was around the nominated stages has mostly ended too.
const FETCH_AT: Duration = Duration::from_millis(650);
const FETCH_TIMEOUT: Duration = Duration::from_millis(1500);
/// How long before a nominated stage the other stages of its request are looked for.
const LOOK_BACK_NS: u64 = 2 * SECOND_NS;
/// A node that sees ids says so each second.
const ASKED_FOR: Duration = Duration::from_secs(15);
/// For so long a node that has gone makes all traces partial, and then only those that name it as a peer.
const MISSED_FOR: Duration = Duration::from_secs(600);
/// What all nodes together may nominate in a second, which lets one node with most of the slow requests have its say.
const NOMINATIONS: usize = 20 * BUDGET;
const FEWEST_NOMINATIONS: usize = 10;

/// What one second's capture gave.
#[derive(Default)]
pub struct Round {
    pub second: u64,
    pub traces: Vec<Captured>,
    /// Slow or failed requests that were over the budget.
    pub missed: u64,
    pub overwritten: u64,
}

#[derive(Default)]
pub struct Captures {
    inbox: Mutex<Inbox>,
    store: Mutex<Store>,
}

#[derive(Default)]
struct Inbox {
    nominees: Vec<Nominee>,
    missed: u64,
    overwritten: u64,
    /// The nodes that see ids, and when each last said so.
    sources: HashMap<String, Instant>,
}

#[derive(Default)]
struct Store {
    rounds: VecDeque<Arc<Round>>,
    bytes: usize,
    expired: [HashSet<u64>; 2],
    /// Requests from before this second have expired, or ended before this coordinator started.
    held_since: u64,
}

impl Captures {
    /// How many requests one node may nominate in a second.
    pub fn share(&self) -> usize {
        (NOMINATIONS / self.inbox.lock().sources.len().max(1)).clamp(FEWEST_NOMINATIONS, BUDGET)
    }

    pub fn nominate(&self, node: &str, nominations: &Nominations) {
        let inbox = &mut *self.inbox.lock();
        inbox.sources.insert(node.to_owned(), Instant::now());
        inbox.nominees.extend(&nominations.nominees);
        inbox.missed = inbox.missed.saturating_add(nominations.passed_over);
        inbox.overwritten = inbox.overwritten.saturating_add(nominations.overwritten);
        if inbox.nominees.len() > 4 * NOMINATIONS {
            inbox.missed = inbox.missed.saturating_add(choose(&mut inbox.nominees, BUDGET));
        }
    }

    pub fn rounds(&self) -> Vec<Arc<Round>> {
        self.store.lock().rounds.iter().cloned().collect()
    }

    pub fn held_since(&self) -> u64 {
        self.store.lock().held_since
    }

    pub fn has_expired(&self, id: u64) -> bool {
        self.store.lock().expired.iter().any(|ids| ids.contains(&id))
    }

    pub fn keep(&self, round: Round) {
        self.store.lock().keep(round, CAP_BYTES);
    }
}

impl Store {
    fn keep(&mut self, round: Round, cap_bytes: usize) {
        let bytes_of = |round: &Round| size_of::<Round>() + round.traces.iter().map(Captured::bytes).sum::<usize>();
        self.bytes += bytes_of(&round);
        self.rounds.push_back(Arc::new(round));
        while let Some(oldest) = self.rounds.pop_front_if(|_| self.bytes > cap_bytes) {
            (self.bytes, self.held_since) = (self.bytes - bytes_of(&oldest), oldest.second);
            if self.expired[0].len() + oldest.traces.len() > EXPIRED_IDS {
                self.expired[1] = std::mem::take(&mut self.expired[0]);
            }
            self.expired[0].extend(oldest.traces.iter().map(|trace| trace.id));
        }
    }
}

pub(crate) async fn run(coordinator: Arc<Coordinator>) -> anyhow::Result<()> {
    let mut origins = Origins::default();
    coordinator.captures.store.lock().held_since = coordinator.clock.second();
    loop {
        sleep(coordinator.clock.until_next(FETCH_AT)).await;
        let (mut nominees, mut round, sources) = {
            let inbox = &mut *coordinator.captures.inbox.lock();
            inbox.sources.retain(|_, heard| heard.elapsed() < MISSED_FOR);
            let (missed, overwritten) = (std::mem::take(&mut inbox.missed), std::mem::take(&mut inbox.overwritten));
            let round = Round { second: coordinator.clock.second(), traces: Vec::new(), missed, overwritten };
            (std::mem::take(&mut inbox.nominees), round, inbox.sources.clone())
        };
        round.missed = round.missed.saturating_add(choose(&mut nominees, BUDGET));
        if !nominees.is_empty() {
            let members = coordinator.nodes.members(&coordinator.state.borrow());
            let is_asked = |member: &&Member| {
                sources
                    .get(&member.node.name)
                    .is_some_and(|heard| member.round_trip.is_none() || heard.elapsed() < ASKED_FOR)
            };
            let answers = fetch(&coordinator, &nominees, members.iter().filter(is_asked).collect()).await;
            let absent: HashSet<_> =
                members.iter().filter(|member| member.round_trip.is_none()).map(|member| &*member.node.name).collect();
            let peers = (!absent.is_empty()).then(|| PeerNames::new(&members));
            let absent_node = |peer: &str| peers.as_ref()?.node_of(peer).filter(|node| absent.contains(node));
            round.traces = tokio::task::block_in_place(|| assemble(&nominees, &answers, absent_node, &mut origins));
        }
        if !round.traces.is_empty() || round.missed > 0 || round.overwritten > 0 {
            coordinator.captures.keep(round);
        }
    }
}

fn earliest_wanted_ns(nominees: &[Nominee]) -> u64 {
    nominees.iter().map(|nominee| nominee.from_ns).min().unwrap_or(0).saturating_sub(LOOK_BACK_NS)
}

async fn fetch(coordinator: &Coordinator, nominees: &[Nominee], members: Vec<&Member>) -> Answers {
    let ids = Vec::from_iter(HashSet::<_>::from_iter(nominees.iter().map(|nominee| nominee.id)));
    let request = NodeRequest::Stages(Fetch { ids, since_ns: earliest_wanted_ns(nominees) });
    let ask =
        async |name: &str| match timeout(FETCH_TIMEOUT, link::call(&coordinator.nodes.connection(name)?, &request))
            .await
        {
            Ok(Ok(Ok(Response::Stages(fetched)))) => Some(fetched),
            _ => None,
        };
    let answers = join_all(members.iter().map(|member| ask(&member.node.name))).await;
    members.into_iter().map(|member| member.node.clone()).zip(answers).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn traces_that_the_cap_pushes_out_are_known_to_have_expired() {
        let (captures, trace) =
            (Captures::default(), |id| Captured { id, is_ordinary: false, stages: [].into(), partial: None });
        for id in 0..100 {
            captures.store.lock().keep(Round { traces: vec![trace(id)], ..Round::default() }, 2000);
        }
        let kept = Vec::from_iter(captures.rounds().iter().map(|round| round.traces[0].id));
        assert!(kept.len() < 50 && (0..101).all(|id| captures.has_expired(id) == (id < kept[0])));
    }
}
