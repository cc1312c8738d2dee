//! Idempotency: each key runs at most once.

mod entry;
mod ledger;
mod operator;
mod owner;
mod redis_store;
mod replays;
mod seal;
mod weights;

use std::{
    collections::HashSet,
    sync::{Arc, Mutex, OnceLock, PoisonError, Weak},
    time::Duration,
};

pub use entry::Entry;
pub use operator::Resolution;
pub use seal::AnswerKeys;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout, timeout_at},
};
pub use weir_core::idempotency::Store;
use weir_core::{
    breaker::Breaker,
    idempotency::{Claim, Decision, Outcome, Settle},
    lru::Lru,
};

use crate::{
    Background, Error, Name, Postgres, Redis, Result,
    budgets::{Room, Transfers},
    stores::{migrate, uptime},
};
use entry::{Decided, with_answers};
use ledger::{Ledger, answer_bytes};
use redis_store::RedisStore;
use replays::{AnswerCopy, Replays};
use weights::Weights;

const PRUNE_EVERY: Duration = Duration::from_secs(5);
/// While Postgres hangs, filters send their settlements again, and those must not pile up.
const SETTLE_WITHIN: Duration = Duration::from_secs(10);
const MAX_RETRIED_RELEASES: usize = 4096;
const BREAKERS_BYTES: usize = 64 << 10;
/// About what a key takes in Redis, besides its answer.
const KEY_BYTES: usize = 512;

/// Both stores of claims. Clones share their connections, and concurrent calls share a commit.
#[derive(Clone)]
pub struct Idempotency(Arc<Stores>, Option<Room>);

struct Stores {
    ledger: Option<Ledger>,
    /// Keeps replays from Redis prompt while Postgres hangs. There is one for each timeout,
    /// because a ledger that is too slow for one namespace may be fast enough for another.
    ledger_breakers: Mutex<Lru<Duration, Breaker>>,
    replays: Option<Replays>,
    redis: Option<RedisStore>,
    weights: Weights,
    keys: AnswerKeys,
    /// Bounds the releases that are being retried.
    releases: Arc<Semaphore>,
    pruning: OnceLock<Background>,
}

impl Idempotency {
    /// Must be called within a Tokio runtime. The ledger's tables are made on first use.
    pub fn new(
        redis: impl Into<Option<Redis>>,
        postgres: Option<Postgres>,
        keys: AnswerKeys,
    ) -> Self {
        let transfers = redis.into().map(Transfers::from);
        let stores = Stores {
            ledger: postgres.map(Ledger::new),
            ledger_breakers: Mutex::new(Lru::new(BREAKERS_BYTES)),
            replays: transfers.clone().map(Replays::new),
            redis: transfers.map(RedisStore::new),
            releases: Semaphore::new(MAX_RETRIED_RELEASES).into(),
            weights: Weights::default(),
            pruning: OnceLock::new(),
            keys,
        };
        Self(Arc::new(stores), None)
    }

    /// The same stores, where a replay that does not fit in `room` gets [`Error::no_room`].
    #[must_use]
    pub fn within(&self, room: Room) -> Self {
        Self(self.0.clone(), Some(room))
    }

    /// Makes or upgrades the ledger's tables now.
    pub async fn migrate(&self) -> Result<()> {
        self.ledger()?.migrate().await
    }

    /// Whether a database has this release's ledger. This changes nothing.
    pub async fn is_migrated(postgres: &Postgres) -> Result<bool> {
        Ok(migrate::applied(postgres, migrate::LEDGER).await? == migrate::LEDGER.len())
    }

    /// Deletes expired keys from Postgres, for as long as any clone of this lives.
    pub fn start_pruning(&self) {
        let stores = Arc::downgrade(&self.0);
        let prune = async |stores: Weak<Stores>| match stores
            .upgrade()
            .as_ref()
            .and_then(|it| it.ledger.as_ref())
        {
            Some(ledger) => ledger.prune().await,
            None => Ok(()),
        };
        self.0
            .pruning
            .get_or_init(|| Background::on(&stores, PRUNE_EVERY, "prune the ledger", prune));
    }

    /// After any error but [`Error::no_room`] the claim may stand, so its owner should release it.
    pub async fn claim(
        &self,
        namespace: &Name,
        mut claims: Vec<Claim>,
        max_wait: Duration,
    ) -> Vec<Result<Decision>> {
        let room = self.1.clone().unwrap_or_else(Room::unlimited);
        let in_redis = claims.iter().filter(|claim| claim.store == Store::Redis);
        let weights = Vec::from_iter(in_redis.map(|it| self.0.weights.add(namespace, &it.note, 0)));
        claims.iter_mut().for_each(|claim| self.0.keys.seal_note(namespace, claim));
        let order: Vec<_> = claims.iter().map(|claim| (claim.store, claim.key)).collect();
        let (durable, fast): (Vec<_>, Vec<_>) =
            claims.into_iter().partition(|claim| claim.store == Store::Postgres);
        let fast = async {
            match self.redis() {
                Ok(redis) => redis.claim(namespace, &fast, &weights, max_wait, &room).await,
                Err(error) => vec![Err(error); fast.len()],
            }
        };
        let (durable, fast) =
            tokio::join!(self.claim_in_ledger(namespace, durable, max_wait, &room), fast);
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

    pub async fn settle(&self, namespace: &Name, all: Vec<Settle>) -> Vec<Result<()>> {
        self.settle_each(namespace, all).await.into_iter().map(|done| done.map(drop)).collect()
    }

    /// For each settlement, whether it completed its claim.
    async fn settle_each(&self, namespace: &Name, mut all: Vec<Settle>) -> Vec<Result<bool>> {
        let in_redis = all.iter().filter(|one| one.claim.store == Store::Redis);
        let weights = Vec::from_iter(in_redis.map(|one| {
            self.0.weights.add(namespace, &one.claim.note, KEY_BYTES + answer_bytes(one))
        }));
        // A settlement writes the note too, if its claim was lost.
        all.iter_mut().for_each(|one| self.0.keys.seal_note(namespace, &mut one.claim));
        self.settle_with_stored_notes(namespace, all, &weights).await
    }

    /// `weights` has one for each settlement in Redis.
    async fn settle_with_stored_notes(
        &self,
        namespace: &Name,
        mut all: Vec<Settle>,
        weights: &[u64],
    ) -> Vec<Result<bool>> {
        for Settle { claim, outcome } in &mut all {
            if let Outcome::Complete(answer) = outcome {
                *answer = answer.take().and_then(|a| self.0.keys.seal(namespace, claim.key, &a));
            }
        }
        let order: Vec<_> = all.iter().map(|one| one.claim.store).collect();
        let (durable, fast): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|one| one.claim.store == Store::Postgres);
        let fast = async {
            match self.redis() {
                Ok(redis) => redis.settle(namespace, &fast, weights).await,
                Err(error) => vec![Err(error); fast.len()],
            }
        };
        let (durable, fast) = tokio::join!(self.settle_in_ledger(namespace, durable), fast);
        interleave(order, durable, fast).collect()
    }

