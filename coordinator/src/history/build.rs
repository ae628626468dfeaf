//! Making blocks: of one second from batches, and of longer stretches from blocks.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use ubdiag_protocol::batch::{Incarnation, Receipts, Row};
use ubdiag_protocol::codec;
use ubdiag_protocol::report::{Series, Window};
use ubdiag_protocol::summary::{Counts, Stats, packed};

use super::block::{Attendance, Block, BlockId, Cohort, Index, NodeInfo, Sections, Source, SourceRow};
use super::columns;
use super::file::{Draft, ReadError};

const LARGEST_COHORT: usize = 64;
/// A label is worth splitting by if that leaves cohorts of this many nodes on average.
const SMALLEST_COHORT: usize = 8;
/// A node's further processes in one block are merged under pid 0.
const PROCESSES_PER_NODE: usize = 256;

/// A batch that has been checked, with its names resolved.
pub struct Accepted {
    pub node: Arc<NodeInfo>,
    pub incarnation: Incarnation,
    pub sequence: u64,
    pub attendance: Attendance,
    rows: Vec<AcceptedRow>,
    /// The rows' histograms, in one piece: a block is made series by series, across all batches.
    histograms: Vec<u8>,
}

struct AcceptedRow {
    series: Arc<Series>,
    pid: u32,
    level: u8,
    counts: Counts,
    histogram: Range<u32>,
}

impl Accepted {
    pub fn new(node: Arc<NodeInfo>, incarnation: Incarnation, sequence: u64, attendance: Attendance) -> Self {
        Self { node, incarnation, sequence, attendance, rows: Vec::new(), histograms: Vec::new() }
    }

    pub fn reserve(&mut self, rows: &[Row]) {
        self.rows.reserve(rows.len());
        self.histograms.reserve(rows.iter().map(|row| row.histogram.len()).sum());
    }

    /// Checks the row's histogram, so that no later step can fail on it.
    pub fn push(&mut self, series: Arc<Series>, pid: u32, row: &Row) -> Result<(), packed::Malformed> {
        let (mut timed, start) = (0_u64, self.histograms.len() as u32);
        packed::unpack(&row.histogram, |_, count| timed = timed.wrapping_add(count))?;
        self.histograms.extend_from_slice(&row.histogram);
        self.rows.push(AcceptedRow {
            series,
            pid,
            level: row.level(),
            counts: row.counts(timed),
            histogram: start..self.histograms.len() as u32,
        });
        Ok(())
    }

    pub fn second(&self) -> u64 {
        self.attendance.until - 1
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&self.rows[..]) + self.histograms.len()
    }
}

/// Adds the block of `batches`, which are all of one second.
pub fn from_batches(draft: &mut Draft, batches: &[Accepted]) {
    let mut roster = Roster::default();
    for batch in batches {
        let entry = roster.entry(&batch.node, &batch.attendance);
        entry.receipts.insert(batch.incarnation, batch.sequence..batch.sequence + 1);
        batch.rows.chunk_by(|a, b| a.pid == b.pid).for_each(|rows| entry.admit(rows[0].pid));
    }
    let second = batches[0].second();
    let mut builder = Builder::new(draft, roster, 0, Window { from: second, to: second + 1 }, Vec::new());
    let mut by_address = foldhash::HashMap::<*const Series, (&Series, Vec<SourceRow>)>::default();
    let mut runs = Vec::new();
    for batch in batches {
        runs.extend(
            batch
                .rows
                .chunk_by(|a, b| a.pid == b.pid)
                .map(|rows| (builder.source(&batch.node, rows[0].pid), rows, &batch.histograms)),
        );
    }
    // So that each series' rows come in order.
    runs.sort_unstable_by_key(|&(source, ..)| source);
    for (source, rows, histograms) in runs {
        for AcceptedRow { series, level, counts, histogram, .. } in rows {
            let row = SourceRow {
                source,
                level: *level,
                counts: *counts,
                histogram: &histograms[histogram.start as usize..histogram.end as usize],
            };
            by_address.entry(Arc::as_ptr(series)).or_insert_with(|| (series, Vec::new())).1.push(row);
        }
    }
    let mut by_series = BTreeMap::<&Series, Vec<SourceRow>>::new();
    for (series, mut rows) in by_address.into_values() {
        let known = by_series.entry(series).or_default();
        rows.append(known);
        *known = rows;
    }
    for (series, mut rows) in by_series {
        builder.add(series.clone(), &mut rows).expect("ingest has checked the histograms");
    }
    builder.finish();
}

