//! Starts an HTTP call out of the filter, and reads its reply.

use weir_core::http::Answer;

use super::{
    abi::{Buffer, Callout, CalloutId, Map, Message, checked},
    seam::host,
};

/// What Envoy says of a callout's reply when it delivers it. A reset callout has no headers.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReplySize {
    pub headers: usize,
    pub body_bytes: usize,
    pub trailers: usize,
}

/// `None` means that nothing was sent.
pub fn start(callout: &Callout) -> Option<CalloutId> {
    host().start_callout(callout).ok()
}

/// The reply that is being delivered. `None` if the callout was reset.
pub fn read_reply(size: ReplySize) -> Option<Answer> {
    const REPLY: Message = Message::CalloutReply;
    if size.headers == 0 {
        return None;
    }
    let read = |map| checked("read a callout's headers", host().map(map));
    let mut answer = Answer::from_head(read(Map::Headers(REPLY))?);
    if size.body_bytes > 0 {
        answer.body = checked(
            "read a callout's body",
            host().buffer(Buffer::Body(REPLY), 0, size.body_bytes),
        )?;
    }
    if size.trailers > 0 {
        answer.trailers = read(Map::Trailers(REPLY))?;
    }
    Some(answer)
}
