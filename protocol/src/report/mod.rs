//! Typed requests for reports, and the reports. The same ones serve this host, one node and the whole cluster.

mod cluster;
mod growth;
mod memory;
mod observe;
mod points;
mod requests;
mod selection;
mod stack;

pub use cluster::*;
pub use growth::*;
pub use memory::*;
pub use observe::*;
pub use points::*;
pub use requests::*;
pub use selection::*;
pub use stack::*;