/// Adds the block that is the sum of `children`.
pub fn from_blocks(draft: &mut Draft, children: &[Arc<Block>]) -> Result<(), ReadError> {
    let (mut roster, mut by_series) = (Roster::default(), BTreeMap::<Series, Vec<(usize, Sections)>>::new());
    for (place, child) in children.iter().enumerate() {
        let mut sources = child.index.sources.iter().peekable();
        for (number, ((node, attendance), receipts)) in (0..).zip(child.index.nodes.iter().zip(child.receipts()?)) {
            let entry = roster.entry(node, attendance);
            receipts.ranges().for_each(|(incarnation, sequences)| entry.receipts.insert(incarnation, sequences));
            std::iter::from_fn(|| sources.next_if(|source| source.node == number))
                .for_each(|source| entry.admit(source.pid));
        }
        child
            .directory(&mut Vec::new())?
            .into_iter()
            .for_each(|(names, sections)| by_series.entry(names.into()).or_default().push((place, sections)));
    }
    let window = children.iter().fold(children[0].index.window, |hull, child| hull.hull(child.index.window));
    let mut builder = Builder::new(
        draft,
        roster,
        children[0].index.tier + 1,
        window,
        children.iter().map(|child| child.id).collect(),
    );
    let renumber = |Index { sources, nodes, .. }: &Index| -> Vec<u32> {
        sources.iter().map(|source| builder.source(&nodes[source.node as usize].0, source.pid)).collect()
    };
    let renumbered: Vec<_> = children.iter().map(|child| &child.index).map(renumber).collect();
    let (mut column_buffer, mut buffer, mut histograms) = (Vec::new(), Vec::new(), Vec::new());
    for (series, found) in by_series {
        let mut rows = Vec::new();
        histograms.clear();
        for (place, sections) in found {
            let child = &children[place];
            let columns = child.columns(&sections, &mut column_buffer)?;
            for cohort in child.cohorts(&sections, &mut buffer)? {
                child.rows(&columns, &cohort, child.file.read(cohort.chunk, &mut buffer)?, |row| {
                    let (source, start) = (renumbered[place][row.source as usize], histograms.len());
                    histograms.extend_from_slice(row.histogram);
                    rows.push((
                        SourceRow { source, level: row.level, counts: row.counts, histogram: &[] },
                        start..histograms.len(),
                    ));
                    Ok(())
                })?;
            }
        }
        let mut rows: Vec<_> =
            rows.into_iter().map(|(row, range)| SourceRow { histogram: &histograms[range], ..row }).collect();
        builder.add(series, &mut rows).map_err(|_| children[0].damaged())?;
    }
    builder.finish();
    Ok(())
}

/// The nodes of a block that is being made.
#[derive(Default)]
struct Roster(HashMap<Arc<NodeInfo>, RosterEntry>);

#[derive(Default)]
struct RosterEntry {
    attendance: Attendance,
    receipts: Receipts,
    pids: BTreeSet<u32>,
}

impl Roster {
    fn entry(&mut self, node: &Arc<NodeInfo>, attendance: &Attendance) -> &mut RosterEntry {
        let entry = self.0.entry(node.clone()).or_default();
        entry.attendance.merge(attendance);
        entry
    }
}

impl RosterEntry {
    fn admit(&mut self, pid: u32) {
        if !self.pids.contains(&pid) {
            self.pids.insert(if self.pids.len() < PROCESSES_PER_NODE { pid } else { 0 });
        }
    }
}

/// Orders `nodes` so that those with like labels are neighbours, and appends the sizes of their cohorts.
fn split_into_cohorts(nodes: &mut [(Arc<NodeInfo>, RosterEntry)], sizes: &mut Vec<usize>) {
    let keys: BTreeSet<&String> = nodes.iter().flat_map(|(node, _)| node.labels.keys()).collect();
    let values = |key| BTreeSet::from_iter(nodes.iter().map(|(node, _)| node.labels.get(key))).len();
    let worthwhile = keys
        .into_iter()
        .map(|key| (values(key), key))
        .filter(|&(values, _)| values > 1 && values * SMALLEST_COHORT <= nodes.len());
    let Some(key) = worthwhile.min().map(|(_, key)| key.clone()) else {
        nodes.sort_by(|(a, _), (b, _)| (&a.labels, &a.name).cmp(&(&b.labels, &b.name)));
        return sizes.extend(nodes.chunks(LARGEST_COHORT).map(<[_]>::len));
    };
    nodes.sort_by(|(a, _), (b, _)| a.labels.get(&key).cmp(&b.labels.get(&key)));
    nodes
        .chunk_by_mut(|(a, _), (b, _)| a.labels.get(&key) == b.labels.get(&key))
        .for_each(|part| split_into_cohorts(part, sizes));
}

struct Builder<'a> {
    draft: &'a mut Draft,
    index: Index,
    sources_of: HashMap<Arc<NodeInfo>, Range<usize>>,
    cohort_of_source: Vec<u32>,
    directory: Vec<(Series, Sections)>,
    /// Reused from series to series.
    scratch: Scratch,
}

#[derive(Default)]
struct Scratch {
    source: Stats,
    cohort: Stats,
    summary: Stats,
    columns: Vec<[u64; 4]>,
    details: Vec<[u64; 4]>,
    histograms: Vec<u8>,
}

