//! What this coordinator has heard from each node lately.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use ubdiag_protocol::link::{Connection, Refusal};
use ubdiag_protocol::report::{Labels, NodeClock, NodeRow};
use ubdiag_protocol::trust::Role;

use crate::control::State;
use crate::history::{Catalog, NodeInfo};
use crate::ingest::Quota;
use crate::query::Member;

/// Agents spread their batches over a millisecond for every two nodes, up to this.
const WIDEST_SPREAD_MS: usize = 400;

#[derive(Default)]
pub struct Nodes(Mutex<HashMap<String, Entry>>);

struct Entry {
    node: Arc<NodeInfo>,
    version: Option<String>,
    aliases: Arc<[String]>,
    connection: Option<Connection>,
    clock: Option<NodeClock>,
    certificate_expires_at: Option<u64>,
    reported_until: Option<u64>,
    is_sending_backlog: bool,
    quota: Arc<Mutex<Quota>>,
}

impl Entry {
    fn new(node: Arc<NodeInfo>) -> Self {
        Self {
            node,
            version: None,
            aliases: Arc::default(),
            connection: None,
            clock: None,
            certificate_expires_at: None,
            reported_until: None,
            is_sending_backlog: false,
            quota: Arc::default(),
        }
    }

    fn has_reported(&self, second: u64) -> bool {
        self.reported_until >= Some(second) && !self.is_sending_backlog
    }
}

impl Nodes {
    /// After a restart, history says which labels the nodes had and when they last reported.
    pub fn remember(&self, catalog: &Catalog) {
        let mut entries = self.0.lock();
        for (node, attendance) in catalog.roots().flat_map(|block| &block.index.nodes) {
            if entries.get(&node.name).is_none_or(|entry| entry.reported_until < Some(attendance.until)) {
                entries.insert(
                    node.name.clone(),
                    Entry { reported_until: Some(attendance.until), ..Entry::new(node.clone()) },
                );
            }
        }
    }

    pub fn connect(
        &self,
        node: NodeInfo,
        version: String,
        aliases: Arc<[String]>,
        connection: &Connection,
    ) -> (Arc<NodeInfo>, Arc<Mutex<Quota>>) {
        let (mut entries, node) = (self.0.lock(), Arc::new(node));
        let entry = entries.entry(node.name.clone()).or_insert_with(|| Entry::new(node.clone()));
        if entry.node != node {
            entry.node = node;
        }
        (entry.version, entry.aliases, entry.is_sending_backlog) = (Some(version), aliases, false);
        if let Some(older) = entry.connection.replace(connection.clone()) {
            Refusal::Unavailable
                .close(&older, "another agent has connected with this node's key; was its data directory copied?");
        }
        (entry.node.clone(), entry.quota.clone())
    }

    pub fn disconnect(&self, name: &str, connection: &Connection) {
        if let Some(entry) = self.0.lock().get_mut(name) {
            entry.connection.take_if(|current| current.stable_id() == connection.stable_id());
        }
    }

    pub fn note_ping(&self, name: &str, clock: Option<NodeClock>, certificate_expires_at: u64) {
        if let Some(entry) = self.0.lock().get_mut(name) {
            (entry.clock, entry.certificate_expires_at) = (clock, Some(certificate_expires_at));
        }
    }

    pub fn note_batch(&self, name: &str, until: u64) {
        self.0
            .lock()
            .get_mut(name)
            .into_iter()
            .for_each(|entry| entry.reported_until = entry.reported_until.max(Some(until)));
    }

    pub fn note_backlog(&self, name: &str, is_sending: bool) {
        self.0.lock().get_mut(name).into_iter().for_each(|entry| entry.is_sending_backlog = is_sending);
    }

    pub fn connection(&self, name: &str) -> Option<Connection> {
        self.0.lock().get(name)?.connection.clone()
    }

    pub fn connections(&self) -> Vec<Connection> {
        self.0.lock().values().filter_map(|entry| entry.connection.clone()).collect()
    }

    /// The connected nodes that have not reported all before `second` yet.
    pub fn behind(&self, second: u64) -> usize {
        self.0.lock().values().filter(|entry| entry.connection.is_some() && !entry.has_reported(second)).count()
    }

    /// The expected nodes that are disconnected, or have not reported all before `second`.
    pub fn silent_since(&self, state: &State, second: u64) -> Vec<String> {
        let (members, entries) = (self.members(state), self.0.lock());
        let names = members.iter().map(|member| member.node.name.clone());
        names
            .filter(|name| {
                entries.get(name).is_none_or(|entry| entry.connection.is_none() || !entry.has_reported(second))
            })
            .collect()
    }

    pub fn spread_ms(&self) -> u32 {
        // Below 10 ms the agents' extra wake-up would cost more than the burst does.
        Some((self.0.lock().len() / 2).min(WIDEST_SPREAD_MS)).filter(|&spread| spread >= 10).unwrap_or(0) as u32
    }

    pub fn forget_removed(&self, state: &State) {
        self.0.lock().retain(|name, entry| entry.connection.is_some() || state.identities.contains_key(name));
    }

    /// The nodes that are expected to report.
    pub fn members(&self, state: &State) -> Vec<Member> {
        let entries = self.0.lock();
        let member = |(name, identity): (&String, &crate::control::Identity)| Member {
            node: entries.get(name).map_or_else(
                || Arc::new(NodeInfo { name: name.clone(), labels: Labels::new() }),
                |entry| entry.node.clone(),
            ),
            aliases: entries.get(name).map(|entry| entry.aliases.clone()).unwrap_or_default(),
            enrolled_at: identity.enrolled_at,
            round_trip: entries.get(name).and_then(|entry| entry.connection.as_ref()).map(Connection::rtt),
        };
        state.with_role(Role::Agent).filter(|(_, identity)| !identity.is_revoked).map(member).collect()
    }

    pub fn rows(&self, state: &State, now: u64, is_wanted: impl Fn(&str) -> bool) -> Vec<NodeRow> {
        let entries = self.0.lock();
        let rows = state.with_role(Role::Agent).filter(|(name, _)| is_wanted(name)).map(|(name, identity)| {
            let entry = entries.get(name);
            let connection = entry.and_then(|entry| entry.connection.as_ref());
            NodeRow {
                name: name.clone(),
                connected: connection.is_some(),
                revoked: identity.is_revoked,
                labels: entry.map(|entry| entry.node.labels.clone()).unwrap_or_default(),
                version: entry.and_then(|entry| entry.version.clone()),
                address: connection.map(|connection| connection.remote_address().ip().to_canonical().to_string()),
                silent_seconds: entry.and_then(|entry| entry.reported_until).map(|until| now.saturating_sub(until)),
                clock: connection.and(entry).and_then(|entry| entry.clock),
                certificate_expires_at: entry.and_then(|entry| entry.certificate_expires_at),
            }
        });
        rows.collect()
    }
}
