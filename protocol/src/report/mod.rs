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
