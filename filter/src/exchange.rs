//! What the guards are given: one request, its stream and its worker.

use std::{cell::OnceCell, rc::Rc};

use serde_json::Value;
use weir_core::{
    config::{Config, ConnectionFact},
    http::{Answer, Headers, Request},
    lookups::Destination,
    refusal::Refusal,
    tags::{Proxy, metadata},
};

use crate::{
    host::http::Side,
    redirect::Progress,
    stream::{RouteHeaders, Stream},
    worker::Worker,
};

pub struct Exchange<'w> {
    pub worker: &'w Rc<Worker>,
    pub config: &'w Config,
    pub stream: &'w Stream,
    /// With any changes that the guards have made.
    pub request: Request,
    pub progress: Progress,
    /// For a detached request: whether the application is done with it.
    pub detached_is_done: Option<bool>,
    edited: bool,
    /// A header has changed in Envoy, which will choose the route again.
    rerouted: bool,
    metadata: OnceCell<Vec<u8>>,
}

impl<'w> Exchange<'w> {
    pub fn new(worker: &'w Rc<Worker>, stream: &'w Stream, request: Request) -> Self {
        Self {
            worker,
            config: &worker.config,
            stream,
            request,
            progress: Progress::default(),
            detached_is_done: None,
            edited: false,
            rerouted: false,
            metadata: OnceCell::new(),
        }
    }

    /// For many changes at once. Any change makes Envoy choose the route again, so call this only
    /// to make one.
    pub fn headers_mut(&mut self) -> &mut Headers {
        self.edited = true;
        &mut self.request.headers
    }

    /// Replaces every copy of one header, or with `None` removes them. That includes copies with
    /// `_` for `-`, which many applications cannot tell from it.
    pub fn set_header(&mut self, name: &str, value: Option<&[u8]>) {
        let headers = &mut self.request.headers;
        if headers.alike(name).eq(value.map(|value| (true, value))) {
            return;
        }
        self.edited |= headers.alike(name).any(|(is_exact, _)| !is_exact);
        self.rerouted = true;
        headers.remove_alike(name);
        value.inspect(|&value| headers.add(name, value));
        self.stream.held().inspect(|http| http.set_header(Side::Request, name, value));
    }

    /// Where Envoy is going to send the request.
    pub fn destination(&self) -> Destination {
        let [host, route, cluster] = self.route_names().unwrap_or_default();
        if route.is_empty() || self.rerouted || self.worker.lookups.routes_change.get() {
            let metadata = self.metadata(&[]).unwrap_or_default().to_string();
            return Destination::Unknown([cluster, metadata.into()]);
        }
        Destination::Named([host, route, cluster])
    }

    pub fn route_names(&self) -> Option<[Vec<u8>; 3]> {
        let (http, names) =
            (self.stream.http()?, ["virtual_host_name", "route_name", "cluster_name"]);
        Some(names.map(|name| http.property(&["xds", name]).unwrap_or_default()))
    }

    pub fn forward(&self) {
        if let Some(http) = self.stream.held().filter(|_| self.edited) {
            http.set_headers(Side::Request, &self.request.headers);
        }
        self.log_verdict("forwarded");
        self.stream.forward();
    }

    pub fn refuse(&self, refusal: &Refusal) {
        let (verdict, is_grpc) = (refusal.reason.name(), self.request.is_grpc());
        if is_grpc {
            self.answer(verdict, refusal.answer(true), RouteHeaders::Missing);
        } else {
            self.fail(verdict, &refusal.answer(false));
        }
    }

    /// Answers with an error of the proxy's, which `local_reply_config` may reword.
    pub fn fail(&self, verdict: &str, error: &Answer) {
        self.log_verdict(verdict);
        self.stream.reply(error);
    }

    /// Gives the client exactly this answer.
    pub fn answer(&self, verdict: &str, answer: Answer, route_headers: RouteHeaders) {
        self.log_verdict(verdict);
        self.stream.reply_exactly(answer, route_headers);
    }

    pub fn log_verdict(&self, verdict: &str) {
        self.stream.held().inspect(|http| http.set_property("weir.verdict", verdict));
    }
}

impl Proxy for Exchange<'_> {
    fn metadata(&self, path: &[&str]) -> Option<Value> {
        let read = || self.stream.http().and_then(|http| http.property(&["metadata"]));
        metadata::find(self.metadata.get_or_init(|| read().unwrap_or_default()), path)
    }

    fn connection(&self, fact: ConnectionFact) -> Option<Vec<u8>> {
        self.stream.http()?.connection(fact)
    }

    fn certificate(&self) -> Option<Vec<u8>> {
        self.stream.http()?.certificate()
    }
}
