//! An agent's streams of batches.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ubdiag_protocol::codec::{self, Limit};
use ubdiag_protocol::link::{self, Connection, FrameReader, LinkError, Refusal};
use ubdiag_protocol::message::{Downstream, Hello, Upstream};
use ubdiag_protocol::report::check_labels;
use ubdiag_protocol::trust::{Leaf, Role};

use super::{Closing, Coordinator, Greeting};
use crate::control::Caller;
use crate::history::{History, NodeInfo, Timeliness};
use crate::ingest::{Decoder, Quota};

/// While more than this waits to be sealed, such batches are not read. They stay in the agents' spools.
const WAITING_BYTES_FOR_BACKLOG: usize = 96 << 20;
const WAITING_BYTES_FOR_LIVE: usize = 256 << 20;
/// For each stream, so that no node can crowd out the others. The reference workload takes a thousandth of it.
const BYTES_PER_SECOND: usize = 16 << 20;
/// What a batch costs however empty it is, since it may become a block of its own.
const BYTES_PER_BATCH: usize = 4096;

/// Marks the node as disconnected however its task ends.
struct Connected<'a>(&'a Coordinator, &'a str, &'a Connection);

impl Drop for Connected<'_> {
    fn drop(&mut self) {
        self.0.nodes.disconnect(self.1, self.2);
    }
}

fn violation(error: impl std::fmt::Display) -> Closing {
    Closing(Refusal::Protocol, error.to_string())
}

/// Takes in the batches of one stream.
struct Intake<'a> {
    coordinator: &'a Coordinator,
    history: &'a History,
    decoder: Decoder,
    timeliness: Timeliness,
    /// A second, and the bytes taken in it.
    spent: (u64, usize),
}

impl Coordinator {
    pub(super) async fn serve_agent(
        &self,
        connection: &Connection,
        caller: &Caller,
        greeting: Greeting,
        node: NodeInfo,
        version: String,
        mut aliases: Vec<String>,
    ) -> Result<(), Closing> {
        if (caller.role, &caller.name) != (Role::Agent, &node.name) {
            let claimed: String = node.name.chars().take(128).collect();
            let message = format!(
                "cannot speak as the node {claimed:?}: the certificate is for the {} {}",
                caller.role, caller.name
            );
            return Err(Closing(Refusal::Denied, message));
        }
        check_labels(&node.labels).map_err(violation)?;
        let history = &*self.history()?.0;
        aliases.retain(|alias| alias.len() <= 255);
        aliases.truncate(Hello::MOST_ALIASES);
        let (node, quota) = self.nodes.connect(node, version.chars().take(64).collect(), aliases.into(), connection);
        let _connected = Connected(self, &caller.name, connection);
        let intake = |timeliness| Intake::new(self, history, &node, &quota, timeliness);
        let backlogs = async {
            loop {
                let (mut incoming, mut intake) = (
                    FrameReader::new(connection.accept_uni().await.map_err(LinkError::from)?),
                    intake(Timeliness::Late),
                );
                self.nodes.note_backlog(&caller.name, true);
                loop {
                    match incoming.next(Limit::Batch).await {
                        Err(LinkError::Ended) => break,
                        message => intake.take(message?).await?,
                    }
                }
                self.nodes.note_backlog(&caller.name, false);
            }
        };
        tokio::select! {
            ended = self.serve_live(caller.clone(), greeting, intake(Timeliness::Live)) => ended,
            ended = backlogs => ended,
            Err(error) = self.answer_probes(connection) => Err(error.into()),
        }
    }

    async fn answer_probes(&self, connection: &Connection) -> Result<(), LinkError> {
        loop {
            let sent_ns: u64 = codec::decode(&connection.read_datagram().await?)?;
            connection.send_datagram(codec::encode(&(sent_ns, self.clock.read())).into()).map_err(LinkError::other)?;
        }
    }

