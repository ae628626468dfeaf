//! Merges blocks into rows, from the coarsest sections that serve.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ubdiag_protocol::report::{Group, GroupBy, PointQuery, PointRow, PointsQuery, Series, Spread};
use ubdiag_protocol::summary::Stats;

use super::parallel::Summing;
use super::peers::PeerNames;
use super::{QueryError, find_point, parallel, push};
use crate::history::{Block, NodeInfo, ReadError, Sections};

/// More would not fit a frame, and nobody reads them.
const MOST_ROWS: usize = 500_000;
const LEFT_OUT: u32 = u32::MAX;

/// What to find out besides each row's figures.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    Figures,
    /// The node count and the slowest node.
    Spread,
    /// That, and which nodes they are.
    Nodes,
    /// All its calls.
    Stats,
}

impl Wanted {
    fn has_spread(self) -> bool {
        matches!(self, Self::Spread | Self::Nodes)
    }
}

pub struct Merged {
    pub row: PointRow,
    pub nodes: Vec<Arc<NodeInfo>>,
    pub stats: Option<Box<Stats>>,
}

type Parts<'a> = super::parts::Parts<'a, Route<'a>>;

/// With `peers`, rows are by peer, and only of the calls that have one.
pub fn rows(
    blocks: &[Arc<Block>],
    peers: &Option<PeerNames>,
    query: &PointsQuery,
    wanted: Wanted,
) -> Result<Vec<Merged>, QueryError> {
    let routes = Routes::new(blocks, query);
    let by_series = Vec::from_iter(routes.by_series(|series| match peers {
        _ if !query.selection.admits(&series) => None,
        None => Some(series.without_peer()),
        Some(_) if series.peer.is_empty() => None,
        Some(peers) => Some(Series { peer: peers.resolve(&series.peer), ..series }),
    })?);
    let row_count = AtomicUsize::new(0);
    let new = || Limited { merger: Merger::new(&routes, wanted), query, row_count: &row_count };
    parallel::sum_up(&by_series, |(route, _): &(&Route, _)| route.members.len(), new)
}

/// A merger that gives up once a report is too large.
struct Limited<'a> {
    merger: Merger<'a>,
    query: &'a PointsQuery,
    row_count: &'a AtomicUsize,
}

impl<'a> Summing<'a> for Limited<'a> {
    type Point = Series;
    type Part = (&'a Route<'a>, Sections);
    type Out = Merged;

    fn add(&mut self, _: &Series, (route, sections): &Self::Part) -> Result<(), QueryError> {
        Ok(self.merger.add(route, sections)?)
    }

    fn absorb(&mut self, Self { merger: other, .. }: Self) {
        self.merger.groups.iter_mut().zip(&other.groups).for_each(|(own, other)| own.merge(other));
        for &member in &other.members.touched {
            let MemberSums { total_ns, timed, .. } = other.members.sums[member as usize];
            self.merger.members.add(member, timed, total_ns);
        }
    }

    fn finish(&mut self, series: &Series) -> Result<Vec<Merged>, QueryError> {
        let merged = self.merger.finish(series, self.query);
        if self.row_count.fetch_add(merged.len(), Relaxed) + merged.len() > MOST_ROWS {
            let advice = "narrow it with --filter, --program or --node";
            return Err(QueryError::Refused(format!("the report would have more than {MOST_ROWS} rows; {advice}")));
        }
        Ok(merged)
    }
}

/// The point that `query` names, and all its calls.
pub fn one_point(blocks: &[Arc<Block>], query: &PointQuery) -> Result<(Series, Stats), QueryError> {
    let routes = Routes::new(
        blocks,
        &PointsQuery { scope: query.scope.clone(), selection: Default::default(), by: GroupBy::Nothing },
    );
    let (by_series, mut merger) =
        (routes.by_series(|series| Some(series.without_peer()))?, Merger::new(&routes, Wanted::Figures));
    let series = find_point(by_series.keys(), query)?;
    by_series[&series].iter().try_for_each(|(route, sections)| merger.add(route, sections))?;
    let stats = merger.groups.pop().filter(|stats| stats.counts != Default::default());
    Ok((series, stats.ok_or_else(|| QueryError::Refused(super::no_calls_there(query)))?))
}

