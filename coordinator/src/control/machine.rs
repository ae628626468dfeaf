//! Raft's state machine. It lives in memory, and is rebuilt at start from the last snapshot and the log.

use std::io;
use std::ops::Bound;

use futures_util::{Stream, TryStreamExt};
use openraft::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use openraft::storage::{EntryResponder, RaftStateMachine, Snapshot, SnapshotMeta};
use openraft::{EntryPayload, RaftSnapshotBuilder, StoredMembership};
use tokio::sync::watch;

use super::log::Log;
use super::{State, Types};

#[derive(Clone)]
pub struct Machine {
    log: Log,
    position: SnapshotMetaOf<Types>,
    state: State,
    /// The newest state that is known to be committed, which the rest of the coordinator goes by.
    published: watch::Sender<State>,
}

impl Machine {
    pub fn open(log: Log, published: watch::Sender<State>) -> io::Result<Self> {
        let nothing =
            || (SnapshotMeta { last_log_id: None, last_membership: StoredMembership::default() }, State::default());
        let (position, state) = log.snapshot()?.unwrap_or_else(nothing);
        publish(&published, &state);
        Ok(Self { log, position, state, published })
    }

    #[cfg(test)]
    pub fn state(&self) -> &State {
        &self.state
    }

    /// The state after all that the log knows to be committed, without running Raft.
    pub fn replay(mut self) -> io::Result<State> {
        let index = |id: Option<LogIdOf<Types>>| id.map_or(0, |id| id.index());
        let (applied, committed) = (index(self.position.last_log_id), index(self.log.committed()?));
        for entry in self.log.entries((Bound::Excluded(applied), Bound::Included(committed.max(applied))))? {
            if let EntryPayload::Normal(command) = entry.payload {
                let _ = self.state.apply(command);
            }
        }
        Ok(self.state)
    }
}

/// Takes `state` if it is newer than what is published.
pub fn publish(published: &watch::Sender<State>, state: &State) {
    published.send_if_modified(|known| (state.revision > known.revision).then(|| *known = state.clone()).is_some());
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = State;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        Ok((self.position.last_log_id, self.position.last_membership.clone()))
    }

    async fn apply<S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send>(
        &mut self,
        mut entries: S,
    ) -> io::Result<()> {
        while let Some((entry, responder)) = entries.try_next().await? {
            self.position.last_log_id = Some(entry.log_id);
            let outcome = match entry.payload {
                EntryPayload::Blank => Ok(()),
                EntryPayload::Membership(membership) => {
                    self.position.last_membership = StoredMembership::new(Some(entry.log_id), membership);
                    Ok(())
                }
                EntryPayload::Normal(command) => {
                    // Applied to both, which spares a copy of the whole state for each of thousands of enrolments.
                    // The published one may be ahead, if a peer has told of it.
                    self.published.send_if_modified(|known| {
                        known.revision == self.state.revision && known.apply(command.clone()).is_ok()
                    });
                    self.state.apply(command)
                }
            };
            responder.into_iter().for_each(|responder| responder.send(outcome.clone()));
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMetaOf<Types>, state: State) -> io::Result<()> {
        self.log.save_snapshot(meta, &state).await?;
        publish(&self.published, &state);
        (self.position, self.state) = (meta.clone(), state);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, State>>> {
        Ok(self.log.snapshot()?.map(|(meta, snapshot)| Snapshot { meta, snapshot }))
    }
}

impl RaftSnapshotBuilder<Types> for Machine {
    type SnapshotData = State;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, State>> {
        self.log.save_snapshot(&self.position, &self.state).await?;
        Ok(Snapshot { meta: self.position.clone(), snapshot: self.state.clone() })
    }
}
