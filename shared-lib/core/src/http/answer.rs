//! A whole response, as it is stored and replayed.

use serde::{Deserialize, Serialize};

use super::Headers;
use crate::wire::{self, WireError};

const FORMAT: u8 = 1;

/// Envoy's router adds this to each answer that came over a connection, unless it is told not to.
pub const UPSTREAM_TIME_HEADER: &str = "x-envoy-upstream-service-time";

/// These describe one hop, so they are not part of an answer.
const PER_CONNECTION: [&str; 9] = [
    "connection",
    "content-length",
    "keep-alive",
    "proxy-authenticate",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answer {
    pub status: u16,
    pub headers: Headers,
    #[serde(with = "serde_bytes")]
    pub body: Vec<u8>,
    pub trailers: Headers,
}

impl Answer {
    pub fn new(status: u16, headers: Headers, body: Vec<u8>) -> Self {
        Self { status, headers, body, trailers: Headers::default() }
    }

    /// Starts an answer from response headers as Envoy gives them.
    pub fn from_head(mut headers: Headers) -> Self {
        let status = headers.number(":status").unwrap_or_default();
        let named: Vec<_> = headers.members("connection").map(<[u8]>::to_ascii_lowercase).collect();
        headers.retain(|name| {
            !name.starts_with(':')
                && !PER_CONNECTION.contains(&name)
                && !named.iter().any(|other| other == name.as_bytes())
        });
        Self::new(status, headers, Vec::new())
    }

    /// The stored form. It leaves out what was meant for the first caller alone.
    pub fn encode(&self) -> Vec<u8> {
        const FIRST_ONLY: [&str; 2] = ["set-cookie", UPSTREAM_TIME_HEADER];
        let headers: Headers =
            self.headers.iter().filter(|(name, _)| !FIRST_ONLY.contains(name)).collect();
        let body = serde_bytes::Bytes::new(&self.body);
        wire::encode_versioned(FORMAT, &(self.status, headers, body, &self.trailers))
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, WireError> {
        wire::decode_versioned(FORMAT, bytes)
    }

    /// Also drops the headers that describe the old body's bytes.
    pub fn replace_body(&mut self, body: Vec<u8>) {
        const OF_THE_BYTES: [&str; 5] =
            ["etag", "content-md5", "digest", "content-digest", "repr-digest"];
        self.headers.retain(|name| !OF_THE_BYTES.contains(&name));
        self.body = body;
    }

    /// From the trailers, or from the headers of a trailers-only answer.
    pub fn grpc_status(&self) -> Option<u16> {
        self.trailers.number("grpc-status").or_else(|| self.headers.number("grpc-status"))
    }
}
