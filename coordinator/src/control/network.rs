//! Raft's RPCs, over the link that coordinators have anyway.

use std::sync::Arc;

use openraft::alias::{SnapshotOf, VoteOf};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, StreamAppendError, VoteRequest, VoteResponse,
};
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2};
use serde::de::DeserializeOwned;

use super::{State, Types};
use crate::peers::{PeerRequest, Peers};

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
    async fn call<T: DeserializeOwned>(&self, rpc: super::Rpc) -> Result<T, Unreachable<Types>> {
        let request = PeerRequest::Raft { to: self.id, rpc: Box::new(rpc) };
        self.peers.call(&self.address, &request).await.map_err(|error| Unreachable::new(&error))
    }
}

impl RaftNetworkV2<Types> for Client {
    type SnapshotData = State;

    async fn append_entries(
        &mut self,
        rpc: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        Ok(self.call::<Result<_, StreamAppendError<Types>>>(super::Rpc::Append(rpc)).await?.map_err(Into::into))
    }

    async fn vote(&mut self, rpc: VoteRequest<Types>, _: RPCOption) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(super::Rpc::Vote(rpc)).await?)
    }

    async fn pre_vote(
        &mut self,
        rpc: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(super::Rpc::PreVote(rpc)).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, State>,
        cancelled: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            response = self.call(super::Rpc::Snapshot(vote, snapshot.meta, snapshot.snapshot)) => Ok(response?),
            closed = cancelled => Err(closed.into()),
        }
    }
}
