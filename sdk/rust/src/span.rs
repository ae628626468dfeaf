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
    /// The request that the call belongs to, or 0. Starting sets it to the thread's, unless `has_own_request`.
    pub request: u64,
    /// The id of the point.
    pub point: u16,
    /// The id of the host that the call talks to, or 0.
    pub peer: u16,
    /// 1 (a whole subsystem) to 4 (debug).
    pub level: u8,
    /// Keeps the calls out of the per-core views and PerfLog.
    pub global: bool,
    pub has_own_request: bool,
}

impl Span {
    #[inline(always)]
    pub const fn new(point: u16, level: u8) -> Self {
        Self { start: FRESH, request: 0, point, peer: 0, level, global: false, has_own_request: false }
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
        self.start = if self.records() {
            self.request = self.current_request();
            clock::now()
        } else {
            CLOSED
        };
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
        let (start, request, meta) = (self.start, self.request, self.meta(Outcome::of(failed)));
        (self.point, self.level) = (point, level);
        self.request = self.current_request();
        let (records, now) = (self.records(), clock::now());
        self.start = if records { now } else { CLOSED };
        recorder::record(start, now, request, meta);
    }

    /// Counts a call with no duration, unless the last one has been counted already.
    #[inline(never)]
    pub fn abandon(&mut self) {
        if self.is_running() || (self.start == FRESH && self.records()) {
            let now = clock::now();
            let (start, request) =
                if self.is_running() { (self.start, self.request) } else { (now, self.current_request()) };
            recorder::record(start, now, request, self.meta(Outcome::Abandoned));
        }
        self.start = CLOSED;
    }

    /// Records a duration measured elsewhere, ending now.
    #[inline]
    pub fn record(&self, duration_ns: u64, failed: bool) {
        if self.records() {
            let meta = self.meta(Outcome::of(failed)).with_given_duration();
            recorder::record(duration_ns, clock::now(), self.current_request(), meta);
        }
    }

    #[inline(always)]
    pub fn set_request(&mut self, id: u64) {
        (self.request, self.has_own_request) = (id, true);
    }

    #[inline(always)]
    fn current_request(&self) -> u64 {
        if self.has_own_request { self.request } else { crate::request::current() }
    }

    #[inline(always)]
    fn records(&self) -> bool {
        ENABLED && process::is_recording(self.level)
    }

    #[inline(always)]
    fn meta(&self, outcome: Outcome) -> Meta {
        Meta::new(process::pair(self.point, self.peer), self.level, self.global, outcome)
    }
}
