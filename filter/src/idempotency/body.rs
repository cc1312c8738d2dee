//! Waits for as much of a keyed request's body as its fingerprint covers.

use weir_core::{
    MILLISECOND, Micros, SECOND,
    config::IdempotencyRule,
    http::grpc,
    refusal::{Reason, Refusal},
};

use crate::{
    exchange::Exchange,
    stream::{Body, Overflow},
};

/// Nothing reveals whether Envoy has `allow_on_headers_stop_iteration`, except that without it no
/// body ever comes.
const FIRST_BYTE_TIMEOUT: Micros = 5 * SECOND;
/// Nothing in a gRPC call's headers says that it streams. One that stays open this long does.
const STREAM_AFTER: Micros = 250 * MILLISECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Whole,
    /// A gRPC stream. It runs once for its key like any call, but it is never replayed.
    Stream,
}

/// Whether a call that was taken for a stream ends after one message, and so was only slow.
pub async fn proves_unary(exchange: &Exchange<'_>) -> bool {
    let Exchange { stream, worker, .. } = exchange;
    let Some(message) = grpc::first_frame(stream.body().bytes()).map(<[u8]>::len) else {
        return false;
    };
    let more = stream.body_until(|body| body.length > message);
    worker.timers.within(FIRST_BYTE_TIMEOUT, more).await;
    stream.body().ended && stream.body().length == message
}

impl Shape {
    pub fn compared(self, body: &Body) -> &[u8] {
        match self {
            Self::Whole => body.bytes(),
            Self::Stream => grpc::first_frame(body.bytes()).unwrap_or_default(),
        }
    }
}

pub async fn arrive(
    exchange: &Exchange<'_>,
    rule: &IdempotencyRule,
    has_key: bool,
) -> Result<Shape, Refusal> {
    let Exchange { stream, request, worker, .. } = exchange;
    let (most, too_large) = (rule.max_body.0, || rule.body_too_large());
    let too_slow = || Reason::BodyTimeout.because("The request's body did not arrive in time.");
    if request.headers.number::<u64>("content-length").is_some_and(|length| length > most as u64) {
        return Err(too_large());
    }

    let is_grpc = request.is_grpc();
    let (timers, timeout) = (&worker.timers, rule.body_timeout.micros());
    let first_message = |body: &Body| grpc::first_frame(body.bytes()).map(<[u8]>::len);
    let arrival = async {
        let started = stream.body_until(|body| body.started);
        if is_grpc && !rule.key_is_in_body() {
            // A key is claimed with its first message, so that is worth a longer wait.
            let wait = if has_key { FIRST_BYTE_TIMEOUT.min(timeout / 2) } else { STREAM_AFTER };
            if timers.within(wait, started).await.is_none() {
                return Some(());
            }
        } else {
            timers.within(FIRST_BYTE_TIMEOUT, started).await?;
        }
        let arrived = stream.body_until(|body| is_grpc && first_message(body).is_some()).await;
        let has_more = |body: &Body| first_message(body) < Some(body.bytes().len());
        timers.within(STREAM_AFTER, stream.body_until(has_more)).await;
        arrived.then_some(())
    };
    if timers.within(timeout, arrival).await.flatten().is_none() {
        if stream.is_held() && !stream.body().started {
            worker.warn("flag", || {
                "a request's body never reached the filter; unless the client sent none, the Wasm \
                 config lacks `allow_on_headers_stop_iteration: true`"
                    .to_owned()
            });
        }
        return Err(too_slow());
    }

    let body = stream.body();
    let first = first_message(&body).filter(|_| is_grpc);
    match body.overflow {
        Some(_) if first.is_some() => Ok(Shape::Stream),
        Some(Overflow::Budget) => {
            Err(Reason::Overloaded.because("The proxy holds too many bodies."))
        }
        Some(Overflow::OwnLimit) => Err(too_large()),
        None if body.bytes().len() > most => Err(too_large()),
        None if body.ended && first.is_none_or(|first| first == body.bytes().len()) => {
            Ok(Shape::Whole)
        }
        None => Ok(Shape::Stream),
    }
}
