//! The response's way back through the filter: watched, copied, held or rewritten.

use weir_core::{
    http::{Answer, Headers, UPSTREAM_TIME_HEADER, grpc},
    idempotency::{Delivery, REPORT_HEADER, VIA_UPSTREAM, is_final},
};

use super::{Body, Event, Flow, RouteHeaders, Stream, exact::Exact};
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
    /// The route retries only what it has not sent, so the number of attempts says nothing.
    retries_are_safe: bool,
    began: bool,
    /// Whether the application is done with the request once this response has ended.
    is_final: bool,
    /// The status of an answer that Envoy followed as an internal redirect.
    redirect: Option<u16>,
}

impl State {
    pub fn absorb(&mut self, http: &Http, event: Event) {
        let copies = matches!(self.watch, Watch::Answer(_));
        match event {
            Event::Headers { end } => {
                self.exact.as_ref().inspect(|exact| exact.put_headers_in_place(http));
                self.read_head(http);
                (self.began, self.body.ended) = (true, end);
            }
            Event::Body { end, .. } if self.exact.is_some() => {
                self.exact.take().inspect(|it| http.set_body(Side::Response, &it.answer.body));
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
            Event::Closed if !self.began => {
                let details = http.property(&["response", "code_details"]);
                if details.is_some_and(|details| details == b"internal_redirect") {
                    let status = http.number_property(&["response", "code"]);
                    self.redirect = Some(status.unwrap_or_default() as u16);
                }
                self.delivery = copies.then(|| Delivery::of("", http.attempts()));
            }
            Event::Closed => {}
        }
    }

    pub fn flow(&self, event: Event) -> Flow {
        match (self.gate, event) {
            (Gate::Open, _) => Flow::Continue,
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
                // The count matters only for releasing a claim, so a success skips that hostcall.
                let succeeded = self.head.status < 300 && self.head.grpc_status().is_none();
                let attempts =
                    if succeeded || self.retries_are_safe { None } else { http.attempts() };
                let delivery = Delivery::of(&details, attempts);
                // 202 says that the work is yet to be done.
                self.is_final =
                    delivery != Delivery::Lost && is_final(&self.head) && self.head.status != 202;
                self.delivery = Some(delivery);
                if self.head.headers.has(REPORT_HEADER) {
                    http.set_header(Side::Response, REPORT_HEADER, None);
                }
            }
        }
        // After the copy was taken, so that a replay gets its own values.
        self.add_limit_headers(http);
    }

    /// The IETF's fields are lists, so the application's own stay. Of two `X-RateLimit` sets, the
    /// one with less remaining does.
    fn add_limit_headers(&self, http: &Http) {
        const REMAINING: &str = "x-ratelimit-remaining";
        let Some(ours) = self.added.number::<u64>(REMAINING) else {
            return self
                .added
                .iter()
                .for_each(|(n, value)| http.add_header(Side::Response, n, value));
        };
        let theirs = || str::from_utf8(&http.header(Side::Response, REMAINING)?).ok()?.parse().ok();
        if theirs().is_none_or(|theirs: u64| ours <= theirs) {
            self.added
                .iter()
                .for_each(|(n, value)| http.set_header(Side::Response, n, Some(value)));
        }
    }
}

impl Stream {
    /// Must come before the request is forwarded.
    pub fn watch(&self, watch: Watch) {
        let response = &mut self.state.borrow_mut().response;
        response.watch = response.watch.max(watch);
    }

    pub fn trust_retries(&self) {
        self.state.borrow_mut().response.retries_are_safe = true;
    }

    /// These go on the response, whoever makes it.
    pub fn set_limit_headers(&self, headers: Headers) {
        self.state.borrow_mut().response.added = headers;
    }

    /// Waits for a response. Gives its status if Envoy follows it as an internal redirect.
    pub async fn redirect(&self) -> Option<u16> {
        self.until(|it| (it.response.began || it.closed).then_some(it.response.redirect)).await
    }

    /// Waits for the response to end, under [`Watch::Answer`]. Says whether the application is
    /// certainly done with the request.
    pub async fn is_done(&self) -> bool {
        self.until(|super::State { response, closed, .. }| {
            let never_sent = response.delivery == Some(Delivery::NeverSent);
            (response.body.ended || *closed)
                .then_some(never_sent || response.is_final && response.body.ended)
        })
        .await
    }

    /// Waits until the response has ended, or is more than is copied. Says whether it is more.
    pub async fn overflows(&self) -> bool {
        self.until(|super::State { response: State { body, .. }, closed, .. }| {
            (body.ended || body.overflow.is_some() || *closed).then_some(body.overflow.is_some())
        })
        .await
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
            let State { body, head, delivery, .. } = &mut state.response;
            (body.ended || state.closed).then(|| Ending {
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

    /// Holds the response whose status has just arrived, for [`Self::rewrite_response`]. Says
    /// whether there is a body to rewrite.
    pub fn withhold_response(&self) -> bool {
        let state = &mut *self.state.borrow_mut();
        let body = &state.response.body;
        let in_time = state.in_callback == Some(Side::Response) && !body.started && !body.ended;
        if in_time {
            state.response.gate = Gate::Withheld;
        }
        in_time
    }

    /// Sends this in place of the response that was withheld, all of which has arrived.
    pub fn rewrite_response(&self, answer: &Answer) {
        let Some(http) = self.http() else { return };
        let mut answer = answer.clone();
        answer.headers.append(&self.state.borrow().response.added);
        let exact = Exact { answer, route_headers: RouteHeaders::Included };
        if self.state.borrow().response.has_trailers {
            // The last chunk has gone, so there is nothing to write the body into.
            let Answer { status, headers, body, .. } = &exact.answer;
            self.replace_response(|http| http.reply(*status, headers, body));
            self.state.borrow_mut().response.exact = Some(exact);
        } else {
            exact.put_headers_in_place(&http);
            http.set_body(Side::Response, &exact.answer.body);
            self.state.borrow_mut().response.gate = Gate::Open;
        }
    }

    /// Changes the filter's own reply, whose headers are passing back just now.
    pub fn amend_reply(&self, answer: Answer) {
        let exact = Exact { answer, route_headers: RouteHeaders::Included };
        self.http().inspect(|http| exact.put_headers_in_place(http));
        self.state.borrow_mut().response.exact = Some(exact);
    }

    /// Drops the response that is held, and lets `reply` send another.
    pub fn replace_response(&self, reply: impl FnOnce(&Http)) {
        if let Some(http) = self.http() {
            // Envoy may bring the new response through here.
            self.state.borrow_mut().response = State { began: true, ..State::default() };
            reply(&http);
        }
    }
}