/// Where the calls of each block's sources go.
struct Routes<'a> {
    groups: Vec<Group>,
    /// A member is a node within a group.
    members: Vec<(u32, &'a Arc<NodeInfo>)>,
    blocks: Vec<Route<'a>>,
}

struct Route<'a> {
    block: &'a Block,
    /// By source, its member or [`LEFT_OUT`].
    members: Vec<u32>,
    whole: Destination,
    cohorts: Vec<Destination>,
}

/// Where a run of sources goes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Destination {
    Nowhere,
    Group(u32),
    Mixed,
}

impl<'a> Routes<'a> {
    /// `merge_under` gives the series whose row a stored one goes into, if any.
    fn by_series(
        &self,
        merge_under: impl Fn(Series) -> Option<Series>,
    ) -> Result<BTreeMap<Series, Parts<'_>>, ReadError> {
        super::parts::by_series(&self.blocks, |route| route.block, merge_under)
    }

    fn new(blocks: &'a [Arc<Block>], query: &PointsQuery) -> Self {
        let mut routes = Self { groups: Vec::new(), members: Vec::new(), blocks: Vec::new() };
        let (mut group_numbers, mut member_numbers) = (HashMap::new(), HashMap::new());
        let mut known = foldhash::HashMap::<(*const NodeInfo, u32), u32>::default();
        for block in blocks {
            let member_of = |node: &'a Arc<NodeInfo>, pid| {
                let pid = if query.by == GroupBy::Process { pid } else { 0 };
                *known.entry((Arc::as_ptr(node), pid)).or_insert_with(|| {
                    if !query.scope.admits(&node.name, &node.labels) {
                        return LEFT_OUT;
                    }
                    let group = *group_numbers
                        .entry(group_of(node, pid, &query.by))
                        .or_insert_with_key(|group| push(&mut routes.groups, group.clone()));
                    *member_numbers
                        .entry((group, &node.name))
                        .or_insert_with(|| push(&mut routes.members, (group, node)))
                })
            };
            let (index, mut member_of) = (&block.index, member_of);
            let members: Vec<_> = index
                .sources
                .iter()
                .map(|source| member_of(&index.nodes[source.node as usize].0, source.pid))
                .collect();
            let destination = |members: &[u32]| {
                let each = members.iter().map(|&member| {
                    routes
                        .members
                        .get(member as usize)
                        .map_or(Destination::Nowhere, |(group, _)| Destination::Group(*group))
                });
                each.reduce(|a, b| if a == b { a } else { Destination::Mixed }).unwrap_or(Destination::Nowhere)
            };
            let (whole, cohorts) = (
                destination(&members),
                index.cohorts.iter().map(|run| destination(&members[run.start as usize..run.end as usize])).collect(),
            );
            if whole != Destination::Nowhere {
                routes.blocks.push(Route { block, members, whole, cohorts });
            }
        }
        routes
    }
}

fn group_of(node: &NodeInfo, pid: u32, by: &GroupBy) -> Group {
    match by {
        GroupBy::Nothing | GroupBy::Peer => Group::All,
        GroupBy::Node | GroupBy::Link => Group::Node(node.name.clone()),
        GroupBy::Process => Group::Process { node: node.name.clone(), pid: (pid != 0).then_some(pid) },
        GroupBy::Label(key) => Group::Label(node.labels.get(key).cloned()),
    }
}

/// Sums up one series at a time.
struct Merger<'a> {
    routes: &'a Routes<'a>,
    wanted: Wanted,
    groups: Vec<Stats>,
    members: Members,
    buffers: [Vec<u8>; 2],
}

struct Members {
    sums: Vec<MemberSums>,
    /// Those that have calls.
    touched: Vec<u32>,
}

#[derive(Clone, Copy, Default)]
struct MemberSums {
    total_ns: u128,
    timed: u64,
    has_calls: bool,
}

impl Members {
    #[inline]
    fn add(&mut self, member: u32, timed: u64, total_ns: u128) {
        let Some(sums) = self.sums.get_mut(member as usize) else { return };
        (sums.timed, sums.total_ns) = (sums.timed.wrapping_add(timed), sums.total_ns.wrapping_add(total_ns));
        if !std::mem::replace(&mut sums.has_calls, true) {
            self.touched.push(member);
        }
    }
}

