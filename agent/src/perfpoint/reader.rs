//! Turns the bytes of a segment into a [`Snapshot`], by the protocol in [`ubdiag::layout::segment`].

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{Ordering::Acquire, fence};

use bytemuck::Zeroable;
use ubdiag::layout::event::{Meta, Scale, Tag};
use ubdiag::layout::segment::{
    CORES_PER_BLOCK, Cell, Cores, Extreme, Header, Label, Lane, Log, MAGIC, MAX_BYTES, MAX_LANES, MAX_SLOTS, PAGE,
    PointName, Sums, UNIT, UNITS_PER_PAGE,
};
use ubdiag::layout::text::Name;
use ubdiag::layout::{Shared, Unit, VERSION};
use ubdiag_protocol::report::View;
use ubdiag_protocol::summary::Counts;

use super::snapshot::{Core, Extremes, LoggedCall, Point, Snapshot, text};

/// Small enough to stay in the cache between the copy and the sums.
const PAGES_AT_ONCE: usize = 16;

/// Where a segment's bytes come from.
pub trait Source {
    fn read_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()>;
    /// The bytes that take up memory. Holes cost their owner nothing, so they must cost the reader nothing either.
    fn allocated(&self) -> io::Result<u64>;
}

impl Source for File {
    fn read_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(bytes, offset)
    }

    fn allocated(&self) -> io::Result<u64> {
        self.metadata().map(|metadata| metadata.blocks() * 512)
    }
}

/// What to read besides the totals.
#[derive(Clone, Copy, Default)]
pub struct Detail {
    pub view: View,
    /// Exact extremes are known for the calls of one epoch.
    pub epoch: Option<u16>,
}

/// Keeps its buffers from one segment to the next.
pub struct Reader {
    buffer: Vec<Unit>,
    /// The octaves that have been passed over, with their units.
    deferred: Vec<(Label, u32)>,
    pub snapshot: Snapshot,
}

pub type IsKnown<'a> = &'a dyn Fn(usize, Counts) -> bool;

/// Each lane's unit and sequence, newest lane first.
type Sequences = Vec<(u32, u64)>;

/// A lane's newest call, which its counters do not hold yet.
struct Waiting {
    lane: u32,
    meta: Meta,
    duration_ns: Option<u64>,
    end: u64,
    thread: u64,
}

pub(super) fn damaged(what: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("it is damaged ({what})"))
}

pub(super) fn copy(source: &impl Source, units: &mut [Unit], first: usize) -> io::Result<()> {
    let copied = source.read_at(bytemuck::cast_slice_mut(units), (first * UNIT) as u64);
    fence(Acquire);
    copied.map_err(|error| if error.kind() == ErrorKind::UnexpectedEof { damaged("cut short") } else { error })
}

pub(super) fn view<T: Shared>(units: &mut [Unit]) -> io::Result<&T> {
    Unit::view(units).ok_or_else(|| damaged("a record runs past its page"))
}

pub(super) fn header<'a>(source: &impl Source, unit: &'a mut [Unit; 1]) -> io::Result<&'a Header> {
    copy(source, unit, 0)?;
    let header: &Header = view(unit)?;
    match (header.magic.get(), header.version.get()) {
        (MAGIC, VERSION) => Ok(header),
        (MAGIC, other) => {
            Err(io::Error::other(format!("its program's SDK writes layout {other}, and this ubdiag reads {VERSION}")))
        }
        _ => Err(damaged("not a segment")),
    }
}

pub(super) fn sequences(source: &impl Source) -> io::Result<Sequences> {
    let mut unit = header(source, &mut [Unit::zeroed()])?.last_lane.get();
    let (mut sequences, mut units) = (Sequences::new(), [Unit::zeroed(); size_of::<Lane>().div_ceil(UNIT)]);
    while unit != 0 {
        copy(source, &mut units, unit as usize)?;
        let lane: &Lane = view(&mut units)?;
        if sequences.len() == MAX_LANES || lane.previous_lane.get() >= unit {
            return Err(damaged("its lanes form a loop"));
        }
        sequences.push((unit, lane.sequence.get()));
        unit = lane.previous_lane.get();
    }
    Ok(sequences)
}

