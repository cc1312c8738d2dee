//! The batches that the filter sends to the service, and their replies.
//!
//! A batch is a version byte, the namespace, the time allowed, and then operations of one kind,
//! back to back. A reply is a version byte and one frame for each operation, in order. All of it
//! is [postcard](https://postcard.jamesmunns.com).

use std::time::Duration;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_bytes::{ByteBuf, Bytes};

use crate::Micros;

pub const VERSION: u8 = 1;
pub const CONTENT_TYPE: &str = "application/vnd.weir.batch";
/// Not `Authorization`: a mesh that verifies JWTs would refuse a bearer token that is none.
pub const TOKEN_HEADER: &str = "x-weir-token";

/// The maximum number of operations in a batch.
pub const MAX_OPERATIONS: usize = 1024;
/// The largest batch that the service reads: room for the largest answer that can be stored.
pub const MAX_BATCH_BYTES: usize = 20 << 20;

/// Envoy buffers a reply whole, so large frames beyond this total wait for a later batch.
const FULL_REPLY_BYTES: usize = 8 << 20;
/// Only reads give frames above this size, so leaving one out never hides a change.
const LARGE_FRAME_BYTES: usize = 16 << 10;

/// Something that the filter asks of the service.
pub trait Operation: Serialize + DeserializeOwned {
    type Reply: Serialize + DeserializeOwned;
    /// Where the service takes batches of this operation.
    const PATH: &'static str;
    /// Whether it only reads, and so may be sent again after it may have been applied.
    const IS_READ: bool = false;

    fn lane(&self) -> Lane {
        Lane::to(Self::PATH)
    }
}

/// Operations share a batch only within a lane, so that slow work never delays a limit's verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lane {
    /// Tells apart the lanes of one path.
    pub number: u8,
    /// It waits at least this long for a reply, whatever `service.timeout` says.
    pub min_timeout: Duration,
    pub max_in_flight: usize,
    /// Whether it stops sending while the service does not answer it. Lanes whose callers
    /// send probes learn that from those.
    pub has_breaker: bool,
    pub max_operations: usize,
    pub path: &'static str,
}

impl Lane {
    /// For operations whose replies can be large.
    pub const fn to(path: &'static str) -> Self {
        let (min_timeout, max_in_flight) = (Duration::ZERO, 2);
        Self { number: 0, min_timeout, max_in_flight, has_breaker: true, max_operations: 128, path }
    }

    #[must_use]
    pub const fn with_small_replies(self) -> Self {
        Self { max_operations: MAX_OPERATIONS, ..self }
    }

    /// For operations that no request waits on.
    #[must_use]
    pub const fn in_background(self) -> Self {
        Self { min_timeout: Duration::from_secs(5), ..self }
    }

    #[must_use]
    pub const fn without_breaker(self) -> Self {
        Self { has_breaker: false, ..self }
    }

    /// Puts an operation that carries many bytes in a lane of its own, so that small ones never
    /// queue behind it.
    #[must_use]
    pub const fn carrying(self, bytes: usize) -> Self {
        Self { number: self.number * 2 + (bytes > 64 << 10) as u8, ..self }
    }

