//! Waits for a body that tags are read from.

use std::time::Duration;

use weir_core::{refusal::Reason, tags::Tags};

use super::guards::Guards;
use crate::stream::{Exchange, Overflow};

const TIMEOUT: Duration = Duration::from_secs(30);

/// The stream must be copying the body, as far as `max_bytes` at least.
pub async fn add<'c>(
    guards: &'c Guards,
    exchange: &Exchange<'_>,
    tags: &mut Tags<'c>,
    max_bytes: usize,
) {
    let Exchange { stream, request, .. } = exchange;
    let is_too_long = |length: usize| length > max_bytes;
    let has_arrived = if !request.has_body || request.is_tunnel() || request.is_grpc() {
        Ok(())
    } else if request.headers.number("content-length").is_some_and(is_too_long) {
        Err(Reason::BodyTooLarge)
    } else {
        let arrives = stream.body_until(|body| is_too_long(body.length));
        let has_arrived = guards.runtime.timers.timeout(TIMEOUT, arrives).await == Ok(true);
        has_arrived.ok_or(Reason::BodyTimeout)
    };
    let body = stream.body();
    let bytes = has_arrived.and(match body.overflow {
        Some(Overflow::OwnLimit) => Err(Reason::BodyTooLarge),
        Some(Overflow::Budget) => Err(Reason::Overloaded),
        None => Ok(body.bytes()),
    });
    tags.add_body(&guards.config, request, bytes);
}
