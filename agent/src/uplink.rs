//! The agent's connections, one to each coordinator. Each goes at its own pace, so a stalled one holds up no other.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{Notify, broadcast, watch};
use tokio::task::JoinSet;
use ubdiag_protocol::batch::{NameSet, NamesId, Receipts};
use ubdiag_protocol::clock::{ClusterClock, Estimator, Reading, monotonic_ns, wall_ns};
use ubdiag_protocol::codec::{self, Limit};
use ubdiag_protocol::link::{self, Connection, FrameReader, LinkError, SendStream, Session};
use ubdiag_protocol::message::{Downstream, Hello, Upstream};
use ubdiag_protocol::report::NodeClock;
use ubdiag_protocol::trust::{Credentials, Members};
use ubdiag_protocol::vitals::Vitals;

use crate::capture::Capture;
use crate::requests::{self, Responder};
use crate::spool::{Backlog, Sealed};
use crate::watch::Watch;

const PROBES: usize = 6;
const PROBE_PAUSE: Duration = Duration::from_millis(2300);

/// What the uplinks of one node share.
pub struct Node {
    pub hello: Hello,
    pub sockets: Arc<link::Sockets>,
    pub credentials: watch::Sender<Credentials>,
    pub clock: Arc<ClusterClock>,
    /// Subscribed to anew for each connection. When its sender is dropped, the uplinks flush and end.
    pub live: broadcast::Receiver<Arc<Sealed>>,
    /// Batches that an uplink was too slow for. Without a spool they are lost.
    pub overrun: AtomicU64,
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
        if last_message != error.to_string() && !node.live.is_closed() {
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
    // Subscribed before the spool is looked at, so that no batch falls between the two.
    let live = node.live.resubscribe();
    let delivery = Delivery {
        node,
        held: Mutex::new(welcome.held),
        has_fallen_behind: Notify::new(),
        estimator: Mutex::default(),
        spread_ms: AtomicU32::new(welcome.spread_ms),
    };
    tokio::select! {
        biased;
        received = delivery.receive(incoming) => received,
        sent = delivery.send_live(outgoing, live) => sent,
        probed = delivery.probe_clock(&connection) => probed,
        sent = delivery.send_backlog(&connection) => sent,
        served = requests::serve(&connection, node.host.as_ref().map(|host| &host.responder)) => served,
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

    fn capture(&self) -> Option<&Capture> {
        self.host.as_ref().map(|host| &*host.responder.capture)
    }

    fn watch(&self) -> Option<&Watch> {
        self.host.as_ref().map(|host| &*host.responder.watch)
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

/// Live batches and the backlog have a stream each, so that no backlog can delay a live batch.
struct Delivery<'a> {
    node: &'a Node,
    /// What the coordinator has, or is about to get.
    held: Mutex<Receipts>,
    has_fallen_behind: Notify,
    estimator: Mutex<Estimator>,
    spread_ms: AtomicU32,
}

impl Delivery<'_> {
    async fn send_live(
        &self,
        outgoing: SendStream,
        mut live: broadcast::Receiver<Arc<Sealed>>,
    ) -> Result<(), LinkError> {
        let (mut stream, share, mut last_second) = (BatchStream::new(outgoing), fastrand::f32(), None);
        let mut nominations = self.node.capture().map(|capture| capture.nominations.subscribe());
        let (mut vitals, mut sent_vitals) = (self.node.watch().map(|watch| watch.vitals.clone()), None::<Arc<Vitals>>);
        self.ping(&mut stream.outgoing).await?;
        loop {
            let received = tokio::select! {
                received = live.recv() => received,
                Some(nominations) = next_change(&mut nominations) => {
                    link::send(&mut stream.outgoing, &Upstream::Nominations(nominations)).await?;
                    continue;
                }
            };
            match received {
                Ok(sealed) => {
                    let batch = &sealed.batch;
                    self.held().insert(batch.incarnation, batch.sequence..batch.sequence + 1);
                    if last_second.replace(batch.second) != Some(batch.second) {
                        let delay_ms = (self.spread_ms.load(Relaxed) as f32 * share) as u64;
                        if delay_ms > 0 && live.is_empty() {
                            tokio::time::sleep(Duration::from_millis(delay_ms)).await;
                        }
                        self.ping(&mut stream.outgoing).await?;
                    }
                    // With the batch, which saves a packet and a wake-up at each end.
                    if let Some(vitals) = vitals.as_mut().filter(|vitals| vitals.has_changed().unwrap_or(false)) {
                        let vitals = vitals.borrow_and_update().clone();
                        let message = vitals.without_names_in(&sent_vitals.replace(vitals.clone()).unwrap_or_default());
                        link::send(&mut stream.outgoing, &Upstream::Vitals(message)).await?;
                    }
                    stream.send(&sealed).await?;
                }
                Err(RecvError::Lagged(batches)) => {
                    self.node.overrun.fetch_add(batches, Relaxed);
                    self.has_fallen_behind.notify_one();
                }
                Err(RecvError::Closed) => return stream.finish().await,
            }
        }
    }

    /// Newest first. The coordinator takes an open stream to mean that there is more to come.
    async fn send_backlog(&self, connection: &Connection) -> Result<(), LinkError> {
        let next_file = || self.node.host.as_ref()?.backlog.take_missing(&mut self.held());
        loop {
            let mut missing = std::iter::from_fn(next_file).flat_map(|batches| batches.into_iter().rev()).peekable();
            if missing.peek().is_some() {
                let mut stream = BatchStream::new(connection.open_uni().await?);
                stream.outgoing.set_priority(-1).map_err(LinkError::other)?;
                for sealed in missing {
                    stream.send(&sealed).await?;
                    tokio::task::yield_now().await;
                }
                stream.finish().await?;
            }
            self.has_fallen_behind.notified().await;
        }
    }

    async fn receive(&self, mut incoming: FrameReader) -> Result<(), LinkError> {
        loop {
            match incoming.next(Limit::Request).await? {
                Downstream::Pong { sent_ns, time, spread_ms, nominations } => {
                    self.observe_clock(sent_ns, time);
                    self.node.capture().into_iter().for_each(|capture| capture.share.store(nominations, Relaxed));
                    self.spread_ms.store(spread_ms, Relaxed);
                }
                Downstream::Rules { revision, rules } => {
                    self.node.watch().map(|watch| watch.offer_rules(revision, rules)).unwrap_or_default()
                }
                Downstream::Update { members, certificate } => {
                    self.node.learn(&members, certificate.as_ref().map(|der| der.as_slice()))
                }
            }
        }
    }

    /// The pings that go with batches find both ends cold and busy. A few probes in a row, at a quiet moment, bound the
    /// clock ten times more tightly. In a large cluster only the nodes that see request ids need that.
    async fn probe_clock(&self, connection: &Connection) -> Result<(), LinkError> {
        let Some(capture) = self.node.capture() else { return std::future::pending().await };
        loop {
            tokio::time::sleep(self.node.clock.until_next(Duration::from_millis(fastrand::u64(700..950)))).await;
            let burst = async {
                for _ in 0..PROBES {
                    let sent_ns = monotonic_ns();
                    connection.send_datagram(codec::encode(&sent_ns).into()).map_err(LinkError::other)?;
                    // The late answer to an earlier burst is still queued, and would keep all later ones one behind.
                    let time = loop {
                        match codec::decode::<(u64, Reading)>(&connection.read_datagram().await?)? {
                            (echoed_ns, time) if echoed_ns == sent_ns => break time,
                            _ => {}
                        }
                    };
                    self.observe_clock(sent_ns, time);
                }
                Ok::<_, LinkError>(())
            };
            if self.spread_ms.load(Relaxed) == 0 || capture.has_ids() {
                tokio::time::timeout(Duration::from_millis(100), burst).await.unwrap_or(Ok(()))?;
            }
            tokio::time::sleep(PROBE_PAUSE).await;
        }
    }

    fn observe_clock(&self, sent_ns: u64, time: Reading) {
        let received_ns = monotonic_ns();
        self.node.clock.offer(self.estimator.lock().observe(sent_ns, time, received_ns));
    }

    async fn ping(&self, outgoing: &mut SendStream) -> Result<(), LinkError> {
        link::send(outgoing, &Upstream::Ping { clock: self.node.describe_clock(), sent_ns: monotonic_ns() }).await
    }

    fn held(&self) -> MutexGuard<'_, Receipts> {
        self.held.lock()
    }
}

async fn next_change<T: Clone>(changes: &mut Option<watch::Receiver<T>>) -> Option<T> {
    let changes = changes.as_mut()?;
    changes.changed().await.ok().map(|()| changes.borrow().clone())
}

struct BatchStream {
    outgoing: SendStream,
    known_names: HashSet<NamesId>,
}

impl BatchStream {
    fn new(outgoing: SendStream) -> Self {
        Self { outgoing, known_names: HashSet::new() }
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

    /// Returns once all has arrived.
    async fn finish(mut self) -> Result<(), LinkError> {
        self.outgoing.finish().map_err(LinkError::other)?;
        self.outgoing.stopped().await.map(drop).map_err(LinkError::other)
    }
}