    /// The operation's name in metrics.
    pub fn kind(&self) -> &'static str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Frame<T> {
    Reply(T),
    /// A store failed, and the operation may or may not have been applied.
    Failed(String),
    /// The reply was full. Nothing was changed, so ask again.
    Again,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum WireError {
    #[error("wire version {0} is not spoken here; this side speaks {VERSION}")]
    Version(u8),
    #[error("a batch holds at most {MAX_OPERATIONS} operations")]
    TooMany,
    #[error("the message is garbled or cut short")]
    Garbled,
}

impl<Pop, End> From<postcard::DeserializerError<Pop, End>> for WireError {
    fn from(_: postcard::DeserializerError<Pop, End>) -> Self {
        Self::Garbled
    }
}

#[derive(Debug, PartialEq)]
pub struct Batch<O> {
    pub namespace: String,
    /// How long the filter will wait for the reply.
    pub timeout: Micros,
    pub operations: Vec<O>,
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    // Postcard fails only on sequences of unknown length, and no type here has one.
    postcard::serialize_with_flavor(value, Vec::with_capacity(128)).unwrap_or_default()
}

/// Encodes a value that is stored or sent, behind the version of its format.
pub fn encode_versioned(version: u8, value: &impl Serialize) -> Vec<u8> {
    encode(&(version, value))
}

pub fn decode_versioned<'a, T: Deserialize<'a>>(
    version: u8,
    bytes: &'a [u8],
) -> Result<T, WireError> {
    decode(after_version(version, bytes)?)
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, WireError> {
    Ok(postcard::from_bytes_exact(bytes)?)
}

fn after_version(expected: u8, bytes: &[u8]) -> Result<&[u8], WireError> {
    match bytes.split_first() {
        Some((&version, rest)) if version == expected => Ok(rest),
        Some((&version, _)) => Err(WireError::Version(version)),
        None => Err(WireError::Garbled),
    }
}

/// The start of a batch. Append each operation's [`encode`] to it.
pub fn begin_batch(namespace: &str, timeout: Micros) -> Vec<u8> {
    encode_versioned(VERSION, &(namespace, timeout))
}

pub fn decode_batch<O: Operation>(bytes: &[u8]) -> Result<Batch<O>, WireError> {
    let ((namespace, timeout), mut rest) =
        postcard::take_from_bytes(after_version(VERSION, bytes)?)?;
    let mut operations = Vec::new();
    while !rest.is_empty() {
        if operations.len() == MAX_OPERATIONS {
            return Err(WireError::TooMany);
        }
        let operation;
        (operation, rest) = postcard::take_from_bytes(rest)?;
        operations.push(operation);
    }
    Ok(Batch { namespace, timeout, operations })
}

pub fn encode_reply<T: Serialize>(frames: impl IntoIterator<Item = Frame<T>>) -> Vec<u8> {
    let mut total = 0;
    let fit = |frame: Frame<T>| {
        let mut bytes = encode(&frame);
        if total > FULL_REPLY_BYTES && bytes.len() > LARGE_FRAME_BYTES {
            bytes = encode(&Frame::<T>::Again);
        }
        total += bytes.len();
        ByteBuf::from(bytes)
    };
    encode_versioned(VERSION, &frames.into_iter().map(fit).collect::<Vec<_>>())
}

/// Splits the reply to a batch of `count` operations into frames for [`decode`].
pub fn split_reply(bytes: &[u8], count: usize) -> Result<Vec<&Bytes>, WireError> {
    let frames: Vec<&Bytes> = decode_versioned(VERSION, bytes)?;
    if frames.len() == count { Ok(frames) } else { Err(WireError::Garbled) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_reply_defers_large_frames_and_keeps_small_ones() {
        let sizes = [FULL_REPLY_BYTES, LARGE_FRAME_BYTES, 10];
        let reply = encode_reply(sizes.map(|size| Frame::Reply(ByteBuf::from(vec![0; size]))));
        let frames = split_reply(&reply, 3).unwrap();
        let deferred = frames.iter().map(|frame| decode(frame) == Ok(Frame::<ByteBuf>::Again));
        assert_eq!(deferred.collect::<Vec<_>>(), [false, true, false]);
    }

    #[test]
    fn a_reply_that_does_not_fit_its_batch_is_refused() {
        let reply = encode_reply([Frame::Reply(7)]);
        assert_eq!(split_reply(&reply, 2), Err(WireError::Garbled));
        assert_eq!(split_reply(&reply[..reply.len() - 1], 1), Err(WireError::Garbled));
        assert_eq!(split_reply(&[9, 0], 0), Err(WireError::Version(9)));
    }
}
