//! Summaries of calls. They merge associatively, and percentiles come only from merged histograms.

mod histogram;
pub mod packed;
mod stats;

pub use histogram::Histogram;
pub use stats::{Counts, Figures, Percentile, Stats};
