//! A block: all that some nodes reported for one stretch of time, keyed by series first. Blocks never change, and they
//! add up, so late data is simply another block.
//!
//! Each series has four kinds of section, so that a query reads no more than it needs:
//!
//! | Section | Holds | Serves |
//! |---|---|---|
//! | summary | the merged [`Stats`] of all sources | the cluster's row |
//! | columns | each source's calls and total | node counts, the slowest node, analyses |
//! | cohorts | the merged [`Stats`] of each cohort: up to 64 nodes with like labels | label filters |
//! | chunks | one cohort's histograms, source by source | rows by node or process |

use std::ops::Range;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use ubdiag_protocol::batch::Receipts;
use ubdiag_protocol::codec;
use ubdiag_protocol::files::FormatError;
use ubdiag_protocol::report::{Labels, Window};
use ubdiag_protocol::summary::{Counts, Stats, packed};

use super::columns::Columns;
use super::file::{Extent, File, FileId, ReadError};

/// A file, and a place in it.
pub type BlockId = (FileId, u32);

/// A node, with the labels that it had when it reported.
#[derive(Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeInfo {
    pub name: String,
    pub labels: Labels,
}

/// How much of a stretch of time a node has accounted for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attendance {
    /// The end of its last second.
    pub until: u64,
    pub seconds: u32,
    /// Those among `seconds` whose calls were booked under a later one.
    pub late_seconds: u32,
    /// Seconds in which it could not see all programs.
    pub partial_seconds: u32,
    pub lost_calls: u64,
}

impl Attendance {
    pub fn merge(&mut self, other: &Self) {
        self.until = self.until.max(other.until);
        self.seconds = self.seconds.saturating_add(other.seconds);
        self.late_seconds = self.late_seconds.saturating_add(other.late_seconds);
        self.partial_seconds = self.partial_seconds.saturating_add(other.partial_seconds);
        self.lost_calls = self.lost_calls.saturating_add(other.lost_calls);
    }
}

/// A process. `node` is a place in the block's nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Source {
    pub node: u32,
    pub pid: u32,
}

/// The part of a block that stays in memory.
#[derive(Debug, Serialize, Deserialize)]
pub struct Index {
    pub tier: u8,
    pub window: Window,
    /// The blocks of the tier below that this one is the sum of.
    pub children: Vec<BlockId>,
    pub nodes: Vec<(Arc<NodeInfo>, Attendance)>,
    /// In order.
    pub sources: Vec<Source>,
    /// Each cohort's run of `sources`.
    pub cohorts: Vec<Range<u32>>,
    /// For each node, the [`Receipts`] of its batches in this block.
    pub receipts: Extent,
    /// Each series and its [`Sections`], in order.
    pub directory: Extent,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sections {
    pub summary: Extent,
    pub columns: Extent,
    pub cohorts: Extent,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Cohort {
    pub number: u32,
    /// Its run of the series' columns.
    pub rows: Range<u32>,
    /// Encoded [`Stats`]. Empty for a series' only cohort, since the summary says the same.
    pub stats: ByteBuf,
    pub chunk: Extent,
}

/// Source, calls with a duration, and the low and high halves of the total.
pub type SourceColumns<'a> = Columns<'a, 4>;
/// Level, bad calls, abandoned calls, and the length of the packed histogram. The histograms follow.
pub type ChunkColumns<'a> = Columns<'a, 4>;

/// What one source reported of one series.
#[derive(Clone, Copy, Debug)]
pub struct SourceRow<'a> {
    pub source: u32,
    pub level: u8,
    pub counts: Counts,
    pub histogram: &'a [u8],
}

impl SourceRow<'_> {
    pub fn add_to(&self, stats: &mut Stats) -> Result<(), packed::Malformed> {
        stats.level = stats.level.max(self.level);
        stats.counts.merge(&self.counts);
        packed::unpack_into(self.histogram, &mut stats.histogram)
    }
}

pub struct Block {
    pub id: BlockId,
    pub file: Arc<File>,
    pub index: Index,
}

impl Block {
    pub fn receipts(&self) -> Result<Vec<Receipts>, ReadError> {
        self.decode(self.index.receipts, &mut Vec::new())
    }

    /// Each series as its four names.
    pub fn directory<'a>(&self, buffer: &'a mut Vec<u8>) -> Result<Vec<([&'a str; 4], Sections)>, ReadError> {
        codec::decode_borrowed(self.file.read(self.index.directory, buffer)?).map_err(|_| self.damaged())
    }

    pub fn add_summary(&self, sections: &Sections, stats: &mut Stats, buffer: &mut Vec<u8>) -> Result<(), ReadError> {
        self.add_encoded(self.file.read(sections.summary, buffer)?, stats)
    }

    pub fn add_encoded(&self, encoded: &[u8], stats: &mut Stats) -> Result<(), ReadError> {
        let (level, counts, histogram) = codec::decode_borrowed(encoded).map_err(|_| self.damaged())?;
        SourceRow { source: 0, level, counts, histogram }.add_to(stats).map_err(|_| self.damaged())
    }

    pub fn columns<'a>(&self, sections: &Sections, buffer: &'a mut Vec<u8>) -> Result<SourceColumns<'a>, ReadError> {
        Ok(Columns::decode(self.file.read(sections.columns, buffer)?).map_err(|_| self.damaged())?.0)
    }

    pub fn cohorts(&self, sections: &Sections, buffer: &mut Vec<u8>) -> Result<Vec<Cohort>, ReadError> {
        self.decode(sections.cohorts, buffer)
    }

    /// The rows of `cohort`, whose chunk is `chunk`.
    pub fn rows<'a>(
        &self,
        columns: &SourceColumns,
        cohort: &Cohort,
        chunk: &'a [u8],
        mut visit: impl FnMut(SourceRow<'a>) -> Result<(), packed::Malformed>,
    ) -> Result<(), ReadError> {
        let (details, mut histograms) = ChunkColumns::decode(chunk).map_err(|_| self.damaged())?;
        for (in_chunk, in_columns) in cohort.rows.clone().enumerate() {
            let [source, timed, low, high] = columns.columns.map(|column| column.get(in_columns as usize));
            let [level, bad, abandoned, length] = details.columns.map(|column| column.get(in_chunk));
            let split =
                histograms.split_at_checked(length as usize).filter(|_| source < self.index.sources.len() as u64);
            let (histogram, rest) = split.ok_or_else(|| self.damaged())?;
            histograms = rest;
            let counts = Counts { timed, bad, abandoned, total_ns: u128::from(high) << 64 | u128::from(low) };
            visit(SourceRow { source: source as u32, level: level as u8, counts, histogram })
                .map_err(|_| self.damaged())?;
        }
        Ok(())
    }

    fn decode<T: DeserializeOwned>(&self, extent: Extent, buffer: &mut Vec<u8>) -> Result<T, ReadError> {
        codec::decode(self.file.read(extent, buffer)?).map_err(|_| self.damaged())
    }

    pub fn damaged(&self) -> ReadError {
        self.file.error(FormatError::Damaged)
    }
}
