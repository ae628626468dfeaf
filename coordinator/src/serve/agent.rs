//! An agent's stream of batches.

use std::time::Duration;

use ubdiag_protocol::codec::Limit;
use ubdiag_protocol::link::{self, Connection, Refusal};
use ubdiag_protocol::message::{Downstream, Upstream};
use ubdiag_protocol::trust::{self, Leaf, Role};

use super::{Closing, Coordinator, Greeting};
use crate::control::Caller;
use crate::history::{History, NodeInfo};
use crate::ingest::Decoder;

/// While more than this waits to be sealed, backlogs are not read. They stay in the agents' spools.
const WAITING_BYTES_FOR_BACKLOG: usize = 48 << 20;
const WAITING_BYTES_FOR_LIVE: usize = 256 << 20;
/// So that no node can crowd out the others.
const ROWS_PER_SECOND: usize = 100_000;
const LIVE_SECONDS: u64 = 3;

/// Marks the node as disconnected however its task ends.
struct Connected<'a>(&'a Coordinator, &'a str, &'a Connection);

impl Drop for Connected<'_> {
    fn drop(&mut self) {
        self.0.nodes.disconnect(self.1, self.2);
    }
}

impl Coordinator {
    pub(super) async fn serve_agent(
        &self,
        connection: &Connection,
        caller: &Caller,
        Greeting { mut outgoing, mut incoming }: Greeting,
        node: NodeInfo,
        version: String,
    ) -> Result<(), Closing> {
        let violation = |error: &dyn std::fmt::Display| Closing(Refusal::Protocol, error.to_string());
        if (caller.role, &caller.name) != (Role::Agent, &node.name) {
            let claimed: String = node.name.chars().take(128).collect();
            return Err(Closing(
                Refusal::Denied,
                format!(
                    "cannot speak as the node {claimed:?}: the certificate is for the {} {}",
                    caller.role, caller.name
                ),
            ));
        }
        trust::check_labels(&node.labels).map_err(|error| violation(&error))?;
        let history = &self.history()?.0;
        let (node, quota) = self.nodes.connect(node, version.chars().take(64).collect(), connection);
        let _connected = Connected(self, &caller.name, connection);
        let (mut decoder, mut caller) = (Decoder::new(node, quota), caller.clone());
        let (mut members_revision, mut rows_in_second) = (0, (0, 0));
        link::send(&mut outgoing, &self.welcome(None, history.held(&caller.name))).await?;
        loop {
            match incoming.next(Limit::Batch).await? {
                Upstream::Names(names) => decoder.learn(names).map_err(|error| violation(&error))?,
                Upstream::ForgetNames => decoder.forget_names(),
                Upstream::Batch(batch) => {
                    let now = self.clock.second();
                    let batch = decoder.decode(batch, now).map_err(|error| violation(&error))?;
                    let (until, is_live) = (batch.attendance.until, batch.second() + LIVE_SECONDS >= now);
                    rows_in_second =
                        (now, batch.rows.len() + 1 + if rows_in_second.0 == now { rows_in_second.1 } else { 0 });
                    history.accept(batch).map_err(|error| violation(&error))?;
                    self.nodes.note_batch(&caller.name, until);
                    self.pace(history, is_live, rows_in_second.1).await;
                }
                Upstream::Ping { sent_ns, clock } => {
                    let pong = Downstream::Pong { sent_ns, spread_ms: self.nodes.spread_ms(), time: self.clock.read() };
                    link::send(&mut outgoing, &pong).await?;
                    self.nodes.note_clock(&caller.name, clock);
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
    }

    /// Not reading is what slows an agent down: QUIC's flow control does the rest.
    async fn pace(&self, history: &History, is_live: bool, rows_in_second: usize) {
        if rows_in_second > ROWS_PER_SECOND {
            tokio::time::sleep(self.clock.until_next(Duration::ZERO)).await;
        }
        while history.waiting_bytes() > if is_live { WAITING_BYTES_FOR_LIVE } else { WAITING_BYTES_FOR_BACKLOG } {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}
