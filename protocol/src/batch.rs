//! What an agent reports each second, and how a coordinator says which reports it has.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::report::Series;
use crate::summary::{Counts, Stats, packed};

/// One run of an agent. Its batches are numbered from 0.
pub type Incarnation = u64;

/// The changes on one node since its previous batch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    pub incarnation: Incarnation,
    pub sequence: u64,
    /// The second of cluster time that the calls are booked under, fixed when the batch is sealed.
    pub second: u64,
    /// How many seconds, up to and including `second`, the batch accounts for. That is 1 as a rule, more if the agent
    /// was not running, and 0 if another batch accounts for this second. Of several, the last one does.
    pub seconds: u32,
    /// Calls that programs could not record.
    pub lost_calls: u64,
    /// Some programs may be missing altogether: their segments are unreadable, or there is no room for them.
    pub is_partial: bool,
    pub parts: Vec<Part>,
}

/// The changes of up to [`NameSet::CAPACITY`] points of one process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub names: NamesId,
    /// 0 if the calls were made by several processes, one after another.
    pub pid: u32,
    pub rows: Vec<Row>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    /// The point's place in the name set, times 4, plus its level less one.
    place_and_level: u8,
    /// Bad and abandoned calls.
    faults: Option<(u64, u64)>,
    total_ns: u128,
    pub histogram: Packed,
}

/// As [`packed::pack`] writes it. That of a usual second lies inline, which spares ingest an allocation for each row.
#[derive(Clone, Debug, PartialEq)]
pub struct Packed(pub SmallVec<[u8; 64]>);

impl std::ops::Deref for Packed {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Serialize for Packed {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self)
    }
}

impl<'de> Deserialize<'de> for Packed {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(|bytes| Self(SmallVec::from_slice(bytes)))
    }
}

impl Row {
    pub fn new(place: usize, stats: &Stats) -> Self {
        let Counts { bad, abandoned, total_ns, .. } = stats.counts;
        let mut histogram = Vec::new();
        packed::pack(&stats.histogram, &mut histogram);
        let place_and_level = (place % NameSet::CAPACITY) as u8 * 4 + (stats.level.clamp(1, 4) - 1);
        Self {
            place_and_level,
            faults: (bad != 0 || abandoned != 0).then_some((bad, abandoned)),
            total_ns,
            histogram: Packed(SmallVec::from_slice(&histogram)),
        }
    }

    pub fn place(&self) -> usize {
        usize::from(self.place_and_level / 4)
    }

    pub fn level(&self) -> u8 {
        self.place_and_level % 4 + 1
    }

    /// `timed` is the number of calls in the histogram, which does not travel twice.
    pub fn counts(&self, timed: u64) -> Counts {
        let (bad, abandoned) = self.faults.unwrap_or_default();
        Counts { timed, bad, abandoned, total_ns: self.total_ns }
    }

    pub fn stats(&self) -> Result<Stats, packed::Malformed> {
        let mut histogram = Default::default();
        packed::unpack_into(&self.histogram, &mut histogram)?;
        Ok(Stats { level: self.level(), counts: self.counts(histogram.count()), histogram })
    }
}

/// A hash of a [`NameSet`]. Processes with the same points share one, so names travel once a connection.
pub type NamesId = [u8; 8];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NameSet {
    pub program: String,
    /// Module, point and peer.
    pub points: Vec<[String; 3]>,
}

impl NameSet {
    pub const CAPACITY: usize = 64;
    /// The most name sets that a connection knows at once.
    pub const KNOWN: usize = 1024;
    /// Bytes in a name: 63, each of which may have become a 3-byte replacement character.
    pub const LONGEST_NAME: usize = 189;

    pub fn series(&self, place: usize) -> Option<Series> {
        let [module, point, peer] = self.points.get(place)?.clone();
        Some(Series { program: self.program.clone(), module, point, peer })
    }

    pub fn id(&self) -> NamesId {
        let digest = crate::trust::digest(&crate::codec::encode(self));
        std::array::from_fn(|at| digest[at])
    }
}

/// A set of one node's batches.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<(Incarnation, Range<u64>)>", into = "Vec<(Incarnation, Range<u64>)>")]
pub struct Receipts(BTreeMap<Incarnation, RangeSet<u64>>);

impl Receipts {
    pub fn contains(&self, incarnation: Incarnation, sequence: u64) -> bool {
        self.0.get(&incarnation).is_some_and(|held| held.contains(&sequence))
    }

    pub fn covers(&self, incarnation: Incarnation, sequences: &Range<u64>) -> bool {
        sequences.is_empty() || self.0.get(&incarnation).is_some_and(|held| held.gaps(sequences).next().is_none())
    }

    pub fn insert(&mut self, incarnation: Incarnation, sequences: Range<u64>) {
        if !sequences.is_empty() {
            self.0.entry(incarnation).or_default().insert(sequences);
        }
    }

    pub fn remove(&mut self, incarnation: Incarnation, sequences: Range<u64>) {
        let Some(held) = self.0.get_mut(&incarnation).filter(|_| !sequences.is_empty()) else { return };
        held.remove(sequences);
        if held.is_empty() {
            self.0.remove(&incarnation);
        }
    }

    pub fn ranges(&self) -> impl Iterator<Item = (Incarnation, Range<u64>)> {
        self.0.iter().flat_map(|(&incarnation, held)| held.iter().map(move |range| (incarnation, range.clone())))
    }
}

impl From<Vec<(Incarnation, Range<u64>)>> for Receipts {
    fn from(ranges: Vec<(Incarnation, Range<u64>)>) -> Self {
        let mut receipts = Self::default();
        ranges.into_iter().for_each(|(incarnation, sequences)| receipts.insert(incarnation, sequences));
        receipts
    }
}

impl From<Receipts> for Vec<(Incarnation, Range<u64>)> {
    fn from(receipts: Receipts) -> Self {
        receipts.ranges().collect()
    }
}
