//! The stages of the last seconds, under a cap in bytes. Few are ever wanted, so they are searched and not indexed.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use ubdiag_protocol::capture::{Fetched, FetchedStage};
use ubdiag_protocol::clock::SECOND_NS;

use crate::perfpoint::rings::{Drained, Stage};

/// Five seconds of 400,000 stages.
const CAP_BYTES: usize = 64 << 20;
const KEPT_NS: u64 = 6 * SECOND_NS;
const FILTER_BITS: u32 = 17;

pub struct Buffer {
    /// Each with the time at which it was drained.
    rounds: VecDeque<(u64, Drained)>,
    bytes: usize,
    /// Stages that ended before this may be gone.
    whole_since_ns: u64,
}

fn bytes_of(drained: &Drained) -> usize {
    size_of::<Drained>() + drained.ids.capacity() * size_of::<u64>() + drained.stages.capacity() * size_of::<Stage>()
}

fn filter_bit(id: u64) -> usize {
    (id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - FILTER_BITS)) as usize
}

impl Buffer {
    pub fn new(now_ns: u64) -> Self {
        Self { rounds: VecDeque::new(), bytes: 0, whole_since_ns: now_ns }
    }

    pub fn is_empty(&self) -> bool {
        self.rounds.is_empty()
    }

    pub fn extend(&mut self, drained: Vec<Drained>, now_ns: u64) {
        self.bytes += drained.iter().map(bytes_of).sum::<usize>();
        self.rounds.extend(drained.into_iter().map(|drained| (now_ns, drained)));
        while let Some((at_ns, oldest)) =
            self.rounds.pop_front_if(|(at_ns, _)| self.bytes > CAP_BYTES || at_ns.abs_diff(now_ns) > KEPT_NS)
        {
            (self.bytes, self.whole_since_ns) = (self.bytes - bytes_of(&oldest), at_ns);
        }
    }

    pub fn fetch(&self, ids: &[u64], since_ns: u64) -> Fetched {
        let (wanted, mut filter) = (HashSet::<_>::from_iter(ids), vec![0_u64; (1 << FILTER_BITS) / 64]);
        ids.iter().map(|&id| filter_bit(id)).for_each(|bit| filter[bit / 64] |= 1 << (bit % 64));
        let is_wanted =
            |id: &u64| filter[filter_bit(*id) / 64] >> (filter_bit(*id) % 64) & 1 != 0 && wanted.contains(id);
        let (mut fetched, mut sources) =
            (Fetched { blind_ns: vec![(0, self.whole_since_ns)], ..Fetched::default() }, HashMap::new());
        for (at_ns, Drained { names, ids, stages, lost }) in
            self.rounds.iter().rev().take_while(|(at_ns, _)| *at_ns >= since_ns)
        {
            fetched.blind_ns.extend(lost.map(|(_, stretch)| stretch));
            for (place, &id) in ids.iter().enumerate().filter(|(_, id)| is_wanted(id)) {
                if fetched.stages.len() == Fetched::MOST_STAGES {
                    fetched.blind_ns.push((0, *at_ns));
                    return fetched;
                }
                let Stage { end_ns, duration_ns, slot, outcome, .. } = stages[place];
                let source = *sources.entry((Arc::as_ptr(names), slot)).or_insert_with(|| {
                    fetched.sources.push((names.series[usize::from(slot)].clone(), names.pid));
                    fetched.sources.len() as u32 - 1
                });
                fetched.stages.push(FetchedStage {
                    id,
                    source,
                    start_ns: end_ns.saturating_sub(duration_ns),
                    duration_ns,
                    outcome,
                });
            }
        }
        fetched
    }
}
