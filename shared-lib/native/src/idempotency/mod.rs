//! Idempotency: each key runs at most once.

mod entry;
mod ledger;
mod messages;
mod operator;
mod redis_store;
mod replays;
mod seal;

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

pub use entry::Entry;
pub use messages::{InTransaction, Messages, Ticket, Turn};
pub use operator::Resolution;
pub use seal::AnswerKeys;
use tokio::time::{Instant, timeout, timeout_at};
pub use weir_core::idempotency::Store;
use weir_core::{
    breaker::Breaker,
    idempotency::{Claim, Decision, Outcome, Settle},
};

use crate::{Background, Error, Name, Postgres, Redis, Result, stores::uptime};
use ledger::Ledger;
use redis_store::RedisStore;
use replays::{AnswerCopy, Replays};

const PRUNE_EVERY: Duration = Duration::from_secs(5);
/// While Postgres hangs, filters send their settlements again, and those must not pile up.
const SETTLE_WITHIN: Duration = Duration::from_secs(10);

/// Both stores of claims. Clones share their connections, and concurrent calls share a commit.
#[derive(Clone)]
pub struct Idempotency(Arc<Stores>);

struct Stores {
    ledger: Option<Ledger>,
    /// Keeps replays from Redis prompt while Postgres hangs.
    ledger_breaker: Mutex<Breaker>,
    replays: Replays,
    redis: RedisStore,
    keys: AnswerKeys,
}

impl Idempotency {
    /// Must be called within a Tokio runtime. The ledger's tables are made on first use.
    pub fn new(redis: Redis, postgres: Option<Postgres>, keys: AnswerKeys) -> Self {
        Self(Arc::new(Stores {
            ledger: postgres.map(Ledger::new),
            ledger_breaker: Mutex::default(),
            replays: Replays::new(redis.clone()),
            redis: RedisStore(redis),
            keys,
        }))
    }

    /// Makes or upgrades the ledger's tables now.
    pub async fn migrate(&self) -> Result<()> {
        self.ledger()?.migrate().await
    }

    /// Deletes expired keys from Postgres for as long as the result is kept. `weir serve` does this.
    pub fn keep_pruning(&self) -> Background {
        let stores = self.0.clone();
        Background::every(PRUNE_EVERY, "prune the ledger", move || {
            let stores = stores.clone();
            async move { if let Some(ledger) = &stores.ledger { ledger.prune().await } else { Ok(()) } }
        })
    }

    /// After an error the claim may or may not stand, so its owner should release it.
    pub async fn claim(
        &self,
        namespace: &Name,
        mut claims: Vec<Claim>,
        max_wait: Duration,
    ) -> Vec<Result<Decision>> {
        claims.iter_mut().for_each(|claim| self.0.keys.seal_note(namespace, claim));
        let order: Vec<_> = claims.iter().map(|claim| (claim.store, claim.key)).collect();
        let (durable, fast): (Vec<_>, Vec<_>) =
            claims.into_iter().partition(|claim| claim.store == Store::Postgres);
        let (durable, fast) = tokio::join!(
            self.claim_in_ledger(namespace, durable, max_wait),
            self.0.redis.claim(namespace, &fast)
        );
        let decisions = interleave(order.iter().map(|(store, _)| *store), durable, fast);
        let open = |(decision, (_, key)): (Result<Decision>, &(Store, _))| match decision? {
            Decision::Replay { answer, expires_in } => {
                let answer = self.0.keys.open(namespace, *key, &answer);
                Ok(answer
                    .map_or(Decision::NotStored, |answer| Decision::Replay { answer, expires_in }))
            }
            other => Ok(other),
        };
        decisions.zip(&order).map(open).collect()
    }

    pub async fn settle(&self, namespace: &Name, mut all: Vec<Settle>) -> Vec<Result<()>> {
        // A settlement writes the note too, if its claim was lost.
        all.iter_mut().for_each(|one| self.0.keys.seal_note(namespace, &mut one.claim));
        self.settle_with_stored_notes(namespace, all).await
    }

