//! Sends a keyed request as a callout, which outlives its client.
//!
//! When a client hangs up, Envoy resets a routed request, and that is just when clients retry.

use weir_core::{config::IdempotencyRule, idempotency::Delivery, refusal::Reason};

use super::MAX_RETRIES_HEADER;
use crate::{
    callouts::{Call, Failure},
    exchange::Exchange,
    stream::Ending,
};

/// An ORIGINAL_DST cluster connects wherever this says, so no client may ever write it.
const DESTINATION: &str = "x-envoy-original-dst-host";

/// `None` if the request was not sent, and should be routed as usual.
pub async fn send(exchange: &Exchange<'_>, rule: &IdempotencyRule) -> Option<Ending> {
    // A callout's reply is buffered whole, which a gRPC stream could not bear.
    let detach = rule.detach.as_ref().filter(|_| !exchange.request.is_grpc())?;
    let (worker, http) = (exchange.worker, exchange.stream.held()?);
    let mut headers = exchange.request.headers.clone();
    headers.set(MAX_RETRIES_HEADER, "0");
    headers.set(DESTINATION, http.property(&["destination", "address"])?);
    let call = {
        let mut body = exchange.stream.body();
        Call {
            cluster: detach.cluster.clone(),
            timeout: detach.timeout.micros(),
            headers,
            body: body.take_bytes(),
            trailers: std::mem::take(&mut body.trailers),
        }
    };

    match worker.callouts.call(call).await {
        Ok(mut answer) => {
            Some(Ending { delivery: Delivery::of_detached(&mut answer), answer, whole: true })
        }
        Err(Failure::Reset) => {
            let cut_off = Reason::NoAnswer.because("The application's answer was cut off.");
            Some(Ending { delivery: Delivery::Lost, answer: cut_off.answer(false), whole: false })
        }
        Err(Failure::NotSent) => {
            let cluster = &detach.cluster;
            worker.warn("detach", || {
                format!("cannot detach: the cluster {cluster:?} is unknown or unreachable")
            });
            None
        }
    }
}
