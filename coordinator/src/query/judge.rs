//! One point's outliers: gives the analysis its links, its targets, its nodes and its past.

use std::collections::HashMap;
use std::sync::Arc;

use ubdiag_analysis::outliers::{self, Cell, FEWEST_PEERS, Shift};
use ubdiag_protocol::report::{Outlier, Place, Series};

use super::QueryError;
use super::grid::{Grid, Parts, Row, add};
use super::parallel::Summing;
use crate::history::{NodeInfo, Plan};

pub struct Setting<'a> {
    pub nodes: &'a [Arc<NodeInfo>],
    /// By node, the number of its set of labels.
    classes: Vec<usize>,
    pub steps: &'a [Plan],
    seconds: Vec<f32>,
}

pub struct Judged<'a> {
    pub series: &'a Series,
    pub outliers: Vec<Outlier>,
    pub is_compared: bool,
    /// Each peer, and the nodes that call it, in order.
    pub calls: Vec<(&'a str, Vec<usize>)>,
    /// For each node, the step at which its steady calls ended, or whether it has recent ones.
    pub ends: Vec<(usize, Result<usize, bool>)>,
}

/// Takes a point's calls peer by peer.
pub struct Judge<'a> {
    setting: &'a Setting<'a>,
    to_one_peer: Grid,
    to_all: Grid,
    targets: Vec<Target<'a>>,
}

struct Target<'a> {
    peer: &'a str,
    callers: Vec<usize>,
    cells: Vec<Cell>,
    /// With the caller.
    slow_links: Vec<(usize, Outlier)>,
}

impl<'a> Judge<'a> {
    pub fn new(setting: &'a Setting) -> Self {
        let [to_one_peer, to_all] = [(); 2].map(|()| Grid::new(setting.nodes.len(), setting.steps.len()));
        Self { setting, to_one_peer, to_all, targets: Vec::new() }
    }
}