    async fn serve_live(
        &self,
        mut caller: Caller,
        Greeting { mut outgoing, mut incoming }: Greeting,
        mut intake: Intake<'_>,
    ) -> Result<(), Closing> {
        let (mut members_revision, mut sent_rules) = (0, None);
        link::send(&mut outgoing, &self.welcome(None, intake.history.held(&caller.name))).await?;
        loop {
            let (sent_ns, clock) = match incoming.next(Limit::Batch).await? {
                Upstream::Ping { sent_ns, clock } => (sent_ns, clock),
                Upstream::Nominations(nominations) => {
                    self.captures.nominate(&caller.name, &nominations);
                    continue;
                }
                Upstream::Vitals(vitals) => {
                    self.vitals.take(&caller.name, vitals, self.clock.second());
                    continue;
                }
                other => {
                    intake.take(other).await?;
                    continue;
                }
            };
            link::send(
                &mut outgoing,
                &Downstream::Pong {
                    sent_ns,
                    spread_ms: self.nodes.spread_ms(),
                    nominations: self.captures.share() as u32,
                    time: self.clock.read(),
                },
            )
            .await?;
            self.nodes.note_ping(&caller.name, clock, caller.leaf.expires_at());
            let revision = self.state.borrow().rules_revision;
            if sent_rules.replace(revision) != Some(revision) {
                let rules = self.state.borrow().rules.clone();
                link::send(&mut outgoing, &Downstream::Rules { revision, rules }).await?;
            }
            let certificate = self.renewal(&caller)?;
            if let Some(leaf) = certificate.as_ref().and_then(|der| Leaf::parse(der)) {
                caller = self.state.borrow().recognise(&leaf)?;
            }
            if certificate.is_some() || members_revision != self.state.borrow().members_revision {
                let members = self.state.borrow().members();
                members_revision = members.revision;
                link::send(&mut outgoing, &Downstream::Update { members, certificate }).await?;
            }
        }
    }
}

impl<'a> Intake<'a> {
    fn new(
        coordinator: &'a Coordinator,
        history: &'a History,
        node: &Arc<NodeInfo>,
        quota: &Arc<Mutex<Quota>>,
        timeliness: Timeliness,
    ) -> Self {
        Self { coordinator, history, decoder: Decoder::new(node.clone(), quota.clone()), timeliness, spent: (0, 0) }
    }

    async fn take(&mut self, message: Upstream) -> Result<(), Closing> {
        match message {
            Upstream::Names(names) => self.decoder.learn(names).map_err(violation)?,
            Upstream::ForgetNames => self.decoder.forget_names(),
            Upstream::Ping { .. } | Upstream::Nominations(_) | Upstream::Vitals(_) => {
                return Err(violation("a backlog holds only batches"));
            }
            Upstream::Batch(batch) => {
                let (now, stage) = (self.coordinator.clock.second(), ubdiag::start!("Ingest", "Batch"));
                let batch = self.decoder.decode(batch, now).map_err(violation)?;
                self.spent =
                    (now, batch.bytes() + BYTES_PER_BATCH + if self.spent.0 == now { self.spent.1 } else { 0 });
                let (node, attendance) = (batch.node.clone(), batch.attendance);
                self.history.accept(batch, self.timeliness).map_err(violation)?;
                if attendance.seconds > 0 {
                    self.coordinator.nodes.note_batch(&node.name, attendance.until);
                }
                stage.end();
                self.pace().await;
            }
        }
        Ok(())
    }

    /// Not reading is what slows an agent down: QUIC's flow control does the rest.
    async fn pace(&self) {
        if self.spent.1 > BYTES_PER_SECOND {
            tokio::time::sleep(self.coordinator.clock.until_next(Duration::ZERO)).await;
        }
        let most = if self.timeliness == Timeliness::Live { WAITING_BYTES_FOR_LIVE } else { WAITING_BYTES_FOR_BACKLOG };
        while self.history.waiting_bytes(self.timeliness) > most {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}
