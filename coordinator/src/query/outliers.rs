//! `cluster outliers`: gives the analysis each point's nodes, targets and links, and tells culprits from victims.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use ubdiag_analysis::outliers::{self, Cell, FEWEST_PEERS, Shift};
use ubdiag_protocol::report::{DiagnosisQuery, Labels, Outlier, OutliersReport, Place, Series, Window};

use super::grid::{self, Grid, Parts, add};
use super::peers::PeerNames;
use super::{Context, QueryError, STEP_CHOICES, coverage, parallel, plan};
use crate::history::{NodeInfo, Plan, View};

const MOST_OLDER_STEPS: u64 = 30;
/// At least so many of the last seconds are steps of their own, so that a new fault shows at once.
const RECENT_SECONDS: u64 = 15;
/// Of an outlier's excess, for another to account for it.
const ACCOUNTS_FOR: f32 = 0.3;
const MOST_OUTLIERS: usize = 1000;

/// With what `why` needs besides.
pub struct Survey {
    pub report: OutliersReport,
    pub points: Vec<Series>,
    /// Programs whose calls have ceased on a node while they go on elsewhere: the node, the program, and when.
    pub stopped: Vec<(String, String, u64)>,
    pub is_cut: bool,
    /// How many points each program has on a node, at the most.
    pub points_of: HashMap<String, u32>,
}

struct Setting<'a> {
    nodes: &'a [Arc<NodeInfo>],
    /// By node, the number of its set of labels.
    classes: Vec<usize>,
    steps: &'a [Plan],
    seconds: Vec<f32>,
}

#[derive(Default)]
struct Judged {
    outliers: Vec<Outlier>,
    is_compared: bool,
    /// A calling node, and the peer.
    calls: Vec<(usize, String)>,
    /// For each node, the step at which its steady calls ended, or whether it has recent ones.
    ends: Vec<(usize, Result<usize, bool>)>,
}

type Rows = BTreeMap<usize, Vec<Cell>>;

pub fn outliers(view: &View, context: &Context, query: &DiagnosisQuery) -> Result<OutliersReport, QueryError> {
    let mut report = survey(view, context, query)?.report;
    // A change that all nodes share makes none an outlier.
    report
        .outliers
        .retain(|outlier| outlier.peers > 0 && is_asked(outlier.place.node(), &outlier.series.program, context, query));
    Ok(report)
}

/// Peers come from the whole cluster, so `--node` and `--label` only choose among the results.
pub fn is_asked(node: Option<&str>, program: &str, context: &Context, query: &DiagnosisQuery) -> bool {
    let labels =
        |node| context.members.iter().find(|member| member.node.name == node).map(|member| &member.node.labels);
    query.programs.matches(program)
        && node.is_none_or(|node| query.scope.admits(node, labels(node).unwrap_or(&Labels::new())))
}

fn steps(view: &View, window: Window) -> Vec<Plan> {
    let step = STEP_CHOICES.into_iter().find(|step| window.seconds() <= step * MOST_OLDER_STEPS).unwrap_or(86_400);
    let recent = (window.to.saturating_sub(RECENT_SECONDS) / 10 * 10).max(window.from);
    let mut steps = super::steps(view, Window { to: recent, ..window }, step);
    let from = steps.last().map_or(recent, |last| last.window.to);
    steps.extend(super::steps(view, Window { from, ..window }, 1));
    steps
}