    async fn claim_in_ledger(
        &self,
        namespace: &Name,
        claims: Vec<Claim>,
        max_wait: Duration,
        room: &Room,
    ) -> Vec<Result<Decision>> {
        let give_up = Instant::now() + max_wait;
        let copies = match &self.0.replays {
            Some(replays) => replays.find(namespace, &claims, room).await,
            None => vec![Ok(None); claims.len()],
        };
        let uncopied = claims.iter().zip(&copies).filter(|(_, copy)| **copy == Ok(None));
        let uncopied: Vec<Claim> = uncopied.map(|(claim, _)| claim.clone()).collect();

        let decided = match self.ask_ledger(namespace, &uncopied, max_wait, give_up).await {
            Ok(decided) => decided.into_iter().map(Ok).collect(),
            Err(error) => uncopied.iter().map(|_| Err(error.clone())).collect(),
        };
        // Claims that were won must not be lost to the wait for another's answer.
        let get = |place, size| async move {
            let fetching = self.ledger()?.answer(namespace, place, size);
            timeout_at(give_up, fetching).await.unwrap_or(Err(Error::no_room()))
        };
        let mut decided = with_answers(room, &uncopied, decided, get).await.into_iter();

        let (mut new_copies, mut copied) = (Vec::new(), HashSet::new());
        let decisions = claims.iter().zip(copies).map(|(claim, copy)| {
            if let Some(record) = copy? {
                return Ok(record.judge(claim));
            }
            let decision = decided.next().unwrap_or(Ok(Decision::Running))?;
            if let Decision::Replay { answer, expires_in } = &decision
                && copied.insert(claim.key)
            {
                new_copies.push(AnswerCopy::of(claim, answer, *expires_in));
            }
            Ok(decision)
        });
        let decisions = decisions.collect();
        self.keep_copies(namespace, new_copies);
        decisions
    }

    async fn ask_ledger(
        &self,
        namespace: &Name,
        claims: &[Claim],
        max_wait: Duration,
        give_up: Instant,
    ) -> Result<Vec<Decided>> {
        if claims.is_empty() {
            return Ok(Vec::new());
        }
        let ledger = self.ledger()?;
        // The time went on the copies, which says nothing about the ledger.
        if Instant::now() >= give_up {
            return Err(Error::no_room());
        }
        if !self.with_breaker(max_wait, |breaker| breaker.admit(uptime())) {
            return Err(silent());
        }
        let decided = timeout_at(give_up, ledger.claim(namespace, claims.to_vec())).await;
        self.with_breaker(max_wait, |breaker| breaker.record(decided.is_ok(), uptime()));
        decided.map_err(|_| silent())?
    }

    fn with_breaker<T>(&self, max_wait: Duration, act: impl FnOnce(&mut Breaker) -> T) -> T {
        let mut breakers = self.0.ledger_breakers.lock().unwrap_or_else(PoisonError::into_inner);
        let mut breaker = breakers.remove(&max_wait).unwrap_or_default();
        let result = act(&mut breaker);
        breakers.insert(max_wait, breaker, 0);
        result
    }

    async fn settle_in_ledger(&self, namespace: &Name, all: Vec<Settle>) -> Vec<Result<bool>> {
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
        let made_done: Vec<bool> = match made_done.await {
            Ok(made_done) => made_done,
            Err(error) => return vec![Err(error); count],
        };
        let done =
            copies.into_iter().zip(&made_done).filter_map(|(copy, &done)| copy.filter(|_| done));
        self.keep_copies(namespace, done.collect());
        made_done.into_iter().map(Ok).collect()
    }

    fn keep_copies(&self, namespace: &Name, copies: Vec<AnswerCopy>) {
        if let Some(replays) = &self.0.replays {
            replays.keep(namespace, copies);
        }
    }

    fn redis(&self) -> Result<&RedisStore> {
        self.0.redis.as_ref().ok_or_else(|| Error::not_configured("Redis"))
    }

    fn ledger(&self) -> Result<&Ledger> {
        self.0.ledger.as_ref().ok_or_else(|| Error::not_configured("Postgres"))
    }
}

fn silent() -> Error {
    Error::postgres("no answer in time")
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
