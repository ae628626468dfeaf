//! Raft's RPCs, over the link that coordinators have anyway.

use std::sync::Arc;
use std::time::Duration;

use openraft::alias::{SnapshotOf, VoteOf};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, StreamAppendError, VoteRequest, VoteResponse,
};
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::{State, Types};
use crate::peers::{PeerRequest, Peers};

/// openraft leaves deadlines to its network. Those that it suggests are shorter than a slow disk's fsync.
const LEAST_PATIENCE: Duration = Duration::from_secs(5);

pub struct Network(pub Arc<Peers>);

pub struct Client {
    peers: Arc<Peers>,
    id: u64,
    address: String,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Client;

    async fn new_client(&mut self, id: u64, node: &BasicNode) -> Client {
        Client { peers: self.0.clone(), id, address: node.addr.clone() }
    }
}

impl Client {
    async fn call<T: DeserializeOwned>(&self, rpc: super::Rpc, option: RPCOption) -> Result<T, Unreachable<Types>> {
        let request = PeerRequest::Raft { to: self.id, rpc: Box::new(rpc) };
        let answered = timeout(option.soft_ttl().max(LEAST_PATIENCE), self.peers.call(&self.address, &request)).await;
        answered.map_err(|late| Unreachable::new(&late))?.map_err(|error| Unreachable::new(&error))
    }
}

impl RaftNetworkV2<Types> for Client {
    type SnapshotData = State;

    async fn append_entries(
        &mut self,
        rpc: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        Ok(self.call::<Result<_, StreamAppendError<Types>>>(super::Rpc::Append(rpc), option).await?.map_err(Into::into))
    }

    async fn vote(
        &mut self,
        rpc: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(super::Rpc::Vote(rpc), option).await?)
    }

    async fn pre_vote(
        &mut self,
        rpc: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(super::Rpc::PreVote(rpc), option).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, State>,
        cancelled: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            response = self.call(super::Rpc::Snapshot(vote, snapshot.meta, snapshot.snapshot), option) => Ok(response?),
            closed = cancelled => Err(closed.into()),
        }
    }
}
