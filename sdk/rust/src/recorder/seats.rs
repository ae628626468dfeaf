//! Which thread writes each lane.
//!
//! Threads never say that they exit. Their lanes are found when one is needed, which spares the program a
//! thread-local destructor and lets points work inside the program's own.

use bytemuck::Zeroable;

use super::attachment::Attachment;
use super::fold::{KnownCells, LaneWriter};
use crate::layout::segment::{Label, Lane, MAX_LANES, UNIT};
use crate::sys::memory::MappedBox;
use crate::sys::os;

const VACANT: u32 = 0;

pub struct Seats {
    pid: u32,
    seats: MappedBox<[Seat; MAX_LANES]>,
    count: usize,
    /// With this many seats and none vacant, it is time to look for threads that have exited.
    count_before_sweep: usize,
}

#[derive(Zeroable)]
struct Seat {
    tid: u32,
    lane_unit: u32,
    known_cells: Option<MappedBox<KnownCells>>,
}

impl Seats {
    pub fn inherit(attachment: &Attachment) -> Option<Self> {
        let mut seats = Self { pid: os::pid(), seats: MappedBox::zeroed().ok()?, count: 0, count_before_sweep: 0 };
        let (segment, unused) = (&attachment.segment, MappedBox::<KnownCells>::zeroed().ok()?);
        let mut unit = segment.header().last_lane.get();
        while let Some(lane) = segment.records().get::<Lane>(unit).filter(|_| seats.add(unit).is_some()) {
            LaneWriter::new(attachment, lane, &unused, 0).flush();
            // Each lane is older than the last, so even a damaged list ends.
            unit = Some(lane.previous_lane.get()).filter(|&previous| previous < unit).unwrap_or(0);
        }
        Some(seats)
    }

    pub fn take<'a>(&'a mut self, attachment: &'a Attachment) -> Option<LaneWriter<'a>> {
        let index = self.vacant().or_else(|| self.vacant_after_sweep()).or_else(|| self.add_lane(attachment))?;
        let seat = self.seats.get_mut(index)?;
        if seat.known_cells.is_none() {
            seat.known_cells = MappedBox::zeroed().ok();
        }
        let lane = attachment.segment.records().get::<Lane>(seat.lane_unit)?;
        let mut writer = LaneWriter::new(attachment, lane, seat.known_cells.as_ref()?, index);
        seat.tid = os::tid();
        let thread = u64::from(self.pid) << 32 | u64::from(seat.tid);
        if lane.thread.get() != thread {
            // The waiting call is logged under the thread that made it.
            writer.flush();
            lane.thread.set(thread);
        }
        Some(writer)
    }

    pub fn vacate(&mut self, index: usize) {
        self.seats.get_mut(index).into_iter().for_each(|seat| seat.tid = VACANT);
    }

    /// Returns how many seats are still held.
    pub fn vacate_exited(&mut self) -> usize {
        let (pid, mut held) = (self.pid, 0);
        for seat in self.in_use().filter(|seat| seat.tid != VACANT) {
            if os::has_exited(pid, seat.tid) {
                seat.tid = VACANT;
            } else {
                held += 1;
            }
        }
        held
    }

    fn in_use(&mut self) -> impl Iterator<Item = &mut Seat> {
        self.seats.iter_mut().take(self.count)
    }

    fn vacant(&mut self) -> Option<usize> {
        self.in_use().position(|seat| seat.tid == VACANT)
    }

    fn vacant_after_sweep(&mut self) -> Option<usize> {
        if self.count < self.count_before_sweep.min(MAX_LANES) {
            return None;
        }
        // Growing by a quarter between sweeps makes their cost constant per thread.
        let held = self.vacate_exited();
        self.count_before_sweep = held + held / 4 + 1;
        self.vacant()
    }

    fn add_lane(&mut self, attachment: &Attachment) -> Option<usize> {
        if self.count == MAX_LANES {
            return None;
        }
        let (unit, lane) = attachment.segment.allocate_page::<Lane>(Label::Lane)?;
        let last_lane = &attachment.segment.header().last_lane;
        lane.free_unit.set(unit + size_of::<Lane>().div_ceil(UNIT) as u32);
        lane.previous_lane.set(last_lane.get());
        last_lane.publish(unit);
        self.add(unit)
    }

    fn add(&mut self, lane_unit: u32) -> Option<usize> {
        self.seats.get_mut(self.count)?.lane_unit = lane_unit;
        self.count += 1;
        Some(self.count - 1)
    }
}
