//! Sends a keyed request as a callout, which outlives its client.
//!
//! When a client hangs up, Envoy resets a routed request, and that is just when clients retry.

use std::rc::Rc;

use weir_core::{
    Micros, SECOND,
    config::{ConnectionFact, Detach, IdempotencyRule},
    http::Headers,
    idempotency::{Delivery, carried},
    refusal::Reason,
    tags::Proxy,
};

use super::MAX_RETRIES_HEADER;
use crate::{
    callouts::{Call, Failure},
    exchange::Exchange,
    host,
    stream::Ending,
};

/// An ORIGINAL_DST cluster connects wherever this says, so no client may ever write it.
const DESTINATION: &str = "x-envoy-original-dst-host";
/// A request that no host accepted is sent again, and the load balancer picks anew.
const MAX_ATTEMPTS: usize = 8;
const RESEND_FOR: Micros = 3 * SECOND;
/// A little under what the detach listener takes.
const MAX_HEADERS: usize = 990;
const MAX_HEADER_BYTES: usize = 90 << 10;

/// What the detach cluster leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Listener,
    Application,
    /// The Wasm config does not say, so it may be a listener that restores nothing.
    Unstated,
}

impl Target {
    pub fn from_environment() -> Self {
        match host::environment_variable(carried::TARGET_VARIABLE).as_deref() {
            Some(carried::TARGET_LISTENER) => Self::Listener,
            Some(carried::TARGET_APPLICATION) => Self::Application,
            _ => Self::Unstated,
        }
    }
}

/// `None` if the request was not sent, and should be routed as usual.
pub async fn send(exchange: &Exchange<'_>, rule: &IdempotencyRule) -> Option<Ending> {
    // A callout's reply is buffered whole, which a gRPC stream could not bear.
    let detach = rule.detach.as_ref().filter(|_| !exchange.request.is_grpc())?;
    let (worker, stream) = (exchange.worker, exchange.stream);
    let cannot = |reason: &str| {
        worker.metrics.count("idempotency", &rule.name, "not_detached");
        worker.warn("detach", || format!("cannot detach, so the request is routed: {reason}"));
    };
    let headers = headers(exchange, detach).inspect_err(|reason| cannot(reason)).ok()?;
    let (cluster, timeout) = (detach.cluster.clone(), detach.timeout.micros());
    let call = Rc::new(Call { cluster, timeout, headers, body: stream.body().take_bytes() });

    let give_up = host::now() + RESEND_FOR;
    for attempt in 1..=MAX_ATTEMPTS {
        // A header can lengthen a callout's own timeout.
        let reply =
            worker.timers.within(timeout + SECOND, worker.callouts.call(call.clone())).await;
        let mut answer = match reply.unwrap_or(Err(Failure::Reset)) {
            Ok(answer) => answer,
            Err(Failure::Reset) => {
                let cut_off = Reason::NoAnswer.because("The application's answer was cut off.");
                let answer = cut_off.answer(false);
                return Some(Ending { delivery: Delivery::Lost, answer, whole: false });
            }
            Err(Failure::NotSent) => {
                cannot(&format!("the cluster {:?} is unknown or unreachable", call.cluster));
                break;
            }
        };
        let delivery = Delivery::of_detached(&mut answer).with_report(rule, &mut answer);
        if delivery != Delivery::NeverSent {
            return Some(Ending { delivery, answer, whole: true });
        }
        if !stream.is_held() {
            break;
        }
        if attempt == MAX_ATTEMPTS || attempt > 1 && host::now() > give_up {
            cannot("it reached no application through the detach cluster");
            break;
        }
    }
    None
}

/// Or why the application would not get the same request as if it were routed.
fn headers(exchange: &Exchange, detach: &Detach) -> Result<Headers, &'static str> {
    let (target, request) = (exchange.worker.detach_target, &exchange.request);
    let mut headers = request.headers.clone();
    if !exchange.stream.body().trailers.is_empty() || headers.has("te") {
        return Err("a detached request and its answer carry no trailers");
    }
    // A route's header that comes out empty would leave the client's own copy in place.
    if target != Target::Application && !detach.mtls && exchange.certificate().is_some() {
        return Err("routes cannot see a detached request's client certificate; if none needs \
                    it, set `detach.mtls`");
    }
    let address = || exchange.connection(ConnectionFact::Address).unwrap_or_default();
    let metadata = || exchange.metadata(&[]).unwrap_or_default();
    match target {
        Target::Listener => {
            // The callout's own router would act on these, or drop them.
            let is_for_the_router = |name: &str| name.starts_with("x-envoy-");
            let mut held_back = headers.clone();
            held_back.retain(|name| is_for_the_router(name) && name != DESTINATION);
            held_back.remove(MAX_RETRIES_HEADER);
            headers.retain(|name| !is_for_the_router(name));
            headers.set(carried::HEADER, carried::encode(&held_back, &metadata()));
            headers.set(carried::ADDRESS_HEADER, address());
        }
        Target::Unstated
            if metadata().as_object().is_some_and(|namespaces| !namespaces.is_empty())
                || headers.members("x-forwarded-for").last() != Some(&address()) =>
        {
            return Err("the detach listener cannot restore its metadata or address; take the \
                        listener and the filter from `weir render` again");
        }
        Target::Application | Target::Unstated => {
            let http = exchange.stream.held();
            let destination = http.and_then(|http| http.property(&["destination", "address"]));
            headers.set(DESTINATION, destination.ok_or("its connection has no destination")?);
        }
    }
    headers.set(MAX_RETRIES_HEADER, "0");
    let bytes: usize = headers.iter().map(|(name, value)| name.len() + value.len()).sum();
    let fits = headers.iter().len() <= MAX_HEADERS && bytes <= MAX_HEADER_BYTES;
    fits.then_some(headers).ok_or("its headers and metadata are too large")
}
