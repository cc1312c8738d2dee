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
    /// bytes that was. If a copy cannot be told from new bytes, the stream is reset.
    pub fn remove_copy(&self, http: &Http, buffered: usize) -> usize {
        if !(1..=buffered).contains(&self.length)
            || http.body(Side::Request, 0, self.start.len()) != self.start
        {
            return 0;
        }
        let new =
            http.received_bytes().zip(self.received).and_then(|(all, old)| all.checked_sub(old));
        match new.and_then(|new| (buffered as u64).checked_sub(new)) {
            Some(0) => return 0,
            Some(old) if old == self.length as u64 => {
                let rest = http.body(Side::Request, self.length, buffered - self.length);
                http.set_body(Side::Request, &rest);
            }
            _ => {
                log::warn!("weir: resetting a stream whose length an earlier filter changes");
                http.set_body(Side::Request, &[]);
                http.reset();
                return buffered;
            }
        }
        self.length
    }
}
