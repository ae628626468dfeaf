//! The mesh's own state, as this coordinator sees it.

use std::collections::HashMap;

use ubdiag_protocol::report::NodeRow;
use ubdiag_protocol::trust::LIFETIME;

use super::exposition::{Family, Kind, label};
use crate::serve::Coordinator;

pub fn families(coordinator: &Coordinator, lost_calls: &HashMap<String, u64>) -> Vec<Family> {
    let (health, now) = (coordinator.health(), coordinator.clock.second());
    let (mut nodes, enrolled_at) = {
        let state = coordinator.state.borrow();
        let nodes = coordinator.nodes.rows(&state, now, |_| true);
        let enrolled_at = HashMap::<_, _>::from_iter(
            nodes.iter().map(|node| (node.name.clone(), state.identities[&node.name].enrolled_at)),
        );
        (nodes, enrolled_at)
    };
    nodes.retain(|node| !node.revoked);
    let sealed_until = coordinator.history.get().map_or(now, |(history, _)| history.view().sealed_until);
    let own = [
        ("coordinator_is_leader", "1 on the leader.", coordinator.control.is_leader().into()),
        (
            "coordinator_has_quorum",
            "1 if this coordinator has heard from a leader with a quorum in the last seconds.",
            (!coordinator.is_cut_off()).into(),
        ),
        (
            "coordinator_problems",
            "The problems that 'ubdiag cluster status' lists for this coordinator.",
            health.problems.len() as u64,
        ),
        ("coordinator_lag_seconds", "How far sealed history is behind the clock.", now.saturating_sub(sealed_until)),
        ("history_bytes", "The disk that history takes.", health.history_bytes),
        ("history_limit_bytes", "The most that it may take.", health.history_cap_bytes),
        ("nodes_expected", "The nodes that are enrolled and not revoked.", nodes.len() as u64),
        ("nodes_connected", "The nodes that are connected to this coordinator.", health.connected_nodes.into()),
    ];
    let of_nodes = |kind, name, help, value: &dyn Fn(&NodeRow) -> Option<f64>| {
        Family::values(
            kind,
            name,
            help,
            nodes.iter().filter_map(|node| Some((vec![label("node", &node.name)], value(node)?))),
        )
    };
    let silence = |node: &NodeRow| node.silent_seconds.unwrap_or(now.saturating_sub(enrolled_at[&node.name]));
    let rest = [
        Family::values(
            Kind::Gauge,
            "build_info",
            "The coordinator's version.",
            [(vec![label("version", &health.version)], 1.0)],
        ),
        of_nodes(Kind::Gauge, "node_silent_seconds", "Since the node's last report, or its enrolment.", &|node| {
            Some(silence(node) as f64)
        }),
        of_nodes(
            Kind::Gauge,
            "node_certificate_expiry_timestamp_seconds",
            "When the node's certificate expires, at the latest.",
            &|node| // One that has not been seen since this coordinator started was issued before the node fell silent.
            Some(node.certificate_expires_at.unwrap_or(now.saturating_sub(silence(node)) + LIFETIME) as f64),
        ),
        of_nodes(Kind::Gauge, "node_clock_bound_seconds", "How far the node's cluster time may be off.", &|node| {
            node.clock.map(|clock| clock.bound_ns as f64 / 1e9)
        }),
        of_nodes(Kind::Counter, "node_lost_calls_total", "Calls that the node's programs could not record.", &|node| {
            Some(lost_calls.get(&node.name).copied().unwrap_or(0) as f64)
        }),
    ];
    let gauge =
        |(name, help, value): (_, _, u64)| Family::values(Kind::Gauge, name, help, [(Vec::new(), value as f64)]);
    own.into_iter().map(gauge).chain(rest).collect()
}
