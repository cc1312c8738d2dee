//! Works out who is calling, with which key, and for what.

use weir_core::{
    Micros, SECOND,
    config::{IdempotencyRule, OnUnknown, Policy},
    digest::Hasher,
    idempotency::{Caller, Claim, Identity, header_key, rule_for},
    refusal::{Reason, Refusal},
    tags::Tags,
};

use super::{
    body::{self, Shape},
    outcome::KeyOutcome,
};
use crate::{
    runtime::{Holder, Runtime},
    stream::Exchange,
};

/// A claim must not expire while its request runs. Its settlement sets the rule's own `ttl`.
const MIN_UNSETTLED_TTL: Micros = 24 * 3600 * SECOND;

/// A request that a rule is about, as far as its headers tell.
pub struct Candidate<'c> {
    pub(super) rule: &'c IdempotencyRule,
    /// Or why the request is refused before its body is read.
    caller: Result<Caller, Refusal>,
    pub(super) is_enforced: bool,
    pub(super) holder: Holder,
    /// A gRPC call with no key passes if it streams, and only its body will tell.
    passes_if_stream: bool,
}

pub enum Identified {
    Keyed(Box<Keyed>),
    /// It has no key, and needs none.
    Unkeyed,
}

pub struct Keyed {
    pub identity: Identity,
    pub claim: Claim,
    pub shape: Shape,
    pub compared_bytes: usize,
}

impl<'c> Candidate<'c> {
    pub(super) fn of(
        runtime: &Runtime,
        config: &'c Policy,
        exchange: &Exchange,
        tags: &Tags,
    ) -> Option<Self> {
        let request = &exchange.request;
        let rule = rule_for(config, request, tags)?;
        let header = header_key(rule, request);
        let lacks_key = header == Ok(None) && !rule.key_is_in_body();
        if lacks_key && !rule.required {
            runtime.metrics.count(&rule.name, KeyOutcome::Unkeyed);
            return None;
        }
        let caller = Caller::of(config, rule, request, tags, exchange);
        let nobody = |_| Hasher::new("nobody").finish();
        let is_enforced =
            rule.enforce.includes(|| caller.as_ref().map_or_else(nobody, |it| it.digest));
        let holder = caller.as_ref().map_or_default(|caller| caller.digest.number());
        exchange.stream.assign_to(holder);
        let caller = match header {
            Err(malformed) => Err(malformed),
            Ok(_) if lacks_key => caller.and(Err(Identity::missing_header(rule))),
            Ok(_) => caller,
        };
        Some(Self {
            rule,
            caller,
            is_enforced,
            holder,
            passes_if_stream: lacks_key && request.is_grpc(),
        })
    }

    /// How much of the body must be copied while the request is held.
    pub fn body_needed(&self) -> Option<usize> {
        let is_read = self.caller.is_ok() || self.passes_if_stream;
        (is_read && (self.is_enforced || self.rule.trace)).then_some(self.rule.max_body.0)
    }

    /// Reads the body.
    pub(super) async fn identify(
        &self,
        runtime: &Runtime,
        exchange: &Exchange<'_>,
    ) -> Result<Identified, Refusal> {
        let rule = self.rule;
        let receive = |has_key| body::receive(runtime, exchange, rule, has_key);
        if self.passes_if_stream && receive(false).await? == Shape::Stream {
            return Ok(Identified::Unkeyed);
        }
        let caller = self.caller.as_ref().map_err(Clone::clone)?;
        let shape = receive(true).await?;
        if shape == Shape::Whole {
            runtime.cohorts.join().await;
        }
        let body = exchange.stream.body();
        let (compared, needs_key) = (shape.compared(&body), rule.required && shape == Shape::Whole);
        let identity = match Identity::of(rule, caller, &exchange.request, compared) {
            Err(refusal) if refusal.reason == Reason::MissingKey && !needs_key => {
                return Ok(Identified::Unkeyed);
            }
            identity => identity?,
        };
        let claim = Claim {
            key: identity.key,
            fingerprint: identity.fingerprint,
            credential: identity.credential,
            owner: runtime.unique_token(),
            store: rule.store,
            deadline: rule.deadline.micros(),
            ttl: rule.ttl.micros().max(MIN_UNSETTLED_TTL),
            recover: rule.on_unknown == OnUnknown::Forward,
            note: identity.note.clone(),
        };
        let keyed = Keyed { identity, claim, shape, compared_bytes: compared.len() };
        Ok(Identified::Keyed(keyed.into()))
    }
}