pub fn survey(view: &View, context: &Context, query: &DiagnosisQuery) -> Result<Survey, QueryError> {
    let whole = plan(view, context, &query.scope)?;
    let (steps, names) = (steps(view, whole.window), PeerNames::new(&context.members));
    let (nodes, placed) = grid::place(&steps);
    let mut points = BTreeMap::<Series, BTreeMap<String, Parts>>::new();
    for (series, parts) in
        grid::by_series(&placed, |series| series)?.into_iter().filter(|(series, _)| *series != Series::other())
    {
        let peer = names.node_of(&series.peer).unwrap_or(&series.peer).to_owned();
        points.entry(series.without_peer()).or_default().entry(peer).or_default().extend(parts);
    }
    if !context.members.iter().any(|member| query.scope.admits(&member.node.name, &member.node.labels)) {
        return Err(QueryError::Refused("no node matches; 'ubdiag cluster nodes' lists them".into()));
    } else if !query.programs.is_empty() && !points.keys().any(|series| query.programs.matches(&series.program)) {
        return Err(QueryError::Refused(
            "no such program has calls in this window; 'ubdiag cluster show' lists them".into(),
        ));
    }
    let mut numbers = HashMap::new();
    let classes = nodes.iter().map(|node| {
        let next = numbers.len();
        *numbers.entry(&node.labels).or_insert(next)
    });
    let seconds = steps.iter().map(|step| step.window.seconds() as f32).collect();
    let (setting, points) =
        (Setting { nodes: &nodes, classes: classes.collect(), steps: &steps, seconds }, Vec::from_iter(points));
    let judged = parallel::flat_map(
        &points,
        points.len() * nodes.len() * steps.len(),
        || Grid::new(nodes.len(), steps.len()),
        |grid, (series, by_peer)| Ok(vec![(series, setting.judge(grid, series, by_peer)?)]),
    )?;

    let (mut points_of, mut calls) = (HashMap::new(), HashSet::new());
    for (series, judged) in &judged {
        *points_of.entry(series.program.clone()).or_default() += 1;
        calls.extend(judged.calls.iter().map(|(node, peer)| (&*nodes[*node].name, &*series.program, &**peer)));
    }
    let mut outliers = Vec::from_iter(
        judged.iter().flat_map(|(_, judged)| &judged.outliers).filter(|outlier| matters(outlier)).cloned(),
    );
    let mut coverage = coverage::of(view, &whole, context, &query.scope.on_all_nodes());
    outliers.sort_by(|a, b| {
        a.is_over.cmp(&b.is_over).then(b.excess().total_cmp(&a.excess())).then(a.series.cmp(&b.series))
    });
    coverage.notes.extend(
        (outliers.len() > MOST_OUTLIERS)
            .then(|| format!("only the largest {MOST_OUTLIERS} of {} outliers are used", outliers.len())),
    );
    let is_cut = outliers.len() > MOST_OUTLIERS;
    outliers.truncate(MOST_OUTLIERS);
    blame(&mut outliers, |node, program, peer| calls.contains(&(node, program, peer)));
    let mut ends = BTreeMap::<(&str, usize), (Option<usize>, bool)>::new();
    for (series, (node, end)) in
        judged.iter().flat_map(|(series, judged)| judged.ends.iter().map(move |end| (series, end)))
    {
        let (last, is_active) = ends.entry((&series.program, *node)).or_default();
        (*last, *is_active) = ((*last).max(end.ok()), *is_active || *end == Err(true));
    }
    let going_on = HashSet::<&str>::from_iter(
        ends.iter().filter(|(_, (_, is_active))| *is_active).map(|((program, _), _)| *program),
    );
    let stopped = ends.iter().filter_map(|(&(program, node), &(last, is_active))| {
        let name = &nodes[node].name;
        let step = last.filter(|_| !is_active && going_on.contains(program) && !coverage.missing.contains(name))?;
        Some((name.clone(), program.to_owned(), steps[step].window.from))
    });
    let stopped = stopped.collect();
    let is_wanted = |series: &Series| {
        query.programs.matches(&series.program) && query.point.as_ref().is_none_or(|point| series.name() == *point)
    };
    let (compared, too_little): (Vec<_>, Vec<_>) =
        judged.iter().filter(|(series, _)| is_wanted(series)).partition(|(_, judged)| judged.is_compared);
    let (compared, too_little) = (compared.len() as u32, too_little.len() as u32);
    let report = OutliersReport { window: whole.window, coverage, outliers, compared, too_little };
    Ok(Survey { report, points: points.iter().map(|(series, _)| series.clone()).collect(), stopped, is_cut, points_of })
}

/// Caches alone make a stage of microseconds take twice as long on one node as on the next. So an outlier must lose a
/// millisecond each second, or be far out and lose 10 µs each call.
fn matters(outlier: &Outlier) -> bool {
    outlier.is_busy
        || outlier.excess() >= 1e6
        || outlier.factor() >= 5.0 && outlier.mean_ns[0] - outlier.mean_ns[1] >= 1e4
}

