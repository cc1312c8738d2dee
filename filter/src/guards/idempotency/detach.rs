//! Sends a keyed request as a callout, which outlives its client.
//!
//! When a client hangs up, Envoy resets a routed request, and that is just when clients retry.

use std::{rc::Rc, time::Duration};

use weir_core::{
    config::{ConnectionFact, Detach, IdempotencyRule},
    http::{Answer, Headers},
    idempotency::{Delivery, MAX_RETRIES_HEADER, carried},
    refusal::Reason,
    tags::Proxy,
};

use super::{outcome::KeyOutcome, unread::UnreadAnswers};
use crate::{
    host::{abi::Callout, clock, vm},
    runtime::{CalloutError, Holder, Runtime},
    stream::{Ending, Exchange, Verdict},
};

/// An ORIGINAL_DST cluster connects wherever this says, so no client may ever write it.
const DESTINATION_HEADER: &str = "x-envoy-original-dst-host";
/// A request that no host accepted is sent again, and the load balancer picks anew.
const MAX_ATTEMPTS: usize = 8;
const RESEND_FOR: Duration = Duration::from_secs(3);
/// A little under what the detach listener takes.
const MAX_HEADERS: usize = 990;
const MAX_HEADER_BYTES: usize = 90 << 10;

/// What the detach cluster leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Target {
    Listener,
    Application,
    /// The Wasm config does not say, so it may be a listener that restores nothing.
    Unstated,
}

pub struct Detacher {
    runtime: Rc<Runtime>,
    target: Target,
    /// Whether a route may use a fact of the TLS connection, which a detached request lacks.
    may_need_tls: bool,
    unread: UnreadAnswers,
}

impl Detacher {
    pub fn new(runtime: Rc<Runtime>) -> Self {
        let stated = vm::environment_variable(carried::TARGET_VARIABLE);
        let (target, may_need_tls) = match stated.as_deref() {
            Some(carried::TARGET_LISTENER) => (Target::Listener, true),
            Some(carried::TARGET_CHECKED_LISTENER) => (Target::Listener, false),
            Some(carried::TARGET_APPLICATION) => (Target::Application, false),
            _ => (Target::Unstated, true),
        };
        Self { runtime, target, may_need_tls, unread: UnreadAnswers::default() }
    }

    /// `None` if the request was not sent, and should be routed as usual.
    pub async fn send(
        &self,
        exchange: &Exchange<'_>,
        rule: &IdempotencyRule,
        caller: Holder,
    ) -> Option<Ending> {
        let stream = exchange.stream;
        // A callout's reply is buffered whole, which a gRPC stream could not bear.
        let detach =
            rule.detach.as_ref().filter(|_| !exchange.request.is_grpc() && stream.is_held())?;
        if !self.unread.has_room_for(caller) {
            self.report(rule, "its caller has had too many answers over `max_answer`");
            return None;
        }
        let headers =
            self.headers(exchange, rule, detach).inspect_err(|why| self.report(rule, why)).ok()?;
        let (cluster, timeout) = (detach.cluster.clone(), detach.timeout.duration());
        let callout =
            Rc::new(Callout { cluster, timeout, headers, body: stream.body().take_bytes() });

        // Now, in case the client hangs up.
        exchange.log(Verdict::Detached);
        let deadline = clock::now() + RESEND_FOR;
        for attempt in 1..=MAX_ATTEMPTS {
            let mut answer = match self.call(callout.clone()).await {
                Ok(answer) => answer,
                Err(CalloutError::Reset) => {
                    let cut_off = Reason::NoAnswer.because("The application's answer was cut off.");
                    let (answer, _) = exchange.word(&cut_off);
                    return Some(Ending { delivery: Delivery::Lost, answer, is_whole: false });
                }
                Err(CalloutError::NotSent) => {
                    let cluster = &detach.cluster;
                    self.report(
                        rule,
                        &format!("the cluster {cluster:?} is unknown or unreachable"),
                    );
                    return None;
                }
            };
            let delivery = Delivery::of_detached(&mut answer).with_report(rule, &mut answer);
            if delivery != Delivery::NeverSent {
                let is_whole = !answer.body.ends_with(carried::CUT_OFF);
                return Some(Ending { delivery, answer, is_whole });
            }
            if !stream.is_held() {
                return None;
            }
            if attempt > 1 && clock::now() > deadline {
                break;
            }
        }
        self.report(rule, "it reached no application through the detach cluster");
        None
    }

