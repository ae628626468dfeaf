//! What runs on each node: the collectors, and the daemon that streams their summaries to the coordinators.

mod capture;
mod daemon;
mod jobs;
pub mod loadgen;
mod mempoint;
mod memstat;
pub mod perfpoint;
mod probes;
mod process;
mod requests;
mod sealer;
mod spool;
mod stacks;
mod uplink;
mod watch;

pub use daemon::{Options, run};
pub use jobs::Job;