impl<'a> Merger<'a> {
    fn new(routes: &'a Routes<'a>, wanted: Wanted) -> Self {
        let members = Members { sums: vec![MemberSums::default(); routes.members.len()], touched: Vec::new() };
        Self {
            routes,
            wanted,
            groups: vec![Stats::default(); routes.groups.len()],
            members,
            buffers: Default::default(),
        }
    }

    fn add(&mut self, route: &Route, sections: &Sections) -> Result<(), ReadError> {
        let (block, [column_buffer, buffer]) = (route.block, &mut self.buffers);
        if let Destination::Group(group) = route.whole {
            block.add_summary(sections, &mut self.groups[group as usize], buffer)?;
            if !self.wanted.has_spread() {
                return Ok(());
            }
        }
        let columns = block.columns(sections, column_buffer)?;
        let [sources, timed, total_low, total_high] = columns.columns;
        for row in (0..columns.rows).filter(|_| self.wanted.has_spread()) {
            let member = route.members.get(sources.get(row) as usize).copied().unwrap_or(LEFT_OUT);
            self.members.add(
                member,
                timed.get(row),
                u128::from(total_high.get(row)) << 64 | u128::from(total_low.get(row)),
            );
        }
        if route.whole != Destination::Mixed {
            return Ok(());
        }
        for cohort in block.cohorts(sections, buffer)? {
            match *route.cohorts.get(cohort.number as usize).ok_or_else(|| block.damaged())? {
                Destination::Nowhere => {}
                Destination::Group(group) if cohort.stats.is_empty() => {
                    block.add_summary(sections, &mut self.groups[group as usize], buffer)?
                }
                Destination::Group(group) => block.add_encoded(&cohort.stats, &mut self.groups[group as usize])?,
                Destination::Mixed => block.rows(&columns, &cohort, block.file.read(cohort.chunk, buffer)?, |row| {
                    let member = self.routes.members.get(route.members[row.source as usize] as usize);
                    member.map_or(Ok(()), |(group, _)| row.add_to(&mut self.groups[*group as usize]))
                })?,
            }
        }
        Ok(())
    }

    fn finish(&mut self, series: &Series, query: &PointsQuery) -> Vec<Merged> {
        let mut nodes_of = foldhash::HashMap::<u32, Vec<(&Arc<NodeInfo>, Option<u64>)>>::default();
        for member in self.members.touched.drain(..) {
            let (group, node) = self.routes.members[member as usize];
            let MemberSums { total_ns, timed, .. } = std::mem::take(&mut self.members.sums[member as usize]);
            nodes_of
                .entry(group)
                .or_default()
                .push((node, total_ns.checked_div(timed.into()).map(|avg_ns| avg_ns as u64)));
        }
        let (merges_nodes, mut rows) = (query.by.merges_nodes(), Vec::new());
        for (number, stats) in (0..).zip(&mut self.groups) {
            if stats.counts.ticks() > 0 && query.selection.admits_level(stats.level) {
                let nodes = nodes_of.remove(&number).unwrap_or_default();
                let means = nodes.iter().filter_map(|&(node, avg_ns)| Some((avg_ns?, std::cmp::Reverse(&node.name))));
                let slowest = means.max().map(|(avg_ns, name)| (name.0.clone(), avg_ns));
                let spread = merges_nodes.then_some(Spread { nodes: nodes.len() as u32, slowest });
                let group = self.routes.groups[number as usize].clone();
                let row = PointRow {
                    series: series.clone(),
                    group,
                    level: stats.level,
                    figures: stats.figures(None, None),
                    spread,
                };
                let nodes =
                    nodes.iter().filter(|_| self.wanted == Wanted::Nodes).map(|&(node, _)| node.clone()).collect();
                rows.push(Merged {
                    row,
                    nodes,
                    stats: (self.wanted == Wanted::Stats).then(|| Box::new(stats.clone())),
                });
            }
            stats.clear();
        }
        rows
    }
}
