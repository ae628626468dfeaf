//! A point's calls and nanoseconds by node and step, from the cheapest section of each block.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ubdiag_analysis::outliers::Cell;
use ubdiag_protocol::report::Series;

use crate::history::{Block, NodeInfo, Plan, ReadError};

const LEFT_OUT: u32 = u32::MAX;

/// A block, the step that it lies in, and for each of its sources the number of the node.
pub struct Placed {
    block: Arc<Block>,
    step: usize,
    nodes: Vec<u32>,
}

pub type Parts<'a> = super::parts::Parts<'a, Placed>;

/// A node's number, and its cells.
pub type Row<'a> = (usize, &'a [Cell]);

/// One point's calls and nanoseconds, by node and step.
pub struct Grid {
    steps: usize,
    cells: Vec<Cell>,
    has_calls: Vec<bool>,
    buffer: Vec<u8>,
}

impl Grid {
    pub fn new(nodes: usize, steps: usize) -> Self {
        Self { steps, cells: vec![[0.0; 2]; nodes * steps], has_calls: vec![false; nodes], buffer: Vec::new() }
    }

    /// Calls `visit` with each node that has calls, and its cells.
    pub fn read(&mut self, parts: &Parts, mut visit: impl FnMut(usize, &[Cell])) -> Result<(), ReadError> {
        self.add(parts)?;
        self.rows().for_each(|(node, cells)| visit(node, cells));
        self.clear();
        Ok(())
    }

    pub fn add(&mut self, parts: &Parts) -> Result<(), ReadError> {
        for_each_source(parts, &mut self.buffer, |placed, source, own| {
            let node = placed.nodes[source] as usize;
            if let Some(cell) = self.cells.get_mut(node * self.steps + placed.step) {
                (*cell, self.has_calls[node]) = ([cell[0] + own[0], cell[1] + own[1]], true);
            }
        })
    }

    pub fn absorb(&mut self, other: &Self) {
        for (node, cells) in other.rows() {
            add(&mut self.cells[node * self.steps..][..self.steps], cells);
            self.has_calls[node] = true;
        }
    }

    /// The nodes that have calls, in order.
    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.cells.chunks(self.steps.max(1)).enumerate().filter(|&(node, _)| self.has_calls[node])
    }

    pub fn clear(&mut self) {
        for (cells, has_calls) in self.cells.chunks_mut(self.steps.max(1)).zip(&mut self.has_calls) {
            if std::mem::take(has_calls) {
                cells.fill([0.0; 2]);
            }
        }
    }
}

#[inline(always)]
fn for_each_source(
    parts: &Parts,
    buffer: &mut Vec<u8>,
    mut visit: impl FnMut(&Placed, usize, Cell),
) -> Result<(), ReadError> {
    for (placed, sections) in parts {
        let columns = placed.block.columns(sections, buffer)?;
        let [sources, timed, total_ns, ..] = columns.columns;
        for row in 0..columns.rows {
            let source = Some(sources.get(row) as usize).filter(|&source| source < placed.nodes.len());
            let cell = [timed.get(row) as i64 as f32, (total_ns.get(row) >> 1) as i64 as f32 * 2.0];
            visit(placed, source.ok_or_else(|| placed.block.damaged())?, cell);
        }
    }
    Ok(())
}

/// By step, over the nodes that `admits` takes with the labels of the time.
pub fn sum(parts: &Parts, steps: usize, admits: impl Fn(&NodeInfo) -> bool) -> Result<Vec<Cell>, ReadError> {
    let mut sums = vec![[0.0; 2]; steps];
    for_each_source(parts, &mut Vec::new(), |Placed { block, step, .. }, source, cell| {
        if admits(&block.index.nodes[block.index.sources[source].node as usize].0) {
            add(&mut sums[*step..], &[cell]);
        }
    })?;
    Ok(sums)
}

pub fn add(sums: &mut [Cell], cells: &[Cell]) {
    sums.iter_mut().zip(cells).for_each(|(sum, cell)| *sum = [sum[0] + cell[0], sum[1] + cell[1]]);
}

/// The nodes that have reported, by their numbers and with their newest labels, and the blocks. `admits` sees the labels of the time.
pub fn place(steps: &[Plan], admits: impl Fn(&NodeInfo) -> bool) -> (Vec<Arc<NodeInfo>>, Vec<Placed>) {
    let (mut nodes, mut numbers, mut by_address) =
        (Vec::<Arc<NodeInfo>>::new(), HashMap::new(), foldhash::HashMap::default());
    let mut placed = Vec::new();
    for (step, block) in
        steps.iter().enumerate().flat_map(|(step, plan)| plan.blocks.iter().map(move |block| (step, block)))
    {
        let number = |source: &crate::history::Source| {
            let node = &block.index.nodes[source.node as usize].0;
            *by_address.entry(Arc::as_ptr(node)).or_insert_with(|| {
                if admits(node) {
                    let number = *numbers.entry(&node.name).or_insert_with(|| super::push(&mut nodes, node.clone()));
                    nodes[number as usize] = node.clone();
                    number
                } else {
                    LEFT_OUT
                }
            })
        };
        placed.push(Placed { block: block.clone(), step, nodes: block.index.sources.iter().map(number).collect() });
    }
    (nodes, placed)
}

pub fn by_series(
    placed: &[Placed],
    merge_under: impl Fn(Series) -> Series,
) -> Result<BTreeMap<Series, Parts<'_>>, ReadError> {
    super::parts::by_series(placed, |placed| &placed.block, |series| Some(merge_under(series)))
}
