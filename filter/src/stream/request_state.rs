//! The request's way through the filter: held, and then forwarded or answered, once.

use super::{
    body::Body,
    event::{Event, Flow},
};
use crate::{
    host::{abi::Side, http::Http},
    runtime::Budget,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    Held,
    Open,
    /// It was resumed in mid-body. Older Envoys then put the next chunk in a buffer that they never
    /// send, unless that chunk is paused and resumed as well.
    ///
    /// Source: `buffering_request_body_` in Envoy's `wasm/context.cc`, and envoy#46841.
    Resumed,
    /// That chunk is paused.
    Relaying,
    Answered,
}

pub struct RequestState {
    pub gate: Gate,
    pub body: Body,
    /// How much of the body lies in Envoy's buffer.
    buffered: usize,
}

impl RequestState {
    pub fn new(budget: &Budget) -> Self {
        Self { gate: Gate::Held, body: Body::new(budget), buffered: 0 }
    }

    pub fn record(&mut self, http: &Http, event: Event) {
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

    /// A response has begun, or the stream is over. Envoy may have answered a held request by
    /// itself, and a second reply would crash it.
    pub fn give_up_if_held(&mut self) {
        if self.gate == Gate::Held {
            self.gate = Gate::Answered;
        }
    }

    pub fn resume(&mut self, http: &Http) {
        let mid_body = self.body.started && !self.body.ended;
        (self.gate, self.buffered) = (if mid_body { Gate::Resumed } else { Gate::Open }, 0);
        http.resume_request();
    }
}
