//! Drains the programs' flight recorders, by the protocol in [`ubdiag::layout::segment::Recorder`].

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use bytemuck::Zeroable;
use ubdiag::layout::Unit;
use ubdiag::layout::event::{self, Meta, Scale};
use ubdiag::layout::region::{Region, SegmentName};
use ubdiag::layout::segment::{EVENTS_PER_PAGE, Lane, RING_PAGES, RingPage, UNIT, UNITS_PER_PAGE};
use ubdiag_protocol::capture::Outcome;
use ubdiag_protocol::clock::{SECOND_NS, monotonic_ns, wall_ns};
use ubdiag_protocol::report::Series;

use super::files::{Nudge, SegmentFile};
use super::listing::Listing;
use super::reader::{self, Detail, Reader};

const PAGE_EVENTS: u64 = EVENTS_PER_PAGE as u64;
const PAGES_AT_ONCE: u64 = 16;
/// An idle lane is looked at this much more rarely. A burst makes its ring grow, so it loses nothing by that.
const IDLE_ROUNDS: u64 = 4;
/// What one process can cost the agent in one round.
const EVENTS_PER_ROUND: usize = 1 << 18;
const SEGMENTS: usize = 4096;

/// A process's points, by slot, and its pid.
#[derive(Default)]
pub struct Names {
    pub series: Vec<Series>,
    pub pid: u32,
}

/// A call, without its request id.
#[derive(Clone, Copy)]
pub struct Stage {
    /// By the node's monotonic clock, like all times here. Cluster time is corrected now and then, which would shift
    /// the stages of one request against each other.
    pub end_ns: u64,
    pub duration_ns: u64,
    /// 0 for a call that may have begun on another thread.
    pub tid: u32,
    pub slot: u16,
    pub outcome: Outcome,
}

/// What one round found in one process. The ids are apart, since they are what is searched.
#[derive(Default)]
pub struct Drained {
    pub names: Arc<Names>,
    pub ids: Vec<u64>,
    pub stages: Vec<Stage>,
    /// How many stages were lost, and the stretch of time that they ended in.
    pub lost: Option<(u64, (u64, u64))>,
}

pub struct Rings {
    region: Region,
    segments: BTreeMap<SegmentName, Recorded>,
    reader: Reader,
    buffer: Vec<Unit>,
    round: u64,
    /// For a reader of all calls: the pid that it is after, if only one, and when it next looks for segments.
    all_calls: Option<(Option<u32>, u64)>,
}

struct Recorded {
    segment: SegmentFile,
    /// The header's count of rings when the lanes were last listed.
    rings: u64,
    lanes: BTreeMap<u32, Progress>,
    names: Arc<Names>,
    /// Its file is gone, so this round is its last.
    is_gone: bool,
    /// The second up to which its process has been asked for all calls.
    asked_until: u64,
}

#[derive(Default)]
struct Progress {
    taken: u64,
    dropped: u64,
    is_busy: bool,
    /// The time when all its events so far had been taken.
    up_to_ns: u64,
}

/// A copy of a lane's recorder.
struct Position {
    count: u64,
    dropped: u64,
    tid: u32,
    /// The first unit, the first event's number and the pages of each ring.
    rings: Vec<(u64, u64, u64)>,
}

/// From the program's clock to the node's.
#[derive(Clone, Copy)]
struct Timebase {
    scale: Scale,
    ticks: u64,
    node_ns: u64,
}

impl Rings {
    pub fn new(region: Region) -> Self {
        let buffer = vec![Unit::zeroed(); PAGES_AT_ONCE as usize * UNITS_PER_PAGE];
        let mut rings =
            Self { region, segments: BTreeMap::new(), reader: Reader::new(), buffer, round: 0, all_calls: None };
        // What is there was the last agent's to take, and the other nodes have dropped their stages of those requests.
        rings.discover();
        rings.segments.values_mut().for_each(Recorded::skip);
        rings
    }

    /// It makes the processes put all their calls in the rings, for as long as it is drained.
    pub fn of_all_calls(region: Region, pid: Option<u32>) -> Self {
        let mut rings = Self { all_calls: Some((pid, 0)), ..Self::new(region) };
        rings.ask_for_all_calls();
        rings
    }

