//! Sends a request whose claim is won, and tells the store how it ended.

use std::rc::Rc;

use serde::{Deserialize, Serialize};
use weir_core::{
    config::IdempotencyRule,
    idempotency::{Claim, Delivery, Outcome, REPORT_REQUEST_HEADER, asks_to_resend, is_final},
};

use super::{MAX_RETRIES_HEADER, detach, settle};
use crate::{
    exchange::Exchange,
    stream::{Ending, RouteHeaders, Watch},
    worker::Worker,
};

/// With these, an internal client could make the router retry what it has sent.
const RETRY_HEADERS: [&str; 4] = [
    "x-envoy-hedge-on-per-try-timeout",
    "x-envoy-retry-grpc-on",
    "x-envoy-retry-on",
    "x-envoy-upstream-rq-per-try-timeout-ms",
];

/// A claim that this request holds.
#[derive(Serialize, Deserialize)]
pub struct Running {
    pub rule: String,
    pub claim: Claim,
    pub enforced: bool,
    pub recovery: bool,
    pub is_replayable: bool,
    /// For a gRPC call that stayed open: the length of its first message. If no more follows, it
    /// was unary after all.
    pub only_message: Option<usize>,
    /// An answer that Envoy followed as a redirect may have come from running the request.
    pub may_have_run: bool,
}

impl Running {
    pub async fn send(self, exchange: &mut Exchange<'_>, rule: &IdempotencyRule) {
        if rule.backend_reports {
            exchange.set_header(REPORT_REQUEST_HEADER, Some(b"true"));
        }
        let Some(ending) = detach::send(exchange, rule).await else {
            return self.route(exchange, rule).await;
        };
        let Ending { delivery, answer, .. } = &ending;
        exchange.detached_is_done =
            Some(*delivery != Delivery::Lost && is_final(answer) && answer.status != 202);
        self.finish(exchange, rule, &ending);
        match delivery {
            Delivery::Lost => exchange.fail("detached", answer),
            _ => exchange.answer("detached", ending.answer, RouteHeaders::Included),
        }
    }

    async fn route(self, exchange: &mut Exchange<'_>, rule: &IdempotencyRule) {
        let stream = exchange.stream;
        if !stream.is_held() {
            exchange.worker.metrics.count("idempotency", &rule.name, "released");
            return self.abandon(exchange.worker);
        }
        if rule.route_retries {
            RETRY_HEADERS.iter().for_each(|name| exchange.set_header(name, None));
            stream.trust_retries();
        } else {
            exchange.set_header(MAX_RETRIES_HEADER, Some(b"0"));
        }
        stream.copy_body(None);
        stream.body().take_bytes();
        stream.watch(Watch::Answer(rule.max_answer.0));
        exchange.forward();
        self.watch(exchange, rule).await;
    }

    /// Waits for the end of a request that has been forwarded.
    pub async fn watch(mut self, exchange: &mut Exchange<'_>, rule: &IdempotencyRule) {
        if let Some(status) = exchange.stream.redirect().await {
            self.may_have_run |= !asks_to_resend(status);
            exchange.progress.running = Some(self);
        } else {
            let mut ending = exchange.stream.ending().await;
            ending.delivery = ending.delivery.with_report(rule, &mut ending.answer);
            self.finish(exchange, rule, &ending);
        }
    }

    fn finish(self, exchange: &Exchange, rule: &IdempotencyRule, ending: &Ending) {
        let Ending { delivery, answer, whole } = ending;
        // gRPC says how a call went only at its end.
        let cut_off =
            exchange.request.is_grpc() && answer.status == 200 && answer.grpc_status().is_none();
        let delivery = match delivery {
            _ if cut_off => Delivery::Lost,
            _ if self.may_have_run => delivery.after_another(),
            _ => *delivery,
        };
        let body = exchange.stream.body();
        let is_unary = self.only_message.is_none_or(|length| body.ended && body.length == length);
        let outcome = delivery.outcome(rule, answer, *whole && is_unary && self.is_replayable);
        let counted = match outcome {
            _ if !self.enforced => "would_run",
            Outcome::Unknown => "lost",
            Outcome::Release => "released",
            Outcome::Complete(_) if self.recovery => "recovered",
            Outcome::Complete(_) => "ran",
        };
        exchange.worker.metrics.count("idempotency", &rule.name, counted);
        settle::later(exchange.worker, self.claim, outcome);
    }

    /// This stream does not send the request.
    pub fn abandon(self, worker: &Rc<Worker>) {
        let outcome = if self.may_have_run { Outcome::Complete(None) } else { Outcome::Release };
        settle::later(worker, self.claim, outcome);
    }
}

/// Goes on with the claim that an earlier stream of this request won.
pub async fn follow_redirect(exchange: &mut Exchange<'_>) {
    let Some(running) = exchange.progress.running.take() else { return };
    match exchange.config.idempotency.iter().find(|rule| *rule.name == running.rule) {
        Some(rule) => running.route(exchange, rule).await,
        None => {
            settle::later(exchange.worker, running.claim, Outcome::Unknown);
            exchange.forward();
        }
    }
}
