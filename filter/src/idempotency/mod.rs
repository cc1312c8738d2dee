//! Runs a keyed request at most once: claims its key, and then forwards, replays or refuses.

mod body;
mod detach;
mod forgery;
mod replay;
mod run;
mod settle;

pub use detach::Target as DetachTarget;
pub use forgery::{remove_forged_headers, writes_trusted_headers};
pub use replay::Replays;
pub use run::{Running, follow_redirect};
pub use settle::Settling;
use weir_core::{
    MILLISECOND, Micros, SECOND,
    config::{IdempotencyRule, OnUnknown},
    digest::Hasher,
    idempotency::{
        Caller, Claim, Decision, Identity, Outcome, RECOVERY_HEADER, Store, header_key, rule_for,
        trace,
    },
    refusal::{Reason, Refusal},
    tags::Tags,
};

use crate::{
    exchange::Exchange,
    host,
    service::{Lane, Unanswered},
    stream::Watch,
};
use body::Shape;

/// The router's retries run below the claim, where nothing could stop a second run.
const MAX_RETRIES_HEADER: &str = "x-envoy-max-retries";
/// A claim must not expire while its request runs. Its settlement sets the rule's own `ttl`.
const MIN_UNSETTLED_TTL: Micros = 24 * 3600 * SECOND;

pub struct Guard<'c> {
    rule: &'c IdempotencyRule,
    /// Or why the request is refused before its body is read.
    caller: Result<Caller, Refusal>,
    enforced: bool,
    /// A gRPC call with no key passes if it streams, and only its body will tell.
    passes_if_stream: bool,
}

/// A request that has a key.
struct Keyed {
    identity: Identity,
    claim: Claim,
    shape: Shape,
    compared_bytes: usize,
}

impl<'c> Guard<'c> {
    pub fn choose(exchange: &Exchange<'c>, tags: &Tags) -> Option<Self> {
        let Exchange { config, request, .. } = exchange;
        let rule = rule_for(config, request, tags)?;
        let written = header_key(rule, request);
        let keyless = written == Ok(None) && !rule.key_is_in_body();
        if keyless && !rule.required {
            exchange.worker.metrics.count("idempotency", &rule.name, "unkeyed");
            return None;
        }
        let caller = Caller::of(config, rule, request, tags, exchange);
        let nobody = || Hasher::new("nobody").finish();
        let enforced =
            rule.enforce.includes(|| caller.as_ref().map_or_else(|_| nobody(), |c| c.digest));
        let caller = match written {
            Err(malformed) => Err(malformed),
            Ok(_) if keyless => caller.and(Err(Identity::missing_header(rule))),
            Ok(_) => caller,
        };
        Some(Self { rule, caller, enforced, passes_if_stream: keyless && request.is_grpc() })
    }

    pub fn body_needed(&self) -> Option<usize> {
        let is_read = self.caller.is_ok() || self.passes_if_stream;
        (is_read && (self.enforced || self.rule.trace)).then_some(self.rule.max_body.0)
    }

    pub async fn run(self, exchange: &mut Exchange<'c>) {
        for rare in [Reason::OutcomeUnknown.name(), "lost"] {
            exchange.worker.metrics.add("idempotency", &self.rule.name, rare, 0);
        }
        let (metrics, name) = (&exchange.worker.metrics, &self.rule.name);
        let result =
            if self.enforced { self.enforce(exchange).await } else { self.observe(exchange).await };
        match result {
            Ok(None) => {}
            Ok(Some(outcome)) => metrics.count("idempotency", name, outcome),
            Err(_) if !self.enforced => metrics.count("idempotency", name, "would_refuse"),
            Err(refusal) => {
                exchange.refuse(&refusal);
                metrics.count("idempotency", name, refusal.reason.name());
            }
        }
    }

