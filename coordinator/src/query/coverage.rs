//! Which nodes a report really covers.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use ubdiag_protocol::report::{Coverage, GroupBy, Moment, PointRow, PointsQuery, Scope};

use super::Context;
use crate::history::{Attendance, NodeInfo, Plan, View};

/// A node is silent after this many seconds without a batch. Fewer may just be a batch on its way.
const SILENT_SECONDS: u64 = 3;

/// An enrolled node, which is expected to report.
pub struct Member {
    pub node: Arc<NodeInfo>,
    /// Its host name and addresses.
    pub aliases: Arc<[String]>,
    pub enrolled_at: u64,
    /// `None` while it is not connected.
    pub round_trip: Option<std::time::Duration>,
}

pub fn of(view: &View, plan: &Plan, context: &Context, scope: &Scope) -> Coverage {
    let (window, mut coverage) = (plan.window, Coverage::default());
    let is_live = window.to == view.sealed_until;
    let attended = attendance(plan);
    for Member { node, enrolled_at, round_trip, .. } in &context.members {
        let seen = attended.get(&*node.name);
        if !scope.admits(&node.name, &node.labels) || !is_live && *enrolled_at >= window.to && seen.is_none() {
            continue;
        }
        let (seen, due_from) = (seen.copied().unwrap_or_default(), window.from.max(enrolled_at + SILENT_SECONDS));
        let has_had_time = enrolled_at + SILENT_SECONDS < window.to && window.seconds() > 0;
        coverage.expected += 1;
        if is_live && round_trip.is_none()
            || !is_live && plan.blocks.is_empty()
            || has_had_time && seen.until + SILENT_SECONDS <= window.to
        {
            coverage.missing.push(node.name.clone());
        } else {
            coverage.reporting += 1;
        }
        // A live window's last seconds may still be on their way.
        let due_until = if is_live { seen.until } else { window.to };
        let gap = due_until.saturating_sub(due_from).saturating_sub(seen.seconds.into());
        let notes = [
            (&mut coverage.gap_seconds, gap),
            (&mut coverage.late_seconds, seen.late_seconds.into()),
            (&mut coverage.partial_seconds, seen.partial_seconds.into()),
            (&mut coverage.lost_calls, seen.lost_calls),
        ];
        for (by_node, amount) in notes.into_iter().filter(|(_, amount)| *amount > 0) {
            by_node.insert(node.name.clone(), amount);
        }
    }
    coverage.missing.sort();
    coverage.notes.extend(view.problems.values().cloned());
    coverage.notes.extend(
        context.behind_seconds.map(|behind| format!("this coordinator is {behind} s behind; see to its disk and CPU")),
    );
    let asked_from = match &scope.from {
        Moment::Ago(_) => None,
        Moment::At(second) => Some(second),
        Moment::Mark(name) => context.marks.get(name),
    };
    let begins = view.catalog.span().map_or(view.sealed_until, |span| span.from);
    if let Some(from) = asked_from.filter(|&&from| from < begins) {
        coverage.notes.push(format!("history begins {} s after the start that was asked for", begins - from));
    }
    if coverage.expected == 0 && plan_nodes(plan).all(|node| !scope.admits(&node.name, &node.labels)) {
        coverage.notes.push("no node matches; 'ubdiag cluster nodes' lists them".into());
    }
    coverage
}

/// Also says why a report's rows may not be the ones that were expected.
pub fn of_points(view: &View, plan: &Plan, context: &Context, query: &PointsQuery, rows: &[PointRow]) -> Coverage {
    let mut coverage = of(view, plan, context, &query.scope);
    let nodes: foldhash::HashMap<_, _> = plan_nodes(plan).map(|node| (Arc::as_ptr(node), node)).collect();
    let nodes = || nodes.values().filter(|node| query.scope.admits(&node.name, &node.labels));
    let members: HashSet<_> = context.members.iter().map(|member| &member.node.name).collect();
    let former = HashSet::<_>::from_iter(nodes().map(|node| &node.name).filter(|name| !members.contains(name))).len();
    if former > 0 {
        coverage
            .notes
            .push(format!("the figures also include nodes that have since been removed or revoked: {former}"));
    }
    if let GroupBy::Label(key) = &query.by
        && nodes().all(|node| !node.labels.contains_key(key))
    {
        let keys = BTreeSet::from_iter(nodes().flat_map(|node| node.labels.keys()).map(String::as_str));
        let choices =
            Vec::from_iter(["node", "process", "peer"].into_iter().chain(keys.into_iter().take(20))).join(", ");
        coverage.notes.push(format!("no node has the label {key}; --by takes {choices}"));
    }
    if rows.is_empty() && matches!(query.by, GroupBy::Peer | GroupBy::Link) {
        coverage.notes.push("no matching call names a peer; programs do that with SetPeer".into());
    } else if rows.is_empty() && !query.selection.names.is_empty() {
        coverage.notes.push("no point matches; --filter takes whole Module.Point names, with * and ?".into());
    }
    coverage
}

fn plan_nodes(plan: &Plan) -> impl Iterator<Item = &Arc<NodeInfo>> {
    plan.blocks.iter().flat_map(|block| &block.index.nodes).map(|(node, _)| node)
}

fn attendance(plan: &Plan) -> HashMap<&str, Attendance> {
    // By address first, which spares hashing each node's name once for each block.
    let mut by_address = foldhash::HashMap::<*const NodeInfo, (&str, Attendance)>::default();
    for (node, attendance) in plan.blocks.iter().flat_map(|block| &block.index.nodes) {
        by_address.entry(Arc::as_ptr(node)).or_insert((&node.name, Attendance::default())).1.merge(attendance);
    }
    let mut by_name = HashMap::<&str, Attendance>::new();
    by_address.into_values().for_each(|(name, attendance)| by_name.entry(name).or_default().merge(&attendance));
    by_name
}
