//! The response's way back through the filter: watched, copied, withheld or replaced.

use weir_core::{
    http::{Answer, Headers, UPSTREAM_TIME_HEADER, grpc},
    idempotency::{Delivery, REPORT_HEADER, VIA_UPSTREAM},
    limits::meter::Meter,
};

use super::{
    body::Body,
    event::{Event, Flow},
    exact::Exact,
};
use crate::{
    host::{abi::Side, http::Http, undocumented},
    runtime::Budget,
};

/// How much of the response the task wants to know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Watch {
    Nothing,
    Status,
    /// With a copy of the body, up to this size. Chunks are not held, so any size passes.
    Answer(usize),
}

/// When to ask Envoy how often its router sent the request, which costs a hostcall.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attempts {
    /// The count matters for releasing a claim, and a success releases none.
    OnFailure,
    /// An earlier attempt at a write may still commit.
    Always,
    /// The route retries only what it has not sent, so the count says nothing.
    Never,
}

pub struct ResponseState {
    pub watch: Watch,
    /// Envoy drops the body as it comes, and its last chunk is replaced.
    pub is_withheld: bool,
    pub exact: Option<Exact>,
    pub limit_headers: Headers,
    pub count_attempts: Attempts,
    pub meters: Vec<Meter>,

    pub began: bool,
    pub status: Option<u16>,
    pub head: Answer,
    pub delivery: Option<Delivery>,
    /// Whether the application is done with the request once this response has ended.
    pub ends_the_work: bool,
    pub body: Body,
    pub has_trailers: bool,
    /// The status of an answer that Envoy followed as an internal redirect.
    pub redirect: Option<u16>,
}

impl ResponseState {
    pub fn new(budget: &Budget) -> Self {
        Self {
            watch: Watch::Nothing,
            is_withheld: false,
            exact: None,
            limit_headers: Headers::default(),
            count_attempts: Attempts::OnFailure,
            meters: Vec::new(),
            began: false,
            status: None,
            head: Answer::default(),
            delivery: None,
            ends_the_work: false,
            body: Body::new(budget),
            has_trailers: false,
            redirect: None,
        }
    }

    pub fn record(&mut self, http: &Http, event: Event) {
        let copies = matches!(self.watch, Watch::Answer(_));
        match event {
            Event::Headers { end } => {
                if let Some(exact) = &mut self.exact {
                    exact.fail_if_bodiless(end);
                    exact.put_headers_in_place(http);
                }
                self.read_head(http);
                if !self.meters.is_empty() {
                    let head = Answer::from_head(http.headers(Side::Response));
                    self.meters.iter_mut().for_each(|meter| meter.read_head(&head));
                }
                // After the copy was taken, so that a replay gets its own values.
                self.add_limit_headers(http);
                (self.began, self.body.ended) = (true, end);
            }
            Event::Body { buffered, end } => {
                for meter in self.meters.iter_mut().filter(|meter| meter.wants_body()) {
                    match &self.exact {
                        Some(exact) => meter.read_chunk(&exact.answer.body),
                        None => meter.read_chunk(&http.body(Side::Response, 0, buffered)),
                    }
                }
                match self.exact.take() {
                    Some(exact) => http.set_body(Side::Response, &exact.answer.body),
                    None => self.body.add(buffered, || http.body(Side::Response, 0, buffered)),
                }
                self.body.ended = end;
            }
            Event::Trailers => {
                self.meters
                    .iter_mut()
                    .for_each(|it| it.read_trailers(&http.trailers(Side::Response)));
                if copies {
                    self.body.trailers = http.trailers(Side::Response);
                }
                (self.body.ended, self.has_trailers) = (true, true);
            }
            Event::Closed if !self.began => {
                self.redirect = undocumented::followed_redirect(http);
                self.delivery = copies.then(|| Delivery::of("", http.attempts()));
            }
            Event::Closed => {}
        }
    }

    pub fn flow(&self, event: Event) -> Flow {
        match event {
            _ if !self.is_withheld => Flow::Continue,
            // One read can bring more than Envoy would buffer, and it would then answer 500.
            Event::Body { .. } => Flow::StopAll,
            _ => Flow::Pause,
        }
    }

    fn read_head(&mut self, http: &Http) {
        match self.watch {
            Watch::Nothing => {}
            Watch::Status => {
                let number = |name| http.header_number(Side::Response, name);
                let not_found = || number("grpc-status") == Some(grpc::Code::NotFound as u16);
                self.status =
                    number(":status").map(|status| if not_found() { 404 } else { status });
            }
            Watch::Answer(limit) => {
                self.head = Answer::from_head(http.headers(Side::Response));
                (self.status, self.body.limit) = (Some(self.head.status), Some(limit));
                let delivery = self.read_delivery(http);
                self.ends_the_work = delivery.ends_the_work(&self.head);
                self.delivery = Some(delivery);
                if self.head.headers.has(REPORT_HEADER) {
                    http.set_header(Side::Response, REPORT_HEADER, None);
                }
            }
        }
    }

    fn read_delivery(&self, http: &Http) -> Delivery {
        let succeeded = self.head.status < 300 && self.head.grpc_status().is_none();
        let attempts = match self.count_attempts {
            Attempts::OnFailure if succeeded => None,
            Attempts::OnFailure | Attempts::Always => http.attempts(),
            Attempts::Never => None,
        };
        // The router puts this header only on the application's own answers, which saves another.
        if self.head.headers.has(UPSTREAM_TIME_HEADER) {
            Delivery::of(VIA_UPSTREAM, attempts)
        } else {
            Delivery::of(&http.response_details(), attempts)
        }
    }

    /// The IETF's fields are lists, so the application's own stay beside Weir's. Of two sets of
    /// `X-RateLimit` fields, the one with less remaining stays.
    fn add_limit_headers(&self, http: &Http) {
        const REMAINING: &str = "x-ratelimit-remaining";
        let headers = self.limit_headers.iter();
        let Some(ours) = self.limit_headers.number::<u64>(REMAINING) else {
            return headers.for_each(|(name, value)| http.add_header(Side::Response, name, value));
        };
        if http.header_number(Side::Response, REMAINING).is_none_or(|theirs: u64| ours <= theirs) {
            headers.for_each(|(name, value)| http.set_header(Side::Response, name, Some(value)));
        }
    }
}
