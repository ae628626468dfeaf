//! Putting a call in a lane, and folding the one before it into the counters.
//!
//! The ordering that readers rely on is argued in [`crate::layout::segment`].

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::fence;

use ubdiag_buckets::PER_OCTAVE;

use super::attachment::Attachment;
use super::registry::IDS;
use super::ring;
use crate::layout::event::{Call, Meta, Scale, Tag};
use crate::layout::segment::{
    CORES_PER_BLOCK, Cell, Core, Cores, Counts, Extreme, Header, Index, LOG_ENTRIES, Label, Lane, Log, Loss, RingPage,
};
use crate::layout::{Half, Shared, Word};
use crate::sys::clock;
use crate::sys::memory::Records;

/// By point id, the point's slot in the high half and the unit of the lane's [`Cell`] in the low one, or 0.
pub type KnownCells = [std::sync::atomic::AtomicU64; IDS];

/// The right to write one lane.
pub struct LaneWriter<'a> {
    pub attachment: &'a Attachment,
    pub lane: &'a Lane,
    pub seat: usize,
    known_cells: &'a KnownCells,
    // Copies, to shorten the chain of loads.
    header: &'a Header,
    records: Records<'a>,
    scale: Scale,
}

impl<'a> LaneWriter<'a> {
    pub fn new(attachment: &'a Attachment, lane: &'a Lane, known_cells: &'a KnownCells, seat: usize) -> Self {
        let (header, records) = (attachment.segment.header(), attachment.segment.records());
        Self { attachment, lane, seat, known_cells, header, records, scale: Scale(header.scale.get()) }
    }

    /// False if the lane has no cell for the point yet.
    #[inline(always)]
    pub fn try_append(&mut self, call: Call) -> bool {
        let known = self.known_cells.get(usize::from(call.meta.point())).map_or(0, |known| known.load(Relaxed));
        if known == 0 {
            return false;
        }
        let meta = call.meta.placed((known >> 48) as u16, clock::cpu(), self.attachment.stamp());
        self.replace_waiting(Call { meta, ..call }, known as u32);
        true
    }

    /// Finds or makes the lane's cell for point `id`.
    pub fn learn(&self, id: u16, slot: u16) -> Option<()> {
        let cells: &Index = self.find_or_allocate(self.lane.cells.get(usize::from(slot) / 64)?, Label::Private)?;
        let link = &cells[usize::from(slot) % 64];
        self.find_or_allocate::<Cell>(link, Label::Cell { slot })?;
        self.known_cells.get(usize::from(id))?.store(u64::from(slot) << 48 | u64::from(link.get()), Relaxed);
        Some(())
    }

    /// Folds the waiting call, unless a writer was killed while doing so: part of it may be counted already.
    pub fn flush(&mut self) {
        if self.lane.sequence.get() % 2 == 1 {
            self.lane.waiting.meta.set(0);
            self.lane.recorder.page.set(0);
            self.lane.sequence.publish(self.lane.sequence.get().wrapping_add(1));
        }
        self.replace_waiting(Call { start: 0, end: 0, request: 0, meta: Meta(0) }, 0);
    }

    #[inline(always)]
    fn replace_waiting(&mut self, call: Call, cell: u32) {
        let lane = self.lane;
        let sequence = lane.sequence.get();
        lane.sequence.set(sequence | 1);
        fence(Release);
        if self.count().is_none() {
            self.prepare_and_count();
        }
        if call.is_for_the_ring() {
            self.keep(call);
        }
        lane.waiting.write(call);
        lane.waiting_cell.set(cell);
        lane.sequence.publish(sequence.wrapping_add(2));
    }

    /// Puts the call in the flight recorder.
    #[inline(always)]
    fn keep(&mut self, call: Call) {
        let recorder = &self.lane.recorder;
        let place = recorder.place.get();
        match self.records.get::<RingPage>(recorder.page.get()).and_then(|page| page.get(place as usize)) {
            Some(event) => {
                event.write(call);
                recorder.place.set(place + 1);
                recorder.count.publish(recorder.count.get().wrapping_add(1));
            }
            None => self.keep_on_next_page(call.start, call.end, call.request, call.meta),
        }
    }

    #[cold]
    #[inline(never)]
    fn keep_on_next_page(&mut self, start: u64, end: u64, request: u64, meta: Meta) {
        let recorder = &self.lane.recorder;
        ring::turn_page(self.attachment, recorder, end);
        self.records = self.attachment.segment.records();
        match self
            .records
            .get::<RingPage>(recorder.page.get())
            .is_some_and(|page| page.len() > recorder.place.get() as usize)
        {
            true => self.keep(Call { start, end, request, meta }),
            false => recorder.dropped.add(1),
        }
    }

    /// The fast path. It changes nothing unless everything that the waiting call needs is in place.
    #[inline(always)]
    fn count(&self) -> Option<()> {
        let (records, event) = (self.records, &self.lane.waiting);
        let meta = Meta(event.meta.get());
        let cell: &Cell = records.get(self.lane.waiting_cell.get())?;
        if cell.tag.get() != meta.tag().0 {
            return None;
        }
        let Some(ns) = event.duration_ns(meta, self.scale) else {
            std::hint::cold_path();
            cell.sums.abandoned.add(1);
            return Some(());
        };
        let bucket = ubdiag_buckets::index(ns);
        let counter = &records.get::<Counts>(cell.octaves[bucket / PER_OCTAVE % 64].get())?[bucket % PER_OCTAVE];
        let count = counter.get().checked_add(1)?;
        if meta.is_logged() {
            self.log(cell, ns, meta.tag())?;
        }
        counter.set(count);
        cell.sums.timed.add(1);
        let (total_ns, wrapped) = cell.sums.total_ns.get().overflowing_add(ns);
        cell.sums.total_ns.set(total_ns);
        if wrapped {
            std::hint::cold_path();
            cell.total_wraps.publish(cell.total_wraps.get().wrapping_add(1));
        }
        if meta.failed() {
            cell.sums.bad.add(1);
        }
        if ns < cell.run_min_ns.get() {
            std::hint::cold_path();
            cell.run_min_ns.set(ns);
        }
        if ns > cell.run_max_ns.get() {
            std::hint::cold_path();
            cell.run_max_ns.set(ns);
        }
        Some(())
    }

