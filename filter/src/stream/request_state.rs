//! The request's way through the filter: held, and then forwarded or answered, once.

use super::{
    body::Body,
    event::{Event, Flow},
    resumed::Resumed,
};
use crate::{
    host::{abi::Side, http::Http},
    runtime::Budget,
};

/// Far below any buffer limit in use, past which Envoy would answer 413.
const MAX_RELAYED_BYTES: usize = 8 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    Held,
    /// It was admitted in mid-body, and goes on with the chunk that is sure to come.
    Opening,
    Open,
    /// It was [`Resumed`] in mid-body, so its next chunk must be paused and resumed as well.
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
    resumed: Option<Box<Resumed>>,
    /// The router's copy of the body is no longer whole.
    pub has_cut_copy: bool,
}

impl RequestState {
    pub fn new(budget: &Budget) -> Self {
        Self {
            gate: Gate::Held,
            body: Body::new(budget),
            buffered: 0,
            resumed: None,
            has_cut_copy: false,
        }
    }

    pub fn record(&mut self, http: &Http, event: &mut Event) {
        if let (Some(resumed), Event::Body { buffered, .. }) = (self.resumed.take(), &mut *event) {
            if http.attempts() > Some(0) {
                let removed = resumed.remove_copy(http, *buffered);
                *buffered -= removed;
                self.has_cut_copy |= removed > 0;
            } else {
                // A later filter holds the buffer, and will send it on with this chunk.
                self.gate = Gate::Open;
            }
        }
        match *event {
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
            (Gate::Held | Gate::Answered, _) | (Gate::Relaying, Event::Trailers) => Flow::Pause,
            // Going on from here, Envoy would send trailers that an earlier filter adds twice.
            (Gate::Relaying, Event::Body { buffered, .. }) if buffered <= MAX_RELAYED_BYTES => {
                Flow::Pause
            }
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

    pub fn is_in_mid_body(&self) -> bool {
        self.body.started && !self.body.ended
    }

    pub fn resume(&mut self, http: &Http) {
        self.resumed = self.is_in_mid_body().then(|| Resumed::note(http, self.buffered).into());
        self.gate = if self.resumed.is_some() { Gate::Resumed } else { Gate::Open };
        self.buffered = 0;
        http.resume_request();
    }
}
