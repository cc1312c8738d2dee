//! One HTTP request, from its headers to its verdict: tags, then limits, then idempotency or a lookup.

use std::{cell::RefCell, future::pending, pin::pin, rc::Rc};

use futures_util::future::{Either, join, select};
use weir_core::{
    config::{LimitHeaders, LookupRule, Policy, Protocol},
    http::{Request, grpc::MIRROR_PATH},
    limits::{self, Work},
    lookups::rule_for,
    refusal::{Reason, Refusal},
    tags::{Tag, Tags, describe},
};

use super::{
    body_tags,
    guards::Guards,
    mqtt,
    redirect::{self, Progress},
    settle,
};
use crate::{
    guards::{
        idempotency::{self, Candidate, Sent},
        limits::Decision,
        lookups::{self, Peek, Writes},
    },
    host::{abi::Side, http::Http},
    stream::{Attempts, Exchange, Stream, Watch},
};

/// `None` if no rule can be about the request.
pub fn read_if_guarded(guards: &Guards, http: &Http, has_body: bool) -> Option<Request> {
    let (config, request) = (&guards.config, Request::new(http.headers(Side::Request), has_body));
    let is_guarded = config.protocol != Protocol::Http
        || guards.forwards_tags
        || guards.has_trusted_headers
        || config.matches().any(|rule| rule.may_apply(&request))
        || Writes::of(config, &request).is_some()
        || mqtt::may_be_within(config, &request)
        || redirect::may_be_redirected(&request)
        || calls_the_mirror(config, &request);
    is_guarded.then_some(request)
}

/// For a request with no body, of which nothing is read until the root context runs.
pub async fn handle_in_cohort(guards: Rc<Guards>, stream: Stream) {
    guards.runtime.cohorts.wait().await;
    match stream.held().and_then(|http| read_if_guarded(&guards, &http, false)) {
        Some(request) => Box::pin(handle(guards, stream, request)).await,
        None => stream.forward(),
    }
}

pub async fn handle(guards: Rc<Guards>, stream: Stream, request: Request) {
    let mut exchange = Exchange::new(&stream, request, &guards.config.refusals);
    let inherited = guards.handover.take(&exchange);
    match &inherited {
        Some(progress) => {
            stream.set_limit_headers(progress.limit_headers.clone());
            progress
                .held
                .iter()
                .for_each(|held| settle::watch(&guards.config, &mut exchange, held));
        }
        None if guards.has_trusted_headers => idempotency::remove_forged_headers(&mut exchange),
        None => {}
    }

    let progress = RefCell::new(inherited.unwrap_or_default());
    let mut flow = HttpFlow { guards: &guards, exchange, progress: &progress };
    let guarded = async {
        if let Err(refusal) = flow.run().await {
            flow.exchange.refuse(&refusal);
        }
    };
    // Envoy does not wait for a guard that is still at work, as one that only observes may be.
    let handed_over = async {
        if stream.redirect().await.is_some() {
            guards.handover.give(&stream, progress.take());
        }
    };
    join(guarded, handed_over).await;
    let Progress { claim, held, .. } = progress.take();
    if let Some(claim) = claim {
        guards.idempotency.abandon(*claim);
    }
    if !held.is_empty() {
        Box::pin(settle::when_ended(&guards, &flow.exchange, held)).await;
    }
}

struct HttpFlow<'f> {
    guards: &'f Guards,
    exchange: Exchange<'f>,
    progress: &'f RefCell<Progress>,
}

