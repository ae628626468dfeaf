//! What runs on each node: the collectors, and the daemon that streams their summaries to the coordinators.

mod cachestat;
mod capture;
mod daemon;
pub mod doctor;
mod jobs;
pub mod loadgen;
mod mempoint;
mod memstat;
mod own_heap;
mod perf;
pub mod perfpoint;
mod probes;
mod process;
mod profile;
mod requests;
mod sealer;
mod spool;
mod stacks;
mod tcp;
mod timeline;
mod uplink;
mod watch;

pub use daemon::{Options, run};
pub use jobs::{Job, list_events};
pub use process::maps;
