//! What Envoy does to a request's body after a resume in its middle.
//!
//! The next chunk is added to the buffer that was resumed. Older Envoys never send that again, unless
//! the chunk is paused and resumed as well. And on a route with retries or internal redirects, the
//! router has kept its copy of the body in that same buffer, so it would be sent twice.
//!
//! Source: `buffering_request_body_` in Envoy's `wasm/context.cc`, `Filter::decodeData` in its
//! `router.cc`, and envoy#46841.

use crate::host::{abi::Side, http::Http};

const COMPARED_BYTES: usize = 64;

/// The bytes that a resume sent on.
#[derive(Debug)]
pub struct Resumed {
    length: usize,
    start: Vec<u8>,
    /// How much the client had sent by then.
    received: Option<u64>,
}

impl Resumed {
    /// Must come before the resume.
    pub fn note(http: &Http, length: usize) -> Self {
        let start = http.body(Side::Request, 0, length.min(COMPARED_BYTES));
        Self { length, start, received: http.received_bytes() }
    }

    /// For the next chunk: takes the router's copy out of the buffer, if that is there. Gives how many
    /// bytes that was.
    pub fn remove_copy(&self, http: &Http, buffered: usize) -> usize {
        // The count alone would not do, since an earlier filter may change a body's length.
        let has_copy = buffered >= self.length
            && http.received_bytes() != self.received.map(|before| before + buffered as u64)
            && http.body(Side::Request, 0, self.start.len()) == self.start
            // Until the router has the request, those bytes are what a later filter holds.
            && http.attempts() > Some(0);
        if !has_copy {
            return 0;
        }
        http.set_body(
            Side::Request,
            &http.body(Side::Request, self.length, buffered - self.length),
        );
        self.length
    }
}
