//! The only place that knows bincode. The format is positional, so any change to a message needs a new [`VERSION`].

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The version of the protocol. Every frame carries it.
pub const VERSION: u16 = 3;
/// A frame begins with the length of its body (4 bytes) and the version (2 bytes), both little-endian.
pub const FRAME_HEADER: usize = 6;

/// The most bytes that a frame's body may have, by who sends it.
#[derive(Clone, Copy, Debug)]
pub enum Limit {
    /// Greetings and operators' requests.
    Request = 64 << 10,
    /// An agent's stream.
    Batch = 2 << 20,
    /// Answers, and what coordinators send each other.
    Report = 128 << 20,
}

#[derive(Debug, thiserror::Error)]
pub enum CodecError {
    #[error(
        "version mismatch: protocol {0} was spoken to a program that speaks protocol {VERSION}; upgrade the older one"
    )]
    Version(u16),
    #[error("a frame of {length} bytes is over the limit of {limit}")]
    Oversized { length: usize, limit: usize },
    #[error("malformed message: {0}")]
    Malformed(#[from] bincode::error::DecodeError),
    #[error("malformed message: {0} bytes are left over")]
    Trailing(usize),
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_into(value, &mut bytes);
    bytes
}

pub fn encode_into(value: &impl Serialize, out: &mut Vec<u8>) {
    bincode::serde::encode_into_std_write(value, out, bincode::config::standard())
        .expect("our types serialize, and a Vec takes any write");
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, CodecError> {
    decode_borrowed(bytes)
}

pub fn decode_borrowed<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, CodecError> {
    // bincode allocates the length that a string claims before it reads it. Its limit counts 8 bytes for a number
    // that took one, so the limit is the next step up from 16 times the input.
    match bytes.len() {
        ..=0x1_0000 => decode_within::<T, { 1 << 20 }>(bytes),
        0x1_0001..=0x20_0000 => decode_within::<T, { 32 << 20 }>(bytes),
        _ => decode_within::<T, { 2 << 30 }>(bytes),
    }
}

fn decode_within<'a, T: Deserialize<'a>, const LIMIT: usize>(bytes: &'a [u8]) -> Result<T, CodecError> {
    let (value, used) =
        bincode::serde::borrow_decode_from_slice(bytes, bincode::config::standard().with_limit::<LIMIT>())?;
    if used == bytes.len() { Ok(value) } else { Err(CodecError::Trailing(bytes.len() - used)) }
}

/// Appends `value` as one frame.
pub fn frame_into(value: &impl Serialize, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend([0; 4]);
    out.extend(VERSION.to_le_bytes());
    encode_into(value, out);
    let length = u32::try_from(out.len() - start - FRAME_HEADER).unwrap_or(u32::MAX);
    out[start..start + 4].copy_from_slice(&length.to_le_bytes());
}

/// The length of the body that follows `header`.
pub fn body_length(header: [u8; FRAME_HEADER], limit: Limit) -> Result<usize, CodecError> {
    let [length @ .., low, high] = header;
    let (length, version) = (u32::from_le_bytes(length) as usize, u16::from_le_bytes([low, high]));
    if version != VERSION {
        Err(CodecError::Version(version))
    } else if length > limit as usize {
        Err(CodecError::Oversized { length, limit: limit as usize })
    } else {
        Ok(length)
    }
}
