//! Waits for as much of a keyed request's body as its fingerprint covers.

use std::time::Duration;

use weir_core::{
    config::IdempotencyRule,
    http::grpc,
    refusal::{Reason, Refusal},
};

use crate::{
    runtime::Runtime,
    stream::{Body, Exchange, Overflow, Stream},
};

/// Nothing reveals whether Envoy has `allow_on_headers_stop_iteration`, except that without it no
/// body ever comes.
const FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(5);
/// Nothing in a gRPC call's headers says that it streams. One that stays open this long does.
const STREAM_AFTER: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Whole,
    /// A gRPC stream. It runs once for its key like any call, but it is never replayed.
    Stream,
}

impl Shape {
    /// The part of the body that the fingerprint covers.
    pub fn compared(self, body: &Body) -> &[u8] {
        match self {
            Self::Whole => body.bytes(),
            Self::Stream => grpc::first_frame(body.bytes()).unwrap_or_default(),
        }
    }
}

pub async fn receive(
    runtime: &Runtime,
    exchange: &Exchange<'_>,
    rule: &IdempotencyRule,
    has_key: bool,
) -> Result<Shape, Refusal> {
    let Exchange { stream, request, .. } = exchange;
    let declared = request.headers.number::<u64>("content-length");
    if declared.is_some_and(|length| length > rule.max_body.0 as u64) {
        return Err(rule.body_too_large());
    }

    let (timers, timeout, is_grpc) =
        (&runtime.timers, rule.body_timeout.duration(), request.is_grpc());
    let may_be_silent = is_grpc && !rule.key_is_in_body();
    let first_byte_timeout = match (may_be_silent, has_key) {
        (false, _) => FIRST_BYTE_TIMEOUT,
        // A key is claimed with its first message, so that is worth a longer wait.
        (true, true) => FIRST_BYTE_TIMEOUT.min(timeout / 2),
        (true, false) => STREAM_AFTER,
    };
    let arrives = async {
        if timers.timeout(first_byte_timeout, stream.body_until(|body| body.started)).await.is_err()
        {
            return may_be_silent;
        }
        let arrived = stream.body_until(|body| is_grpc && first_message(body).is_some()).await;
        let has_more = |body: &Body| first_message(body) < Some(body.bytes().len());
        timers.timeout(STREAM_AFTER, stream.body_until(has_more)).await.ok();
        arrived
    };
    if timers.timeout(timeout, arrives).await == Ok(true) {
        return shape_of(&stream.body(), rule, is_grpc);
    }
    if stream.is_held() && !stream.body().started {
        let message = format_args!(
            "a request's body never reached the filter; unless the client sent none, the Wasm \
             config lacks `allow_on_headers_stop_iteration: true`"
        );
        runtime.warn("flag", message);
    }
    Err(Reason::BodyTimeout.because("The request's body did not arrive in time."))
}

/// Whether a call that was taken for a stream ends after one message, and so was only slow.
pub async fn proves_unary(runtime: &Runtime, stream: &Stream) -> bool {
    let Some(message) = first_message(&stream.body()) else { return false };
    let more = stream.body_until(|body| body.length > message);
    runtime.timers.timeout(FIRST_BYTE_TIMEOUT, more).await.ok();
    stream.body().ended && stream.body().length == message
}

fn shape_of(body: &Body, rule: &IdempotencyRule, is_grpc: bool) -> Result<Shape, Refusal> {
    let (first, length) = (first_message(body).filter(|_| is_grpc), body.bytes().len());
    match body.overflow {
        Some(_) if first.is_some() => Ok(Shape::Stream),
        Some(Overflow::Budget) => {
            Err(Reason::Overloaded.because("The proxy holds too many bodies."))
        }
        Some(Overflow::OwnLimit) => Err(rule.body_too_large()),
        None if length > rule.max_body.0 => Err(rule.body_too_large()),
        None if body.ended && first.is_none_or(|first| first == length) => Ok(Shape::Whole),
        None => Ok(Shape::Stream),
    }
}

/// The length of the first gRPC message, once all of it is here.
fn first_message(body: &Body) -> Option<usize> {
    grpc::first_frame(body.bytes()).map(<[u8]>::len)
}