/// Which guard forwards or answers a request that its limits have admitted.
enum LastGuard<'c> {
    None,
    Idempotency(Box<Candidate<'c>>),
    Lookup(&'c LookupRule, Option<Peek>),
}

impl<'f> HttpFlow<'f> {
    async fn run(&mut self) -> Result<(), Refusal> {
        let (Guards { config, lookups, .. }, stream) = (self.guards, self.exchange.stream);
        if config.protocol != Protocol::Http {
            return Err(Reason::Unavailable.because("The proxy's filter is set up for MQTT."));
        } else if calls_the_mirror(config, &self.exchange.request) {
            return Err(Reason::ReservedPath.because("Only the proxy calls this path."));
        } else if self.progress.borrow().is_body_cut {
            return Err(
                Reason::Unavailable.because("A body that was streamed cannot be redirected.")
            );
        }

        let request = &self.exchange.request;
        let for_tags = self.guards.has_body_tags.then(|| config.body_for_tags(request)).flatten();
        stream.copy_body(max_body_needed(config, request, for_tags));
        let tags = self.read_tags(for_tags).await?;
        let mut last = self.choose_last_guard(&tags);
        stream.copy_body(last.body_needed());
        // A guard that reads the body joins a cohort once it has that.
        let request = &self.exchange.request;
        if request.has_body && last.body_needed().is_none() && !request.is_tunnel() {
            self.guards.runtime.cohorts.join().await;
        }
        let decision = self.charge_limits(&tags, &mut last).await?;
        self.act_on(decision)?;

        if mqtt::may_be_within(config, &self.exchange.request) {
            Box::pin(mqtt::serve_websocket(self.guards, &mut self.exchange, tags)).await;
            return Ok(());
        }
        let Some(writes) = Writes::of(config, &self.exchange.request) else {
            self.run_last_guard(last).await;
            return Ok(());
        };
        stream.watch(Watch::Answer(0));
        stream.count_attempts(Attempts::Always);
        let write = async {
            match self.run_last_guard(last).await {
                Sent::Detached { application_is_done } => application_is_done,
                _ => !stream.was_forwarded() || stream.application_is_done().await,
            }
        };
        // Boxed, so that this rare path does not make every request's task larger.
        Ok(Box::pin(lookups.fences.around(writes, write)).await?)
    }

    /// Also shows the tags to the application and to access logs.
    async fn read_tags(&mut self, max_body: Option<usize>) -> Result<Tags<'f>, Refusal> {
        let (Guards { config, tagger, .. }, exchange) = (self.guards, &mut self.exchange);
        let mut tags = Tags::read(config, &exchange.request, exchange);
        if let Some(max_bytes) = max_body {
            Box::pin(body_tags::add(self.guards, exchange, &mut tags, max_bytes)).await;
        }
        tagger.complete(config, &mut tags, exchange).await?;
        for (name, rule) in config.tags.iter().filter(|_| self.guards.forwards_tags) {
            if let Some(header) = &rule.forward {
                // A JWT claim or a query may hold a line break, which no header can.
                let is_one_line = |text: &[u8]| !text.iter().any(u8::is_ascii_control);
                let text = tags.get(name).and_then(Tag::text).filter(|text| is_one_line(text));
                exchange.set_header(header, text.as_deref());
            }
        }
        if let Some(http) = exchange.stream.http().filter(|_| !config.tags.is_empty()) {
            http.set_property("weir.tags", describe(tags.iter().map(|tag| tag.label())));
        }
        Ok(tags)
    }

    async fn charge_limits(
        &self,
        tags: &Tags<'f>,
        last: &mut LastGuard<'_>,
    ) -> Result<Decision, Refusal> {
        let (Guards { config, limiter, lookups, .. }, exchange) = (self.guards, &self.exchange);
        let mut selection = limits::select(config, Work::Request(&exchange.request), tags);
        if !self.progress.borrow().charged.is_empty() {
            selection.retain(|limit| !self.progress.borrow().charged.contains(&limit.name));
        }
        let may_wait = selection.charges.iter().any(|charge| charge.delay > 0);
        // This starts only if the verdict takes a trip.
        let meanwhile = pin!(async {
            if may_wait {
                // A client that hangs up gives up its place in a queue.
                return exchange.stream.closed().await;
            }
            if let LastGuard::Lookup(rule, peek) = last {
                *peek = lookups.peek(rule, exchange);
            }
            pending::<()>().await;
        });
        match select(pin!(limiter.charge(selection, tags)), meanwhile).await {
            Either::Left((decision, _)) => decision,
            Either::Right(_) => Err(Reason::LimitExceeded.because("The client has gone.")),
        }
    }

    fn act_on(&mut self, mut decision: Decision) -> Result<(), Refusal> {
        let config = &self.guards.config;
        let mut progress = self.progress.borrow_mut();
        if config.limit_headers != LimitHeaders::None && !decision.charges.is_empty() {
            progress.limit_headers =
                limits::headers(config.limit_headers, &decision.charges, &decision.verdicts);
            self.exchange.stream.set_limit_headers(progress.limit_headers.clone());
        }
        if let Some(held) = decision.held.take() {
            settle::watch(config, &mut self.exchange, &held);
            progress.held.push(held);
        }
        progress.charged.extend(decision.charges.into_iter().map(|charge| charge.limit));
        decision.refusal.map_or(Ok(()), Err)
    }

    /// Idempotency comes first, because skipping it would break a promise and skipping a lookup
    /// would not.
    fn choose_last_guard(&self, tags: &Tags) -> LastGuard<'f> {
        let (Guards { config, idempotency, .. }, exchange) = (self.guards, &self.exchange);
        // A redirected request goes on with the claim that it already holds.
        if self.progress.borrow().claim.is_some() || exchange.request.is_tunnel() {
            LastGuard::None
        } else if let Some(candidate) = idempotency.candidate(config, exchange, tags) {
            LastGuard::Idempotency(candidate.into())
        } else {
            rule_for(config, &exchange.request, tags)
                .map_or(LastGuard::None, |rule| LastGuard::Lookup(rule, None))
        }
    }

    /// Each guard's future is boxed, so that a request's task is only as large as its own path.
    async fn run_last_guard(&mut self, last: LastGuard<'_>) -> Sent {
        let (Guards { config, idempotency, lookups, .. }, exchange) =
            (self.guards, &mut self.exchange);
        let inherited = self.progress.borrow_mut().claim.take();
        let sent = match (last, inherited) {
            (_, Some(claim)) => {
                Box::pin(idempotency.follow_redirect(&config.idempotency, *claim, exchange)).await
            }
            (LastGuard::Idempotency(candidate), None) => {
                Box::pin(idempotency.guard(&candidate, exchange)).await
            }
            (LastGuard::Lookup(rule, peek), None) => {
                Box::pin(lookups.guard(rule, exchange, peek)).await;
                Sent::AsUsual
            }
            (LastGuard::None, None) => {
                exchange.forward();
                Sent::AsUsual
            }
        };
        let Sent::Redirected(claim) = sent else { return sent };
        self.progress.borrow_mut().claim = Some(claim);
        Sent::AsUsual
    }
}

impl LastGuard<'_> {
    fn body_needed(&self) -> Option<usize> {
        match self {
            Self::None => None,
            Self::Idempotency(candidate) => candidate.body_needed(),
            Self::Lookup(rule, _) => lookups::body_needed(rule),
        }
    }
}

/// The most of the body that any guard may turn out to need. Which guard that is, is known only once
/// the tags are, and those may keep the request waiting.
fn max_body_needed(config: &Policy, request: &Request, for_tags: Option<usize>) -> Option<usize> {
    if config.registry.is_none() && for_tags.is_none() || request.is_tunnel() {
        return None;
    }
    let keyed = config.idempotency.iter().filter(|rule| rule.matches.may_apply(request));
    let looked_up = config.lookups.iter().filter(|rule| rule.matches.may_apply(request));
    keyed
        .map(|rule| rule.max_body.0)
        .chain(looked_up.filter_map(lookups::body_needed))
        .chain(for_tags)
        .max()
}

/// The service answers whatever it is sent there, and with no token it cannot tell who sent it.
fn calls_the_mirror(config: &Policy, request: &Request) -> bool {
    config.grpc_replay && request.raw_path().eq_ignore_ascii_case(MIRROR_PATH.as_bytes())
}
