//! Finds what has changed in the segments since it was last reported.
//!
//! For each segment the collector keeps a ledger of what has been reported. A change is the reading less the ledger,
//! counter by counter, and is then added to the ledger. So a reading that briefly misses a call only delays it.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind};
use std::sync::Arc;

use parking_lot::Mutex;
use ubdiag::layout::region::{Region, SegmentName};
use ubdiag_protocol::batch::{NameSet, NamesId, Part, Row};
use ubdiag_protocol::report::Series;
use ubdiag_protocol::summary::Stats;

use super::containers;
use super::files::{self, SegmentFile};
use super::ledger::{Ledger, Ledgers, Reported, SegmentKey};
use super::listing::Listing;
use super::reader::{Detail, Reader};
use super::snapshot::Snapshot;

/// So that no user can make the agent hold more.
const SEGMENTS_PER_USER: usize = 4096;
const LEDGER_BYTES_PER_USER: usize = 256 << 20;
/// Ledgers are kept packed from this slot on, and wholly once their user's take this much.
const OPEN_SLOTS: usize = 256;
const OPEN_BYTES_PER_USER: usize = 16 << 20;
/// Below one changed point in this many, reading their histograms one by one is the cheaper way.
const SPARSE: usize = 4;
const DEPARTED_SERIES: usize = 1024;

pub struct Change {
    pub names: Arc<NameSet>,
    pub part: Part,
    pub origin: (SegmentKey, u16),
}

#[derive(Default)]
pub struct Changes {
    pub parts: Vec<Change>,
    pub losses: Vec<(SegmentKey, u64)>,
    /// Some segment could not be read, or there is no room for new ones.
    pub is_partial: bool,
}

/// The totals of processes whose segments the agent has removed, for `show --node`.
#[derive(Clone, Default)]
pub struct Departed(Arc<Mutex<HashMap<Series, Stats>>>);

impl Departed {
    pub fn totals(&self) -> HashMap<Series, Stats> {
        self.0.lock().clone()
    }

    fn add(&self, watched: &Watched, ledger: &Ledger) {
        let mut totals = self.0.lock();
        let all_series = watched.names.iter().flat_map(|(_, set)| (0..).map_while(|place| set.series(place)));
        for (series, reported) in all_series.map(Series::without_peer).zip(&ledger.points) {
            let has_room = totals.len() < DEPARTED_SERIES || totals.contains_key(&series);
            totals.entry(if has_room { series } else { Series::other() }).or_default().merge(&reported.clone().into());
        }
    }
}

struct Watched {
    segment: SegmentFile,
    progress: Option<u64>,
    /// By slot / 64.
    names: Vec<(NamesId, Arc<NameSet>)>,
    /// The count of predecessors at the last reading, and whether that reading was after the process's exit.
    writer: Option<(u32, bool)>,
    /// At the last reading that found a change.
    changed_points: usize,
    /// Dead, held, and to be removed.
    is_dead: bool,
}

pub struct Collector {
    region: Region,
    reader: Reader,
    watched: BTreeMap<SegmentName, Watched>,
    ledgers: Ledgers,
    departed: Departed,
    /// Segments that have been named in the log as unreadable.
    reported: Vec<SegmentName>,
}

fn key(name: SegmentName) -> SegmentKey {
    (name.uid, name.id)
}

impl Collector {
    pub fn new(region: Region, ledgers: Ledgers, departed: Departed) -> Self {
        Self { region, reader: Reader::new(), watched: BTreeMap::new(), ledgers, departed, reported: Vec::new() }
    }

    pub fn ledgers(&self) -> &Ledgers {
        &self.ledgers
    }

    /// Dead segments that are to be removed stay held, so that nobody adopts them, until [`tidy`](Self::tidy).
    pub fn collect(&mut self) -> io::Result<Changes> {
        let listing = Listing::of(&self.region)?;
        self.watched.retain(|name, _| !containers::is_past_account(name.uid));
        let (mut changes, mut failures) = (Changes::default(), self.discover(&listing));
        let mut ledger_bytes = HashMap::<u32, usize>::new();
        self.ledgers.0.iter().for_each(|((uid, _), ledger)| *ledger_bytes.entry(*uid).or_default() += ledger.bytes());
        // By user, how many more dead segments are kept for a local view.
        let mut room_for_dead = HashMap::new();
        for (&name, watched) in &mut self.watched {
            let (ledger, used) =
                (self.ledgers.0.entry(key(name)).or_default(), ledger_bytes.entry(name.uid).or_default());
            let others = *used - ledger.bytes();
            if let Err(error) = watched.collect(&mut self.reader, ledger, others, &mut changes) {
                failures.push((name, error));
            }
            *used = others + ledger.bytes();
            if watched.is_dead {
                let has_view = || files::pages_for(name.uid, self.region.local_pages(name.uid)).next().is_some();
                let room =
                    room_for_dead.entry(name.uid).or_insert_with(|| if has_view() { SEGMENTS_PER_USER / 2 } else { 0 });
                if *room > 0 && listing.segments.binary_search(&name).is_ok() {
                    // At once, so that new processes can adopt it.
                    watched.segment.release();
                    (*room, watched.is_dead) = (*room - 1, false);
                }
            }
        }
        changes.is_partial = !failures.is_empty() || files::warn_if_full().is_some();
        for (name, error) in failures.iter().filter(|(name, _)| self.reported.binary_search(name).is_err()).take(10) {
            tracing::warn!("{}", files::explain(&self.region, *name, error));
        }
        self.reported = failures.into_iter().map(|(name, _)| name).collect();
        self.reported.sort();
        let mut present: Vec<_> = listing.segments.iter().chain(self.watched.keys()).map(|&name| key(name)).collect();
        present.sort();
        self.ledgers.0.retain(|segment, _| present.binary_search(segment).is_ok());
        listing.remove_leftovers(&self.region);
        Ok(changes)
    }

