//! The files in `/dev/shm` that programs share with the ubdiag tools: their names and their bytes.

pub mod control;
pub mod event;
pub mod region;
pub mod segment;
pub mod text;
mod word;

pub use word::{Half, Shared, Unit, Word};

/// Changes whenever a control page or a segment is laid out differently.
pub const VERSION: u64 = 1;