    async fn settle_with_stored_notes(
        &self,
        namespace: &Name,
        mut all: Vec<Settle>,
    ) -> Vec<Result<()>> {
        for Settle { claim, outcome } in &mut all {
            if let Outcome::Complete(answer) = outcome {
                *answer = answer.take().and_then(|a| self.0.keys.seal(namespace, claim.key, &a));
            }
        }
        let order: Vec<_> = all.iter().map(|one| one.claim.store).collect();
        let (durable, fast): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|one| one.claim.store == Store::Postgres);
        let (durable, fast) = tokio::join!(
            self.settle_in_ledger(namespace, durable),
            self.0.redis.settle(namespace, &fast)
        );
        interleave(order, durable, fast).collect()
    }

    async fn settle_one(&self, namespace: &Name, claim: Claim, outcome: Outcome) -> Result<()> {
        self.settle(namespace, vec![Settle { claim, outcome }]).await.into_iter().collect()
    }

    async fn claim_in_ledger(
        &self,
        namespace: &Name,
        claims: Vec<Claim>,
        max_wait: Duration,
    ) -> Vec<Result<Decision>> {
        let give_up = Instant::now() + max_wait;
        let copies = self.0.replays.find(namespace, &claims).await;
        let unknown = claims.iter().zip(&copies).filter(|(_, copy)| copy.is_none());
        let unknown: Vec<Claim> = unknown.map(|(claim, _)| claim.clone()).collect();
        let mut decided = self.ask_ledger(namespace, unknown, give_up).await.map(Vec::into_iter);

        let mut new_copies = Vec::new();
        let decisions = claims.iter().zip(copies).map(|(claim, copy)| {
            if let Some(record) = copy {
                return Ok(record.judge(claim));
            }
            let decision = decided.as_mut().map_err(|error| error.clone())?.next();
            if let Some(Decision::Replay { answer, expires_in }) = &decision {
                new_copies.push(AnswerCopy::of(claim, answer, *expires_in));
            }
            Ok(decision.unwrap_or(Decision::Running))
        });
        let decisions = decisions.collect();
        self.0.replays.keep(namespace, new_copies);
        decisions
    }

    async fn ask_ledger(
        &self,
        namespace: &Name,
        claims: Vec<Claim>,
        give_up: Instant,
    ) -> Result<Vec<Decision>> {
        if claims.is_empty() {
            return Ok(Vec::new());
        }
        let breaker = || self.0.ledger_breaker.lock().unwrap_or_else(PoisonError::into_inner);
        if !breaker().admit(uptime()) {
            return Err(silent());
        }
        let decided = timeout_at(give_up, self.ledger()?.claim(namespace, claims)).await;
        breaker().record(decided.is_ok(), uptime());
        decided.map_err(|_| silent())?
    }

    async fn settle_in_ledger(&self, namespace: &Name, all: Vec<Settle>) -> Vec<Result<()>> {
        if all.is_empty() {
            return Vec::new();
        }
        let copy = |Settle { claim, outcome }: &Settle| match outcome {
            Outcome::Complete(Some(answer)) => Some(AnswerCopy::of(claim, answer, claim.ttl)),
            _ => None,
        };
        let copies: Vec<_> = all.iter().map(copy).collect();
        let count = all.len();
        let made_done = async {
            let settling = timeout(SETTLE_WITHIN, self.ledger()?.settle(namespace, all));
            settling.await.map_err(|_| silent())?
        };
        let settled = made_done.await.map(|made_done| {
            let done = copies.into_iter().zip(made_done).filter_map(|(c, done)| c.filter(|_| done));
            self.0.replays.keep(namespace, done.collect());
        });
        vec![settled; count]
    }

    fn ledger(&self) -> Result<&Ledger> {
        self.0.ledger.as_ref().ok_or(Error::NoPostgres)
    }
}

fn silent() -> Error {
    Error::Postgres("no answer in time".to_owned())
}

/// Puts the two stores' results back in the order that they were asked.
fn interleave<T>(
    order: impl IntoIterator<Item = Store>,
    postgres: Vec<T>,
    redis: Vec<T>,
) -> impl Iterator<Item = T> {
    let (mut postgres, mut redis) = (postgres.into_iter(), redis.into_iter());
    order.into_iter().filter_map(move |store| match store {
        Store::Postgres => postgres.next(),
        Store::Redis => redis.next(),
    })
}
