//! Copies of the ledger's finished answers in Redis, so that replays spare Postgres and outlast a
//! Postgres outage. Redis holds nothing else about these keys, so losing it changes no decision.

use std::{
    collections::{HashMap, HashSet},
    sync::{Mutex, PoisonError},
    time::Duration,
};

use serde_bytes::Bytes;
use tokio::time::timeout;
use weir_core::{
    MILLISECOND, Micros, SECOND,
    breaker::Breaker,
    digest::Digest,
    idempotency::{Claim, Record, State},
    wire,
};

use super::redis_store::{redis_key, slot_of};
use crate::{
    ErrorKind, Name, Redis, Result,
    batcher::Batcher,
    budgets::{Budget, Room, Stored, Transfers, budgeted_script, count_not_kept, fetch},
    stores::{now, uptime},
};

budgeted_script!(COPIES, "copies.lua");

const FORMAT: u8 = 1;
/// Most retries come soon, and Redis's memory is shared with the limits.
const LONGEST_KEPT: Micros = 600 * SECOND;
/// Postgres can answer instead, so a slow Redis is not waited for.
const READ_TIMEOUT: Duration = Duration::from_millis(50);
const FETCH_TIMEOUT: Duration = Duration::from_millis(250);
/// Longer than a copy can be on its way to Redis.
const KEEP_OUT_SECONDS: u64 = 60;
/// For copies on their way to Redis.
const UNWRITTEN_BYTES: usize = 64 << 20;

pub struct Replays {
    transfers: Transfers,
    reads: Batcher<(Name, Digest), Result<Option<Stored>>>,
    breaker: Mutex<Breaker>,
    unwritten: Budget,
}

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
    pub fn new(transfers: Transfers) -> Self {
        let reader = transfers.redis.clone();
        let reads = Batcher::new(|_| 0, move |keys| read(reader.clone(), keys));
        let unwritten = Budget::new(UNWRITTEN_BYTES);
        Self { transfers, reads, breaker: Mutex::default(), unwritten }
    }

    fn breaker(&self) -> std::sync::MutexGuard<'_, Breaker> {
        self.breaker.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Each claim's copy, if it has one. The only error is [`ErrorKind::NoRoom`].
    pub async fn find(
        &self,
        namespace: &Name,
        claims: &[Claim],
        room: &Room,
    ) -> Vec<Result<Option<Record>>> {
        let found = self.look_up(namespace, claims).await;
        let wanted = claims.iter().filter_map(|it| Some((it.key, found.get(&it.key)?.clone())));
        let get = |key, size| async move {
            let command = redis::Cmd::get(redis_key(namespace, "done", &key));
            timeout(FETCH_TIMEOUT, self.transfers.read(size, command)).await.unwrap_or(Ok(None))
        };
        let wanted = wanted.collect();
        let mut values = fetch(room, wanted, get).await.into_iter();
        let copy = |claim: &Claim| match found.get(&claim.key).and_then(|_| values.next()) {
            Some(Ok(Some(value))) => Ok(record(&value)),
            Some(Err(error)) if error.kind() == ErrorKind::NoRoom => Err(error),
            _ => Ok(None),
        };
        claims.iter().map(copy).collect()
    }

    async fn look_up(&self, namespace: &Name, claims: &[Claim]) -> HashMap<Digest, Stored> {
        if claims.is_empty() || !self.breaker().admit(uptime()) {
            return HashMap::new();
        }
        let keys: HashSet<Digest> = claims.iter().map(|claim| claim.key).collect();
        let reads = keys.iter().map(|key| (namespace.clone(), *key)).collect();
        let found = timeout(READ_TIMEOUT, self.reads.run(reads)).await;
        let found = found.ok().and_then(Result::ok).unwrap_or_default();
        self.breaker().record(found.iter().any(Result::is_ok), uptime());
        keys.into_iter().zip(found).filter_map(|(key, found)| Some((key, found.ok()??))).collect()
    }

    pub async fn forget(&self, namespace: &Name, key: Digest) -> Result<()> {
        self.transfers
            .redis
            .run(&redis::Cmd::set_ex(redis_key(namespace, "done", &key), "", KEEP_OUT_SECONDS))
            .await
    }

    /// Writes in the background. A copy that is lost costs one read of Postgres.
    pub fn keep(&self, namespace: &Name, mut copies: Vec<AnswerCopy>) {
        copies.retain(|AnswerCopy(.., life)| *life >= MILLISECOND);
        if copies.is_empty() || self.breaker().is_open() {
            return;
        }
        let (room, count) = (self.unwritten.room(), copies.len());
        copies.sort_by_key(|AnswerCopy(_, value, _)| value.len());
        copies.retain(|AnswerCopy(_, value, _)| room.take(value.len()));
        let (transfers, namespace) = (self.transfers.clone(), namespace.clone());
        tokio::spawn(async move {
            let set = |redis, copies| write(redis, &namespace, copies);
            let slot_and_size = |copy: &AnswerCopy| (slot_of(&copy.0), copy.1.len());
            let kept = transfers.write(copies, slot_and_size, set).await;
            count_not_kept("copy", count - kept.iter().filter(|kept| **kept == Ok(true)).count());
            drop(room);
        });
    }
}

async fn write(redis: Redis, namespace: &Name, copies: Vec<AnswerCopy>) -> Result<Vec<bool>> {
    let (keys, arguments): (Vec<_>, Vec<_>) = copies
        .into_iter()
        .map(|AnswerCopy(key, value, life)| {
            (redis_key(namespace, "done", &key), (value, life / MILLISECOND))
        })
        .unzip();
    redis.eval(&COPIES, &keys, arguments).await
}

async fn read(redis: Redis, keys: Vec<(Name, Digest)>) -> Result<Vec<Result<Option<Stored>>>> {
    let get = |keys: Vec<&(Name, Digest)>| {
        let keys: Vec<_> =
            keys.into_iter().map(|(namespace, key)| redis_key(namespace, "done", key)).collect();
        let redis = &redis;
        async move { redis.eval(&COPIES, &keys, None::<u8>).await }
    };
    Ok(redis.per_slot(&keys, |(namespace, key)| (namespace, slot_of(key)), get).await)
}

fn record(value: &[u8]) -> Option<Record> {
    let (fingerprint, credential, expires, answer): (_, _, Micros, &Bytes) =
        wire::decode_versioned(FORMAT, value).ok()?;
    let state = State::Done(Some(answer.to_vec()));
    Some(Record { fingerprint, credential, state, expires_in: expires.saturating_sub(now()) })
}
