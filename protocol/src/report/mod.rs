//! Typed requests for reports, and the reports. The same ones serve this host, one node and the whole cluster.

mod cluster;
mod points;
mod requests;
mod selection;

pub use cluster::*;
pub use points::*;
pub use requests::*;
pub use selection::*;