fn progress(sequences: &Sequences, header: &Header) -> u64 {
    let counters = sequences.iter().map(|&(_, sequence)| sequence).chain(header.lost.iter().map(|lost| lost.get()));
    counters.fold(header.predecessors.get().into(), u64::wrapping_add)
}

impl Reader {
    pub fn new() -> Self {
        Self {
            buffer: vec![Unit::zeroed(); PAGES_AT_ONCE * UNITS_PER_PAGE],
            deferred: Vec::new(),
            snapshot: Snapshot::default(),
        }
    }

    /// For a reader with no memory of earlier readings. A call that an earlier one saw waiting may be folded just
    /// behind this one's back, but then it is in the counters by the second try.
    pub fn read_steadily(&mut self, source: &impl Source, detail: Detail) -> io::Result<&mut Snapshot> {
        self.read_if_changed(source, detail, None)?;
        if self.snapshot.progress.is_none() {
            self.read_if_changed(source, detail, None)?;
        }
        Ok(&mut self.snapshot)
    }

    /// False, with the snapshot left alone, if the segment's progress is still `known`.
    pub fn read_if_changed(&mut self, source: &impl Source, detail: Detail, known: Option<u64>) -> io::Result<bool> {
        self.read_changes(source, detail, known, None)
    }

    /// With `is_known`, a point gets no histogram if that says so of its slot and its sums. Where few of many points
    /// change, that spares nearly all the work.
    pub fn read_changes(
        &mut self,
        source: &impl Source,
        detail: Detail,
        known: Option<u64>,
        is_known: Option<IsKnown>,
    ) -> io::Result<bool> {
        let before = sequences(source)?;
        // After the sequences, so that it counts the pages and names that their calls need.
        let mut unit = [Unit::zeroed()];
        let header = header(source, &mut unit)?;
        if known == Some(progress(&before, header)) {
            return Ok(false);
        }
        let (pages, slots) = (header.pages.get() as usize, header.named_slots.get() as usize);
        if pages > MAX_BYTES / PAGE || slots > MAX_SLOTS || (pages * PAGE) as u64 > source.allocated()? {
            return Err(damaged("cut short"));
        }
        self.begin(header, slots);
        let (scale, mut waiting) = (Scale(header.scale.get()), Vec::new());
        if detail.view == View::PerCore {
            // A run leaves its cell before it enters a core, so reading cores first never counts it twice.
            self.for_each_record(source, pages, |points, label, _, units| add_cores(points, label, units, detail))?;
        }
        let mut deferred = std::mem::take(&mut self.deferred);
        self.for_each_record(source, pages, |points, label, unit, units| {
            match label {
                Label::Lane => waiting.extend(Waiting::of(unit, view(units)?, scale)),
                Label::Counts { .. } if is_known.is_some() => deferred.push((label, unit)),
                _ => add_record(points, label, units, detail)?,
            }
            Ok(())
        })?;
        if let Some(is_known) = is_known {
            let points = &mut self.snapshot.points;
            for (slot, point) in points.iter_mut().enumerate() {
                (point.lacks_histogram, point.stats.histogram) =
                    (is_known(slot, point.stats.counts), Default::default());
            }
            for call in &waiting {
                points
                    .get_mut(usize::from(call.meta.point()))
                    .into_iter()
                    .for_each(|point| point.lacks_histogram = false);
            }
            for (label, unit) in deferred.drain(..) {
                if matches!(label, Label::Counts { slot, .. } if points.get(usize::from(slot)).is_some_and(|point| !point.lacks_histogram))
                {
                    copy(source, &mut self.buffer[..1], unit as usize)?;
                    add_record(points, label, &mut self.buffer[..1], detail)?;
                }
            }
        }
        self.deferred = deferred;
        let after = sequences(source)?;
        let sequence_in = |sequences: &Sequences, lane: u32| {
            sequences.binary_search_by(|(unit, _)| lane.cmp(unit)).ok().map(|at| sequences[at].1)
        };
        for call in waiting {
            if sequence_in(&before, call.lane)
                .is_some_and(|first| first % 2 == 0 && sequence_in(&after, call.lane) == Some(first))
            {
                call.add_to(
                    &mut self.snapshot.points,
                    detail,
                    scale.to_ns(call.end).wrapping_add(header.wall_offset_ns.get()),
                );
            }
        }
        self.snapshot.progress = (before == after).then(|| progress(&before, header));
        self.finish(&after).map(|()| true)
    }

