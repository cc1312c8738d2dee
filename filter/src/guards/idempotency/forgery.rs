//! Removes a client's own copies of the headers that the application trusts Weir to write.

use weir_core::{
    config::{IdempotencyRule, OnUnknown},
    idempotency::{RECOVERY_HEADER, trace},
};

use crate::stream::Exchange;

pub fn writes_trusted_headers(rule: &IdempotencyRule) -> bool {
    rule.trace || rule.on_unknown == OnUnknown::Forward
}

pub fn remove_forged_headers(exchange: &mut Exchange) {
    exchange.set_header(RECOVERY_HEADER, None);
    if trace::is_in(&exchange.request.headers) {
        trace::remove(exchange.headers_mut());
    }
}
