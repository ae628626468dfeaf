//! What runs on each node: the collectors, and the daemon that streams their summaries to the coordinators.

mod capture;
mod daemon;
pub mod loadgen;
pub mod perfpoint;
mod requests;
mod sealer;
mod spool;
mod uplink;

pub use daemon::{Options, run};