    pub fn drain_all_calls(&mut self) -> Vec<Drained> {
        self.ask_for_all_calls();
        self.round = IDLE_ROUNDS - 1;
        self.drain()
    }

    fn ask_for_all_calls(&mut self) {
        let Some((pid, _)) = self.all_calls.filter(|&(_, due_ns)| due_ns <= monotonic_ns()) else { return };
        let (began_ns, until) = (monotonic_ns(), wall_ns() / SECOND_NS + 2);
        self.discover();
        self.segments
            .retain(|_, recorded| pid.is_none_or(|pid| recorded.find_lanes().is_ok_and(|(_, own)| own == pid)));
        for (&name, recorded) in &mut self.segments {
            if std::mem::replace(&mut recorded.asked_until, until) != until {
                Nudge::prepare(&self.region, name).into_iter().for_each(|nudge| nudge.ask_for_all_calls(until));
            }
        }
        self.all_calls = Some((pid, began_ns + 100 * (monotonic_ns() - began_ns)));
    }

    pub fn has_any(&self) -> bool {
        self.segments.values().any(|recorded| recorded.rings > 0)
    }

    /// Finds new segments, and new rings in those that had none.
    pub fn discover(&mut self) {
        let Ok(Listing { segments: listed, .. }) = Listing::of(&self.region) else { return };
        for (name, recorded) in &mut self.segments {
            recorded.is_gone = listed.binary_search(name).is_err();
        }
        for name in listed {
            if self.segments.len() < SEGMENTS
                && !self.segments.contains_key(&name)
                && let Ok(segment) = SegmentFile::open(&self.region, name)
            {
                self.segments.insert(
                    name,
                    Recorded {
                        segment,
                        rings: 0,
                        lanes: BTreeMap::new(),
                        names: Arc::default(),
                        is_gone: false,
                        asked_until: 0,
                    },
                );
            }
        }
        // The collector is the one that names a segment that cannot be read.
        self.segments.values_mut().for_each(|recorded| drop(recorded.find_lanes()));
    }

    pub fn drain(&mut self) -> Vec<Drained> {
        self.round += 1;
        let mut found = Vec::new();
        for recorded in self.segments.values_mut().filter(|recorded| recorded.rings > 0) {
            let is_thorough = self.round.is_multiple_of(IDLE_ROUNDS) || recorded.is_gone;
            let (taken, now_ns) = (recorded.taken(), monotonic_ns());
            let mut drained = recorded.drain(is_thorough, &mut self.buffer, &mut self.reader).unwrap_or_else(|_| {
                let lost = Some(recorded.taken().wrapping_sub(taken)).filter(|&stages| stages > 0);
                Drained {
                    lost: lost.map(|stages| (stages, (now_ns.saturating_sub(SECOND_NS), now_ns))),
                    ..Drained::default()
                }
            });
            if self.all_calls.is_none() {
                drained.keep_requests();
            }
            found.extend(Some(drained).filter(|drained| !drained.ids.is_empty() || drained.lost.is_some()));
        }
        self.segments.retain(|_, recorded| !recorded.is_gone);
        found
    }
}

impl Drained {
    /// A profile or a timeline may have asked for the other calls.
    fn keep_requests(&mut self) {
        if self.ids.contains(&0) {
            let mut ids = self.ids.iter();
            self.stages.retain(|_| ids.next() != Some(&0));
            self.ids.retain(|&id| id != 0);
            self.stages.shrink_to_fit();
            self.ids.shrink_to_fit();
        }
    }
}

impl Recorded {
    fn taken(&self) -> u64 {
        self.lanes.values().fold(0, |sum, progress| sum.wrapping_add(progress.taken))
    }

    /// Leaves out all that has been recorded so far.
    fn skip(&mut self) {
        for (&lane, progress) in &mut self.lanes {
            if let Ok(Position { count, dropped, .. }) = Position::of(&self.segment, lane) {
                (progress.taken, progress.dropped) = (count, dropped);
            }
        }
    }

