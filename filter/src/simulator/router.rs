//! Envoy's router: sends a request to the application, and brings back what comes of it.

use std::collections::VecDeque;

use weir_core::{
    http::{Answer, UPSTREAM_TIME_HEADER},
    idempotency::{MAX_RETRIES_HEADER, VIA_UPSTREAM},
};

use super::{
    application,
    history::{Ask, CallId},
    host::head,
    world::{Piece, StreamId, World},
};
use crate::host::abi::Side;

pub const NOT_CONNECTED: &str = "upstream_reset_before_response_started{remote_connection_failure}";
pub const RESET: &str = "upstream_reset_before_response_started{connection_termination}";
pub const TIMED_OUT: &str = "response_timeout";

/// What becomes of one attempt to send a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Answered,
    NotConnected,
    /// In these three the application runs it.
    Reset,
    TimedOut,
    CutShort,
}

impl World {
    pub fn choose_fate(&mut self) -> Fate {
        let faults = [Fate::NotConnected, Fate::Reset, Fate::TimedOut, Fate::CutShort];
        let is_faulty = self.chance(self.scenario.faults.backend);
        self.rng.choice(faults).filter(|_| is_faulty).unwrap_or(Fate::Answered)
    }

    /// The application gets a request after a while, and runs it whoever still waits.
    pub fn run_later(
        &mut self,
        call: CallId,
        body: Vec<u8>,
        then: impl FnOnce(&mut Self, Answer) + 'static,
    ) {
        let delay = if self.chance(0.1) { self.millis(100..3000) } else { self.latency() };
        self.after(delay, move |world| {
            let mut answer = application::run(&mut world.history, call, body, world.now.get());
            world.note(format_args!("the application runs call {call}: {}", answer.status));
            answer.headers.add(UPSTREAM_TIME_HEADER, "1");
            then(world, answer);
        });
    }

    /// A piece of the request has passed the filter.
    pub fn route(&mut self, id: StreamId, piece: Piece) {
        assert!(self.is_proxying(id), "misuse: a request is both answered and forwarded");
        let is_last = piece.is_last();
        match piece {
            Piece::Headers(headers, _) => {
                self.streams[id].forwarded.0 = headers;
                self.history.calls[self.streams[id].call].may_have_been_sent = true;
                self.count_jobs();
                self.set_property(id, "upstream.request_attempt_count", 1_u64.to_le_bytes());
            }
            Piece::Body(chunk, _) => {
                self.streams[id].routers_copy.extend(&chunk);
                self.streams[id].forwarded.1.extend(chunk);
            }
            Piece::Trailers => {}
        }
        if is_last {
            self.end_hold(id);
            self.attempt(id, 1);
        }
    }

    fn attempt(&mut self, id: StreamId, number: u64) {
        self.set_property(id, "upstream.request_attempt_count", number.to_le_bytes());
        let (call, (headers, sent)) = (self.streams[id].call, self.streams[id].forwarded.clone());
        let body = if number == 1 { sent } else { self.streams[id].routers_copy.clone() };
        let request = &self.history.calls[call].request;
        let may_redirect = matches!(request.ask, Ask::Order { .. })
            && !request.has_trailers
            && !headers.has("x-envoy-original-url");
        if may_redirect && self.chance(0.1) {
            return self.while_proxying(id, move |world| world.follow_redirect(id));
        }

        // The route retries any failure once, unless the request says not to.
        let retries = number == 1 && headers.get(MAX_RETRIES_HEADER) != Some(b"0");
        let fail = move |world: &mut Self, status, details| {
            world.while_proxying(id, move |world| {
                if retries {
                    return world.attempt(id, number + 1);
                }
                world.history.calls[call].may_have_been_sent =
                    number > 1 || details != NOT_CONNECTED;
                world.fail(id, status, details);
            });
        };
        match self.choose_fate() {
            Fate::NotConnected => fail(self, 503, NOT_CONNECTED),
            Fate::Reset => self.run_later(call, body, move |world, _| fail(world, 503, RESET)),
            Fate::TimedOut => {
                self.run_later(call, body, |_, _| {});
                fail(self, 504, TIMED_OUT);
            }
            fate => self.run_later(call, body, move |world, answer| {
                let has_trailers = world.chance(0.1);
                let mut pieces = world.cut(head(&answer), &answer.body, has_trailers);
                if fate == Fate::CutShort {
                    pieces.pop_back();
                }
                world.respond(id, pieces);
            }),
        }
    }

    fn respond(&mut self, id: StreamId, mut pieces: VecDeque<Piece>) {
        self.while_proxying(id, move |world| {
            let Some(piece) = pieces.pop_front() else { return world.break_stream(id) };
            world.set_property(id, "response.code_details", VIA_UPSTREAM);
            world.history.calls[world.streams[id].call].answer_reached_filter = piece.is_last();
            let is_last = piece.is_last();
            world.deliver(id, Side::Response, piece);
            if !is_last {
                world.respond(id, pieces);
            }
        });
    }

    /// The application has answered 307 without running anything. Envoy ends the stream, and sends
    /// the request through the filter again on a new one.
    fn follow_redirect(&mut self, id: StreamId) {
        self.set_property(id, "response.code_details", "internal_redirect");
        self.set_property(id, "response.code", 307_u64.to_le_bytes());
        let mut properties = self.close_stream(id);
        let (call, worker) = (self.streams[id].call, self.streams[id].worker);
        let declared = self.workers[worker].host.state.borrow().declared.clone();
        properties.retain(|name, _| declared.contains(name));

        let mut headers = std::mem::take(&mut self.streams[id].forwarded.0);
        let body = std::mem::take(&mut self.streams[id].routers_copy);
        headers.add("x-envoy-original-url", "http://shop/orders");
        headers.set(":path", "/orders/");
        headers.remove(MAX_RETRIES_HEADER);
        let again = self.open_request(call, worker, properties);
        self.deliver(again, Side::Request, Piece::Headers(headers, false));
        if self.is_proxying(again) {
            self.deliver(again, Side::Request, Piece::Body(body, true));
        }
    }

    fn while_proxying(&mut self, id: StreamId, happening: impl FnOnce(&mut Self) + 'static) {
        let (worker, delay) = (self.streams[id].worker, self.latency());
        self.on_worker(worker, delay, move |world| {
            if world.is_proxying(id) {
                happening(world);
            }
        });
    }
}
