//! Joins the stages that nodes have sent into traces. Ids may collide, so only what overlaps in time is joined.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ubdiag_protocol::capture::{Fetched, Nominee, Outcome, Reason};
use ubdiag_protocol::report::Series;

use crate::history::NodeInfo;

/// Stages further apart than this, and than their clocks' bounds, are of different requests.
const LONGEST_GAP_NS: u64 = 1_000_000;
const MOST_STAGES: usize = 256;
/// A clock that nobody has confirmed must not join everything.
const WIDEST_BOUND_NS: u64 = 1_000_000_000;
const NAMED_NODES: usize = 5;
/// A node's further ones are taken as one.
const BLIND_STRETCHES: usize = 256;
const SILENT: &str = "did not answer";

/// Each node that was expected to answer, and its answer if it did.
pub type Answers = Vec<(Arc<NodeInfo>, Option<Fetched>)>;

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    pub node: Arc<NodeInfo>,
    pub pid: u32,
    pub series: Series,
}

#[derive(Clone, Debug)]
pub struct Stage {
    pub origin: Arc<Origin>,
    pub start_ns: u64,
    pub duration_ns: u64,
    pub clock_bound_ns: u32,
    pub outcome: Outcome,
}

#[derive(Debug)]
pub struct Captured {
    pub id: u64,
    /// It was chosen without regard to how long it took.
    pub is_ordinary: bool,
    /// By start.
    pub stages: Box<[Stage]>,
    /// Why stages may be missing.
    pub partial: Option<Arc<[String]>>,
}

/// Lets all traces share one copy of each origin.
#[derive(Default)]
pub struct Origins {
    known: HashSet<Arc<Origin>>,
    in_use: usize,
}

impl Stage {
    pub fn end_ns(&self) -> u64 {
        self.start_ns.saturating_add(self.duration_ns)
    }
}

impl Captured {
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.stages)
    }

    pub fn stretch_ns(&self) -> (u64, u64) {
        stretch_of(&self.stages)
    }
}

impl Origins {
    fn share(&mut self, origin: Origin) -> Arc<Origin> {
        if self.known.len() > 2 * self.in_use {
            self.known.retain(|origin| Arc::strong_count(origin) > 1);
            self.in_use = self.known.len().max(1024);
        }
        self.known.get(&origin).cloned().unwrap_or_else(|| {
            let origin = Arc::new(origin);
            self.known.insert(origin.clone());
            origin
        })
    }
}

/// `stages` are by start.
fn stretch_of(stages: &[Stage]) -> (u64, u64) {
    (stages.first().map_or(0, |first| first.start_ns), stages.iter().map(Stage::end_ns).max().unwrap_or(0))
}

fn overlap(a: (u64, u64), b: (u64, u64)) -> bool {
    a.0 <= b.1 && b.0 <= a.1
}