    fn begin(&mut self, header: &Header, slots: usize) {
        let mut points = std::mem::take(&mut self.snapshot.points);
        points.resize_with(slots, Point::default);
        for point in &mut points {
            let mut stats = std::mem::take(&mut point.stats);
            stats.clear();
            *point = Point { stats, ..Point::default() };
        }
        self.snapshot = Snapshot {
            pid: header.pid.get(),
            predecessors: header.predecessors.get(),
            program: text(&Name::load(&header.program)),
            executable: text(&Name::load(&header.executable)),
            lost: header.lost.each_ref().map(|lost| lost.get()),
            bytes: u64::from(header.pages.get()) * PAGE as u64,
            progress: None,
            points,
        };
    }

    fn for_each_record(
        &mut self,
        source: &impl Source,
        pages: usize,
        mut visit: impl FnMut(&mut [Point], Label, u32, &mut [Unit]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut next_page = 1;
        while next_page < pages {
            let first_page = next_page;
            next_page += PAGES_AT_ONCE;
            let units = &mut self.buffer[..PAGES_AT_ONCE.min(pages - first_page) * UNITS_PER_PAGE];
            copy(source, units, first_page * UNITS_PER_PAGE)?;
            for (page_number, page) in (first_page..).zip(units.chunks_mut(UNITS_PER_PAGE)) {
                let labels = page[0].0;
                for at in 1..UNITS_PER_PAGE {
                    let label = Label::decode(labels[at]).ok_or_else(|| damaged("an unknown record"))?;
                    if let Label::Ring { pages } = label {
                        next_page = next_page.max(page_number + usize::from(pages));
                    }
                    visit(
                        &mut self.snapshot.points,
                        label,
                        (page_number * UNITS_PER_PAGE + at) as u32,
                        &mut page[at..],
                    )?;
                }
            }
        }
        Ok(())
    }

    /// Takes the number of calls from the histograms, so that the two always agree, and checks that it is possible.
    fn finish(&mut self, sequences: &Sequences) -> io::Result<()> {
        let (mut counted, is_at_rest) = (0_u128, self.snapshot.progress.is_some());
        for Point { name, stats, .. } in self.snapshot.points.iter_mut().filter(|point| !point.lacks_histogram) {
            let in_cells = std::mem::replace(&mut stats.counts.timed, stats.histogram.count());
            counted +=
                u128::from(in_cells.max(stats.counts.timed).max(stats.counts.bad)) + u128::from(stats.counts.abandoned);
            // Every call is in a bucket before it is in the total.
            let longest =
                stats.histogram.buckets().next_back().map_or(0, |(bucket, _)| ubdiag_buckets::highest(bucket));
            if name.is_none() && stats.counts.ticks() > 0 {
                return Err(damaged("a point has no name"));
            } else if is_at_rest && stats.counts.total_ns > u128::from(longest) * u128::from(stats.counts.timed) {
                return Err(damaged("a total exceeds its calls"));
            }
        }
        let ended: u128 = sequences.iter().map(|&(_, sequence)| u128::from(sequence / 2)).sum();
        if counted <= ended { Ok(()) } else { Err(damaged("it counts more calls than were made")) }
    }
}

fn counts(sums: &Sums) -> Counts {
    Counts {
        timed: sums.timed.get(),
        bad: sums.bad.get(),
        abandoned: sums.abandoned.get(),
        total_ns: sums.total_ns.get().into(),
    }
}

/// Records of slots that were named after the reading began are left for the next one.
fn add_record(points: &mut [Point], label: Label, units: &mut [Unit], detail: Detail) -> io::Result<()> {
    let (Label::Name { slot } | Label::Cell { slot } | Label::Counts { slot, .. } | Label::Log { slot }) = label else {
        return Ok(());
    };
    let Some(point) = points.get_mut(usize::from(slot)) else { return Ok(()) };
    match label {
        Label::Counts { octave, .. } => {
            for (sum, count) in point.stats.histogram.octave_mut(octave.into()).iter_mut().zip(&units[0].0) {
                *sum += u64::from(*count);
            }
        }
        Label::Cell { .. } => add_cell(point, view(units)?, detail),
        Label::Name { .. } => {
            let name: &PointName = view(units)?;
            point.name = Some([&name.module, &name.point, &name.peer].map(Name::load));
            point.defined_as = name.defined_as.get();
        }
        Label::Log { .. } if detail.view == View::PerfLog => {
            for (entry, tag) in view::<Log>(units)?.iter().filter_map(|entry| Some((entry, entry.tag()?))) {
                let (wall_ns, duration_ns, thread) = (entry.wall_ns.get(), entry.duration_ns.get(), entry.thread.get());
                point.log_call(LoggedCall { wall_ns, duration_ns, thread, tag });
            }
        }
        _ => {}
    }
    Ok(())
}

fn add_cell(point: &mut Point, cell: &Cell, detail: Detail) {
    let (tag, mut sums) = (Tag(cell.tag.get()), counts(&cell.sums));
    let mut run = Core { counts: sums, extremes: Extremes::default() };
    run.counts.subtract(&counts(&cell.before_run));
    sums.total_ns += u128::from(cell.total_wraps.get()) << 64;
    point.stats.counts.merge(&sums);
    point.stats.level = point.stats.level.max(tag.level());
    if tag.0 != 0 && Some(tag.epoch()) == detail.epoch {
        run.extremes = Extremes::between(cell.run_min_ns.get(), cell.run_max_ns.get());
        point.extremes.merge(run.extremes);
        point.extremes.merge(Extremes::between(cell.min_ns.get(), cell.max_ns.get()));
    }
    add_to_core(point, tag.cpu().filter(|_| detail.view == View::PerCore), &run);
}

fn add_cores(points: &mut [Point], label: Label, units: &mut [Unit], detail: Detail) -> io::Result<()> {
    let Label::Cores { slot, block } = label else { return Ok(()) };
    let Some(point) = points.get_mut(usize::from(slot)) else { return Ok(()) };
    for (cpu, core) in (block * CORES_PER_BLOCK as u16..).zip(view::<Cores>(units)?) {
        let known = |extreme: Extreme| extreme.ns().filter(|_| detail.epoch.is_some_and(|epoch| extreme.is_of(epoch)));
        let extremes = Extremes { min_ns: known(Extreme(core.min.get())), max_ns: known(Extreme(core.max.get())) };
        add_to_core(point, Some(cpu), &Core { counts: counts(&core.sums), extremes });
    }
    Ok(())
}

fn add_to_core(point: &mut Point, cpu: Option<u16>, calls: &Core) {
    if let Some(cpu) = cpu.filter(|_| calls.counts.ticks() > 0) {
        point.cores.entry(cpu).or_default().merge(calls);
    }
}

impl Waiting {
    fn of(unit: u32, lane: &Lane, scale: Scale) -> Option<Self> {
        let meta = Some(Meta(lane.waiting.meta.get())).filter(|meta| meta.0 != 0)?;
        let duration_ns = lane.waiting.duration_ns(meta, scale);
        Some(Self { lane: unit, meta, duration_ns, end: lane.waiting.end.get(), thread: lane.thread.get() })
    }

    fn add_to(&self, points: &mut [Point], detail: Detail, wall_ns: u64) {
        let Some(point) = points.get_mut(usize::from(self.meta.point())) else { return };
        let (tag, mut call) = (self.meta.tag(), Core::default());
        match self.duration_ns {
            None => call.counts.abandoned = 1,
            Some(duration_ns) => {
                call.counts =
                    Counts { timed: 1, bad: self.meta.failed().into(), abandoned: 0, total_ns: duration_ns.into() };
                point.stats.histogram.record(duration_ns);
                if Some(tag.epoch()) == detail.epoch {
                    call.extremes = Extremes::between(duration_ns, duration_ns);
                }
                if detail.view == View::PerfLog && self.meta.is_logged() {
                    point.log_call(LoggedCall { wall_ns, duration_ns, thread: self.thread, tag });
                }
            }
        }
        point.stats.counts.merge(&call.counts);
        point.stats.level = point.stats.level.max(tag.level());
        point.extremes.merge(call.extremes);
        add_to_core(point, tag.cpu().filter(|_| detail.view == View::PerCore), &call);
    }
}

#[cfg(test)]
mod tests;