    /// Envoy would buffer about as much of a routed answer as a rule stores by default.
    pub fn may_deliver(
        &self,
        exchange: &Exchange,
        rule: &IdempotencyRule,
        caller: Holder,
        answer: &Answer,
    ) -> bool {
        let bytes = answer.body.len();
        bytes <= rule.max_answer.0.max(carried::ALWAYS_DELIVERED_BYTES)
            || !exchange.stream.is_held()
            || self.unread.add(caller, bytes)
    }

    /// A header can lengthen a callout's own timeout, so this keeps one too.
    async fn call(&self, callout: Rc<Callout>) -> Result<Answer, CalloutError> {
        let Runtime { timers, callouts, .. } = &*self.runtime;
        let timeout = callout.timeout + Duration::from_secs(1);
        timers.timeout(timeout, callouts.call(callout)).await.unwrap_or(Err(CalloutError::Reset))
    }

    fn report(&self, rule: &IdempotencyRule, why: &str) {
        self.runtime.metrics.count(&rule.name, KeyOutcome::NotDetached);
        self.runtime.warn("detach", format_args!("cannot detach, so the request is routed: {why}"));
    }

    /// Or why the application would not get the same request as if it were routed.
    fn headers(
        &self,
        exchange: &Exchange,
        rule: &IdempotencyRule,
        detach: &Detach,
    ) -> Result<Headers, &'static str> {
        let mut headers = exchange.request.headers.clone();
        if !exchange.stream.body().trailers.is_empty() || headers.has("te") {
            return Err("a detached request and its answer carry no trailers");
        }
        // A route's header that comes out empty would leave the client's own copy in place.
        if self.may_need_tls && !detach.tls && exchange.stream.held().is_some_and(|it| it.is_tls())
        {
            return Err(
                "routes cannot see a detached request's TLS connection; if none needs it, \
                        set `detach.tls`",
            );
        }
        let address = || exchange.connection(ConnectionFact::Address).unwrap_or_default();
        let metadata = || exchange.metadata(&[]).unwrap_or_default();
        match self.target {
            Target::Listener => {
                let held_back = hold_back(&mut headers);
                headers.set(
                    carried::HEADER,
                    carried::encode(&held_back, &metadata(), rule.max_answer.0),
                );
                headers.set(carried::ADDRESS_HEADER, address());
            }
            Target::Unstated
                if metadata().as_object().is_some_and(|namespaces| !namespaces.is_empty())
                    || headers.members("x-forwarded-for").last() != Some(&address()) =>
            {
                return Err(
                    "the detach listener cannot restore its metadata or address; take the \
                            listener and the filter from `weir render` again",
                );
            }
            Target::Application | Target::Unstated => {
                let http = exchange.stream.held();
                let destination = http.and_then(|http| http.property(&["destination", "address"]));
                let destination = destination.ok_or("its connection has no destination")?;
                headers.set(DESTINATION_HEADER, destination);
            }
        }
        headers.set(MAX_RETRIES_HEADER, "0");
        if !headers.iter().all(|(_, value)| is_text(value)) {
            return Err("a callout's headers must be UTF-8");
        }
        let bytes: usize = headers.iter().map(|(name, value)| name.len() + value.len()).sum();
        let fits = headers.iter().len() <= MAX_HEADERS && bytes <= MAX_HEADER_BYTES;
        fits.then_some(headers).ok_or("its headers and metadata are too large")
    }
}

/// Takes out the headers that a callout cannot deliver, for the detach listener to put back: those
/// that its own router would act on or drop, and those that are not text.
fn hold_back(headers: &mut Headers) -> Headers {
    headers.remove(DESTINATION_HEADER);
    headers.remove(MAX_RETRIES_HEADER);
    let binary: Headers =
        headers.iter().filter(|(name, value)| !name.starts_with(':') && !is_text(value)).collect();
    let is_held_back = |name: &str| name.starts_with("x-envoy-") || binary.has(name);
    let held_back = headers.iter().filter(|(name, _)| is_held_back(name)).collect();
    headers.retain(|name| !is_held_back(name));
    held_back
}

fn is_text(value: &[u8]) -> bool {
    str::from_utf8(value).is_ok()
}
