//! Serving connections: who is calling, and what they may have. Whatever a client does wrong ends its connection only.

mod agent;
mod observe;
mod operator;
mod paths;
mod peer;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use serde_bytes::ByteBuf;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, timeout};
use ubdiag_protocol::batch::Receipts;
use ubdiag_protocol::clock::ClusterClock;
use ubdiag_protocol::codec::Limit;
use ubdiag_protocol::link::{self, Connection, Endpoint, FrameReader, LinkError, Refusal, SendStream};
use ubdiag_protocol::message::{Hello, Request, Welcome};
use ubdiag_protocol::trust::{Leaf, Role, Secret};

use crate::capture::Captures;
use crate::control::{Caller, ChangeError, Command, Control, State};
use crate::history::History;
use crate::identity::Identity;
use crate::nodes::Nodes;
use crate::peers::Peers;

/// Connections that have not said who they are yet.
const STRANGERS: usize = 2048;
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// A client that does not take its answer loses it.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
const QUERIES_AT_ONCE: usize = 4;
/// How long a restarted coordinator may take to get its agents and their backlogs back.
const CATCHING_UP: Duration = Duration::from_secs(10);
/// More than a client's head start for its first choice, so that a coordinator in better shape answers first.
const RELUCTANCE: Duration = Duration::from_millis(400);

/// Sealing is this far behind only if the disk or the CPU is failing it.
const STALLED_SECONDS: u64 = 4;

/// All that a running coordinator has.
pub struct Coordinator {
    pub identity: Arc<Identity>,
    pub clock: Arc<ClusterClock>,
    pub state: watch::Sender<State>,
    pub control: Control,
    pub peers: Arc<Peers>,
    pub nodes: Nodes,
    pub captures: Captures,
    pub vitals: crate::vitals::Store,
    /// Unset while history is being copied from a peer. The time is when it was set.
    pub history: OnceLock<(Arc<History>, Instant)>,
    /// When a leader was last heard from.
    pub led_at: Mutex<Option<Instant>>,
    callers: Mutex<HashMap<usize, (Caller, Connection)>>,
    queries: Arc<Semaphore>,
}

/// Why a connection is to be closed.
struct Closing(Refusal, String);

impl From<LinkError> for Closing {
    fn from(error: LinkError) -> Self {
        let is_violation = matches!(error, LinkError::Codec(_) | LinkError::Truncated);
        Self(if is_violation { Refusal::Protocol } else { Refusal::Unavailable }, error.to_string())
    }
}

impl From<(Refusal, String)> for Closing {
    fn from((refusal, message): (Refusal, String)) -> Self {
        Self(refusal, message)
    }
}

impl From<anyhow::Error> for Closing {
    fn from(error: anyhow::Error) -> Self {
        Self(Refusal::Unavailable, format!("{error:#}"))
    }
}

/// A connection's first stream.
struct Greeting {
    outgoing: SendStream,
    incoming: FrameReader,
}

impl Coordinator {
    pub fn new(
        identity: Arc<Identity>,
        clock: Arc<ClusterClock>,
        state: watch::Sender<State>,
        control: Control,
        peers: Arc<Peers>,
    ) -> Self {
        let (nodes, history, queries) = (Nodes::default(), OnceLock::new(), Semaphore::new(QUERIES_AT_ONCE).into());
        Self {
            identity,
            clock,
            state,
            control,
            peers,
            nodes,
            captures: Captures::default(),
            vitals: Default::default(),
            history,
            led_at: Mutex::default(),
            callers: Mutex::default(),
            queries,
        }
    }