/// `absent_node` gives a peer's node, if that is not connected.
pub fn assemble<'a>(
    nominees: &[Nominee],
    answers: &Answers,
    absent_node: impl Fn(&str) -> Option<&'a str>,
    origins: &mut Origins,
) -> Vec<Captured> {
    let mut requests = HashMap::<u64, (Vec<&Nominee>, Vec<Stage>)>::new();
    nominees.iter().for_each(|nominee| requests.entry(nominee.id).or_default().0.push(nominee));
    let earliest_ns = super::earliest_wanted_ns(nominees);
    let mut blind = Vec::new();
    for (node, fetched) in answers.iter().filter_map(|(node, fetched)| Some((node, fetched.as_ref()?))) {
        let (mut shared, clock_bound_ns) =
            (vec![None; fetched.sources.len()], fetched.clock_bound_ns.min(WIDEST_BOUND_NS) as u32);
        for stage in &fetched.stages {
            let source = fetched.sources.get(stage.source as usize).filter(|(series, _)| series.is_of_usual_length());
            let Some(((_, stages), (series, pid))) = requests.get_mut(&stage.id).zip(source) else { continue };
            let origin = shared[stage.source as usize]
                .get_or_insert_with(|| origins.share(Origin { node: node.clone(), pid: *pid, series: series.clone() }));
            stages.push(Stage {
                origin: Arc::clone(origin),
                start_ns: stage.start_ns,
                duration_ns: stage.duration_ns,
                clock_bound_ns,
                outcome: stage.outcome,
            });
        }
        let mut stretches = fetched.blind_ns.iter().copied().filter(|stretch| stretch.1 >= earliest_ns);
        blind.extend(stretches.by_ref().take(BLIND_STRETCHES).map(|stretch| (&*node.name, stretch)));
        blind.extend(stretches.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).map(|rest| (&*node.name, rest)));
    }
    let silent = Vec::from_iter(answers.iter().filter(|(_, fetched)| fetched.is_none()).map(|(node, _)| &*node.name));
    let all_silent = describe(silent.iter().copied(), SILENT);
    let (mut traces, mut reasons) = (Vec::new(), HashSet::<Arc<[String]>>::new());
    for (id, (nominees, stages)) in requests {
        for mut stages in split_by_time(stages) {
            let stretch = stretch_of(&stages);
            // The node's offset may have been corrected between its nomination and its answer.
            let slack_ns = LONGEST_GAP_NS + u64::from(stages[0].clock_bound_ns);
            let nominated = || {
                nominees.iter().filter(|nominee| {
                    overlap((nominee.from_ns.saturating_sub(slack_ns), nominee.to_ns.saturating_add(slack_ns)), stretch)
                })
            };
            if nominated().next().is_none() {
                continue;
            }
            let lossy = describe(
                blind.iter().filter(|(_, blind)| overlap(*blind, stretch)).map(|(name, _)| *name),
                "no longer had all stages of that time",
            );
            let cut = (stages.len() > MOST_STAGES)
                .then(|| format!("it has more than {MOST_STAGES} stages, and the shortest are left out"));
            if cut.is_some() {
                stages.sort_by_key(|stage| std::cmp::Reverse(stage.duration_ns));
                stages.truncate(MOST_STAGES);
                stages.sort_by_key(|stage| stage.start_ns);
            }
            let too_long = (stretch.0 < earliest_ns)
                .then(|| "its first stages may have ended too long before it was noticed".to_owned());
            let absent = Vec::from_iter(stages.iter().filter_map(|stage| absent_node(&stage.origin.series.peer)));
            let silent = if absent.is_empty() {
                all_silent.clone()
            } else {
                describe(silent.iter().chain(&absent).copied(), SILENT)
            };
            let partial: Arc<[String]> = [silent, lossy, cut, too_long].into_iter().flatten().collect();
            reasons.insert(partial.clone());
            let is_ordinary = nominated().any(|nominee| nominee.reason == Reason::Ordinary);
            traces.push(Captured {
                id,
                is_ordinary,
                stages: stages.into(),
                partial: reasons.get(&partial).filter(|partial| !partial.is_empty()).cloned(),
            });
        }
    }
    traces
}

fn split_by_time(mut stages: Vec<Stage>) -> Vec<Vec<Stage>> {
    stages.sort_by_key(|stage| stage.start_ns);
    let (mut traces, mut reach_ns) = (Vec::<Vec<Stage>>::new(), 0_u64);
    // Stages of one node share its clock's error.
    let is_one_node = stages.iter().all(|stage| stage.origin.node == stages[0].origin.node);
    for stage in stages {
        let bound_ns = if is_one_node { 0 } else { stage.clock_bound_ns.into() };
        let is_joined = stage.start_ns.saturating_sub(bound_ns) <= reach_ns;
        reach_ns = reach_ns.max(stage.end_ns().saturating_add(bound_ns + LONGEST_GAP_NS));
        match traces.last_mut().filter(|_| is_joined) {
            Some(trace) => trace.push(stage),
            None => traces.push(vec![stage]),
        }
    }
    traces
}

fn describe<'a>(nodes: impl Iterator<Item = &'a str>, what: &str) -> Option<String> {
    let nodes = Vec::from_iter(std::collections::BTreeSet::from_iter(nodes));
    (!nodes.is_empty()).then(|| format!("{} {what}", ubdiag_protocol::report::some_of(&nodes, NAMED_NODES)))
}
