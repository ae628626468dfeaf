//! `cluster outliers`: gives the analysis each point's nodes, targets and links, and tells culprits from victims.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ubdiag_analysis::outliers::{self, Cell, FEWEST_PEERS, Shift};
use ubdiag_protocol::report::{DiagnosisQuery, Labels, Outlier, OutliersReport, Place, Series, Window};

use super::blame::blame;
use super::grid::{self, Grid, Parts, add};
use super::peers::PeerNames;
use super::{Context, QueryError, ROUND_STEPS, coverage, parallel, plan, step_for};
use crate::history::{NodeInfo, Plan, View};

const MOST_OLDER_STEPS: u64 = 30;
/// At least so many of the last seconds are steps of their own, so that a new fault shows at once.
const RECENT_SECONDS: u64 = 15;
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
    /// Each peer, and the nodes that call it, in order.
    calls: Vec<(String, Vec<usize>)>,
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
    let step = step_for(window, MOST_OLDER_STEPS, &ROUND_STEPS);
    let recent = (window.to.saturating_sub(RECENT_SECONDS) / 10 * 10).max(window.from);
    let mut steps = super::steps(view, Window { to: recent, ..window }, step);
    let from = steps.last().map_or(recent, |last| last.window.to);
    steps.extend(super::steps(view, Window { from, ..window }, 1));
    steps
}

pub fn survey(view: &View, context: &Context, query: &DiagnosisQuery) -> Result<Survey, QueryError> {
    let whole = plan(view, context, &query.scope)?;
    let (steps, names) = (steps(view, whole.window), PeerNames::new(&context.members));
    let (nodes, placed) = grid::place(&steps, |_| true);
    let mut points = BTreeMap::<Series, BTreeMap<String, Parts>>::new();
    for (series, parts) in
        grid::by_series(&placed, |series| series)?.into_iter().filter(|(series, _)| *series != Series::other())
    {
        let peer = names.resolve(&series.peer);
        points.entry(series.without_peer()).or_default().entry(peer).or_default().extend(parts);
    }
    let matches_none = !context.members.iter().any(|member| query.scope.admits(&member.node.name, &member.node.labels));
    if matches_none && query.scope != query.scope.on_all_nodes() {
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

    let (mut points_of, mut calls) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
    for (series, judged) in &judged {
        *points_of.entry(series.program.clone()).or_default() += 1;
        judged
            .calls
            .iter()
            .for_each(|(peer, callers)| calls.entry((&*series.program, &**peer)).or_default().push(callers));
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
    let numbers = HashMap::<&str, usize>::from_iter(nodes.iter().map(|node| &*node.name).zip(0..));
    blame(&mut outliers, |node, program, peer| {
        let callers = calls.get(&(program, peer)).into_iter().flatten();
        numbers.get(node).is_some_and(|node| callers.into_iter().any(|callers| callers.binary_search(node).is_ok()))
    });
    let stopped = setting.stopped(&judged, &coverage.missing);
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
            let mut callers = Vec::new();
            grid.read(parts, |node, cells| callers.push((node, cells.to_vec())))?;
            let mut callers = Rows::from_iter(callers);
            if !peer.is_empty() {
                // A node's calls to itself cross no link, and so are like no others.
                let local = Vec::from_iter(callers.extract_if(.., |&node, _| self.nodes[node].name == *peer));
                let link = |node: usize| Place::Link { from: self.nodes[node].name.clone(), to: peer.clone() };
                judged.outliers.extend(
                    self.among_nodes(series, &callers, link).into_iter().flatten().filter(|outlier| !outlier.is_busy),
                );
                callers.extend(local);
                judged.calls.push((peer.clone(), callers.keys().copied().collect()));
                let mut sums = vec![[0.0; 2]; self.steps.len()];
                callers.values().for_each(|cells| add(&mut sums, cells));
                targets.push((peer, sums));
            }
            if by_node.is_empty() {
                by_node = callers;
                continue;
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
        for class in self.by_class(&by_node).filter(|class| (FEWEST_PEERS..by_node.len()).contains(&class.len())) {
            let labels = self.nodes[class[0]].labels.iter().map(|(key, value)| format!("{key}={value}"));
            let place = Place::Labelled(Vec::from_iter(labels).join(","));
            let cells = self.as_most_see(&Vec::from_iter(class.iter().map(|node| &by_node[node])));
            judged.outliers.extend(
                outliers::against_past(&cells, &self.seconds).map(|shift| self.outlier(series, place, shift, 0)),
            );
        }
        let all = self.as_most_see(&Vec::from_iter(by_node.values()));
        let only = by_node.keys().next().filter(|_| by_node.len() == 1);
        let place = only.map_or(Place::Everywhere, |&node| Place::Node(self.nodes[node].name.clone()));
        if let Some(shift) = outliers::against_past(&all, &self.seconds) {
            judged.outliers.retain(|outlier| !matches!(outlier.place, Place::Labelled(_)));
            judged.outliers.push(self.outlier(series, place, shift, 0));
        }
        Ok(judged)
    }

    /// The programs that have ceased to make calls on a node that still reports, while they go on elsewhere.
    fn stopped(&self, judged: &[(&Series, Judged)], silent: &[String]) -> Vec<(String, String, u64)> {
        let mut programs = BTreeMap::<&str, Vec<(Option<usize>, bool)>>::new();
        for (series, judged) in judged {
            let ends = programs.entry(&series.program).or_insert_with(|| vec![(None, false); self.nodes.len()]);
            for &(node, end) in &judged.ends {
                ends[node] = (ends[node].0.max(end.ok()), ends[node].1 || end == Err(true));
            }
        }
        programs.retain(|_, ends| ends.iter().any(|(_, is_active)| *is_active));
        let all = programs
            .iter()
            .flat_map(|(program, ends)| self.nodes.iter().zip(ends).map(move |(node, end)| (program, node, end)));
        let stopped = all.filter_map(|(&program, node, &(last, is_active))| {
            let step = last.filter(|_| !is_active && silent.binary_search(&node.name).is_err())?;
            Some((node.name.clone(), program.to_owned(), self.steps[step].window.from))
        });
        stopped.collect()
    }

    fn by_class(&self, rows: &Rows) -> impl Iterator<Item = Vec<usize>> {
        let mut classes = BTreeMap::<usize, Vec<usize>>::new();
        rows.keys().for_each(|&node| classes.entry(self.classes[node]).or_default().push(node));
        classes.into_values()
    }

    /// All their calls, at the median of their means.
    fn as_most_see(&self, rows: &[&Vec<Cell>]) -> Vec<Cell> {
        let mut steps = vec![(0.0, Vec::new()); self.steps.len()];
        for cells in rows {
            for ((all_calls, means), [calls, total_ns]) in
                steps.iter_mut().zip(*cells).filter(|(_, [calls, _])| *calls > 0.0)
            {
                *all_calls += calls;
                means.push(total_ns / calls);
            }
        }
        steps.into_iter().map(|(calls, means)| [calls, (calls * outliers::median(means)).max(0.0)]).collect()
    }

    /// Peers have the same labels. A node whose labels too few share is compared with all.
    fn among_nodes(&self, series: &Series, rows: &Rows, place: impl Fn(usize) -> Place) -> Option<Vec<Outlier>> {
        let (large, small): (Vec<_>, Vec<_>) = self.by_class(rows).partition(|nodes| nodes.len() >= FEWEST_PEERS);
        let (rest, all) =
            (foldhash::HashSet::<usize>::from_iter(small.into_iter().flatten()), Vec::from_iter(rows.keys().copied()));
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
