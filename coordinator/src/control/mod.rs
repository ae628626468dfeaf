//! Control state, replicated by Raft: who is enrolled, which CAs are trusted, tokens and marks.
//!
//! Reads are local and need no quorum. Only changes do.

mod log;
mod machine;
mod network;
mod state;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use openraft::alias::{SnapshotMetaOf, VoteOf};
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{Fatal, RaftError};
use openraft::raft::{AppendEntriesRequest, StreamAppendError, VoteRequest};
use openraft::storage::Snapshot;
use openraft::{BasicNode, ChangeMembers, Config, Instant as _, Raft, ReadPolicy, SnapshotPolicy};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use ubdiag_protocol::codec;

use self::log::Log;
use self::machine::Machine;
pub use self::machine::publish;
pub use self::state::{Caller, Command, Identity, Outcome, State};
use crate::peers::{PeerRequest, Peers};

openraft::declare_raft_types!(pub Types: D = Command, R = Outcome);

/// Long enough for an election.
const FIND_LEADER: Duration = Duration::from_millis(2500);
const CONFIRM_LEADER: Duration = Duration::from_millis(700);
const COMMIT: Duration = Duration::from_secs(5);
/// A new member has to fetch the log first.
const CHANGE_MEMBERS: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
pub enum Rpc {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    Snapshot(VoteOf<Types>, SnapshotMetaOf<Types>, State),
}

