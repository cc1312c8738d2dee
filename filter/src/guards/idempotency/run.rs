//! Sends a request whose claim is won, and tells the store how it ended.

use std::rc::Rc;

use serde::{Deserialize, Serialize};
use weir_core::{
    config::IdempotencyRule,
    idempotency::{
        Claim, Decision, Delivery, MAX_RETRIES_HEADER, Outcome, REPORT_REQUEST_HEADER,
        asks_to_resend,
    },
};

use super::{
    body::Shape,
    detach::Detacher,
    identify::{Candidate, Keyed},
    outcome::KeyOutcome,
    settle::Settler,
};
use crate::{
    runtime::{Holder, Runtime},
    stream::{Attempts, Ending, Exchange, RouteHeaders, Verdict, Watch},
};

/// With these, an internal client could make the router retry what it has sent.
const RETRY_HEADERS: [&str; 3] =
    ["x-envoy-retry-grpc-on", "x-envoy-retry-on", "x-envoy-upstream-rq-per-try-timeout-ms"];
/// A hedged request is sent again while its first attempt still runs, whatever `retry_on` says.
const HEDGE_HEADER: &str = "x-envoy-hedge-on-per-try-timeout";

/// What became of a request that a guard has dealt with.
pub enum Sent {
    /// It was routed or answered, and its stream shows how it ended.
    AsUsual,
    Detached {
        application_is_done: bool,
    },
    /// Envoy has redirected it internally, and the next stream takes over its claim.
    Redirected(Box<HeldClaim>),
}

/// A claim that this request has won and not yet settled.
#[derive(Serialize, Deserialize)]
pub struct HeldClaim {
    pub(super) rule: String,
    pub(super) claim: Claim,
    pub(super) holder: Holder,
    is_enforced: bool,
    is_recovery: bool,
    is_replayable: bool,
    /// For a gRPC call that stayed open: the length of its first message. If no more follows, it
    /// was unary after all.
    first_message: Option<usize>,
    /// An answer that Envoy followed as a redirect may have come from running the request.
    may_have_run: bool,
}

impl HeldClaim {
    pub(super) fn new(candidate: &Candidate, keyed: Keyed, is_recovery: bool) -> Self {
        Self {
            rule: candidate.rule.name.to_string(),
            claim: Claim { ttl: candidate.rule.ttl.micros(), ..keyed.claim },
            holder: candidate.holder,
            is_enforced: candidate.is_enforced,
            is_recovery,
            is_replayable: keyed.identity.is_replayable,
            first_message: (keyed.shape == Shape::Stream).then_some(keyed.compared_bytes),
            may_have_run: false,
        }
    }
}

pub struct Runner {
    runtime: Rc<Runtime>,
    detacher: Detacher,
    settler: Settler,
}

impl Runner {
    pub fn new(runtime: Rc<Runtime>, settler: Settler) -> Self {
        Self { detacher: Detacher::new(runtime.clone()), runtime, settler }
    }

    pub async fn send(
        &self,
        held: HeldClaim,
        rule: &IdempotencyRule,
        exchange: &mut Exchange<'_>,
    ) -> Sent {
        if rule.backend_reports {
            exchange.set_header(REPORT_REQUEST_HEADER, Some(b"true"));
        }
        let Some(ending) = self.detacher.send(exchange, rule, held.holder).await else {
            return self.route(held, rule, exchange).await;
        };
        let application_is_done = ending.delivery.ends_the_work(&ending.answer);
        let (holder, key) = (held.holder, held.claim.key);
        self.finish(held, rule, exchange, &ending);
        match ending.delivery {
            Delivery::Lost => exchange.fail(Verdict::Detached, &ending.answer),
            _ if !exchange.stream.is_held() => exchange.stream.meter(&ending.answer),
            _ if !ending.is_whole
                || !self.detacher.may_deliver(exchange, rule, holder, &ending.answer) =>
            {
                exchange.refuse(&Decision::NotStored.refusal(key));
            }
            _ => exchange.answer(Verdict::Detached, ending.answer, RouteHeaders::Included),
        }
        Sent::Detached { application_is_done }
    }

    pub async fn route(
        &self,
        held: HeldClaim,
        rule: &IdempotencyRule,
        exchange: &mut Exchange<'_>,
    ) -> Sent {
        let stream = exchange.stream;
        if !stream.is_held() {
            self.runtime.metrics.count(&rule.name, KeyOutcome::Released);
            self.abandon(held);
            return Sent::AsUsual;
        }
        if rule.route_retries {
            RETRY_HEADERS.iter().for_each(|name| exchange.set_header(name, None));
            exchange.set_header(HEDGE_HEADER, Some(b"false"));
            stream.count_attempts(Attempts::Never);
        } else {
            exchange.set_header(MAX_RETRIES_HEADER, Some(b"0"));
        }
        stream.assign_to(held.holder);
        stream.copy_body(None);
        stream.body().take_bytes();
        stream.watch(Watch::Answer(rule.max_answer.0));
        exchange.forward();
        self.await_ending(held, rule, exchange).await
    }

    /// Waits for the end of a request that has been forwarded.
    pub async fn await_ending(
        &self,
        mut held: HeldClaim,
        rule: &IdempotencyRule,
        exchange: &Exchange<'_>,
    ) -> Sent {
        if let Some(status) = exchange.stream.redirect().await {
            held.may_have_run |= !asks_to_resend(status);
            return Sent::Redirected(held.into());
        }
        let mut ending = exchange.stream.ending().await;
        ending.delivery = ending.delivery.with_report(rule, &mut ending.answer);
        self.finish(held, rule, exchange, &ending);
        Sent::AsUsual
    }

    pub fn abandon(&self, held: HeldClaim) {
        let outcome = if held.may_have_run { Outcome::Complete(None) } else { Outcome::Release };
        self.settler.settle(held.holder, held.claim, outcome);
    }

    fn finish(
        &self,
        held: HeldClaim,
        rule: &IdempotencyRule,
        exchange: &Exchange,
        ending: &Ending,
    ) {
        let Ending { delivery, answer, is_whole } = ending;
        // gRPC says how a call went only at its end.
        let is_cut_off =
            exchange.request.is_grpc() && answer.status == 200 && answer.grpc_status().is_none();
        let delivery = match delivery {
            _ if is_cut_off => Delivery::Lost,
            _ if held.may_have_run => delivery.after_another(),
            _ => *delivery,
        };
        let body = exchange.stream.body();
        let is_unary = held.first_message.is_none_or(|length| body.ended && body.length == length);
        let outcome = delivery.outcome(rule, answer, *is_whole && is_unary && held.is_replayable);
        let counted = match outcome {
            _ if !held.is_enforced => KeyOutcome::WouldRun,
            Outcome::Unknown => KeyOutcome::Lost,
            Outcome::Release => KeyOutcome::Released,
            Outcome::Complete(_) if held.is_recovery => KeyOutcome::Recovered,
            Outcome::Complete(_) => KeyOutcome::Ran,
        };
        self.runtime.metrics.count(&rule.name, counted);
        self.settler.settle(held.holder, held.claim, outcome);
    }
}