    pub async fn accept(self: Arc<Self>, endpoint: Endpoint) {
        let strangers = Arc::new(Semaphore::new(STRANGERS));
        while let Some(incoming) = endpoint.accept().await {
            let Ok(stranger) = strangers.clone().try_acquire_owned() else {
                incoming.refuse();
                continue;
            };
            let coordinator = self.clone();
            tokio::spawn(async move {
                let Ok(Ok(connection)) = timeout(GREETING_TIMEOUT, incoming).await else { return };
                if let Err(Closing(refusal, message)) = coordinator.serve(&connection, stranger).await {
                    if refusal != Refusal::Unavailable {
                        tracing::warn!("refused {}: {message}", connection.remote_address());
                    }
                    refusal.close(&connection, &message);
                }
                coordinator.callers.lock().remove(&connection.stable_id());
            });
        }
    }

    /// Closes the connections of those who have been revoked or removed since they connected.
    pub fn turn_out_the_unwelcome(&self) {
        let state = self.state.borrow();
        for (caller, connection) in self.callers.lock().values() {
            if let Err((refusal, message)) = state.confirm(caller) {
                refusal.close(connection, &message);
            }
        }
        self.nodes.forget_removed(&state);
    }

    async fn serve(self: &Arc<Self>, connection: &Connection, stranger: impl Send) -> Result<(), Closing> {
        let greet = async {
            let (outgoing, incoming) = connection.accept_bi().await?;
            let mut greeting = Greeting { outgoing, incoming: FrameReader::new(incoming) };
            Ok::<_, LinkError>((greeting.incoming.next(Limit::Request).await?, greeting))
        };
        let (hello, mut greeting) = timeout(GREETING_TIMEOUT, greet).await.map_err(|_| LinkError::TimedOut)??;
        let leaf = link::peer_leaf(connection)
            .ok_or(Closing(Refusal::Denied, "the certificate is not one of ubdiag's".into()))?;
        if self.state.borrow().revision == 0 {
            return Err(Closing(Refusal::Unavailable, "the coordinator is starting".into()));
        }
        if let Hello::Enrol { secret, role, name } = hello {
            let certificate = self.enrol(connection, &leaf, &secret, role, &name).await?;
            link::send(&mut greeting.outgoing, &self.welcome(Some(certificate), Receipts::default())).await?;
            let _ = timeout(GREETING_TIMEOUT, connection.closed()).await;
            return Ok(());
        }
        // Raft may not have brought this coordinator the news of an enrolment yet.
        if let Some((_, name)) = &leaf.identity {
            let _ = timeout(
                Duration::from_secs(1),
                self.state.subscribe().wait_for(|state| state.identities.contains_key(name)),
            )
            .await;
        }
        let caller = {
            // Entered under the state's lock, so that no revocation falls between the two.
            let state = self.state.borrow();
            let caller = state.recognise(&leaf)?;
            self.callers.lock().insert(connection.stable_id(), (caller.clone(), connection.clone()));
            caller
        };
        drop(stranger);
        let requests = self.serve_requests(connection, &caller);
        if let Hello::Agent { name, labels, version, aliases } = hello {
            tokio::select! {
                streamed = self.serve_agent(connection, &caller, greeting, crate::history::NodeInfo { name, labels }, version, aliases) => streamed,
                served = requests => served,
            }
        } else {
            if matches!(caller.role, Role::Viewer | Role::Admin) {
                self.defer_to_peers().await?;
            }
            link::send(&mut greeting.outgoing, &self.welcome(self.renewal(&caller)?, Receipts::default())).await?;
            requests.await
        }
    }

    async fn enrol(
        &self,
        connection: &Connection,
        leaf: &Leaf,
        secret: &Secret,
        role: Role,
        name: &str,
    ) -> Result<ByteBuf, Closing> {
        role.check_name(name).map_err(|message| Closing(Refusal::Denied, message))?;
        if !self.state.borrow().is_enrolled(role, name, &leaf.key) {
            let command = Command::Enrol {
                secret: Some(secret.digest()),
                role,
                name: name.to_owned(),
                key: leaf.key,
                now: self.clock.second(),
            };
            self.control.command(&connection.remote_address().to_string(), command).await.map_err(|error| {
                Closing(
                    if matches!(error, ChangeError::Refused(_)) { Refusal::Denied } else { Refusal::Unavailable },
                    error.to_string(),
                )
            })?;
        }
        Ok(self.identity.authority.issue(&leaf.key, role, name, self.clock.second())?.into())
    }

