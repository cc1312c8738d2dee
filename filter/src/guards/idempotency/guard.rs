//! Claims a request's key, and acts on the store's decision.

use std::{ops::RangeInclusive, rc::Rc, time::Duration};

use weir_core::{
    config::{IdempotencyRule, Policy},
    idempotency::{Claim, Decision, Outcome, RECOVERY_HEADER, trace},
    refusal::{Reason, Refusal},
    tags::Tags,
};

use super::{
    identify::{Candidate, Identified},
    outcome::KeyOutcome,
    replay::Replays,
    run::{HeldClaim, Runner, Sent},
    settle::Settler,
};
use crate::{
    runtime::{Budget, Runtime, Unanswered},
    stream::{Exchange, Watch},
};

/// Between a duplicate's questions, while the first request runs.
const POLL_PAUSES: RangeInclusive<Duration> = Duration::from_millis(5)..=Duration::from_millis(80);

pub struct Idempotency {
    runtime: Rc<Runtime>,
    replays: Replays,
    runner: Runner,
    settler: Settler,
}

impl Idempotency {
    pub fn new(runtime: Rc<Runtime>, budget: Budget, config: &Policy) -> Self {
        let settler = Settler::new(runtime.clone(), budget);
        Self {
            replays: Replays::new(runtime.clone(), config),
            runner: Runner::new(runtime.clone(), settler.clone()),
            settler,
            runtime,
        }
    }

    pub fn candidate<'c>(
        &self,
        config: &'c Policy,
        exchange: &Exchange,
        tags: &Tags,
    ) -> Option<Candidate<'c>> {
        Candidate::of(&self.runtime, config, exchange, tags)
    }

    /// Forwards or answers the request.
    pub async fn guard(&self, candidate: &Candidate<'_>, exchange: &mut Exchange<'_>) -> Sent {
        let (metrics, name) = (&self.runtime.metrics, &candidate.rule.name);
        metrics.declare(name, KeyOutcome::Refused(Reason::OutcomeUnknown));
        metrics.declare(name, KeyOutcome::Lost);
        if candidate.is_enforced {
            self.enforce(candidate, exchange).await.unwrap_or_else(|refusal| {
                exchange.refuse(&refusal);
                self.count(candidate, KeyOutcome::Refused(refusal.reason))
            })
        } else {
            let observed = Box::pin(self.observe(candidate, exchange)).await;
            observed.unwrap_or_else(|_| self.count(candidate, KeyOutcome::WouldRefuse))
        }
    }

    /// Goes on with the claim that an earlier stream of this request won.
    pub async fn follow_redirect(
        &self,
        rules: &[IdempotencyRule],
        held: HeldClaim,
        exchange: &mut Exchange<'_>,
    ) -> Sent {
        if let Some(rule) = rules.iter().find(|rule| *rule.name == held.rule) {
            return self.runner.route(held, rule, exchange).await;
        }
        self.settler.settle(held.holder, held.claim, Outcome::Unknown);
        exchange.forward();
        Sent::AsUsual
    }

    /// Ends the claim of a request that this stream does not send.
    pub fn abandon(&self, held: HeldClaim) {
        self.runner.abandon(held);
    }

    async fn enforce(
        &self,
        candidate: &Candidate<'_>,
        exchange: &mut Exchange<'_>,
    ) -> Result<Sent, Refusal> {
        let Identified::Keyed(keyed) = candidate.identify(&self.runtime, exchange).await? else {
            exchange.stream.copy_body(None);
            exchange.forward();
            return Ok(self.count(candidate, KeyOutcome::Unkeyed));
        };
        if let Some(answer) = self.replays.recall(&keyed.claim) {
            self.replays.send(exchange, &keyed, &answer).await?;
            return Ok(self.count(candidate, KeyOutcome::ReplayedLocally));
        }

        // Asking again keeps the service free of waiting, and one batch serves all who wait.
        let mut backoff = self.runtime.backoff(POLL_PAUSES, candidate.rule.wait.duration());
        let mut decision = self.claim(candidate, &keyed.claim).await?;
        while decision == Decision::Running && exchange.stream.is_held() && backoff.wait().await {
            decision = self.claim(candidate, &keyed.claim).await?;
        }
        match decision {
            Decision::Won { recovery } => {
                if recovery {
                    exchange.set_header(RECOVERY_HEADER, Some(b"true"));
                }
                if candidate.rule.trace {
                    trace::add(exchange.headers_mut(), &keyed.identity);
                }
                let held = HeldClaim::new(candidate, *keyed, recovery);
                Ok(self.runner.send(held, candidate.rule, exchange).await)
            }
            Decision::Replay { answer, expires_in } => {
                self.replays.remember(&keyed.claim, &answer, Duration::from_micros(expires_in));
                self.replays.send(exchange, &keyed, &answer).await?;
                Ok(self.count(candidate, KeyOutcome::Replayed))
            }
            decision => Err(decision.refusal(keyed.claim.key)),
        }
    }

    /// Forwards the request, and works out what enforcing would have done. The request waits for
    /// nothing, unless `trace` needs its fingerprint.
    async fn observe(
        &self,
        candidate: &Candidate<'_>,
        exchange: &mut Exchange<'_>,
    ) -> Result<Sent, Refusal> {
        let rule = candidate.rule;
        exchange.stream.copy_body(Some(rule.max_body.0));
        exchange.stream.watch(Watch::Answer(rule.max_answer.0));
        if !rule.trace {
            exchange.forward();
        }
        let identified = candidate.identify(&self.runtime, exchange).await;
        if let Ok(Identified::Keyed(keyed)) = &identified
            && rule.trace
        {
            trace::add(exchange.headers_mut(), &keyed.identity);
        }
        exchange.forward();

        let Identified::Keyed(keyed) = identified? else {
            return Ok(self.count(candidate, KeyOutcome::Unkeyed));
        };
        if self.runtime.service.is_none() {
            return Ok(self.count(candidate, KeyOutcome::WouldRun));
        }
        match self.claim(candidate, &keyed.claim).await? {
            Decision::Won { .. } => {
                let held = HeldClaim::new(candidate, *keyed, false);
                Ok(self.runner.await_ending(held, rule, exchange).await)
            }
            Decision::Replay { .. } | Decision::Running => {
                Ok(self.count(candidate, KeyOutcome::WouldReplay))
            }
            decision => Err(decision.refusal(keyed.claim.key)),
        }
    }

    async fn claim(
        &self,
        candidate: &Candidate<'_>,
        claim: &Claim,
    ) -> Result<Decision, Unanswered> {
        if !self.settler.has_room_for(candidate.holder) {
            return Err(Unanswered::Overloaded);
        }
        if self.runtime.service.is_none() {
            let message = format_args!("keyed requests get 503: the filter JSON has no `service`");
            self.runtime.warn("service", message);
        }
        let decision = self.runtime.ask(claim).await;
        if decision == Err(Unanswered::Failed) {
            // It may have landed, or may yet. Left alone, it would turn the retry away as unknown.
            self.settler.settle(candidate.holder, claim.clone(), Outcome::Release);
        }
        decision
    }

    /// Counts a request that holds no claim. The others are counted when they end.
    fn count(&self, candidate: &Candidate, outcome: KeyOutcome) -> Sent {
        self.runtime.metrics.count(&candidate.rule.name, outcome);
        Sent::AsUsual
    }
}
