//! The QUIC link: mutual TLS, frames on streams, and errors that name their likely cause.

mod dial;
mod endpoint;
mod error;
mod frames;
mod tls;

pub use dial::{Session, Sockets, dial, dial_any, dial_from, enrol, enrol_patiently, hang_up, retry_delay};
pub use endpoint::{listen, resolve, server_config, with_default_port};
pub use error::{LinkError, Refusal};
pub use frames::{FrameReader, call, send, send_last};
pub use quinn::{Connection, Endpoint, RecvStream, SendStream};
pub use tls::peer_leaf;