impl Setting<'_> {
    fn judge(&self, grid: &mut Grid, series: &Series, by_peer: &BTreeMap<String, Parts>) -> Result<Judged, QueryError> {
        let (mut judged, mut by_node, mut targets) = (Judged::default(), Rows::new(), Vec::new());
        for (peer, parts) in by_peer {
            let mut callers = Rows::new();
            grid.read(parts, |node, cells| drop(callers.insert(node, cells.to_vec())))?;
            if !peer.is_empty() {
                // A node's calls to itself cross no link, and so are like no others.
                let remote = Rows::from_iter(
                    callers
                        .iter()
                        .filter(|(node, _)| self.nodes[**node].name != *peer)
                        .map(|(&node, cells)| (node, cells.clone())),
                );
                let link = |node: usize| Place::Link { from: self.nodes[node].name.clone(), to: peer.clone() };
                judged.outliers.extend(
                    self.among_nodes(series, &remote, link).into_iter().flatten().filter(|outlier| !outlier.is_busy),
                );
                judged.calls.extend(callers.keys().map(|&node| (node, peer.clone())));
                let mut sums = vec![[0.0; 2]; self.steps.len()];
                callers.values().for_each(|cells| add(&mut sums, cells));
                targets.push((peer, sums));
            }
            for (node, cells) in callers {
                by_node.entry(node).and_modify(|sums| add(sums, &cells)).or_insert(cells);
            }
        }
        // A caller that is slow to most of its peers is at fault itself.
        let from =
            |outlier: &Outlier| if let Place::Link { from, .. } = &outlier.place { Some(from.clone()) } else { None };
        let mut links = HashMap::<_, usize>::new();
        judged.outliers.iter().for_each(|outlier| *links.entry(from(outlier)).or_default() += 1);
        judged.outliers.retain(|outlier| 2 * links[&from(outlier)] <= targets.len().max(2) && targets.len() > 1);

        let rows = Vec::from_iter(targets.iter().map(|(_, cells)| &cells[..]));
        for (row, shift) in outliers::among_peers(&rows, &self.seconds).into_iter().flatten() {
            judged.outliers.push(self.outlier(series, Place::Target(targets[row].0.clone()), shift, rows.len() - 1));
        }
        let of_nodes = self.among_nodes(series, &by_node, |node| Place::Node(self.nodes[node].name.clone()));
        judged.is_compared = of_nodes.is_some();
        judged.outliers.extend(of_nodes.into_iter().flatten());
        let is_active = |cells: &[Cell]| cells.iter().rev().take(outliers::FEWEST_STEPS).any(|[calls, _]| *calls > 0.0);
        judged.ends.extend(
            by_node.iter().map(|(&node, cells)| (node, outliers::stop(cells, &self.seconds).ok_or(is_active(cells)))),
        );
        // Nodes that are compared only with each other may all have slowed.
        let mut classes = BTreeMap::<usize, Rows>::new();
        by_node.iter().for_each(|(&node, cells)| {
            drop(classes.entry(self.classes[node]).or_default().insert(node, cells.clone()))
        });
        for rows in classes.values().filter(|rows| (FEWEST_PEERS..by_node.len()).contains(&rows.len())) {
            let labels = rows
                .keys()
                .take(1)
                .flat_map(|&node| &self.nodes[node].labels)
                .map(|(key, value)| format!("{key}={value}"));
            let place = Place::Labelled(Vec::from_iter(labels).join(","));
            judged.outliers.extend(
                outliers::against_past(&self.as_most_see(rows), &self.seconds)
                    .map(|shift| self.outlier(series, place, shift, 0)),
            );
        }
        let all = self.as_most_see(&by_node);
        let only = by_node.keys().next().filter(|_| by_node.len() == 1);
        let place = only.map_or(Place::Everywhere, |&node| Place::Node(self.nodes[node].name.clone()));
        if let Some(shift) = outliers::against_past(&all, &self.seconds) {
            judged.outliers.retain(|outlier| !matches!(outlier.place, Place::Labelled(_)));
            judged.outliers.push(self.outlier(series, place, shift, 0));
        }
        Ok(judged)
    }

    /// All their calls, at the median of their means.
    fn as_most_see(&self, rows: &Rows) -> Vec<Cell> {
        let step = |step: usize| {
            let calls: f32 = rows.values().map(|cells| cells[step][0]).sum();
            [calls, (calls * outliers::median(rows.values().map(|cells| cells[step][1] / cells[step][0]))).max(0.0)]
        };
        (0..self.steps.len()).map(step).collect()
    }

    /// Peers have the same labels. A node whose labels too few share is compared with all.
    fn among_nodes(&self, series: &Series, rows: &Rows, place: impl Fn(usize) -> Place) -> Option<Vec<Outlier>> {
        let mut classes = BTreeMap::<usize, Vec<usize>>::new();
        rows.keys().for_each(|&node| classes.entry(self.classes[node]).or_default().push(node));
        let (large, small): (Vec<_>, Vec<_>) = classes.into_values().partition(|nodes| nodes.len() >= FEWEST_PEERS);
        let (rest, all) =
            (HashSet::<usize>::from_iter(small.into_iter().flatten()), Vec::from_iter(rows.keys().copied()));
        let compare = |nodes: &[usize], is_wanted: &dyn Fn(usize) -> bool| {
            let found =
                outliers::among_peers(&Vec::from_iter(nodes.iter().map(|node| &rows[node][..])), &self.seconds)?;
            let wanted = found.into_iter().filter(|(row, _)| is_wanted(nodes[*row]));
            Some(Vec::from_iter(
                wanted.map(|(row, shift)| self.outlier(series, place(nodes[row]), shift, nodes.len() - 1)),
            ))
        };
        let of_rest = (!rest.is_empty()).then(|| compare(&all, &|node| rest.contains(&node))).flatten();
        large
            .iter()
            .filter_map(|nodes| compare(nodes, &|_| true))
            .chain(of_rest)
            .reduce(|all, more| [all, more].concat())
    }

    fn outlier(&self, series: &Series, place: Place, shift: Shift, peers: usize) -> Outlier {
        let Shift { is_busy, steps, mean_ns, calls_per_second } = shift;
        let when = self.steps[steps.start].window.hull(self.steps[steps.end - 1].window);
        let is_over = steps.end + outliers::FEWEST_STEPS < self.steps.len();
        Outlier {
            place,
            series: series.clone(),
            is_busy,
            when,
            is_over,
            mean_ns,
            calls_per_second,
            peers: peers as u32,
            victim_of: None,
        }
    }
}

