//! Typed requests for reports, and the reports. The same ones serve this host, one node and the whole cluster.

mod cluster;
mod counters;
mod diagnosis;
mod doctor;
mod growth;
mod memory;
mod observe;
mod points;
mod profile;
mod requests;
mod selection;
mod stack;
mod timeline;

pub use cluster::*;
pub use counters::*;
pub use diagnosis::*;
pub use doctor::*;
pub use growth::*;
pub use memory::*;
pub use observe::*;
pub use points::*;
pub use profile::*;
pub use requests::*;
pub use selection::*;
pub use stack::*;
pub use timeline::*;

/// The first `most` of `names`, and how many more there are.
pub fn some_of<T: std::borrow::Borrow<str>>(names: &[T], most: usize) -> String {
    let more = if names.len() > most { format!(" and {} more", names.len() - most) } else { String::new() };
    names[..names.len().min(most)].join(", ") + &more
}
