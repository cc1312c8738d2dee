//! What a task can do with the request: read its body, and then forward or answer it.

use std::cell::RefMut;

use weir_core::{
    http::{Answer, Headers},
    idempotency::MAX_RETRIES_HEADER,
};

use super::{body::Body, exact::Exact, handle::Stream, request_state::Gate};
use crate::{
    host::{abi::Side, http::Http},
    runtime::{Holder, Need},
};

impl Stream {
    /// Whether the request still waits for its verdict.
    pub fn is_held(&self) -> bool {
        self.gate() == Gate::Held
    }

    /// Whether the request was let through, and not answered here.
    pub fn was_forwarded(&self) -> bool {
        !matches!(self.gate(), Gate::Held | Gate::Answered)
    }

    fn gate(&self) -> Gate {
        self.state.borrow().request.gate
    }

    /// The stream, while the request is still ours to change.
    pub fn held(&self) -> Option<Http> {
        self.http().filter(|_| self.is_held())
    }

    /// Keeps a copy of the body. While the request is held, this must come before the first
    /// `await`, or Envoy holds the body back.
    pub fn copy_body(&self, limit: Option<usize>) {
        self.body().limit = limit;
    }

    /// Counts the copies of both bodies against one caller, and the answer's as accepted work.
    pub fn assign_to(&self, caller: Holder) {
        let state = &mut *self.state.borrow_mut();
        state.request.body.reservation.reassign(caller, Need::New);
        state.response.body.reservation.reassign(caller, Need::Accepted);
    }

    pub fn body(&self) -> RefMut<'_, Body> {
        RefMut::map(self.state.borrow_mut(), |state| &mut state.request.body)
    }

    /// Waits until the body has ended, has overflowed, or is `enough`. `false` if it never will.
    pub async fn body_until(&self, enough: impl Fn(&Body) -> bool) -> bool {
        self.until(|state| {
            let body = &state.request.body;
            let ready = body.ended || body.overflow.is_some() || enough(body);
            (ready || state.closed || state.request.gate == Gate::Answered).then_some(ready)
        })
        .await
    }

    pub fn forward(&self) {
        let Some(http) = self.held() else { return };
        let mut state = self.state.borrow_mut();
        match state.in_callback {
            Some(Side::Request) => state.request.gate = Gate::Open,
            _ if !state.request.is_in_mid_body() => state.request.resume(&http),
            _ if http.header_number::<u64>(Side::Request, "content-length").is_some() => {
                state.request.gate = Gate::Opening;
            }
            // A stream may send no more until it is answered. A retry would lack the start of it.
            _ => {
                http.set_header(Side::Request, MAX_RETRIES_HEADER, Some(b"0"));
                state.request.resume(&http);
            }
        }
    }

    /// Whether Envoy would send only a part of the body again.
    pub fn has_cut_copy(&self) -> bool {
        self.state.borrow().request.has_cut_copy
    }

    /// Resumes the chunk that a callback has paused with `Flow::Relay`.
    pub fn relay(&self) {
        if let Some(http) = self.http().filter(|_| self.gate() == Gate::Relaying) {
            self.state.borrow_mut().request.resume(&http);
        }
    }

    /// Answers with something that `local_reply_config` may reword.
    pub(super) fn reply(&self, answer: &Answer) {
        if let Some(http) = self.held() {
            self.state.borrow_mut().request.gate = Gate::Answered;
            http.reply(answer);
        }
    }

    pub(super) fn reply_exactly(&self, exact: Exact) {
        if self.is_held() {
            let answer = &exact.answer;
            // Only a reply that has a body gets a body callback.
            let placeholder = vec![b'-'; answer.body.len().min(1)];
            self.reply(&Answer::new(answer.status, Headers::default(), placeholder));
            self.state.borrow_mut().response.exact = Some(exact);
        }
    }
}
