use quinn::{Connection, RecvStream, SendStream};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::LinkError;
use crate::codec::{self, FRAME_HEADER, Limit};
use crate::message::Answer;

pub struct FrameReader {
    stream: RecvStream,
    /// Grows only with what has arrived, whatever length a header claims.
    buffer: Vec<u8>,
}

impl FrameReader {
    pub fn new(stream: RecvStream) -> Self {
        Self { stream, buffer: Vec::new() }
    }

    /// Cancel-safe: what has been read of a frame stays in the buffer.
    pub async fn next<T: DeserializeOwned>(&mut self, limit: Limit) -> Result<T, LinkError> {
        loop {
            let wanted = match self.buffer.first_chunk() {
                Some(&header) => FRAME_HEADER + codec::body_length(header, limit)?,
                None => usize::MAX,
            };
            if self.buffer.len() == wanted {
                let message = codec::decode(&self.buffer[FRAME_HEADER..]);
                self.buffer.clear();
                self.buffer.shrink_to(16 << 10);
                return Ok(message?);
            }
            let missing = if wanted == usize::MAX { FRAME_HEADER } else { wanted } - self.buffer.len();
            match self.stream.read_chunk(missing, true).await? {
                Some(chunk) => self.buffer.extend_from_slice(&chunk.bytes),
                None if self.buffer.is_empty() => return Err(LinkError::Ended),
                None => return Err(LinkError::Truncated),
            }
        }
    }
}

pub async fn send(stream: &mut SendStream, message: &impl Serialize) -> Result<(), LinkError> {
    let mut bytes = Vec::new();
    codec::frame_into(message, &mut bytes);
    Ok(stream.write_chunk(bytes.into()).await?)
}

/// Sends the only message of a stream.
pub async fn send_last(mut stream: SendStream, message: &impl Serialize) -> Result<(), LinkError> {
    send(&mut stream, message).await?;
    stream.finish().map_err(LinkError::other)
}

/// Makes one request on a stream of its own.
pub async fn call(connection: &Connection, request: &impl Serialize) -> Result<Answer, LinkError> {
    let (outgoing, incoming) = connection.open_bi().await?;
    send_last(outgoing, request).await?;
    FrameReader::new(incoming).next(Limit::Report).await
}
