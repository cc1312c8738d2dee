//! The request's way through the filter: held, and then forwarded or answered, once.

use std::cell::RefMut;

use weir_core::http::{Answer, Headers};

use super::{Body, Event, Flow, RouteHeaders, Stream, exact::Exact};
use crate::host::http::{Http, Side};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Gate {
    #[default]
    Held,
    Open,
    /// It was resumed in mid-body. Older Envoys then put the next chunk in a buffer that they never
    /// send (envoy#46841), unless that chunk is paused and resumed as well.
    Resumed,
    /// That chunk is paused.
    Relaying,
    Answered,
}

#[derive(Default)]
pub(super) struct State {
    gate: Gate,
    body: Body,
    /// How much of the body lies in Envoy's buffer.
    buffered: usize,
}

impl State {
    pub fn absorb(&mut self, http: &Http, event: Event) {
        match event {
            Event::Headers { end } => self.body.ended = end,
            Event::Body { buffered, end } => {
                let (start, length) = (self.buffered, buffered.saturating_sub(self.buffered));
                self.body.add(length, || http.body(Side::Request, start, length));
                self.body.ended = end;
            }
            Event::Trailers => {
                if self.body.limit.is_some() {
                    self.body.trailers = http.trailers(Side::Request);
                }
                self.body.ended = true;
            }
            Event::Closed => {}
        }
    }

    pub fn flow(&mut self, event: Event) -> Flow {
        let flow = match (self.gate, event) {
            // Buffering a body that no guard reads would turn a large upload into a 413.
            (Gate::Held, Event::Headers { end: false }) if self.body.limit.is_none() => {
                Flow::StopAll
            }
            (Gate::Held | Gate::Answered, _) => Flow::Pause,
            (Gate::Resumed, Event::Body { .. }) => {
                self.gate = Gate::Relaying;
                Flow::Relay
            }
            _ => {
                self.gate = Gate::Open;
                Flow::Continue
            }
        };
        if let Event::Body { buffered, .. } = event {
            self.buffered = if flow == Flow::Continue { 0 } else { buffered };
        }
        flow
    }

    /// A response has begun, or the stream is over.
    pub fn overtake(&mut self) {
        if self.gate == Gate::Held {
            self.gate = Gate::Answered;
        }
    }

    fn resume(&mut self, http: &Http) {
        let mid_body = self.body.started && !self.body.ended;
        (self.gate, self.buffered) = (if mid_body { Gate::Resumed } else { Gate::Open }, 0);
        http.resume(Side::Request);
    }
}

impl Stream {
    /// Whether the request still waits for its verdict.
    pub fn is_held(&self) -> bool {
        self.state.borrow().request.gate == Gate::Held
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

    /// Whether the request was let through, and not answered here.
    pub fn was_forwarded(&self) -> bool {
        !matches!(self.state.borrow().request.gate, Gate::Held | Gate::Answered)
    }

    pub fn forward(&self) {
        let Some(http) = self.held() else { return };
        let mut state = self.state.borrow_mut();
        match state.in_callback {
            Some(Side::Request) => state.request.gate = Gate::Open,
            _ => state.request.resume(&http),
        }
    }

    pub fn relay(&self) {
        if let Some(http) =
            self.http().filter(|_| self.state.borrow().request.gate == Gate::Relaying)
        {
            self.state.borrow_mut().request.resume(&http);
        }
    }

    /// Answers with something of Weir's own.
    pub fn reply(&self, answer: &Answer) {
        if let Some(http) = self.held() {
            self.state.borrow_mut().request.gate = Gate::Answered;
            http.reply(answer.status, &answer.headers, &answer.body);
        }
    }

    pub fn reply_exactly(&self, answer: Answer, route_headers: RouteHeaders) {
        if self.is_held() {
            // Only a reply that has a body gets a body callback.
            let placeholder = vec![b'-'; answer.body.len().min(1)];
            self.reply(&Answer::new(answer.status, Headers::default(), placeholder));
            self.state.borrow_mut().response.exact = Some(Exact { answer, route_headers });
        }
    }
}
