//! Removes a client's own copies of the headers that the application trusts Weir to write.

use weir_core::{
    config::{Config, OnUnknown},
    http::{Headers, Request},
    idempotency::{RECOVERY_HEADER, trace},
};

use crate::exchange::Exchange;

pub fn has_forged_headers(config: &Config, request: &Request) -> bool {
    cleaned(config, &request.headers).is_some()
}

pub fn remove_forged_headers(exchange: &mut Exchange) {
    if let Some(headers) = cleaned(exchange.config, &exchange.request.headers) {
        *exchange.headers_mut() = headers;
    }
}

/// `None` if there is nothing to remove.
fn cleaned(config: &Config, headers: &Headers) -> Option<Headers> {
    let rules = || config.idempotency.iter();
    let traces = rules().any(|rule| rule.trace) && trace::is_in(headers);
    let recovers =
        rules().any(|rule| rule.on_unknown == OnUnknown::Forward) && headers.has(RECOVERY_HEADER);
    (traces || recovers).then(|| {
        let mut headers = headers.clone();
        trace::remove(&mut headers);
        headers.remove(RECOVERY_HEADER);
        headers
    })
}