    /// Once the changes are safe: removes the dead segments that no local view still shows.
    pub fn tidy(&mut self) {
        for (name, watched) in self.watched.extract_if(.., |_, watched| watched.is_dead) {
            containers::with_path(&self.region, name, files::remove);
            self.ledgers.0.get(&key(name)).into_iter().for_each(|ledger| self.departed.add(&watched, ledger));
        }
    }

    /// A watched segment stays open after its file is deleted, until its process has stopped writing it.
    fn discover(&mut self, listing: &Listing) -> Vec<(SegmentName, io::Error)> {
        let mut failures = Vec::new();
        for of_user in listing.segments.chunk_by(|a, b| a.uid == b.uid) {
            let mut count = self.watched.keys().filter(|name| name.uid == of_user[0].uid).count();
            for &name in of_user {
                if self.watched.contains_key(&name) {
                    continue;
                }
                let too_many = || io::Error::other(format!("its user has more than {SEGMENTS_PER_USER} segments"));
                match if count < SEGMENTS_PER_USER { SegmentFile::open(&self.region, name) } else { Err(too_many()) } {
                    Ok(segment) => {
                        count += 1;
                        self.watched.insert(
                            name,
                            Watched {
                                segment,
                                progress: None,
                                names: Vec::new(),
                                writer: None,
                                changed_points: 0,
                                is_dead: false,
                            },
                        );
                    }
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    Err(error) => failures.push((name, error)),
                }
            }
        }
        failures
    }
}

impl Watched {
    fn collect(
        &mut self,
        reader: &mut Reader,
        ledger: &mut Ledger,
        bytes_used: usize,
        changes: &mut Changes,
    ) -> io::Result<()> {
        // Before the reading, so that the reading of a dead segment is final.
        self.is_dead = self.segment.hold_if_dead()?;
        if bytes_used > LEDGER_BYTES_PER_USER {
            return Err(io::Error::other("its user's histograms take more than 256 MiB"));
        }
        let is_known =
            |slot: usize, counts| ledger.points.get(slot).is_some_and(|reported| reported.counts() == counts);
        let is_sparse = ledger.points.len() > OPEN_SLOTS.max(SPARSE * self.changed_points);
        if !reader.read_changes(&self.segment.file, Detail::default(), self.progress, is_sparse.then_some(&is_known))? {
            self.writer = self.writer.map(|(predecessors, _)| (predecessors, self.is_dead));
            return Ok(());
        }
        let snapshot = &mut reader.snapshot;
        let pid = if self.has_one_writer(snapshot) { self.segment.outer_pid(snapshot.pid) } else { 0 };
        (self.progress, self.writer) = (snapshot.progress, Some((snapshot.predecessors, self.is_dead)));
        self.learn_names(snapshot);
        let segment = key(self.segment.name);
        if snapshot.lost_calls() > ledger.lost_calls {
            changes.losses.push((segment, snapshot.lost_calls() - ledger.lost_calls));
            ledger.lost_calls = snapshot.lost_calls();
        }
        ledger.points.resize_with(ledger.points.len().max(snapshot.points.len()), Reported::default);
        self.changed_points = 0;
        let sets = snapshot.points.chunks_mut(NameSet::CAPACITY).zip(ledger.points.chunks_mut(NameSet::CAPACITY));
        for (index, ((points, reported), (id, names))) in sets.zip(&self.names).enumerate() {
            let mut rows = Vec::new();
            for (place, (point, reported)) in points.iter_mut().zip(reported).enumerate() {
                if point.stats.counts != reported.counts() {
                    point.stats.subtract(reported.open());
                    if point.stats.counts != Default::default() {
                        reported.open().merge(&point.stats);
                        rows.push(Row::new(place, &point.stats));
                    }
                }
                if index * NameSet::CAPACITY >= OPEN_SLOTS || bytes_used > OPEN_BYTES_PER_USER {
                    reported.pack();
                }
            }
            self.changed_points += rows.len();
            if !rows.is_empty() {
                let origin = (segment, (index * NameSet::CAPACITY) as u16);
                changes.parts.push(Change { names: names.clone(), part: Part { names: *id, pid, rows }, origin });
            }
        }
        Ok(())
    }

    /// Whether all calls since the last reading are those of the process that now has the segment.
    fn has_one_writer(&self, snapshot: &Snapshot) -> bool {
        let (predecessors, was_dead) = self.writer.unwrap_or((0, false));
        snapshot.predecessors == predecessors || was_dead && snapshot.predecessors == predecessors.wrapping_add(1)
    }

    fn learn_names(&mut self, snapshot: &Snapshot) {
        for (index, points) in snapshot.points.chunks(NameSet::CAPACITY).enumerate() {
            if self.names.get(index).is_none_or(|(_, known)| known.points.len() != points.len()) {
                let points = points.iter().map(|point| point.names()).collect();
                let names = NameSet { program: snapshot.cluster_program().to_owned(), points };
                self.names.truncate(index);
                self.names.push((names.id(), Arc::new(names)));
            }
        }
    }
}
