//! The coordinator: it takes in the agents' batches, keeps their history, answers queries, and shares control state
//! with its peers through Raft. Measurements never pass through Raft, so one coordinator alone can answer.

pub mod capture;
mod control;
mod daemon;
pub mod history;
pub mod http;
mod identity;
mod ingest;
mod metrics;
mod nodes;
mod peers;
pub mod query;
mod serve;
pub mod vitals;

pub use daemon::{Options, run};
pub use metrics::MetricsOptions;
