//! Evidence on the network for `why`, which only the nodes at its ends have.

use std::time::Duration;

use futures_util::future::join_all;
use ubdiag_protocol::message::{NodeRequest, Response};
use ubdiag_protocol::report::{Finding, TcpPath};

use super::Coordinator;
use crate::query::peers::PeerNames;

/// A node behind a bad link may answer late, and the findings stand without it.
const PATIENCE: Duration = Duration::from_millis(300);

impl Coordinator {
    pub(super) async fn add_tcp_paths(&self, findings: &mut [Finding]) {
        let wanted = Vec::from_iter(findings.iter_mut().filter(|finding| finding.is_seen_by_callers()));
        if !wanted.is_empty() {
            let members = self.nodes.members(&self.state.borrow());
            let names = PeerNames::new(&members);
            join_all(wanted.into_iter().map(|finding| self.add_to_finding(finding, &names))).await;
        }
    }

    async fn add_to_finding(&self, Finding { nodes, tcp: [suspect, others], .. }: &mut Finding, names: &PeerNames<'_>) {
        let ask = async |node| (node, self.ask_node(node, &NodeRequest::TcpPaths, PATIENCE).await);
        for (node, answer) in join_all(nodes.iter().map(String::as_str).map(ask)).await {
            let Ok(Response::TcpPaths(paths)) = answer else { continue };
            for (remote, path) in paths {
                let Some(peer) = names.node_of(&remote.to_string()).filter(|peer| *peer != node) else { continue };
                let is_suspect = nodes.len() == 1 || nodes.iter().any(|other| other == peer);
                TcpPath::merge(if is_suspect { suspect } else { others }, &path);
            }
        }
    }
}
