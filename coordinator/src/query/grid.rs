//! A point's calls and nanoseconds by node and step, from the cheapest section of each block.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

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

/// One point's calls and nanoseconds, by node and step.
pub struct Grid {
    steps: usize,
    cells: Vec<[f32; 2]>,
    has_calls: Vec<bool>,
    buffer: Vec<u8>,
}

impl Grid {
    pub fn new(nodes: usize, steps: usize) -> Self {
        Self { steps, cells: vec![[0.0; 2]; nodes * steps], has_calls: vec![false; nodes], buffer: Vec::new() }
    }

    /// Calls `visit` with each node that has calls, and its cells.
    pub fn read(&mut self, parts: &Parts, mut visit: impl FnMut(usize, &[[f32; 2]])) -> Result<(), ReadError> {
        for (Placed { block, step, nodes }, sections) in parts {
            let columns = block.columns(sections, &mut self.buffer)?;
            let [sources, timed, total_ns, ..] = columns.columns;
            for row in 0..columns.rows {
                let node = *nodes.get(sources.get(row) as usize).ok_or_else(|| block.damaged())? as usize;
                let Some(cell) = self.cells.get_mut(node * self.steps + step) else { continue };
                *cell =
                    [cell[0] + timed.get(row) as i64 as f32, cell[1] + (total_ns.get(row) >> 1) as i64 as f32 * 2.0];
                self.has_calls[node] = true;
            }
        }
        for (node, cells) in
            self.cells.chunks_mut(self.steps).enumerate().filter(|(node, _)| std::mem::take(&mut self.has_calls[*node]))
        {
            visit(node, cells);
            cells.fill([0.0; 2]);
        }
        Ok(())
    }
}

pub fn add(sums: &mut [[f32; 2]], cells: &[[f32; 2]]) {
    sums.iter_mut().zip(cells).for_each(|(sum, cell)| *sum = [sum[0] + cell[0], sum[1] + cell[1]]);
}

/// The nodes that have reported, by their numbers, and the blocks. `admits` sees the labels of the time.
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
                    *numbers.entry(&node.name).or_insert_with(|| super::push(&mut nodes, node.clone()))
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
