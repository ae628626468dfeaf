//! `cluster cachestat` from what the agents stream.

use std::collections::BTreeMap;
use std::sync::Arc;

use ubdiag_protocol::report::{Apart, CountersReport, Findings, Observed, ObservedNodes, ProcessName, Scope, Targets};

use super::{Context, QueryError};
use crate::history::View;
use crate::vitals::Node;

pub fn counters(
    view: &View,
    context: &Context,
    nodes: &BTreeMap<String, Arc<Node>>,
    (scope, targets, apart): (&Scope, &Targets, Apart),
) -> Result<ObservedNodes, QueryError> {
    let (plan, mut observed) = (super::plan(view, context, scope)?, Observed::default());
    let window = super::of_samples(&plan, scope);
    for member in context.members.iter().filter(|member| scope.admits(&member.node.name, &member.node.labels)) {
        for track in nodes.get(&member.node.name).into_iter().flat_map(|node| &node.tracks) {
            if let Some(counters) = track.counters(window).filter(|_| targets.admit(track.pid, [&track.program])) {
                let name =
                    ProcessName { node: member.node.name.clone(), program: track.program.clone(), pid: track.pid };
                observed.absorb(Observed {
                    findings: Some(Findings::Counters(CountersReport::of(&name, counters, None))),
                    processes: 1,
                    ..Observed::default()
                });
            }
        }
    }
    observed.combine(apart);
    Ok(ObservedNodes {
        observed,
        coverage: super::coverage::of(view, &plan, context, scope),
        window: Some(plan.window),
    })
}
