//! `cluster cachestat` from what the agents stream.

use std::collections::BTreeMap;
use std::sync::Arc;

use ubdiag_protocol::clock::SECOND_NS;
use ubdiag_protocol::report::{
    Apart, Counters, CountersReport, Findings, Observed, ObservedNodes, ProcessName, Scope, Targets, Window,
};

use super::{Context, QueryError};
use crate::history::View;
use crate::vitals::{Node, Track};

pub fn counters(
    view: &View,
    context: &Context,
    nodes: &BTreeMap<String, Arc<Node>>,
    (scope, targets, apart): (&Scope, &Targets, Apart),
) -> Result<ObservedNodes, QueryError> {
    let (plan, mut observed) = (super::plan(view, context, scope)?, Observed::default());
    let (window, mut coverage) = (super::of_samples(&plan, scope), super::coverage::of(view, &plan, context, scope));
    let members = context.members.iter().filter(|member| scope.admits(&member.node.name, &member.node.labels));
    let tracks = members.filter_map(|member| nodes.get_key_value(&member.node.name)).flat_map(|(node, vitals)| {
        let asked = vitals
            .tracks
            .iter()
            .filter(|track| targets.admit(track.pid, [&track.program]) && track.life_in(window).is_some());
        asked.map(|track| (ProcessName { node: node.clone(), program: track.program.clone(), pid: track.pid }, track))
    });
    let tracks = Vec::from_iter(tracks);
    for (name, counters) in aligned(&tracks, |name| name.key(apart), window) {
        let findings = Some(Findings::Counters(CountersReport::of(name, counters, None)));
        observed.absorb(Observed { findings, processes: 1, ..Observed::default() });
    }
    observed.combine(apart);
    let left_out = tracks.len() - observed.processes as usize;
    coverage.notes.extend((left_out > 0).then(|| {
        format!(
            "{left_out} processes have too few samples in this window and are left out: they are new, or it is old and narrow"
        )
    }));
    Ok(ObservedNodes { observed, coverage, window: Some(plan.window) })
}

/// Each process's counters as of the time in which any with its key ran, so that their rates add up. Those of a process
/// and of its successor would otherwise pass for two at once.
pub fn aligned<'a, Name, Key: Ord>(
    tracks: &'a [(Name, &Track)],
    key: impl Fn(&'a Name) -> Key,
    window: Window,
) -> Vec<(&'a Name, Counters)> {
    let counted = Vec::from_iter(
        tracks.iter().filter_map(|(name, track)| Some((name, track.life_in(window)?, track.counters(window)?))),
    );
    let mut spans = BTreeMap::<Key, Window>::new();
    for &(name, life, _) in &counted {
        spans.entry(key(name)).and_modify(|span| *span = span.hull(life)).or_insert(life);
    }
    let ns = |window: Window| window.seconds() * SECOND_NS;
    counted.into_iter().map(|(name, life, counters)| (name, counters.within(ns(life), ns(spans[&key(name)])))).collect()
}

#[test]
fn a_process_and_its_successor_keep_one_core_busy_and_two_at_once_two() {
    use ubdiag_protocol::report::Software;
    use ubdiag_protocol::vitals::{ProcessVitals, Vitals};
    let cores = |lives: [std::ops::RangeInclusive<u64>; 2]| {
        let store = crate::vitals::Store::default();
        for second in (0..=600_u64).step_by(2) {
            let process = |(pid, life): (u32, &std::ops::RangeInclusive<u64>)| {
                let ns = second.checked_sub(*life.start()).filter(|_| life.contains(&second))? * SECOND_NS;
                let software = Software { task_clock_ns: Some(ns), throttled_ns: Some(ns / 2), ..Software::default() };
                let counters = Some(Counters { elapsed_ns: ns, software, levels: Vec::new() });
                Some(ProcessVitals { pid, counters, ..ProcessVitals::default() })
            };
            store.take(
                "n",
                Vitals { processes: (1..).zip(&lives).filter_map(process).collect(), ..Vitals::default() },
                second,
            );
        }
        let nodes = store.nodes();
        let tracks = Vec::from_iter(nodes["n"].tracks.iter().map(|track| ((), track)));
        let all = aligned(&tracks, |()| (), Window { from: 100, to: u64::MAX });
        let sum = all[0].1.beside(&all[1].1);
        assert_eq!(sum.software.throttled_ns, Some(sum.elapsed_ns / 2));
        sum.busy_cores()
    };
    assert_eq!([cores([0..=350, 350..=600]), cores([0..=600, 0..=600])], [Some(1.0), Some(2.0)]);
}