impl<'a> Builder<'a> {
    fn new(draft: &'a mut Draft, roster: Roster, tier: u8, window: Window, children: Vec<BlockId>) -> Self {
        let (mut nodes, mut sizes) = (Vec::from_iter(roster.0), Vec::new());
        split_into_cohorts(&mut nodes, &mut sizes);
        let receipts = draft.encoded(&Vec::from_iter(nodes.iter().map(|(_, entry)| &entry.receipts)));
        let (mut sources, mut cohorts, mut sources_of, mut cohort_of_source) =
            (Vec::new(), Vec::new(), HashMap::new(), Vec::new());
        let mut numbered = (0..).zip(&nodes);
        for size in sizes {
            let first = sources.len() as u32;
            for (node, (info, entry)) in numbered.by_ref().take(size) {
                sources_of.insert(info.clone(), sources.len()..sources.len() + entry.pids.len());
                sources.extend(entry.pids.iter().map(|&pid| Source { node, pid }));
            }
            cohort_of_source.resize(sources.len(), cohorts.len() as u32);
            cohorts.push(first..sources.len() as u32);
        }
        let nodes = nodes.into_iter().map(|(node, entry)| (node, entry.attendance)).collect();
        let index = Index { tier, window, children, nodes, sources, cohorts, receipts, directory: Default::default() };
        Self { draft, index, sources_of, cohort_of_source, directory: Vec::new(), scratch: Scratch::default() }
    }

    /// A process that was not admitted goes under pid 0, which is then its node's first.
    fn source(&self, node: &NodeInfo, pid: u32) -> u32 {
        let range = self.sources_of[node].clone();
        (range.start + self.index.sources[range].binary_search_by_key(&pid, |source| source.pid).unwrap_or(0)) as u32
    }

    fn add(&mut self, series: Series, rows: &mut [SourceRow]) -> Result<(), packed::Malformed> {
        let (draft, scratch) = (&mut *self.draft, &mut self.scratch);
        let cohort_of = |row: &SourceRow| self.cohort_of_source[row.source as usize];
        if !rows.is_sorted_by_key(|row| row.source) {
            // The rows are large and their keys small, so the keys are what is sorted.
            rows.sort_by_cached_key(|row| row.source);
        }
        let has_one_cohort = rows.first().map(cohort_of) == rows.last().map(cohort_of);
        let mut cohorts = Vec::new();
        scratch.summary.clear();
        scratch.columns.clear();
        for rows in rows.chunk_by(|a, b| cohort_of(a) == cohort_of(b)) {
            let first_row = scratch.columns.len() as u32;
            scratch.cohort.clear();
            scratch.details.clear();
            scratch.histograms.clear();
            rows.chunk_by(|a, b| a.source == b.source).try_for_each(|rows| scratch.add_source(rows))?;
            let chunk = draft.section(|bytes| {
                columns::encode(&scratch.details, bytes);
                bytes.extend_from_slice(&scratch.histograms);
            });
            let stats = if has_one_cohort { Vec::new() } else { codec::encode(&scratch.cohort) }.into();
            cohorts.push(Cohort {
                number: cohort_of(&rows[0]),
                rows: first_row..scratch.columns.len() as u32,
                stats,
                chunk,
            });
            scratch.summary.merge(&scratch.cohort);
        }
        let (summary, columns) =
            (draft.encoded(&scratch.summary), draft.section(|bytes| columns::encode(&scratch.columns, bytes)));
        self.directory.push((series, Sections { summary, columns, cohorts: draft.encoded(&cohorts) }));
        Ok(())
    }

    fn finish(mut self) {
        self.index.directory = self.draft.encoded(&self.directory);
        self.draft.indexes.push(self.index);
    }
}

impl Scratch {
    fn add_source(&mut self, rows: &[SourceRow]) -> Result<(), packed::Malformed> {
        let start = self.histograms.len();
        let (level, counts) = if let [row] = rows {
            // The usual case in a block of one second. The bytes are kept as they came.
            packed::unpack_into(row.histogram, &mut self.cohort.histogram)?;
            self.histograms.extend_from_slice(row.histogram);
            (row.level, row.counts)
        } else {
            self.source.clear();
            rows.iter().try_for_each(|row| row.add_to(&mut self.source))?;
            let Stats { level, counts, histogram } = &self.source;
            packed::pack(histogram, &mut self.histograms);
            self.cohort.histogram.merge(histogram);
            (*level, *counts)
        };
        self.cohort.level = self.cohort.level.max(level);
        self.cohort.counts.merge(&counts);
        self.columns.push([
            rows[0].source.into(),
            counts.timed,
            counts.total_ns as u64,
            (counts.total_ns >> 64) as u64,
        ]);
        self.details.push([level.into(), counts.bad, counts.abandoned, (self.histograms.len() - start) as u64]);
        Ok(())
    }
}