    async fn defer_to_peers(&self) -> Result<(), Closing> {
        let ((history, since), now) = (self.history()?, self.clock.second());
        let is_catching_up =
            since.elapsed() < CATCHING_UP && !self.nodes.silent_since(&self.state.borrow(), 0).is_empty();
        let is_stalled = history.view().sealed_until + STALLED_SECONDS < now;
        if (is_catching_up || is_stalled || self.is_cut_off()) && !self.peers.addresses().is_empty() {
            tokio::time::sleep(RELUCTANCE).await;
        }
        Ok(())
    }

    pub fn is_cut_off(&self) -> bool {
        self.led_at.lock().is_none_or(|led_at| led_at.elapsed() > Duration::from_secs(3))
    }

    fn history(&self) -> Result<&(Arc<History>, Instant), Closing> {
        self.history.get().ok_or(Closing(Refusal::Unavailable, "the coordinator is loading its history".into()))
    }

    /// Needs no quorum: the binding of name to key is all that it rests on.
    fn renewal(&self, caller: &Caller) -> anyhow::Result<Option<ByteBuf>> {
        let (state, now) = (self.state.borrow(), self.clock.second());
        if !state.wants_renewal(caller, now) || !state.trusts(self.identity.authority.certificate()) {
            return Ok(None);
        }
        Ok(Some(self.identity.authority.issue(&caller.leaf.key, caller.role, &caller.name, now)?.into()))
    }

    fn welcome(&self, certificate: Option<ByteBuf>, held: Receipts) -> Welcome {
        let (members, spread_ms) = (self.state.borrow().members(), self.nodes.spread_ms());
        Welcome { members, certificate, held, spread_ms, time: self.clock.read() }
    }

    async fn serve_requests(self: &Arc<Self>, connection: &Connection, caller: &Caller) -> Result<(), Closing> {
        let (limit, copy) =
            (if caller.role == Role::Coordinator { Limit::Report } else { Limit::Request }, peer::Copy::default());
        loop {
            let (outgoing, incoming) = connection.accept_bi().await.map_err(LinkError::from)?;
            self.state.borrow().confirm(caller)?;
            let (coordinator, connection, caller, copy) =
                (self.clone(), connection.clone(), caller.clone(), copy.clone());
            tokio::spawn(async move {
                let answer = match FrameReader::new(incoming).next::<Request>(limit).await {
                    // Raft drops calls that take too long, and a dropped stream ends wherever it was.
                    Err(LinkError::Truncated) if caller.role == Role::Coordinator => return,
                    Err(error @ (LinkError::Codec(_) | LinkError::Truncated)) => {
                        return Refusal::Protocol.close(&connection, &error.to_string());
                    }
                    Err(_) => return,
                    Ok(request) if !request.is_allowed_for(caller.role) => {
                        tracing::info!(target: "audit", "{}: a request beyond the role {}: refused", caller.name, caller.role);
                        Err(format!(
                            "permission denied: {} has the role {}, which may not make this request",
                            caller.name, caller.role
                        ))
                    }
                    Ok(Request::Peer(bytes)) => coordinator.answer_peer(&bytes, &copy).await,
                    // A report that nobody waits for any more gives up its place in the queue.
                    Ok(request) if request.is_cancellable() => tokio::select! {
                        answer = coordinator.answer(request, &caller, &connection) => answer,
                        _ = connection.closed() => return,
                    },
                    Ok(request) => coordinator.answer(request, &caller, &connection).await,
                };
                let _ = timeout(ANSWER_TIMEOUT, link::send_last(outgoing, &answer)).await;
            });
        }
    }
}
