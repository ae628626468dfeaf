//! What the parts of ubdiag say to each other: summaries and reports with their merge rules, the messages that carry
//! them, the identities of those who speak, and the QUIC link.

pub mod batch;
pub mod capture;
pub mod clock;
pub mod codec;
pub mod files;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
pub mod link;
pub mod message;
pub mod report;
pub mod summary;
pub mod trust;
pub mod vitals;

/// The version of the software, as opposed to that of the protocol.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
