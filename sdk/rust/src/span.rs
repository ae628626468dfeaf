//! The state machine of one timed section, under the Rust, C and C++ interfaces alike.

use crate::ENABLED;
use crate::layout::event::{Meta, Outcome};
use crate::recorder::{self, process};
use crate::sys::clock;

/// `start` of a span that has not been used.
const FRESH: u64 = 0;
/// `start` of a span whose last call is over, or began while nothing was recording.
const CLOSED: u64 = 1;

/// One timed section. Set `point` and `level`, and leave the rest zero.
#[derive(Debug)]
#[repr(C)]
pub struct Span {
    /// Above 1 while a call is in progress: the clock at its start.
    pub start: u64,
    /// The request that the call belongs to, or 0.
    pub request: u64,
    /// The id of the point.
    pub point: u16,
    /// The id of the host that the call talks to, or 0.
    pub peer: u16,
    /// 1 (a whole subsystem) to 4 (debug).
    pub level: u8,
    /// Keeps the calls out of the per-core views and PerfLog.
    pub global: bool,
}

impl Span {
    #[inline(always)]
    pub const fn new(point: u16, level: u8) -> Self {
        Self { start: FRESH, request: 0, point, peer: 0, level, global: false }
    }

    #[inline(always)]
    pub fn is_running(&self) -> bool {
        ENABLED && self.start > CLOSED
    }

    /// A call still in progress counts as abandoned.
    #[inline(always)]
    pub fn start(&mut self) {
        if self.is_running() {
            self.abandon();
        }
        self.start = if self.records() { clock::now() } else { CLOSED };
    }

    #[inline(always)]
    pub fn end(&mut self, failed: bool) {
        if self.is_running() {
            let now = clock::now();
            let start = std::mem::replace(&mut self.start, CLOSED);
            recorder::record(start, now, self.request, self.meta(Outcome::of(failed)));
        }
    }

    #[inline(always)]
    pub fn next(&mut self, point: u16, level: u8, failed: bool) {
        if !self.is_running() {
            (self.point, self.level) = (point, level);
            return self.start();
        }
        let (start, meta) = (self.start, self.meta(Outcome::of(failed)));
        (self.point, self.level) = (point, level);
        let (records, now) = (self.records(), clock::now());
        self.start = if records { now } else { CLOSED };
        recorder::record(start, now, self.request, meta);
    }

    /// Counts a call with no duration, unless the last one has been counted already.
    #[inline(never)]
    pub fn abandon(&mut self) {
        if self.is_running() || (self.start == FRESH && self.records()) {
            let now = clock::now();
            recorder::record(now, now, self.request, self.meta(Outcome::Abandoned));
        }
        self.start = CLOSED;
    }

    /// Records a duration measured elsewhere, ending now.
    #[inline]
    pub fn record(&self, duration_ns: u64, failed: bool) {
        if self.records() {
            let meta = self.meta(Outcome::of(failed)).with_given_duration();
            recorder::record(duration_ns, clock::now(), self.request, meta);
        }
    }

    #[inline(always)]
    fn records(&self) -> bool {
        ENABLED && process::is_recording(self.level)
    }

    #[inline(always)]
    fn meta(&self, outcome: Outcome) -> Meta {
        Meta::new(self.point, self.peer, self.level, self.global, outcome)
    }
}