    #[inline(always)]
    fn log(&self, cell: &Cell, ns: u64, tag: Tag) -> Option<()> {
        let log: &Log = self.records.get(cell.log.get())?;
        let next = cell.log_next.get() as usize;
        let place = if next < LOG_ENTRIES { next } else { 0 };
        let wall_ns = self.scale.to_ns(self.lane.waiting.end.get()).wrapping_add(self.header.wall_offset_ns.get());
        log[place].write(wall_ns, ns, self.lane.thread.get(), tag);
        cell.log_next.set(place as u32 + 1);
        Some(())
    }

    #[cold]
    #[inline(never)]
    fn prepare_and_count(&mut self) {
        if self.lane.waiting.meta.get() == 0 {
            return;
        }
        let prepared = self.prepare();
        self.records = self.attachment.segment.records();
        if prepared.and_then(|()| self.count()).is_none() {
            self.attachment.segment.count_losses(Loss::NoSpace, 1);
        }
    }

    /// Puts in place whatever [`count`](Self::count) found missing.
    fn prepare(&self) -> Option<()> {
        let (segment, event) = (&self.attachment.segment, &self.lane.waiting);
        let meta = Meta(event.meta.get());
        let slot = meta.point();
        let cell: &Cell = segment.records().get(self.lane.waiting_cell.get())?;
        if cell.tag.get() != meta.tag().0 {
            self.begin_run(cell, slot, meta.tag())?;
        }
        let Some(ns) = event.duration_ns(meta, self.scale) else { return Some(()) };
        let bucket = ubdiag_buckets::index(ns);
        let (link, label) =
            (&cell.octaves[bucket / PER_OCTAVE], Label::Counts { slot, octave: (bucket / PER_OCTAVE) as u8 });
        if self.find_or_allocate::<Counts>(link, label)?[bucket % PER_OCTAVE].get() == u32::MAX {
            link.set(segment.allocate::<Counts>(self.lane, label)?.0);
        }
        if meta.is_logged() && cell.log.get() == 0 {
            cell.log.set(segment.allocate_page::<Log>(Label::Log { slot })?.0);
        }
        Some(())
    }

    /// Threads that race for a shared link agree on one record. The loser's stays zero, which readers ignore.
    fn find_or_allocate<T: Shared>(&self, link: &Half, label: Label) -> Option<&'a T> {
        let segment = &self.attachment.segment;
        if link.acquire() == 0 {
            let _ = link.0.compare_exchange(0, segment.allocate::<T>(self.lane, label)?.0, AcqRel, Acquire);
        }
        let unit = link.acquire();
        segment.records().get(unit)
    }

    fn begin_run(&self, cell: &Cell, slot: u16, tag: Tag) -> Option<()> {
        let ended = Tag(cell.tag.get());
        let core = match ended.cpu() {
            Some(cpu) if ended.0 != 0 => Some(self.core(slot, cpu)?),
            _ => None,
        };
        let (min_ns, max_ns) = (cell.run_min_ns.get(), cell.run_max_ns.get());
        for (index, (sum, before)) in cell.sums.words().into_iter().zip(cell.before_run.words()).enumerate() {
            let in_run = sum.get().wrapping_sub(before.get());
            // The run leaves the cell before it enters the core, and readers read cores first.
            before.set(sum.get());
            if let Some(core) = core.filter(|_| in_run != 0) {
                core.sums.words()[index].0.fetch_add(in_run, Release);
            }
        }
        if ended.0 != 0 && ended.epoch() == tag.epoch() {
            cell.min_ns.set(cell.min_ns.get().min(min_ns));
            cell.max_ns.set(cell.max_ns.get().max(max_ns));
            if let Some(core) = core.filter(|_| min_ns <= max_ns) {
                improve(&core.min, Extreme::new(tag.epoch(), min_ns), tag.epoch(), u64::lt);
                improve(&core.max, Extreme::new(tag.epoch(), max_ns), tag.epoch(), u64::gt);
            }
        } else {
            cell.min_ns.set(u64::MAX);
            cell.max_ns.set(0);
        }
        cell.run_min_ns.set(u64::MAX);
        cell.run_max_ns.set(0);
        cell.tag.publish(tag.0);
        Some(())
    }

    fn core(&self, slot: u16, cpu: u16) -> Option<&'a Core> {
        let block = usize::from(cpu) / CORES_PER_BLOCK;
        let blocks: &Index = self.find_or_allocate(&self.attachment.name(slot)?.cores[block / 64], Label::Private)?;
        let cores: &Cores = self.find_or_allocate(&blocks[block % 64], Label::Cores { slot, block: block as u16 })?;
        Some(&cores[usize::from(cpu) % CORES_PER_BLOCK])
    }
}

fn improve(extreme: &Word, candidate: Extreme, epoch: u16, is_better: fn(&u64, &u64) -> bool) {
    let choose = |known| (!Extreme(known).is_of(epoch) || is_better(&candidate.0, &known)).then_some(candidate.0);
    let _ = extreme.0.try_update(Relaxed, Relaxed, choose);
}
