//! One request with its stream: what the HTTP guards are given.

use std::cell::{Cell, OnceCell};

use serde_json::Value;
use weir_core::{
    config::{ConnectionFact, Refusals},
    http::{Answer, Headers, Request},
    refusal::{Reason, Refusal},
    tags::{Proxy, metadata},
};

use super::{
    exact::{Exact, RouteHeaders},
    handle::Stream,
};
use crate::host::{abi::Side, undocumented};

/// What access logs show as `weir.verdict`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Forwarded,
    Detached,
    Replayed,
    Cached,
    Refused(Reason),
}

impl Verdict {
    fn name(self) -> &'static str {
        match self {
            Self::Forwarded => "forwarded",
            Self::Detached => "detached",
            Self::Replayed => "replayed",
            Self::Cached => "cached",
            Self::Refused(reason) => reason.name(),
        }
    }
}

pub struct Exchange<'s> {
    pub stream: &'s Stream,
    /// With any changes that the guards have made.
    pub request: Request,
    /// Envoy's copy of the headers is to be replaced when the request is forwarded.
    has_unsent_edits: bool,
    is_rerouted: bool,
    metadata: OnceCell<Vec<u8>>,
    refusals: &'s Refusals,
    verdict: Cell<Option<Verdict>>,
}

impl<'s> Exchange<'s> {
    pub fn new(stream: &'s Stream, request: Request, refusals: &'s Refusals) -> Self {
        let (metadata, verdict) = Default::default();
        Self {
            stream,
            request,
            has_unsent_edits: false,
            is_rerouted: false,
            metadata,
            refusals,
            verdict,
        }
    }

    /// For many changes at once. Any change makes Envoy choose the route again, so call this only
    /// to make one.
    pub fn headers_mut(&mut self) -> &mut Headers {
        self.has_unsent_edits = true;
        &mut self.request.headers
    }

    /// Replaces every copy of one header, or with `None` removes them. That includes copies with
    /// `_` for `-`, which many applications cannot tell from it.
    pub fn set_header(&mut self, name: &str, value: Option<&[u8]>) {
        let headers = &mut self.request.headers;
        if headers.alike(name).eq(value.map(|value| (true, value))) {
            return;
        }
        self.has_unsent_edits |= headers.alike(name).any(|(is_exact, _)| !is_exact);
        self.is_rerouted = true;
        headers.remove_alike(name);
        value.inspect(|&value| headers.add(name, value));
        self.stream.held().inspect(|http| http.set_header(Side::Request, name, value));
    }

    /// Whether [`Self::set_header`] has made Envoy forget the route that it chose.
    pub fn is_rerouted(&self) -> bool {
        self.is_rerouted
    }

    pub fn forward(&self) {
        if let Some(http) = self.stream.held().filter(|_| self.has_unsent_edits) {
            http.set_headers(Side::Request, &self.request.headers);
        }
        self.log(Verdict::Forwarded);
        self.stream.forward();
    }

    pub fn refuse(&self, refusal: &Refusal) {
        let verdict = Verdict::Refused(refusal.reason);
        let (answer, is_worded) = self.word(refusal);
        if is_worded || self.request.is_grpc() {
            self.answer(verdict, answer, RouteHeaders::Missing);
        } else {
            self.fail(verdict, &answer);
        }
    }

    /// Also says whether the user has worded it.
    pub fn word(&self, refusal: &Refusal) -> (Answer, bool) {
        refusal.worded(self.refusals, &self.request)
    }

    pub fn is_replayed(&self) -> bool {
        self.verdict.get() == Some(Verdict::Replayed)
    }

    /// Answers with an error of the proxy's, which `local_reply_config` may reword.
    pub fn fail(&self, verdict: Verdict, error: &Answer) {
        self.log(verdict);
        self.stream.reply(error);
    }

    /// Gives the client exactly this answer.
    pub fn answer(&self, verdict: Verdict, answer: Answer, route_headers: RouteHeaders) {
        self.log(verdict);
        let is_for_head = self.request.method() == "HEAD";
        self.stream.reply_exactly(Exact { answer, route_headers, is_for_head });
    }

    pub fn log(&self, verdict: Verdict) {
        self.verdict.set(Some(verdict));
        self.stream.held().inspect(|http| http.set_property("weir.verdict", verdict.name()));
    }
}

impl Proxy for Exchange<'_> {
    fn metadata(&self, path: &[&str]) -> Option<Value> {
        let read = || self.stream.http().as_ref().map(undocumented::typed_metadata);
        metadata::find(self.metadata.get_or_init(|| read().unwrap_or_default()), path)
    }

    fn connection(&self, fact: ConnectionFact) -> Option<Vec<u8>> {
        self.stream.http()?.connection(fact)
    }

    fn certificate(&self) -> Option<Vec<u8>> {
        self.stream.http()?.certificate()
    }
}
