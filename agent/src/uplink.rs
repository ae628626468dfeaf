//! The agent's connections, one to each coordinator. Each goes at its own pace, so a stalled one holds up no other.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{broadcast, watch};
use tokio::task::JoinSet;
use ubdiag_protocol::batch::{NameSet, NamesId, Receipts};
use ubdiag_protocol::clock::{ClusterClock, Estimator, monotonic_ns, wall_ns};
use ubdiag_protocol::codec::{self, Limit};
use ubdiag_protocol::link::{self, FrameReader, LinkError, SendStream, Session};
use ubdiag_protocol::message::{Downstream, Hello, Upstream};
use ubdiag_protocol::report::NodeClock;
use ubdiag_protocol::trust::{Credentials, Members};

use crate::requests::{self, Responder};
use crate::spool::{Backlog, Sealed};

/// What the uplinks of one node share.
pub struct Node {
    pub hello: Hello,
    pub sockets: Arc<link::Sockets>,
    pub credentials: watch::Sender<Credentials>,
    pub clock: Arc<ClusterClock>,
    /// Subscribed to anew for each connection. When its sender is dropped, the uplinks flush and end.
    pub live: broadcast::Receiver<Arc<Sealed>>,
    /// A simulated node has none.
    pub host: Option<Host>,
}

pub struct Host {
    pub credentials_path: PathBuf,
    pub backlog: Backlog,
    pub responder: Responder,
}

/// Keeps one uplink running for each member.
pub async fn run(node: Arc<Node>) {
    let (mut tasks, mut running) = (JoinSet::new(), HashMap::new());
    let mut credentials = node.credentials.subscribe();
    loop {
        let addresses = credentials.borrow_and_update().members.addresses.clone();
        running
            .extract_if(|address, _| !addresses.contains(address))
            .for_each(|(_, task): (_, tokio::task::AbortHandle)| task.abort());
        for address in addresses {
            running.entry(address.clone()).or_insert_with(|| tasks.spawn(stay_connected(node.clone(), address)));
        }
        tokio::select! {
            _ = credentials.changed() => {}
            ended = tasks.join_next() => if ended.is_none() { return },
        }
    }
}

async fn stay_connected(node: Arc<Node>, address: String) {
    let (mut failures, mut last_message) = (0, String::new());
    while !node.live.is_closed() {
        let credentials = node.credentials.borrow().clone();
        let error = match link::dial_from(&node.sockets, &address, &credentials, &node.hello).await {
            Ok(session) => {
                tracing::info!("connected to {address}");
                (failures, last_message) = (0, String::new());
                match stream(&node, session).await {
                    Ok(()) => return,
                    Err(error) => error,
                }
            }
            Err(error) => error,
        };
        if last_message != error.to_string() {
            last_message = error.to_string();
            tracing::warn!("coordinator {address}: {last_message}");
        }
        failures += 1;
        tokio::time::sleep(link::retry_delay(failures, error.is_final())).await;
    }
}

async fn stream(node: &Node, session: Session) -> Result<(), LinkError> {
    let Session { connection, welcome, time, outgoing, incoming, .. } = session;
    node.clock.offer(time);
    node.learn(&welcome.members, welcome.certificate.as_ref().map(|der| der.as_slice()));
    let spread_ms = watch::Sender::new(welcome.spread_ms);
    let sender = Sender { outgoing, held: welcome.held, known_names: HashSet::new() };
    tokio::select! {
        sent = sender.run(node, &spread_ms) => sent,
        received = receive(node, incoming, &spread_ms) => received,
        served = requests::serve(&connection, node.host.as_ref().map(|host| &host.responder)) => served,
    }
}

async fn receive(node: &Node, mut incoming: FrameReader, spread: &watch::Sender<u32>) -> Result<(), LinkError> {
    let mut estimator = Estimator::default();
    loop {
        match incoming.next(Limit::Request).await? {
            Downstream::Pong { sent_ns, time, spread_ms } => {
                node.clock.offer(estimator.observe(sent_ns, time, monotonic_ns()));
                spread.send_replace(spread_ms);
            }
            Downstream::Update { members, certificate } => {
                node.learn(&members, certificate.as_ref().map(|der| der.as_slice()))
            }
        }
    }
}

