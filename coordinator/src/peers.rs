//! This coordinator's connections to the others, and what they ask of each other.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use ubdiag_protocol::clock::{ClusterClock, Reading};
use ubdiag_protocol::codec;
use ubdiag_protocol::link::{self, Connection, LinkError, Session};
use ubdiag_protocol::message::{Hello, Request, Response};
use ubdiag_protocol::report::CoordinatorHealth;
use ubdiag_protocol::trust::Credentials;

use crate::control::{Change, Rpc, State};
use crate::history::FileId;
use crate::identity::Identity;

/// Each is answered with the type that its comment names.
#[derive(Serialize, Deserialize)]
pub enum PeerRequest {
    /// The RPC's own response.
    Raft { to: u64, rpc: Box<Rpc> },
    /// `Result<u64, ChangeError>`.
    Change(Change),
    /// [`Pulse`].
    Pulse,
    /// [`State`].
    State,
    /// [`CoordinatorHealth`].
    Health,
    /// `Vec<(FileId, u64)>`: the files of history and their lengths. They stay readable while the connection lasts.
    BeginCopy,
    /// `ByteBuf`.
    ReadCopy { file: FileId, offset: u64, length: u32 },
    /// `()`.
    EndCopy,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Pulse {
    pub time: Reading,
    pub revision: u64,
    pub is_leader: bool,
}

pub struct Peers {
    identity: Arc<Identity>,
    state: watch::Receiver<State>,
    clock: Arc<ClusterClock>,
    links: Mutex<HashMap<String, watch::Receiver<Link>>>,
}

enum Link {
    Dialling,
    Up(Box<Session>),
    Failed(Arc<LinkError>),
}

#[derive(Debug, thiserror::Error)]
pub enum PeerError {
    #[error(transparent)]
    Link(#[from] Arc<LinkError>),
    #[error("{0}")]
    Answer(String),
}

impl Peers {
    pub fn new(identity: Arc<Identity>, state: watch::Receiver<State>, clock: Arc<ClusterClock>) -> Self {
        Self { identity, state, clock, links: Mutex::default() }
    }

    /// All coordinators but this one.
    pub fn addresses(&self) -> Vec<String> {
        let mut credentials = self.identity.credentials.clone();
        credentials.update(&self.state.borrow().members(), None);
        let mut addresses = credentials.members.addresses;
        addresses.retain(|address| address != self.identity.address());
        addresses
    }

    pub async fn pulse(&self, address: &str) -> Result<Pulse, PeerError> {
        self.call(address, &PeerRequest::Pulse).await
    }

    pub async fn health(&self, address: &str) -> Result<CoordinatorHealth, PeerError> {
        self.call(address, &PeerRequest::Health).await
    }

    pub async fn call<T: DeserializeOwned>(&self, address: &str, request: &PeerRequest) -> Result<T, PeerError> {
        let request = Request::Peer(codec::encode(request).into());
        match link::call(&self.connection(address).await?, &request).await.map_err(Arc::new)? {
            Ok(Response::Peer(bytes)) => Ok(codec::decode(&bytes).map_err(|error| Arc::new(error.into()))?),
            Ok(_) => Err(PeerError::Answer("unexpected answer".into())),
            Err(message) => Err(PeerError::Answer(message)),
        }
    }

    /// Dialling is a task of its own: callers give up sooner than a handshake may take.
    async fn connection(&self, address: &str) -> Result<Connection, Arc<LinkError>> {
        let mut link = {
            let mut links = self.links.lock();
            links.retain(|_, link| match &*link.borrow() {
                Link::Dialling => true,
                Link::Up(session) => session.connection.close_reason().is_none(),
                Link::Failed(_) => false,
            });
            links.entry(address.to_owned()).or_insert_with(|| self.dial(address.to_owned())).clone()
        };
        match link.wait_for(|link| !matches!(link, Link::Dialling)).await.as_deref() {
            Ok(Link::Up(session)) => Ok(session.connection.clone()),
            Ok(Link::Failed(error)) => Err(error.clone()),
            _ => Err(Arc::new(LinkError::Ended)),
        }
    }

    fn dial(&self, address: String) -> watch::Receiver<Link> {
        let (credentials, (outcome, link)) = (self.credentials(), watch::channel(Link::Dialling));
        tokio::spawn(async move {
            let dialled = link::dial(&address, &credentials, &Hello::Client).await;
            outcome.send_replace(
                dialled.map_or_else(|error| Link::Failed(Arc::new(error)), |session| Link::Up(Box::new(session))),
            );
        });
        link
    }

    /// Until the cluster trusts its own CA, a new coordinator goes by the certificate of its enrolment.
    fn credentials(&self) -> Credentials {
        let (state, mut credentials) = (self.state.borrow(), self.identity.credentials.clone());
        let is_trusted = state.trusts(self.identity.authority.certificate());
        let own = self.identity.fresh_certificate(self.clock.second()).ok().filter(|_| is_trusted);
        credentials.update(&state.members(), own.as_deref());
        credentials
    }
}
