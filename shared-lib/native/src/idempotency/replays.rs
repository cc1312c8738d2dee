//! Copies of the ledger's finished answers in Redis, so that replays spare Postgres and outlast a
//! Postgres outage. Redis holds nothing else about these keys, so losing it changes no decision.

use std::{
    sync::{Mutex, PoisonError},
    time::Duration,
};

use serde_bytes::Bytes;
use weir_core::{
    MILLISECOND, Micros, SECOND,
    breaker::Breaker,
    digest::Digest,
    idempotency::{Claim, Record, State},
    wire,
};

use super::redis_store::{redis_key, slot_of};
use crate::{
    Name, Redis, Result,
    batcher::Batcher,
    stores::{now, uptime},
};

const FORMAT: u8 = 1;
/// Most retries come soon, and Redis's memory is shared with the limits.
const LONGEST_KEPT: Micros = 600 * SECOND;
/// Postgres can answer instead, so a slow Redis is not waited for.
const TIMEOUT: Duration = Duration::from_millis(50);

pub struct Replays {
    redis: Redis,
    reads: Batcher<(Name, Digest), Stored>,
    breaker: Mutex<Breaker>,
}

type Stored = Result<Option<Vec<u8>>>;

/// A finished claim's key, its stored form and its life.
pub struct AnswerCopy(Digest, Vec<u8>, Micros);

impl AnswerCopy {
    pub fn of(claim: &Claim, answer: &[u8], expires_in: Micros) -> Self {
        let life = expires_in.min(LONGEST_KEPT);
        let value = (claim.fingerprint, claim.credential, now() + life, Bytes::new(answer));
        Self(claim.key, wire::encode_versioned(FORMAT, &value), life)
    }
}

impl Replays {
    pub fn new(redis: Redis) -> Self {
        let reader = redis.clone();
        let reads = Batcher::new(|_| 0, move |keys| read(reader.clone(), keys));
        Self { redis, reads, breaker: Mutex::default() }
    }

    fn breaker(&self) -> std::sync::MutexGuard<'_, Breaker> {
        self.breaker.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn find(&self, namespace: &Name, claims: &[Claim]) -> Vec<Option<Record>> {
        let mut values: Vec<Option<Vec<u8>>> = Vec::new();
        if !claims.is_empty() && self.breaker().admit(uptime()) {
            let keys = claims.iter().map(|claim| (namespace.clone(), claim.key)).collect();
            let found = tokio::time::timeout(TIMEOUT, self.reads.run(keys)).await;
            let found = found.ok().and_then(Result::ok).unwrap_or_default();
            self.breaker().record(found.iter().any(Result::is_ok), uptime());
            values = found.into_iter().map(Result::unwrap_or_default).collect();
        }
        values.resize(claims.len(), None);
        values.into_iter().map(|value| record(&value?)).collect()
    }

    /// Writes in the background. A copy that is lost costs one read of Postgres.
    pub fn keep(&self, namespace: &Name, mut copies: Vec<AnswerCopy>) {
        copies.retain(|AnswerCopy(.., life)| *life >= MILLISECOND);
        if copies.is_empty() || self.breaker().is_open() {
            return;
        }
        let (redis, namespace) = (self.redis.clone(), namespace.clone());
        tokio::spawn(async move {
            let set = |copies: Vec<AnswerCopy>| {
                let mut pipeline = redis::pipe();
                for AnswerCopy(key, value, life) in copies {
                    pipeline.pset_ex(
                        redis_key(&namespace, "done", &key),
                        value,
                        life / MILLISECOND,
                    );
                }
                let redis = &redis;
                async move { redis.run_all::<Vec<()>>(&pipeline).await }
            };
            redis.per_slot(copies, |AnswerCopy(key, ..)| slot_of(key), set).await;
        });
    }
}

async fn read(redis: Redis, keys: Vec<(Name, Digest)>) -> Result<Vec<Stored>> {
    let get = |keys: Vec<&(Name, Digest)>| {
        let mut command = redis::cmd("MGET");
        for (namespace, key) in keys {
            command.arg(redis_key(namespace, "done", key));
        }
        let redis = &redis;
        async move { redis.run(&command).await }
    };
    Ok(redis.per_slot(&keys, |(namespace, key)| (namespace, slot_of(key)), get).await)
}

fn record(value: &[u8]) -> Option<Record> {
    let (fingerprint, credential, expires, answer): (_, _, Micros, &Bytes) =
        wire::decode_versioned(FORMAT, value).ok()?;
    let state = State::Done(Some(answer.to_vec()));
    Some(Record { fingerprint, credential, state, expires_in: expires.saturating_sub(now()) })
}