    /// Returns the scale of the segment's clock, and its process's pid.
    fn find_lanes(&mut self) -> io::Result<(Scale, u32)> {
        let mut unit = [Unit::zeroed()];
        let header = reader::header(&self.segment.file, &mut unit)?;
        if header.rings.get() != self.rings {
            for (lane, _) in reader::sequences(&self.segment.file)? {
                if !self.lanes.contains_key(&lane) && !Position::of(&self.segment, lane)?.rings.is_empty() {
                    // A ring is found within a round of being made.
                    self.lanes.insert(
                        lane,
                        Progress {
                            is_busy: true,
                            up_to_ns: monotonic_ns().saturating_sub(SECOND_NS),
                            ..Progress::default()
                        },
                    );
                }
            }
            self.rings = header.rings.get();
        }
        Ok((Scale(header.scale.get()), self.segment.outer_pid(header.pid.get())))
    }

    fn drain(&mut self, is_thorough: bool, buffer: &mut [Unit], reader: &mut Reader) -> io::Result<Drained> {
        let (scale, pid) = self.find_lanes()?;
        let (time, mut drained) = (Timebase::now(scale), Drained::default());
        for (&lane, progress) in self.lanes.iter_mut().filter(|(_, progress)| is_thorough || progress.is_busy) {
            let (position, first) = (Position::of(&self.segment, lane)?, drained.ids.len());
            let mut lost = position.dropped.saturating_sub(std::mem::replace(&mut progress.dropped, position.dropped));
            progress.is_busy = position.count > progress.taken;
            if progress.is_busy {
                for run in position.runs_from(progress.taken).into_iter().filter(|_| first < EVENTS_PER_ROUND) {
                    let before = drained.ids.len();
                    position.read(&self.segment, run.clone(), buffer, time, &mut drained)?;
                    let lapped = Position::of(&self.segment, lane)?.first_intact(run.start).clamp(run.start, run.end)
                        - run.start;
                    drained.ids.drain(before..before + lapped as usize);
                    drained.stages.drain(before..before + lapped as usize);
                }
                lost = lost.saturating_add(
                    (position.count - progress.taken).saturating_sub((drained.ids.len() - first) as u64),
                );
            }
            if lost > 0 {
                let (calls, (from_ns, _)) = drained.lost.unwrap_or((0, (u64::MAX, 0)));
                drained.lost = Some((calls.saturating_add(lost), (from_ns.min(progress.up_to_ns), time.node_ns)));
            }
            (progress.taken, progress.up_to_ns) = (position.count, time.node_ns);
        }
        let slots = drained.stages.iter().map(|stage| usize::from(stage.slot) + 1).max().unwrap_or(0);
        if slots > self.names.series.len() || slots > 0 && pid != self.names.pid {
            reader.read_if_changed(&self.segment.file, Detail::default(), None)?;
            let series =
                reader.snapshot.points.iter().map(|point| point.series(reader.snapshot.cluster_program())).collect();
            self.names = Arc::new(Names { series, pid });
        }
        if slots > self.names.series.len() {
            return Err(reader::damaged("a call has no name"));
        }
        // They are kept for seconds, under a cap in bytes.
        drained.ids.shrink_to_fit();
        drained.stages.shrink_to_fit();
        Ok(Drained { names: self.names.clone(), ..drained })
    }
}

impl Position {
    fn of(segment: &SegmentFile, lane: u32) -> io::Result<Self> {
        // Twice, since one copy may have the count of a later moment than the rings.
        let (mut count, mut units) = (None, [Unit::zeroed(); size_of::<Lane>().div_ceil(UNIT)]);
        loop {
            reader::copy(&segment.file, &mut units[..1], lane as usize)?;
            let Lane { recorder, thread, .. } = reader::view(&mut units)?;
            if let Some(count) = count.replace(recorder.count.get()) {
                let rings = recorder.rings.iter().zip(&recorder.ring_starts).zip(RING_PAGES);
                let rings = rings
                    .map(|((unit, start), pages)| (unit.get(), start.get(), pages.into()))
                    .take_while(|ring| ring.0 != 0)
                    .collect();
                return Ok(Self { count, dropped: recorder.dropped.get(), tid: thread.get() as u32, rings });
            }
        }
    }

    /// The place of the ring that event `number` was written to.
    fn ring_of(&self, number: u64) -> usize {
        self.rings.iter().rposition(|&(_, start, _)| start <= number).unwrap_or(0)
    }