    /// Gives the outcome to count, unless the request runs: that is counted when it ends.
    async fn enforce(&self, exchange: &mut Exchange<'c>) -> Result<Option<&'static str>, Refusal> {
        let Some(keyed) = self.identify(exchange).await? else {
            exchange.stream.copy_body(None);
            exchange.forward();
            return Ok(Some("unkeyed"));
        };
        let remembered = exchange.worker.replays.borrow_mut().find(&keyed.claim);
        if let Some(answer) = remembered {
            return replay::send(exchange, &keyed, &answer)
                .await
                .map(|()| Some("replayed_locally"));
        }

        let give_up = host::now() + self.rule.wait.micros();
        let mut pause = 5 * MILLISECOND;
        loop {
            match claim(exchange, &keyed.claim).await? {
                Decision::Won { recovery } => {
                    self.run_once(exchange, keyed, recovery).await;
                    return Ok(None);
                }
                Decision::Replay { answer, expires_in } => {
                    exchange.worker.replays.borrow_mut().keep(&keyed.claim, &answer, expires_in);
                    return replay::send(exchange, &keyed, &answer)
                        .await
                        .map(|()| Some("replayed"));
                }
                // Asking again keeps the service free of waiting, and one batch serves all who wait.
                Decision::Running if host::now() < give_up && exchange.stream.is_held() => {
                    exchange.worker.timers.sleep(pause.min(give_up - host::now())).await;
                    pause = (pause * 2).min(80 * MILLISECOND);
                }
                decision => return Err(decision.refusal(keyed.claim.key)),
            }
        }
    }

    /// Forwards the request, and works out what enforcing would have done. It waits for nothing,
    /// unless `trace` needs its fingerprint.
    async fn observe(&self, exchange: &mut Exchange<'c>) -> Result<Option<&'static str>, Refusal> {
        exchange.stream.copy_body(Some(self.rule.max_body.0));
        exchange.stream.watch(Watch::Answer(self.rule.max_answer.0));
        if !self.rule.trace {
            exchange.forward();
        }
        let keyed = self.identify(exchange).await;
        if let Ok(Some(keyed)) = &keyed
            && self.rule.trace
        {
            trace::add(exchange.headers_mut(), &keyed.identity);
        }
        exchange.forward();
        let Some(keyed) = keyed? else { return Ok(Some("unkeyed")) };
        if exchange.config.service.is_none() {
            return Ok(Some("would_run"));
        }
        match claim(exchange, &keyed.claim).await? {
            Decision::Won { .. } => {
                self.running(keyed, false).watch(exchange, self.rule).await;
                Ok(None)
            }
            Decision::Replay { .. } | Decision::Running => Ok(Some("would_replay")),
            decision => Err(decision.refusal(keyed.claim.key)),
        }
    }

    /// Reads the body. `None` for a request that may pass with no key.
    async fn identify(&self, exchange: &Exchange<'c>) -> Result<Option<Keyed>, Refusal> {
        let rule = self.rule;
        if self.passes_if_stream && body::arrive(exchange, rule, false).await? == Shape::Stream {
            return Ok(None);
        }
        let caller = self.caller.as_ref().map_err(Clone::clone)?;
        let shape = body::arrive(exchange, rule, true).await?;
        let identity =
            Identity::of(rule, caller, &exchange.request, shape.compared(&exchange.stream.body()));
        let identity = match identity {
            Err(refusal)
                if refusal.reason == Reason::MissingKey
                    && (!rule.required || shape == Shape::Stream) =>
            {
                return Ok(None);
            }
            identity => identity?,
        };
        let claim = Claim {
            key: identity.key,
            fingerprint: identity.fingerprint,
            credential: identity.credential,
            owner: exchange.worker.new_owner(),
            store: rule.store,
            deadline: rule.deadline.micros(),
            ttl: rule.ttl.micros().max(MIN_UNSETTLED_TTL),
            recover: rule.on_unknown == OnUnknown::Forward,
            note: identity.note.clone(),
        };
        let compared_bytes = shape.compared(&exchange.stream.body()).len();
        Ok(Some(Keyed { identity, claim, shape, compared_bytes }))
    }

    async fn run_once(&self, exchange: &mut Exchange<'c>, keyed: Keyed, recovery: bool) {
        if recovery {
            exchange.set_header(RECOVERY_HEADER, Some(b"true"));
        }
        if self.rule.trace {
            trace::add(exchange.headers_mut(), &keyed.identity);
        }
        let running = self.running(keyed, recovery);
        if exchange.stream.is_held() {
            running.send(exchange, self.rule).await;
        } else {
            exchange.worker.metrics.count("idempotency", &self.rule.name, "released");
            running.abandon(exchange.worker);
        }
    }

    fn running(&self, keyed: Keyed, recovery: bool) -> Running {
        Running {
            rule: self.rule.name.to_string(),
            claim: Claim { ttl: self.rule.ttl.micros(), ..keyed.claim },
            enforced: self.enforced,
            recovery,
            is_replayable: keyed.identity.is_replayable,
            only_message: (keyed.shape == Shape::Stream).then_some(keyed.compared_bytes),
            may_have_run: false,
        }
    }
}

async fn claim(exchange: &Exchange<'_>, claim: &Claim) -> Result<Decision, Unanswered> {
    let worker = exchange.worker;
    let lane = match claim.store {
        Store::Postgres => Lane::PostgresClaims,
        Store::Redis => Lane::RedisClaims,
    };
    let decision = worker.ask(lane, claim).await;
    if decision == Err(Unanswered::Failed) {
        // It may have landed, or may yet. Left alone, it would turn the retry away as unknown.
        settle::later(worker, claim.clone(), Outcome::Release);
    }
    if worker.config.service.is_none() {
        worker
            .warn("service", || "keyed requests get 503: the filter JSON has no `service`".into());
    }
    decision
}