impl<'a> Summing<'a> for Judge<'a> {
    type Point = Series;
    type Part = (String, Parts<'a>);
    type Out = Judged<'a>;

    fn add(&mut self, series: &Series, (peer, parts): &'a Self::Part) -> Result<(), QueryError> {
        if peer.is_empty() {
            return Ok(self.to_all.add(parts)?);
        }
        self.to_one_peer.add(parts)?;
        self.targets.push(self.setting.target(series, peer, self.to_one_peer.rows().collect()));
        self.to_all.absorb(&self.to_one_peer);
        self.to_one_peer.clear();
        Ok(())
    }

    fn absorb(&mut self, other: Self) {
        self.to_all.absorb(&other.to_all);
        self.targets.extend(other.targets);
    }

    fn finish(&mut self, series: &'a Series) -> Result<Vec<Judged<'a>>, QueryError> {
        let (setting, rows) = (self.setting, Vec::from_iter(self.to_all.rows()));
        self.targets.sort_by_key(|target| target.peer);
        let of_nodes = setting.among_nodes(series, &rows, |node| Place::Node(setting.nodes[node].name.clone()));
        let is_compared = of_nodes.is_some();
        let mut outliers = [slow_links(&self.targets), setting.among_targets(series, &self.targets)].concat();
        outliers.extend(of_nodes.into_iter().flatten().map(|(_, outlier)| outlier));
        outliers.extend(setting.against_past(series, &rows));
        let is_active = |cells: &[Cell]| cells.iter().rev().take(outliers::FEWEST_STEPS).any(|[calls, _]| *calls > 0.0);
        let ends =
            rows.iter().map(|&(node, cells)| (node, outliers::stop(cells, &setting.seconds).ok_or(is_active(cells))));
        let calls = self.targets.drain(..).map(|target| (target.peer, target.callers)).collect();
        let judged = Judged { series, outliers, is_compared, calls, ends: ends.collect() };
        self.to_all.clear();
        Ok(vec![judged])
    }
}

/// A caller that is slow to most of its peers is at fault itself.
fn slow_links(targets: &[Target]) -> Vec<Outlier> {
    let (all, mut counts) = (targets.iter().flat_map(|target| &target.slow_links), HashMap::<usize, usize>::new());
    all.clone().for_each(|(caller, _)| *counts.entry(*caller).or_default() += 1);
    all.filter(|(caller, _)| 2 * counts[caller] <= targets.len()).map(|(_, outlier)| outlier.clone()).collect()
}

impl<'a> Setting<'a> {
    pub fn new(nodes: &'a [Arc<NodeInfo>], steps: &'a [Plan]) -> Self {
        let mut numbers = HashMap::new();
        let classes = nodes.iter().map(|node| {
            let next = numbers.len();
            *numbers.entry(&node.labels).or_insert(next)
        });
        let seconds = steps.iter().map(|step| step.window.seconds() as f32).collect();
        Self { nodes, classes: classes.collect(), steps, seconds }
    }

    fn target(&self, series: &Series, peer: &'a str, mut rows: Vec<Row>) -> Target<'a> {
        let (callers, mut cells) = (rows.iter().map(|(node, _)| *node).collect(), vec![[0.0; 2]; self.steps.len()]);
        rows.iter().for_each(|(_, own)| add(&mut cells, own));
        // A node's calls to itself cross no link, and so are like no others.
        rows.retain(|&(node, _)| self.nodes[node].name != peer);
        let link = |node: usize| Place::Link { from: self.nodes[node].name.clone(), to: peer.into() };
        let mut slow_links = self.among_nodes(series, &rows, link).unwrap_or_default();
        slow_links.retain(|(_, outlier)| !outlier.is_busy);
        Target { peer, callers, cells, slow_links }
    }

    fn among_targets(&self, series: &Series, targets: &[Target]) -> Vec<Outlier> {
        let rows = Vec::from_iter(targets.iter().map(|target| &target.cells[..]));
        let found = outliers::among_peers(&rows, &self.seconds).into_iter().flatten();
        found
            .map(|(row, shift)| self.outlier(series, Place::Target(targets[row].peer.into()), shift, rows.len() - 1))
            .collect()
    }

    /// Peers have the same labels. A node whose labels too few share is compared with all.
    fn among_nodes(
        &self,
        series: &Series,
        rows: &[Row],
        place: impl Fn(usize) -> Place,
    ) -> Option<Vec<(usize, Outlier)>> {
        let (large, small): (Vec<_>, Vec<_>) =
            self.by_class(rows).into_iter().partition(|rows| rows.len() >= FEWEST_PEERS);
        let rest = foldhash::HashSet::from_iter(small.into_iter().flatten().map(|(node, _)| node));
        let compare = |rows: &[Row], is_wanted: &dyn Fn(usize) -> bool| {
            let found = outliers::among_peers(&Vec::from_iter(rows.iter().map(|(_, cells)| *cells)), &self.seconds)?;
            let wanted =
                found.into_iter().map(|(row, shift)| (rows[row].0, shift)).filter(|(node, _)| is_wanted(*node));
            Some(Vec::from_iter(
                wanted.map(|(node, shift)| (node, self.outlier(series, place(node), shift, rows.len() - 1))),
            ))
        };
        let of_rest = (!rest.is_empty()).then(|| compare(rows, &|node| rest.contains(&node))).flatten();
        large.iter().filter_map(|rows| compare(rows, &|_| true)).chain(of_rest).reduce(|all, more| [all, more].concat())
    }

    /// Of all nodes together, or else of those with like labels, which are otherwise compared only with each other.
    fn against_past(&self, series: &Series, rows: &[Row]) -> Vec<Outlier> {
        let slowing = |rows: &[Row]| outliers::against_past(&self.as_most_see(rows), &self.seconds);
        if let Some(shift) = slowing(rows) {
            let place =
                if let [(only, _)] = rows { Place::Node(self.nodes[*only].name.clone()) } else { Place::Everywhere };
            return vec![self.outlier(series, place, shift, 0)];
        }
        let of_class = |class: &Vec<Row>| {
            let shift = slowing(class)?;
            let labels = self.nodes[class[0].0].labels.iter().map(|(key, value)| format!("{key}={value}"));
            Some(self.outlier(series, Place::Labelled(Vec::from_iter(labels).join(",")), shift, 0))
        };
        let classes = self.by_class(rows);
        classes.iter().filter(|class| (FEWEST_PEERS..rows.len()).contains(&class.len())).filter_map(of_class).collect()
    }

    fn by_class<'r>(&self, rows: &[Row<'r>]) -> Vec<Vec<Row<'r>>> {
        let mut rows = rows.to_vec();
        rows.sort_by_key(|&(node, _)| self.classes[node]);
        rows.chunk_by(|a, b| self.classes[a.0] == self.classes[b.0]).map(<[_]>::to_vec).collect()
    }

    /// All their calls, at the median of their means.
    fn as_most_see(&self, rows: &[Row]) -> Vec<Cell> {
        let in_step = |step: usize| {
            let cells = rows.iter().map(|(_, cells)| cells[step]);
            let calls = cells.clone().map(|[calls, _]| calls).sum::<f32>();
            [calls, (calls * ubdiag_analysis::median(cells.map(outliers::mean_ns))).max(0.0)]
        };
        (0..self.steps.len()).map(in_step).collect()
    }

    fn outlier(&self, series: &Series, place: Place, shift: Shift, peers: usize) -> Outlier {
        let Shift { is_busy, steps, mean_ns, calls_per_second } = shift;
        Outlier {
            place,
            series: series.clone(),
            is_busy,
            when: self.steps[steps.start].window.hull(self.steps[steps.end - 1].window),
            is_over: steps.end + outliers::FEWEST_STEPS < self.steps.len(),
            mean_ns,
            calls_per_second,
            peers: peers as u32,
            victim_of: None,
        }
    }
}
