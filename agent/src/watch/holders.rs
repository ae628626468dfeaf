//! Choosing the few keys or sites of a process whose live bytes are streamed.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::Arc;

use ubdiag_protocol::vitals::{Holder, HolderName, MOST_HOLDERS};

/// The share of the way to a holder's bytes that its average goes each time. It so remembers a few minutes.
const SMOOTHING: f64 = 0.01;

#[derive(Default)]
pub struct Holders {
    pub chosen: Vec<Holder>,
    averages: HashMap<u32, f64>,
}

impl Holders {
    /// Half are the largest, and half those furthest above their average, so that a small leak shows beside large pools.
    pub fn update(&mut self, all: impl Iterator<Item = (HolderName, u64)>) {
        let is_first = self.averages.is_empty();
        let rate = |(name, bytes): (HolderName, u64)| {
            let hasher = foldhash::fast::FixedState::default();
            // A site's largest stack may change.
            let id = match &name {
                HolderName::Site { frame, .. } => hasher.hash_one(frame),
                key => hasher.hash_one(key),
            } as u32;
            let average = self.averages.entry(id).or_insert(if is_first { bytes as f64 } else { 0.0 });
            *average += (bytes as f64 - *average) * SMOOTHING;
            (Holder { id, bytes, name: Some(Arc::new(name)) }, (bytes as f64 - *average) as i64)
        };
        let mut all = Vec::from_iter(all.map(rate));
        all.sort_by_key(|(holder, _)| Reverse(holder.bytes));
        let largest = all.len().min(MOST_HOLDERS / 4);
        all[largest..].sort_by_key(|(holder, excess)| Reverse((*excess, holder.bytes)));
        self.chosen = all.into_iter().take(MOST_HOLDERS / 2).map(|(holder, _)| holder).collect();
    }
}
