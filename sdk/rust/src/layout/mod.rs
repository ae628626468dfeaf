//! The files that programs share with the ubdiag tools: their names and their bytes.

pub mod board;
pub mod control;
pub mod event;
pub mod region;
pub mod segment;
pub mod text;
pub(crate) mod word;

pub use word::{Half, Shared, Unit, Word};

/// Changes whenever a control page, a segment or a board is laid out differently.
pub const VERSION: u64 = 1;
