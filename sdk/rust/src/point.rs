//! The Rust interface: named points, and guards that time them.

use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::Duration;

use crate::recorder::process;
use crate::span::Span;
use crate::{ENABLED, Level};

/// A named section of code. Keep it in a `static`, as [`point!`](crate::point) does.
#[derive(Debug)]
pub struct Point {
    module: &'static str,
    name: &'static str,
    level: Level,
    id: AtomicU16,
}

impl Point {
    /// Names are cut at 63 bytes. Points with equal names share a row.
    pub const fn new(module: &'static str, name: &'static str) -> Self {
        Self::with_level(module, name, Level::SubSystem)
    }

    /// A point that records only while the gate lets `level` through.
    pub const fn with_level(module: &'static str, name: &'static str, level: Level) -> Self {
        Self { module, name, level, id: AtomicU16::new(0) }
    }

    /// Starts timing one call.
    #[inline(always)]
    pub fn start(&self) -> Guard {
        let mut span = self.span();
        span.start();
        Guard(span)
    }

    /// Records a successful call that was timed elsewhere and ends now.
    #[inline]
    pub fn record(&self, duration: Duration) {
        self.span().record(saturating_ns(duration), false);
    }

    /// Records a failed call that was timed elsewhere and ends now.
    #[inline]
    pub fn record_failure(&self, duration: Duration) {
        self.span().record(saturating_ns(duration), true);
    }

    #[inline(always)]
    fn span(&self) -> Span {
        Span::new(self.id(), self.level as u8)
    }

    #[inline(always)]
    fn id(&self) -> u16 {
        match self.id.load(Relaxed) {
            0 if ENABLED => self.register(),
            id => id,
        }
    }

    #[cold]
    fn register(&self) -> u16 {
        let id = process::register(self.module.as_bytes(), self.name.as_bytes());
        self.id.store(id, Relaxed);
        id
    }
}

#[inline]
fn saturating_ns(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// One call in progress. It is `Send`, so it can be held across `.await` and end on another thread.
///
/// A guard that is dropped without being ended counts under `Not`, with no duration. So a cancelled future or an
/// early return never passes for a fast, successful call.
#[derive(Debug)]
#[must_use = "a guard that is not ended counts as an abandoned call"]
pub struct Guard(Span);

/// A host that calls talk to. Making one looks its name up, so keep it, with the connection for example.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Peer(u16);

impl Peer {
    /// A node's name, a host name or `IP:port`. A process has 1,024 peers; further ones are merged as `(other)`.
    #[inline]
    pub fn new(name: &str) -> Self {
        Self(if ENABLED { process::register_peer(name.as_bytes()) } else { 0 })
    }
}

impl Guard {
    /// Makes this stage and the following ones belong to the request `id`, whatever the thread's request is.
    #[inline(always)]
    pub fn set_request(&mut self, id: u64) {
        self.0.set_request(id);
    }

    /// Names the host that this stage and the following ones talk to. `Peer::default()` is none.
    #[inline(always)]
    pub fn set_peer(&mut self, peer: Peer) {
        self.0.peer = peer.0;
    }

    /// Ends the call as `Good`.
    #[inline(always)]
    pub fn end(mut self) {
        self.0.end(false);
    }

    /// Ends the call as `Bad`. Its duration still counts.
    #[inline(always)]
    pub fn fail(mut self) {
        self.0.end(true);
    }

    /// Ends the call as `Good` for `Ok` and `Bad` for `Err`.
    #[inline(always)]
    pub fn end_with<T, E>(mut self, result: &Result<T, E>) {
        self.0.end(result.is_err());
    }

    /// Ends this stage as `Good` and starts `stage`, with one clock read.
    #[inline(always)]
    pub fn next(&mut self, stage: &Point) {
        self.0.next(stage.id(), stage.level as u8, false);
    }

    /// Ends this stage as `Bad` and starts `stage`, with one clock read.
    #[inline(always)]
    pub fn fail_and_next(&mut self, stage: &Point) {
        self.0.next(stage.id(), stage.level as u8, true);
    }
}

impl Drop for Guard {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.is_running() {
            self.0.abandon();
        }
    }
}

/// Defines a [`Point`] in place: `point!("Module", "Name")` or `point!("Module", "Name", Level::Debug)`.
#[macro_export]
macro_rules! point {
    ($module:expr, $name:expr $(,)?) => {
        $crate::point!($module, $name, $crate::Level::SubSystem)
    };
    ($module:expr, $name:expr, $level:expr $(,)?) => {{
        static UBDIAG_POINT: $crate::Point = $crate::Point::with_level($module, $name, $level);
        &UBDIAG_POINT
    }};
}

/// Defines a point as [`point!`](crate::point) does, starts it, and gives its [`Guard`].
#[macro_export]
macro_rules! start {
    ($($definition:tt)+) => {
        $crate::point!($($definition)+).start()
    };
}
