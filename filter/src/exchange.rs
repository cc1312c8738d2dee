//! What the guards are given: one request, its stream and its worker.

use std::rc::Rc;

use weir_core::{
    config::{Config, ConnectionFact},
    http::{Answer, Headers, Request},
    refusal::Refusal,
    tags::Proxy,
};

use crate::{host::http::Side, stream::Stream, worker::Worker};

pub struct Exchange<'w> {
    pub worker: &'w Rc<Worker>,
    pub config: &'w Config,
    pub stream: &'w Stream,
    /// With any changes that the guards have made.
    pub request: Request,
    edited: bool,
}

impl<'w> Exchange<'w> {
    pub fn new(worker: &'w Rc<Worker>, stream: &'w Stream, request: Request) -> Self {
        Self { worker, config: &worker.config, stream, request, edited: false }
    }

    /// For many changes at once. Any change makes Envoy choose the route again, so call this only
    /// to make one.
    pub fn headers_mut(&mut self) -> &mut Headers {
        self.edited = true;
        &mut self.request.headers
    }

    /// Replaces every copy of one header, or with `None` removes them.
    pub fn set_header(&mut self, name: &str, value: Option<&[u8]>) {
        let headers = &mut self.request.headers;
        if value.is_some() || headers.has(name) {
            headers.remove(name);
            value.inspect(|&value| headers.add(name, value));
            self.stream.held().inspect(|http| http.set_header(Side::Request, name, value));
        }
    }

    pub fn forward(&self) {
        if let Some(http) = self.stream.held().filter(|_| self.edited) {
            http.set_headers(Side::Request, &self.request.headers);
        }
        self.log_verdict("forwarded");
        self.stream.forward();
    }

    pub fn refuse(&self, refusal: &Refusal) {
        self.log_verdict(refusal.reason.name());
        if self.request.is_grpc() {
            self.stream.reply_exactly(refusal.answer(true), true);
        } else {
            self.stream.reply(&refusal.answer(false));
        }
    }

    /// Gives the client an answer that the application made.
    pub fn answer(&self, verdict: &str, answer: Answer) {
        self.log_verdict(verdict);
        self.stream.reply_exactly(answer, self.request.is_grpc());
    }

    pub fn log_verdict(&self, verdict: &str) {
        self.stream.held().inspect(|http| http.set_property("weir.verdict", verdict));
    }
}

impl Proxy for Exchange<'_> {
    fn claim(&self, path: &[String]) -> Option<Vec<u8>> {
        self.stream.http()?.claim(&self.config.jwt_payload, path)
    }

    fn connection(&self, fact: ConnectionFact) -> Option<Vec<u8>> {
        self.stream.http()?.connection(fact)
    }
}