/// A delay shows in every stage around it and in every caller, with the same excess. The innermost stage is the
/// shortest, so there it is the largest factor. Puts the culprits first, the costliest before the others.
fn blame(outliers: &mut [Outlier], calls: impl Fn(&str, &str, &str) -> bool) {
    let rank = |outlier: &Outlier| (outlier.is_busy, outlier.is_busy && !matches!(outlier.place, Place::Node(_)));
    outliers.sort_by(|a, b| rank(a).cmp(&rank(b)).then(b.factor().total_cmp(&a.factor())));
    let reaches = |culprit: &Outlier, victim: &Outlier| match (&victim.place, &culprit.place) {
        (Place::Everywhere | Place::Labelled(_), _) => true,
        (Place::Node(node), Place::Link { from, .. }) => node == from,
        (Place::Target(peer), Place::Link { from, to }) => peer == from || peer == to,
        (Place::Link { from, to }, Place::Link { from: back_from, to: back_to }) => {
            [from, to] == [back_from, back_to] || [to, from] == [back_from, back_to]
        }
        (Place::Link { from, .. }, Place::Node(node) | Place::Target(node)) if from == node => true,
        (Place::Node(node), place) if place.node().is_some_and(|peer| calls(node, &victim.series.program, peer)) => {
            true
        }
        (place, other) => place.node() == other.node(),
    };
    for at in 0..outliers.len() {
        let (earlier, [victim, ..]) = outliers.split_at_mut(at) else { continue };
        let accounts_for = |culprit: &&Outlier| match (culprit.is_busy, victim.is_busy) {
            (false, false) => culprit.excess() >= ACCOUNTS_FOR * victim.excess() && reaches(culprit, victim),
            (true, true) => culprit.place.node() == victim.place.node(),
            _ => false,
        };
        let culprit = earlier.iter().filter(|other| other.when.overlaps(victim.when)).find(accounts_for);
        victim.victim_of =
            culprit.map(|culprit| culprit.victim_of.clone().unwrap_or((culprit.place.clone(), culprit.series.clone())));
    }
    let order = |outlier: &Outlier| (outlier.victim_of.is_some(), outlier.is_over, outlier.is_busy);
    outliers.sort_by(|a, b| order(a).cmp(&order(b)).then(b.excess().total_cmp(&a.excess())));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_200_nodes_the_busy_and_the_slow_one_stand_out_and_a_slower_labelled_class_does_not() {
        let class = |node: usize| usize::from(node >= 190);
        let nodes =
            Vec::from_iter((0..200).map(|node| Arc::new(NodeInfo { name: node.to_string(), labels: Labels::new() })));
        let steps =
            Vec::from_iter((0..30).map(|from| Plan { window: Window { from, to: from + 1 }, blocks: Vec::new() }));
        let mut random = fastrand::Rng::with_seed(1);
        let mut cell = |node: usize| {
            let calls = if node == 5 { 3000.0 } else { 1000.0 } * (0.9 + 0.2 * random.f32());
            [calls, calls * if node == 9 || class(node) == 1 { 3e4 } else { 1e4 } * (0.9 + 0.2 * random.f32())]
        };
        let rows = Rows::from_iter((0..200).map(|node| (node, steps.iter().map(|_| cell(node)).collect())));
        let verdicts = |classes: Vec<usize>| {
            let setting = Setting { nodes: &nodes, classes, steps: &steps, seconds: vec![1.0; 30] };
            let found = setting.among_nodes(&Series::default(), &rows, |node| Place::Node(node.to_string())).unwrap();
            Vec::from_iter(found.into_iter().filter(matters).map(|outlier| (outlier.place, outlier.is_busy)))
        };
        assert_eq!(
            verdicts((0..200).map(class).collect()),
            [(Place::Node("5".into()), true), (Place::Node("9".into()), false)]
        );
        assert_eq!(verdicts(vec![0; 200]).len(), 12);
    }
}
