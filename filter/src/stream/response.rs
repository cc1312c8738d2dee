//! What a task can do with the response: wait for it, copy it, or put another in its place.

use weir_core::{
    http::{Answer, Headers},
    idempotency::Delivery,
    limits::meter::Meter,
};

use super::{
    exact::{Exact, RouteHeaders},
    handle::{State, Stream},
    response_state::{Attempts, ResponseState, Watch},
};
use crate::host::{abi::Side, http::Http};

/// How a forwarded request ended.
pub struct Ending {
    pub delivery: Delivery,
    pub answer: Answer,
    /// Whether `answer` has all of the body.
    pub is_whole: bool,
}

impl Stream {
    /// Must come before the request is forwarded.
    pub fn watch(&self, watch: Watch) {
        let response = &mut self.state.borrow_mut().response;
        response.watch = response.watch.max(watch);
    }

    pub fn count_attempts(&self, when: Attempts) {
        self.state.borrow_mut().response.count_attempts = when;
    }

    /// These go on the response, whoever makes it.
    pub fn set_limit_headers(&self, headers: Headers) {
        self.state.borrow_mut().response.limit_headers = headers;
    }

    /// Must come before the request is forwarded.
    pub fn add_meter(&self, meter: Meter) {
        self.state.borrow_mut().response.meters.push(meter);
    }

    /// For an answer that has come after its client has gone.
    pub fn meter(&self, answer: &Answer) {
        for meter in &mut self.state.borrow_mut().response.meters {
            meter.read_head(answer);
            meter.read_chunk(&answer.body);
        }
    }

    /// Waits for the response to end, or the stream. Gives the meters, in the order that they came.
    pub async fn meters(&self) -> Vec<Meter> {
        self.until(|State { response, closed, .. }| {
            (response.body.ended || *closed).then(|| std::mem::take(&mut response.meters))
        })
        .await
    }

    /// Waits for a response. Gives its status if Envoy follows it as an internal redirect.
    pub async fn redirect(&self) -> Option<u16> {
        self.until(|it| (it.response.began || it.closed).then_some(it.response.redirect)).await
    }

    /// `None` if no response came. A gRPC NOT_FOUND counts as 404.
    pub async fn status(&self) -> Option<u16> {
        self.until(|State { response, closed, .. }| {
            (response.status.is_some() || *closed).then_some(response.status)
        })
        .await
    }

    /// The response's headers, once [`Self::status`] has returned under [`Watch::Answer`].
    pub fn head(&self) -> Answer {
        self.state.borrow().response.head.clone()
    }

    /// Waits for the response to end, under [`Watch::Answer`]. Says whether the application is
    /// certainly done with the request.
    pub async fn application_is_done(&self) -> bool {
        self.until(|State { response, closed, .. }| {
            let never_sent = response.delivery == Some(Delivery::NeverSent);
            let is_done = never_sent || response.ends_the_work && response.body.ended;
            (response.body.ended || *closed).then_some(is_done)
        })
        .await
    }

    /// Waits until the response has ended, or is more than is copied. Says whether it is more.
    pub async fn overflows(&self) -> bool {
        self.until(|State { response: ResponseState { body, .. }, closed, .. }| {
            (body.ended || body.overflow.is_some() || *closed).then_some(body.overflow.is_some())
        })
        .await
    }

    /// Waits for the whole response, or for the end of the stream.
    pub async fn ending(&self) -> Ending {
        self.until(
            |State { response: ResponseState { body, head, delivery, .. }, closed, .. }| {
                (body.ended || *closed).then(|| Ending {
                    delivery: delivery.unwrap_or(Delivery::Lost),
                    is_whole: body.ended && body.overflow.is_none(),
                    answer: Answer {
                        body: body.take_bytes(),
                        trailers: std::mem::take(&mut body.trailers),
                        ..std::mem::take(head)
                    },
                })
            },
        )
        .await
    }

    /// Holds the response whose status has just arrived, for [`Self::rewrite_response`]. Says
    /// whether there is a body to rewrite.
    pub fn withhold_response(&self) -> bool {
        let State { response, in_callback, .. } = &mut *self.state.borrow_mut();
        let body = &response.body;
        response.is_withheld = *in_callback == Some(Side::Response) && !body.started && !body.ended;
        response.is_withheld
    }

    /// Sends this in place of the response that was withheld, all of which has arrived.
    pub fn rewrite_response(&self, mut answer: Answer) {
        let Some(http) = self.http() else { return };
        answer.headers.append(&self.state.borrow().response.limit_headers);
        let exact = Exact { answer, route_headers: RouteHeaders::Included, is_for_head: false };
        if self.state.borrow().response.has_trailers {
            // The last chunk has gone, so there is nothing to write the body into.
            self.replace_response(|http| http.reply(&exact.answer));
            self.state.borrow_mut().response.exact = Some(exact);
        } else {
            exact.put_headers_in_place(&http);
            http.set_body(Side::Response, &exact.answer.body);
            self.state.borrow_mut().response.is_withheld = false;
        }
    }

    /// Changes the filter's own reply, whose headers are passing back just now.
    pub fn amend_reply(&self, answer: Answer) {
        let exact = Exact { answer, route_headers: RouteHeaders::Included, is_for_head: false };
        self.http().inspect(|http| exact.put_headers_in_place(http));
        self.state.borrow_mut().response.exact = Some(exact);
    }

    /// Drops the response that is held, and lets `reply` send another.
    pub fn replace_response(&self, reply: impl FnOnce(&Http)) {
        if let Some(http) = self.http() {
            let state = &mut *self.state.borrow_mut();
            // Envoy may bring the new response through this filter.
            let meters = std::mem::take(&mut state.response.meters);
            state.response =
                ResponseState { began: true, meters, ..ResponseState::new(&state.body_budget) };
            reply(&http);
        }
    }
}
