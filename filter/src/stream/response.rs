//! The response's way back through the filter: watched, copied, held or rewritten.

use weir_core::{
    http::{Answer, Headers, UPSTREAM_TIME_HEADER, grpc},
    idempotency::{Delivery, VIA_UPSTREAM},
};

use super::{Body, Event, Flow, Stream, exact::Exact};
use crate::host::http::{Http, Side};

/// How much of the response the task wants to know.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Watch {
    #[default]
    Nothing,
    Status,
    /// With a copy of the body, up to this size. Chunks are not held, so any size passes.
    Answer(usize),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Gate {
    #[default]
    Open,
    /// Nothing passes until it is released.
    Held,
    /// Envoy drops the body as it comes, and its last chunk is replaced.
    Withheld,
}

/// How a forwarded request ended.
pub struct Ending {
    pub delivery: Delivery,
    pub answer: Answer,
    /// Whether `answer` has all of the body.
    pub whole: bool,
}

#[derive(Default)]
pub(super) struct State {
    watch: Watch,
    gate: Gate,
    pub exact: Option<Exact>,
    added: Headers,
    status: Option<u16>,
    head: Answer,
    delivery: Option<Delivery>,
    body: Body,
    has_trailers: bool,
}

impl State {
    pub fn absorb(&mut self, http: &Http, event: Event) {
        let copies = matches!(self.watch, Watch::Answer(_));
        match event {
            Event::Headers { end } => {
                self.exact.take().inspect(|exact| exact.put_in_place(http));
                self.read_head(http);
                self.body.ended = end;
            }
            Event::Body { buffered, end } => {
                self.body.add(buffered, || http.body(Side::Response, 0, buffered));
                self.body.ended = end;
            }
            Event::Trailers => {
                if copies {
                    self.body.trailers = http.trailers(Side::Response);
                }
                (self.body.ended, self.has_trailers) = (true, true);
            }
            Event::Closed if copies && self.delivery.is_none() => {
                self.delivery = Some(Delivery::of("", http.attempts()));
            }
            Event::Closed => {}
        }
    }

    pub fn flow(&self, event: Event) -> Flow {
        match (self.gate, event) {
            (Gate::Open, _) => Flow::Continue,
            (Gate::Held, Event::Headers { .. }) => Flow::StopAll,
            // One read can bring more than Envoy would buffer, and it would then answer 500.
            (Gate::Withheld, Event::Body { .. }) => Flow::StopAll,
            _ => Flow::Pause,
        }
    }

    fn read_head(&mut self, http: &Http) {
        let number = |name| str::from_utf8(&http.header(Side::Response, name)?).ok()?.parse().ok();
        match self.watch {
            Watch::Nothing => {}
            Watch::Status => {
                let not_found = || number("grpc-status") == Some(grpc::Code::NotFound as u16);
                self.status =
                    number(":status").map(|status| if not_found() { 404 } else { status });
            }
            Watch::Answer(limit) => {
                self.head = Answer::from_head(http.headers(Side::Response));
                (self.status, self.body.limit) = (Some(self.head.status), Some(limit));
                // The router puts this header on the application's own answers, which spares asking.
                let details = if self.head.headers.has(UPSTREAM_TIME_HEADER) {
                    VIA_UPSTREAM.into()
                } else {
                    http.text_property(&["response", "code_details"]).unwrap_or_default()
                };
                // The count can only release a claim, and a success never does.
                let succeeded = self.head.status < 300 && self.head.grpc_status().is_none();
                let attempts = if succeeded { None } else { http.attempts() };
                self.delivery = Some(Delivery::of(&details, attempts));
            }
        }
        // After the copy was taken, so that a replay gets its own values.
        self.added
            .iter()
            .for_each(|(name, value)| http.set_header(Side::Response, name, Some(value)));
    }
}

impl Stream {
    /// Must come before the request is forwarded.
    pub fn watch(&self, watch: Watch) {
        let response = &mut self.state.borrow_mut().response;
        response.watch = response.watch.max(watch);
    }

    /// These go on the response, whoever makes it.
    pub fn add_response_headers(&self, headers: &Headers) {
        self.state.borrow_mut().response.added.append(headers);
    }

    /// `None` if no response came. A gRPC NOT_FOUND counts as 404.
    pub async fn status(&self) -> Option<u16> {
        self.until(|state| {
            (state.response.status.is_some() || state.closed).then_some(state.response.status)
        })
        .await
    }

    /// The response's headers, once [`Self::status`] has returned under [`Watch::Answer`].
    pub fn head(&self) -> Answer {
        self.state.borrow().response.head.clone()
    }

    /// Waits for the whole response, or for the end of the stream.
    pub async fn ending(&self) -> Ending {
        self.until(|state| {
            let State { body, head, delivery, gate, .. } = &mut state.response;
            let stuck = *gate == Gate::Withheld && body.overflow.is_some();
            (body.ended || state.closed || stuck).then(|| Ending {
                delivery: delivery.unwrap_or(Delivery::Lost),
                whole: body.ended && body.overflow.is_none(),
                answer: Answer {
                    body: body.take_bytes(),
                    trailers: std::mem::take(&mut body.trailers),
                    ..std::mem::take(head)
                },
            })
        })
        .await
    }

    /// Holds the response whose status has just arrived, until [`Self::release_response`].
    pub fn hold_response(&self) {
        self.close_response(Gate::Held);
    }

    /// Holds the response whose status has just arrived, for [`Self::rewrite_response`]. Says
    /// whether there is a body to rewrite.
    pub fn withhold_response(&self) -> bool {
        let has_body = !self.state.borrow().response.body.ended;
        has_body && self.close_response(Gate::Withheld)
    }

    fn close_response(&self, gate: Gate) -> bool {
        let mut state = self.state.borrow_mut();
        let in_time = state.in_callback == Some(Side::Response) && !state.response.body.started;
        if in_time {
            state.response.gate = gate;
        }
        in_time
    }

    pub fn release_response(&self) {
        let Some(http) = self.http() else { return };
        let mut state = self.state.borrow_mut();
        let was_closed = std::mem::take(&mut state.response.gate) != Gate::Open;
        if was_closed && state.in_callback != Some(Side::Response) {
            http.resume(Side::Response);
        }
    }

    /// Sends this in place of the response that was withheld, all of which has arrived.
    pub fn rewrite_response(&self, answer: &Answer) {
        let Some(http) = self.http() else { return };
        let mut headers = answer.headers.clone();
        headers.append(&self.state.borrow().response.added);
        if self.state.borrow().response.has_trailers {
            // The last chunk has gone, so there is nothing to write the body into.
            return self.replace_response(|http| http.reply(answer.status, &headers, &answer.body));
        }
        let (status, length) = (answer.status.to_string(), answer.body.len().to_string());
        let mut head = Headers::from_iter([(":status", status), ("content-length", length)]);
        head.append(&headers);
        http.set_headers(Side::Response, &head);
        http.set_body(Side::Response, &answer.body);
        self.release_response();
    }

    /// Drops the response that is held, and lets `reply` send another.
    pub fn replace_response(&self, reply: impl FnOnce(&Http)) {
        if let Some(http) = self.http() {
            // Envoy may bring the new response through here.
            self.state.borrow_mut().response = State::default();
            reply(&http);
        }
    }
}
