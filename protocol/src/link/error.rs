use quinn::{Connection, ConnectionError, ReadError, VarInt, WriteError};

use crate::codec::CodecError;

/// Why a connection was closed on purpose. It travels as QUIC's error code, beside a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// Nothing is wrong with the client. It may try again, or try another coordinator.
    Unavailable = 1,
    /// The client broke the protocol, or speaks another version of it.
    Protocol = 2,
    /// The token, the certificate or the request is not acceptable, and trying again will not help.
    Denied = 3,
    /// The client is a coordinator that has been removed from the cluster.
    Removed = 4,
}

impl Refusal {
    pub fn close(self, connection: &Connection, message: &str) {
        connection.close(VarInt::from_u32(self as u32), message.as_bytes());
    }
}

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("{message}")]
    Refused { refusal: Refusal, message: String },
    #[error("no answer: is the coordinator running, and is its UDP port open in every firewall on the way?")]
    NoAnswer,
    #[error("nothing listens on that UDP port: is the coordinator running?")]
    NotListening,
    #[error(
        "the coordinator answers small packets but not full-sized ones: the path's MTU is too small, \
         since QUIC needs 1,228 bytes over IPv4 and 1,248 over IPv6"
    )]
    SmallMtu,
    #[error("the connection timed out")]
    TimedOut,
    #[error("the stream ended inside a frame")]
    Truncated,
    #[error("the stream ended")]
    Ended,
    #[error(transparent)]
    Codec(#[from] CodecError),
    #[error("{0}")]
    Other(String),
    #[error("{}", describe_each(.0))]
    Each(Vec<(String, LinkError)>),
}

/// Addresses with the same error share it.
fn describe_each(errors: &[(String, LinkError)]) -> String {
    let mut addresses = std::collections::BTreeMap::<String, Vec<&str>>::new();
    errors.iter().for_each(|(address, error)| addresses.entry(error.to_string()).or_default().push(address));
    Vec::from_iter(addresses.into_iter().map(|(error, addresses)| format!("{}: {error}", addresses.join(", "))))
        .join(" | ")
}

impl LinkError {
    pub fn other(error: impl std::fmt::Display) -> Self {
        Self::Other(format!("{error:#}"))
    }

    /// Whether trying again is pointless until somebody changes something.
    pub fn is_final(&self) -> bool {
        match self {
            Self::Refused { refusal, .. } => *refusal != Refusal::Unavailable,
            Self::Codec(_) => true,
            Self::Each(errors) => errors.iter().any(|(_, error)| error.is_final()),
            _ => false,
        }
    }
}

impl From<ConnectionError> for LinkError {
    fn from(error: ConnectionError) -> Self {
        match error {
            ConnectionError::ApplicationClosed(close) => {
                let refusal = match close.error_code.into_inner() {
                    2 => Refusal::Protocol,
                    3 => Refusal::Denied,
                    4 => Refusal::Removed,
                    _ => Refusal::Unavailable,
                };
                let reason = String::from_utf8_lossy(&close.reason).replace(char::is_control, " ");
                Self::Refused {
                    refusal,
                    message: if reason.is_empty() { "the connection was closed".into() } else { reason },
                }
            }
            ConnectionError::TransportError(error) if error.reason.contains(super::tls::FOREIGN) => {
                Self::Refused { refusal: Refusal::Denied, message: super::tls::FOREIGN.into() }
            }
            ConnectionError::TimedOut => Self::TimedOut,
            other => Self::other(other),
        }
    }
}

impl From<ReadError> for LinkError {
    fn from(error: ReadError) -> Self {
        if let ReadError::ConnectionLost(lost) = error { lost.into() } else { Self::other(error) }
    }
}

impl From<WriteError> for LinkError {
    fn from(error: WriteError) -> Self {
        if let WriteError::ConnectionLost(lost) = error { lost.into() } else { Self::other(error) }
    }
}
