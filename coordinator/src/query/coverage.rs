//! Which nodes a report really covers.

use std::collections::HashMap;
use std::sync::Arc;

use ubdiag_protocol::report::{Coverage, Scope};

use crate::history::{Attendance, NodeInfo, Plan, View};

/// A node is silent after this many seconds without a batch. Fewer may just be a batch on its way.
const SILENT_SECONDS: u64 = 3;

/// An enrolled node, which is expected to report.
pub struct Member {
    pub node: Arc<NodeInfo>,
    pub enrolled_at: u64,
    pub is_connected: bool,
}

pub fn of(view: &View, plan: &Plan, members: &[Member], scope: &Scope) -> Coverage {
    let (window, mut coverage) = (plan.window, Coverage::default());
    let is_live = window.to == view.sealed_until;
    let attended = attendance(plan);
    for Member { node, enrolled_at, is_connected } in members {
        let seen = attended.get(&*node.name);
        if !scope.admits(&node.name, &node.labels) || !is_live && *enrolled_at >= window.to && seen.is_none() {
            continue;
        }
        let (seen, due_from) = (seen.copied().unwrap_or_default(), window.from.max(enrolled_at + SILENT_SECONDS));
        let has_had_time = enrolled_at + SILENT_SECONDS < window.to && window.seconds() > 0;
        coverage.expected += 1;
        if is_live && !is_connected || has_had_time && seen.until + SILENT_SECONDS <= window.to {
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
            (&mut coverage.lost_calls, seen.lost_calls),
        ];
        for (by_node, amount) in notes.into_iter().filter(|(_, amount)| *amount > 0) {
            by_node.insert(node.name.clone(), amount);
        }
    }
    coverage.missing.sort();
    coverage.notes.extend(view.problems.values().cloned());
    coverage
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