    /// The end of a ring's events.
    fn end_of(&self, ring: usize) -> u64 {
        self.rings.get(ring + 1).map_or(self.count, |&(_, start, _)| start.min(self.count))
    }

    /// The oldest event that is still whole in the ring of event `number`.
    fn first_intact(&self, number: u64) -> u64 {
        let ring = self.ring_of(number);
        // In the newest ring, the next event may be half written.
        let written = self.end_of(ring).saturating_add((ring + 1 == self.rings.len()).into());
        self.rings
            .get(ring)
            .map_or(u64::MAX, |&(_, start, pages)| start.max(written.saturating_sub(pages * PAGE_EVENTS)))
    }

    fn runs_from(&self, taken: u64) -> Vec<std::ops::Range<u64>> {
        let run = |ring: usize| taken.max(self.first_intact(self.rings[ring].1))..self.end_of(ring);
        let is_one_rings = |(ring, run): &(usize, std::ops::Range<u64>)| {
            !run.is_empty() && self.ring_of(run.start) == *ring && self.ring_of(self.rings[*ring].1) == *ring
        };
        (0..self.rings.len()).map(|ring| (ring, run(ring))).filter(is_one_rings).map(|(_, run)| run).collect()
    }

    /// Adds exactly one stage for each event of `run`.
    fn read(
        &self,
        segment: &SegmentFile,
        mut run: std::ops::Range<u64>,
        buffer: &mut [Unit],
        time: Timebase,
        out: &mut Drained,
    ) -> io::Result<()> {
        let (first_unit, start, pages) = self.rings[self.ring_of(run.start)];
        out.ids.reserve((run.end - run.start) as usize);
        out.stages.reserve((run.end - run.start) as usize);
        while !run.is_empty() {
            let (page, mut place) = ((run.start - start) / PAGE_EVENTS % pages, (run.start - start) % PAGE_EVENTS);
            let count =
                (place + run.end - run.start).div_ceil(PAGE_EVENTS).min(pages - page).min(PAGES_AT_ONCE) as usize;
            // From a page's record to the last one's end.
            let units = &mut buffer[..count * UNITS_PER_PAGE - 1];
            reader::copy(&segment.file, units, first_unit as u32 as usize + page as usize * UNITS_PER_PAGE)?;
            for page in units.chunks_mut(UNITS_PER_PAGE) {
                let events = &reader::view::<RingPage>(page)?[std::mem::take(&mut place) as usize..];
                let events = &events[..events.len().min((run.end - run.start) as usize)];
                run.start += events.len() as u64;
                out.ids.extend(events.iter().map(|event| event.request.get()));
                out.stages.extend(events.iter().map(|event| time.stage(event, self.tid)));
            }
        }
        Ok(())
    }
}

impl Timebase {
    fn now(scale: Scale) -> Self {
        let read = if scale == Scale::NANOSECONDS { ubdiag::raw::monotonic_ns } else { ubdiag::raw::counter };
        // The tighter of two, since either may be interrupted.
        let [first, second] = [(); 2].map(|()| (read(), monotonic_ns(), read()));
        let (before, node_ns, after) =
            std::cmp::min_by_key(first, second, |&(before, _, after)| after.wrapping_sub(before));
        Self { scale, ticks: before.midpoint(after), node_ns }
    }

    fn stage(self, event: &event::Event, tid: u32) -> Stage {
        let (meta, end) = (Meta(event.meta.get()), event.end.get());
        let end_ns = match self.ticks.checked_sub(end) {
            Some(age) => self.node_ns.saturating_sub(self.scale.to_ns(age)),
            None => self.node_ns.saturating_add(self.scale.to_ns(end - self.ticks)),
        };
        let elapsed_ns = event.elapsed_ns(meta, self.scale);
        let outcome = match meta.outcome() {
            event::Outcome::Good if elapsed_ns.is_some() => Outcome::Good,
            event::Outcome::Bad if elapsed_ns.is_some() => Outcome::Bad,
            _ => Outcome::Abandoned,
        };
        Stage {
            end_ns,
            duration_ns: elapsed_ns.unwrap_or(0),
            tid: meta.tag().cpu().map_or(0, |_| tid),
            slot: meta.point(),
            outcome,
        }
    }
}
