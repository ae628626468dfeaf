//! The coordinator: it takes in the agents' batches, keeps their history, answers queries, and shares control state
//! with its peers through Raft. Measurements never pass through Raft, so one coordinator alone can answer.

pub mod capture;
mod control;
mod daemon;
pub mod history;
mod identity;
mod ingest;
mod nodes;
mod peers;
pub mod query;
mod serve;
pub mod vitals;

pub use daemon::{Options, run};