/// What only the leader can do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Change {
    Command(Command),
    /// First as a learner, and when that has caught up, as a voter.
    AddCoordinator {
        id: u64,
        address: String,
    },
    RemoveCoordinator {
        address: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum ChangeError {
    /// Nothing has been changed.
    #[error("no quorum: {0}")]
    NoQuorum(String),
    #[error("no quorum: it was lost during the change, which may yet take effect")]
    Uncertain,
    #[error("{0}")]
    Refused(String),
}

pub struct Control {
    raft: Raft<Types, Machine>,
    pub id: u64,
    peers: Arc<Peers>,
    state: watch::Sender<State>,
}

/// The committed state in the database at `path`, for a coordinator that begins anew from it.
pub fn salvage(path: &Path) -> Result<State> {
    Ok(Machine::open(Log::open(path)?, watch::Sender::default())?.replay()?)
}

impl Control {
    pub async fn open(path: &Path, id: u64, peers: Arc<Peers>, state: watch::Sender<State>) -> Result<Self> {
        let config = Config {
            heartbeat_interval: 200,
            election_timeout_min: 500,
            election_timeout_max: 900,
            install_snapshot_timeout: 30_000,
            enable_pre_vote: Some(true),
            snapshot_policy: SnapshotPolicy::LogsSinceLast(1000),
            max_in_snapshot_log_to_keep: 200,
            ..Config::default()
        };
        let log = Log::open(path)?;
        let machine = Machine::open(log.clone(), state.clone())?;
        let raft = Raft::new(id, Arc::new(config.validate()?), network::Network(peers.clone()), log, machine).await?;
        Ok(Self { raft, id, peers, state })
    }

    /// Makes this coordinator the only voter of a new Raft group that begins with `state`. It can be repeated.
    pub async fn found(&self, address: &str, state: State) -> Result<()> {
        if !self.raft.is_initialized().await? {
            self.raft.initialize(BTreeMap::from([(self.id, BasicNode::new(address))])).await?;
        }
        match self.change("this coordinator", Change::Command(Command::Found(Box::new(state)))).await {
            // An earlier try was in the log.
            Err(ChangeError::Refused(_)) => Ok(()),
            founded => founded.context("cannot create the cluster"),
        }
    }

    pub async fn shut_down(&self) {
        let _ = self.raft.shutdown().await;
    }

    pub async fn command(&self, asked_by: &str, command: Command) -> Result<(), ChangeError> {
        self.change(asked_by, Change::Command(command)).await
    }

    /// Has the leader make the change, wherever that is, and writes the audit line.
    pub async fn change(&self, asked_by: &str, change: Change) -> Result<(), ChangeError> {
        let (deadline, mut was_sent) = (Instant::now() + FIND_LEADER, false);
        let outcome = loop {
            match self.try_change(&change, deadline, &mut was_sent).await {
                Err(ChangeError::NoQuorum(_)) if Instant::now() < deadline => sleep(Duration::from_millis(50)).await,
                Err(ChangeError::NoQuorum(_)) if was_sent => break Err(ChangeError::Uncertain),
                outcome => break outcome,
            }
        };
        let what = match &change {
            Change::Command(command) => command.to_string(),
            Change::AddCoordinator { address, .. } => format!("make {address:?} a voter"),
            Change::RemoveCoordinator { address } => format!("take {address:?} out of the voters"),
        };
        match &outcome {
            Ok(_) => tracing::info!(target: "audit", "{asked_by}: {what}"),
            Err(error) => tracing::info!(target: "audit", "{asked_by}: {what}: failed: {error}"),
        }
        // So that whoever asked finds the change here too.
        let revision = outcome?;
        let _ =
            timeout(Duration::from_secs(1), self.state.subscribe().wait_for(|state| state.revision >= revision)).await;
        Ok(())
    }

    async fn try_change(&self, change: &Change, deadline: Instant, was_sent: &mut bool) -> Result<u64, ChangeError> {
        if self.is_leader() {
            return self.lead(change.clone()).await;
        }
        let leader = tokio::time::timeout_at(deadline, self.find_leader())
            .await
            .ok()
            .flatten()
            .ok_or_else(|| self.no_quorum())?;
        let forwarded = timeout(CHANGE_MEMBERS, self.peers.call(&leader, &PeerRequest::Change(change.clone()))).await;
        // One whose answer was lost is tried again while there is time, unless it would be refused for having worked.
        let is_repeatable = !matches!(change, Change::Command(Command::Remove { .. } | Command::RemoveRule { .. }));
        match forwarded {
            Ok(Ok(outcome)) => outcome,
            _ if is_repeatable && Instant::now() < deadline => {
                *was_sent = true;
                Err(self.no_quorum())
            }
            _ => Err(ChangeError::Uncertain),
        }
    }

    /// Asks all at once, so that a leader that has died costs no timeout.
    async fn find_leader(&self) -> Option<String> {
        let ask = |address: String| async move {
            let pulse = timeout(CONFIRM_LEADER, self.peers.pulse(&address)).await.ok()?.ok()?;
            pulse.is_leader.then_some(address)
        };
        let answers: FuturesUnordered<_> = self.peers.addresses().into_iter().map(ask).collect();
        std::pin::pin!(answers.filter_map(std::future::ready)).next().await
    }

    /// Makes the change if this is the leader, and returns the revision after it.
    pub async fn lead(&self, change: Change) -> Result<u64, ChangeError> {
        // Without this, a leader that is cut off would log the change, and it might take effect long after its failure.
        let confirmed = timeout(CONFIRM_LEADER, self.raft.ensure_linearizable(ReadPolicy::ReadIndex)).await;
        confirmed.ok().and_then(Result::ok).ok_or_else(|| self.no_quorum())?;
        let refused = |error: &dyn std::error::Error| ChangeError::Refused(error.to_string());
        let members = self.raft.metrics().borrow_watched().membership_config.membership().clone();
        let (patience, edit) = match change {
            Change::Command(command) => {
                self.state.borrow().check(&command).map_err(ChangeError::Refused)?;
                return match timeout(COMMIT, self.raft.client_write(command)).await {
                    Ok(Ok(written)) => {
                        written.data.map(|()| self.state.borrow().revision).map_err(ChangeError::Refused)
                    }
                    Ok(Err(RaftError::Fatal(error))) => Err(ChangeError::NoQuorum(describe_failure(&error))),
                    _ => Err(ChangeError::Uncertain),
                };
            }
            Change::AddCoordinator { id, address } => {
                let learner = timeout(CHANGE_MEMBERS, self.raft.add_learner(id, BasicNode::new(&address), false)).await;
                let added = learner.map_err(|_| ChangeError::Uncertain)?.map_err(|error| refused(&error))?.log_id;
                // A voter that cannot be reached would cost the cluster its quorum.
                let has_caught_up = |metrics: &openraft::RaftMetrics<Types>| {
                    metrics
                        .replication
                        .as_ref()
                        .and_then(|matched| *matched.get(&id)?)
                        .is_some_and(|matched| matched >= added)
                };
                let unreachable =
                    format!("the leader cannot reach {address}; is --advertise right, and its UDP port open?");
                self.raft
                    .wait(Some(CHANGE_MEMBERS / 2))
                    .metrics(has_caught_up, "learner")
                    .await
                    .map_err(|_| ChangeError::Refused(unreachable))?;
                (CHANGE_MEMBERS, ChangeMembers::AddVoterIds([id].into()))
            }
            Change::RemoveCoordinator { address } => {
                let ids = members.nodes().filter(|(_, node)| node.addr == address).map(|(&id, _)| id).collect();
                self.check_quorum_without(&address).await?;
                let is_voter =
                    members.voter_ids().any(|id| members.get_node(&id).is_some_and(|node| node.addr == address));
                (COMMIT, if is_voter { ChangeMembers::RemoveVoters(ids) } else { ChangeMembers::RemoveNodes(ids) })
            }
        };
        let changed =
            timeout(patience, self.raft.change_membership(edit, false)).await.map_err(|_| ChangeError::Uncertain)?;
        changed.map(|_| self.state.borrow().revision).map_err(|error| refused(&error))
    }

    /// Once begun, a change of voters needs a majority of those that remain, and blocks all else until it has one.
    async fn check_quorum_without(&self, leaving: &str) -> Result<(), ChangeError> {
        let (remaining, peers) =
            (Vec::from_iter(self.voters().into_iter().filter(|voter| voter != leaving)), self.peers.addresses());
        let is_silent = async |voter: &String| {
            peers.contains(voter) && !matches!(timeout(CONFIRM_LEADER, self.peers.pulse(voter)).await, Ok(Ok(_)))
        };
        let silent = join_all(remaining.iter().map(is_silent)).await;
        let silent = Vec::from_iter(
            remaining.iter().zip(silent).filter(|(_, is_silent)| *is_silent).map(|(voter, _)| voter.as_str()),
        );
        if silent.len() * 2 < remaining.len() {
            return Ok(());
        }
        Err(ChangeError::Refused(format!(
            "without {leaving} too few coordinators would be running; first start or remove {}",
            silent.join(" and ")
        )))
    }

    /// Answers a peer's Raft. `to` is whom it meant: a rebuilt coordinator must not vote as the one that it replaces.
    pub async fn serve(&self, to: u64, rpc: Rpc) -> Result<ByteBuf, String> {
        fn encode(result: Result<impl Serialize, impl ToString>) -> Result<ByteBuf, String> {
            result.map(|response| codec::encode(&response).into()).map_err(|error| error.to_string())
        }
        match rpc {
            _ if to != self.id => Err("another coordinator has this address now".into()),
            Rpc::Append(request) => {
                encode(self.raft.append_entries(request).await.map(|result| result.map_err(StreamAppendError::from)))
            }
            Rpc::Vote(request) => encode(self.raft.vote(request).await),
            Rpc::PreVote(request) => encode(self.raft.pre_vote(request).await),
            Rpc::Snapshot(vote, meta, snapshot) => {
                encode(self.raft.install_full_snapshot(vote, Snapshot { meta, snapshot }).await)
            }
        }
    }

    /// True only while a quorum has lately acknowledged it.
    pub fn is_leader(&self) -> bool {
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow_watched();
        let is_alone = metrics.membership_config.voter_ids().eq([self.id]);
        let is_acknowledged =
            metrics.last_quorum_acked.is_some_and(|acked| acked.into_inner().elapsed() < Duration::from_millis(1500));
        metrics.running_state.is_ok() && metrics.state.is_leader() && (is_alone || is_acknowledged)
    }

    pub fn voters(&self) -> Vec<String> {
        let members = self.raft.metrics().borrow_watched().membership_config.membership().clone();
        members.voter_ids().filter_map(|id| Some(members.get_node(&id)?.addr.clone())).collect()
    }

    /// False too while a change of voters is half done. Asking for that change again finishes it.
    pub fn is_settled_voter(&self) -> bool {
        matches!(&self.raft.metrics().borrow_watched().membership_config.membership().get_joint_config()[..], [voters] if voters.contains(&self.id))
    }

    /// Raft stops for good when its database fails, as on a full disk.
    pub fn failure(&self) -> Option<String> {
        self.raft.metrics().borrow_watched().running_state.as_ref().err().map(describe_failure)
    }

    fn no_quorum(&self) -> ChangeError {
        let count = self.voters().len().max(1);
        let too_few =
            || format!("changes need {} of the {count} coordinators; see 'ubdiag cluster status'", count / 2 + 1);
        ChangeError::NoQuorum(self.failure().unwrap_or_else(too_few))
    }
}

fn describe_failure(error: &Fatal<Types>) -> String {
    format!("control state cannot change here until the cause is mended and the coordinator restarted: {error}")
}

#[cfg(test)]
mod tests;