impl Node {
    fn learn(&self, members: &Members, certificate: Option<&[u8]>) {
        if self.credentials.send_if_modified(|credentials| credentials.update(members, certificate))
            && let Some(host) = &self.host
            && let Err(error) = self.credentials.borrow().save(&host.credentials_path)
        {
            tracing::error!("{error:#}");
        }
    }

    fn describe_clock(&self) -> Option<NodeClock> {
        let estimate = Some(self.clock.estimate()).filter(|estimate| estimate.is_measured())?;
        let (reading, wall_ns) = (estimate.read(monotonic_ns()), wall_ns());
        let drift_ppb = (estimate.drift_bound < 20e-6).then_some((-estimate.drift * 1e9) as i32);
        Some(NodeClock {
            offset_ns: wall_ns.wrapping_sub(reading.cluster_ns) as i64,
            bound_ns: reading.bound_ns,
            drift_ppb,
        })
    }
}

struct Sender {
    outgoing: SendStream,
    /// What the coordinator has, or is about to get.
    held: Receipts,
    known_names: HashSet<NamesId>,
}

impl Sender {
    /// Live batches go first. The backlog fills the time between them, newest first.
    async fn run(mut self, node: &Node, spread_ms: &watch::Sender<u32>) -> Result<(), LinkError> {
        let (mut live, share) = (node.live.resubscribe(), fastrand::f32());
        let (mut backlog, mut may_be_behind) = (Vec::new(), true);
        self.ping(node).await?;
        loop {
            let received = tokio::select! {
                biased;
                received = live.recv() => received,
                () = std::future::ready(()), if may_be_behind => {
                    match backlog.pop() {
                        Some(sealed) => self.send(&sealed).await?,
                        None => match node.host.as_ref().and_then(|host| host.backlog.take_missing(&mut self.held)) {
                            Some(batches) => backlog = batches,
                            None => may_be_behind = false,
                        },
                    }
                    tokio::task::yield_now().await;
                    continue;
                }
            };
            match received {
                Ok(sealed) => {
                    let batch = &sealed.batch;
                    if batch.seconds > 0 {
                        let delay_ms = (*spread_ms.borrow() as f32 * share) as u64;
                        if delay_ms > 0 && live.is_empty() {
                            tokio::time::sleep(Duration::from_millis(delay_ms)).await;
                        }
                        self.ping(node).await?;
                    }
                    if !self.held.contains(batch.incarnation, batch.sequence) {
                        self.held.insert(batch.incarnation, batch.sequence..batch.sequence + 1);
                        self.send(&sealed).await?;
                    }
                }
                Err(RecvError::Lagged(_)) => may_be_behind = true,
                Err(RecvError::Closed) => {
                    self.outgoing.finish().map_err(LinkError::other)?;
                    return self.outgoing.stopped().await.map(drop).map_err(LinkError::other);
                }
            }
        }
    }

    async fn ping(&mut self, node: &Node) -> Result<(), LinkError> {
        link::send(&mut self.outgoing, &Upstream::Ping { clock: node.describe_clock(), sent_ns: monotonic_ns() }).await
    }

    async fn send(&mut self, sealed: &Sealed) -> Result<(), LinkError> {
        let mut bytes = Vec::new();
        let ids = || sealed.batch.parts.iter().map(|part| part.names);
        if self.known_names.len() + ids().filter(|id| !self.known_names.contains(id)).count() > NameSet::KNOWN {
            self.known_names.clear();
            codec::frame_into(&Upstream::ForgetNames, &mut bytes);
        }
        for (_, names) in ids().zip(&sealed.names).filter(|(id, _)| self.known_names.insert(*id)) {
            codec::frame_into(&Upstream::Names(names.clone()), &mut bytes);
        }
        codec::frame_into(&Upstream::Batch(sealed.batch.clone()), &mut bytes);
        Ok(self.outgoing.write_chunk(bytes.into()).await?)
    }
}
