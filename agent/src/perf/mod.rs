//! `perf_event_open`, for Cachestat, profiles and timelines.

pub mod counters;
pub mod events;
mod happenings;
pub mod recorder;
mod records;
mod rings;
pub mod scheduler;

pub use happenings::{Happening, StackId, Woke};
pub use records::Timed;
