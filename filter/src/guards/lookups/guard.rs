//! Refuses a request for an id that is absent, and hands any other to the cache or the application.

use std::{rc::Rc, time::Duration};

use weir_core::{
    config::{IdSource, LookupRule, Policy},
    http::{Answer, Headers, grpc},
    lookups::{self, cache_rules},
    refusal::Reason,
};

use super::{
    cache::Cache,
    fences::Fences,
    outcome::LookupOutcome,
    peeks::Peek,
    presence::{Checker, Existence, id_digest},
};
use crate::{
    runtime::{Outages, Runtime},
    stream::{Exchange, RouteHeaders, Verdict, Watch},
};

/// A gRPC request that names one id is small, and comes at once. Any other passes.
const MAX_MESSAGE_BYTES: usize = 64 << 10;
const MESSAGE_TIMEOUT: Duration = Duration::from_millis(250);

/// How much of the body must be copied while the request is held.
pub fn body_needed(rule: &LookupRule) -> Option<usize> {
    matches!(rule.from, IdSource::Protobuf(_)).then_some(MAX_MESSAGE_BYTES)
}

pub struct Lookups {
    runtime: Rc<Runtime>,
    checker: Checker,
    cache: Cache,
    pub fences: Rc<Fences>,
}

impl Lookups {
    pub fn new(runtime: Rc<Runtime>, outages: Rc<Outages>, config: &Policy) -> Self {
        let fences = Rc::new(Fences::new(runtime.clone(), outages, config));
        Self {
            checker: Checker::new(runtime.clone(), config),
            cache: Cache::new(runtime.clone(), config, fences.clone()),
            fences,
            runtime,
        }
    }

    /// Looks into the cache, if it is certain that [`Self::guard`] would read it.
    pub fn peek(&self, rule: &LookupRule, exchange: &Exchange) -> Option<Peek> {
        let id =
            is_cached(rule, exchange).then(|| lookups::id_in_head(rule, &exchange.request))??;
        let is_read = rule.enforce.includes(|| id_digest(rule, &id))
            && self.checker.passes_at_once(rule, &id);
        is_read.then(|| self.cache.peek(rule, &id, exchange))?
    }

    /// Forwards or answers the request.
    pub async fn guard(&self, rule: &LookupRule, exchange: &mut Exchange<'_>, peek: Option<Peek>) {
        let (metrics, stream) = (&self.runtime.metrics, exchange.stream);
        let count = |outcome: LookupOutcome| metrics.count(&rule.name, outcome);
        let Some(id) = self.read_id(rule, exchange).await else {
            count(LookupOutcome::NoId);
            return exchange.forward();
        };
        let is_enforced = rule.enforce.includes(|| id_digest(rule, &id));
        let existence = self.checker.check(rule, &id).await;
        match existence {
            Existence::Absent(outcome) if is_enforced => {
                count(outcome);
                return answer_not_found(rule, exchange);
            }
            Existence::Absent(_) => {
                metrics.declare(&rule.name, LookupOutcome::WronglyAbsent);
                count(LookupOutcome::WouldRefuse);
            }
            Existence::Maybe => count(LookupOutcome::Maybe),
            Existence::NotReady => count(LookupOutcome::NotReady),
            Existence::Unchecked => {}
        }

        stream.watch(Watch::Status);
        if is_enforced && is_cached(rule, exchange) {
            Box::pin(self.cache.serve(rule, &id, exchange, peek)).await;
        } else {
            exchange.forward();
        }
        match (existence, stream.status().await) {
            (Existence::Absent(_), Some(200..300)) => count(LookupOutcome::WronglyAbsent),
            (Existence::Maybe, Some(404)) => {
                count(LookupOutcome::FalsePositive);
                if rule.cache_missing.is_some() {
                    self.checker.suspect(rule, &id);
                }
            }
            _ => {}
        }
    }

    async fn read_id(&self, rule: &LookupRule, exchange: &Exchange<'_>) -> Option<String> {
        if body_needed(rule).is_none() {
            return lookups::id_in_head(rule, &exchange.request);
        }
        // To the end of the request, because a later message of a stream may name another id.
        let ended = exchange.stream.body_until(|_| false);
        self.runtime.timers.timeout(MESSAGE_TIMEOUT, ended).await.ok()?;
        let body = exchange.stream.body();
        let is_unary =
            body.overflow.is_none() && grpc::first_frame(body.bytes()) == Some(body.bytes());
        lookups::id_in_message(rule, body.bytes()).filter(|_| is_unary)
    }
}

fn is_cached(rule: &LookupRule, exchange: &Exchange) -> bool {
    rule.caches() && cache_rules::covers(&exchange.request)
}

fn answer_not_found(rule: &LookupRule, exchange: &Exchange) {
    let Some(own) = &rule.not_found else {
        return exchange.refuse(&Reason::NotFound.because("There is nothing with this id."));
    };
    let answer = if exchange.request.is_grpc() {
        grpc::status(grpc::Code::NotFound, &own.body)
    } else {
        let headers = Headers::from_iter([("content-type", &*own.content_type)]);
        Answer::new(404, headers, own.body.clone().into_bytes())
    };
    exchange.answer(Verdict::Refused(Reason::NotFound), answer, RouteHeaders::Missing);
}
