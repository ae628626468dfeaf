//! The PerfPoint collector. It reads the segments that programs write in `/dev/shm`, and costs them nothing.
//!
//! Segments belong to any user while the reader may be root, so nothing in them is trusted. They are read with
//! `pread` and never mapped, since a mapping that is cut short raises SIGBUS.

mod baseline;
mod calibration;
pub(crate) mod collector;
pub(crate) mod containers;
mod files;
pub mod ledger;
mod listing;
mod local_view;
pub(crate) mod presence;
mod reader;
pub(crate) mod rings;
pub(crate) mod show;
mod snapshot;

pub use calibration::Recording;
pub(crate) use files::{Room, uid};
pub(crate) use listing::programs_by_inode;
pub use local_view::{LocalView, ViewError};
pub use show::Reading;
pub use ubdiag::layout::region::Region;
