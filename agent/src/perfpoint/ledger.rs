//! What has been reported of each segment. It is saved with the spool, and can be rebuilt from the batches there.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use ubdiag_protocol::batch::Part;
use ubdiag_protocol::summary::{Counts, Stats, packed};

/// The uid and the random id of a segment.
pub type SegmentKey = (u32, u64);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    pub(super) lost_calls: u64,
    /// By slot.
    pub(super) points: Vec<Reported>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledgers(pub(super) BTreeMap<SegmentKey, Ledger>);

/// Which ledger entries a batch's parts and losses were taken from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Origins {
    /// For each part, its segment and the slot of its first name.
    pub parts: Vec<(SegmentKey, u16)>,
    pub losses: Vec<(SegmentKey, u64)>,
}

impl Ledger {
    pub(super) fn bytes(&self) -> usize {
        self.points
            .iter()
            .map(|point| size_of::<Reported>() + point.stats.histogram.heap_bytes() + point.packed.len())
            .sum()
    }
}

impl Ledgers {
    /// Enters a batch that was reported after these ledgers were saved.
    pub fn replay(&mut self, parts: &[Part], origins: &Origins) {
        for (part, &(segment, first_slot)) in parts.iter().zip(&origins.parts) {
            let points = &mut self.0.entry(segment).or_default().points;
            for (row, stats) in part.rows.iter().filter_map(|row| Some((row, row.stats().ok()?))) {
                let slot = usize::from(first_slot) + row.place();
                points.resize_with(points.len().max(slot + 1), Reported::default);
                points[slot].open().merge(&stats);
                points[slot].pack();
            }
        }
        for &(segment, calls) in &origins.losses {
            self.0.entry(segment).or_default().lost_calls += calls;
        }
    }
}

/// One point's calls. An open histogram takes 512 bytes for each power of two that it spans, and a packed one a few
/// bits for each bucket in use, but costs microseconds at each change.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Stats", into = "Stats")]
pub(super) struct Reported {
    /// Without the histogram, while that is in `packed`.
    stats: Stats,
    packed: Box<[u8]>,
}

impl Reported {
    pub fn packed(&Stats { level, counts, ref histogram }: &Stats) -> Self {
        let mut bytes = Vec::new();
        packed::pack(histogram, &mut bytes);
        Self { stats: Stats { level, counts, ..Stats::default() }, packed: bytes.into() }
    }

    /// It reuses the memory of `stats`.
    pub fn copy_to(&self, stats: &mut Stats) {
        stats.clear();
        stats.merge(&self.stats);
        packed::unpack_into(&self.packed, &mut stats.histogram).expect("it was packed here");
    }

    pub fn counts(&self) -> Counts {
        self.stats.counts
    }

    pub fn open(&mut self) -> &mut Stats {
        packed::unpack_into(&std::mem::take(&mut self.packed), &mut self.stats.histogram).expect("it was packed here");
        &mut self.stats
    }

    pub fn pack(&mut self) {
        if self.stats.histogram.heap_bytes() > 0 {
            *self = Self::packed(&self.stats);
        }
    }
}

impl From<Stats> for Reported {
    fn from(stats: Stats) -> Self {
        Self::packed(&stats)
    }
}

impl From<Reported> for Stats {
    fn from(mut reported: Reported) -> Self {
        std::mem::take(reported.open())
    }
}

impl PartialEq for Reported {
    fn eq(&self, other: &Self) -> bool {
        Stats::from(self.clone()) == Stats::from(other.clone())
    }
}

#[test]
fn a_packed_point_is_the_same_and_far_smaller() {
    let stats = Stats::of((0..15).map(|power| 1000 << power));
    let mut ledger = Ledger { lost_calls: 0, points: vec![stats.clone().into()] };
    let packed_bytes = ledger.bytes();
    assert_eq!(*ledger.points[0].open(), stats);
    assert!(packed_bytes * 30 < ledger.bytes());
}

#[test]
fn a_replayed_ledger_is_packed() {
    let rows = Vec::from_iter((0..64).map(|place| ubdiag_protocol::batch::Row::new(place, &Stats::of([1, 1 << 30]))));
    let (mut ledgers, origins) = (Ledgers::default(), Origins { parts: vec![((0, 1), 0)], losses: Vec::new() });
    ledgers.replay(&[Part { names: [0; 8], pid: 1, rows }], &origins);
    assert!(ledgers.0[&(0, 1)].bytes() < 64 * 200);
}
