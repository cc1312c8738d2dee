//! Claims that are kept in Redis alone.

use std::time::{Duration, Instant, UNIX_EPOCH};

use redis::{FromRedisValue, Value};
use weir_core::{
    MILLISECOND,
    digest::Digest,
    idempotency::{Claim, Decision, Outcome, Owner, Record, Settle, State, Store},
};

use super::entry::{Entry, decide, with_answers};
use crate::{
    Error, Name, Redis, Result,
    budgets::{Room, Stored, Transfers, budgeted_script, count_not_kept},
    stores::slots::{Access, Slots},
};

budgeted_script!(CLAIM, "claim.lua");

/// A little less than the filter waits.
const SETTLE_TIMEOUT: Duration = Duration::from_millis(4500);
const WON: Value = Value::Int(1);
const NO_ROOM: Value = Value::Int(0);

/// Keys are spread over this many Cluster slots: enough to balance, and few enough to batch.
const SLOTS: u8 = 64;

pub fn slot_of(key: &Digest) -> u8 {
    key.0[0] % SLOTS
}

pub fn redis_key(namespace: &Name, kind: &str, key: &Digest) -> String {
    format!("{}{kind}:{key}", prefix(namespace, slot_of(key)))
}

fn prefix(namespace: &Name, slot: u8) -> String {
    format!("weir:{{{namespace}.keys.{slot}}}:")
}

pub struct RedisStore {
    transfers: Transfers,
    slots: Slots,
}

struct Call<'a> {
    verb: &'static str,
    claim: &'a Claim,
    answer: &'a [u8],
    weight: u64,
}

impl RedisStore {
    pub fn new(transfers: Transfers) -> Self {
        Self { slots: Slots::new(transfers.redis.clone()), transfers }
    }

    /// `weights` has that of each claim's caller.
    pub async fn claim(
        &self,
        namespace: &Name,
        claims: &[Claim],
        weights: &[u64],
        max_wait: Duration,
        room: &Room,
    ) -> Vec<Result<Decision>> {
        let calls = claims.iter().zip(weights).map(|(claim, &weight)| {
            let verb = if claim.recover { "recover" } else { "claim" };
            Call { verb, claim, answer: &[], weight }
        });
        let replies = self.run(namespace, calls.collect(), max_wait).await;
        let decided = replies.into_iter().zip(claims).map(|(reply, claim)| match reply? {
            reply if reply == WON => Ok(decide(Some(&Entry::won_by(claim)), claim)),
            reply if reply == NO_ROOM => Err(Error::no_room()),
            reply => Ok(decide(entry(claim.key, reply)?.as_ref(), claim)),
        });
        let get = |(key, owner), size| self.answer(namespace, key, owner, size);
        with_answers(room, claims, decided.collect(), get).await
    }

    async fn answer(
        &self,
        namespace: &Name,
        key: Digest,
        owner: Owner,
        size: usize,
    ) -> Result<Option<Vec<u8>>> {
        let mut command = redis::cmd("HMGET");
        command.arg(redis_key(namespace, "claim", &key)).arg("owner").arg("answer");
        let (held_by, answer): (Option<Vec<u8>>, Option<Vec<u8>>) =
            self.transfers.read(size, command).await?;
        Ok(answer.filter(|_| held_by.is_some_and(|held_by| held_by == owner)))
    }

    /// For each settlement, whether it completed its claim.
    pub async fn settle(
        &self,
        namespace: &Name,
        all: &[Settle],
        weights: &[u64],
    ) -> Vec<Result<bool>> {
        let calls = all.iter().zip(weights).map(|(Settle { claim, outcome }, &weight)| {
            let (verb, answer) = match outcome {
                Outcome::Complete(answer) => ("complete", answer.as_deref()),
                Outcome::Release => ("release", None),
                Outcome::Unknown => ("unknown", None),
            };
            Call { verb, claim, answer: answer.unwrap_or_default(), weight }
        });
        let replies = self.run(namespace, calls.collect(), SETTLE_TIMEOUT).await;
        count_not_kept("answer", replies.iter().flatten().filter(|it| **it == NO_ROOM).count());
        replies.into_iter().map(|reply| Ok(reply? != Value::Nil)).collect()
    }

    pub async fn find(&self, namespace: &Name, key: Digest) -> Result<Option<Entry>> {
        let keys = [redis_key(namespace, "claim", &key)];
        let (reply,): (Value,) =
            self.transfers.redis.eval(&CLAIM, &keys, ("read", &[""; 8])).await?;
        entry(key, reply)
    }

    /// As the ledger's.
    pub async fn forget(&self, namespace: &Name, found: &Entry) -> Result<bool> {
        let verb = if found.is_done() { "forget_done" } else { "forget" };
        Ok(self.run_one(namespace, verb, &found.as_claim()).await? == WON)
    }

    /// Says whether the claim is a recovery, or `None` if its owner no longer holds it.
    pub async fn extend(&self, namespace: &Name, claim: &Claim) -> Result<Option<bool>> {
        let reply = self.run_one(namespace, "extend", claim).await?;
        Ok(entry(claim.key, reply)?.map(|own| own.recovery))
    }

    async fn run_one(&self, namespace: &Name, verb: &'static str, claim: &Claim) -> Result<Value> {
        let call = Call { verb, claim, answer: &[], weight: 0 };
        self.run(namespace, vec![call], SETTLE_TIMEOUT).await.pop().unwrap_or(Ok(Value::Nil))
    }

    /// A Cluster node that hangs fails only its own calls, and after the first of them at once.
    async fn run(
        &self,
        namespace: &Name,
        calls: Vec<Call<'_>>,
        timeout: Duration,
    ) -> Vec<Result<Value>> {
        let deadline = Instant::now() + timeout;
        let run = |redis: Redis, calls: Vec<Call<'_>>| {
            let keys: Vec<_> =
                calls.iter().map(|call| redis_key(namespace, "claim", &call.claim.key)).collect();
            let arguments = calls.iter().map(|&Call { verb, claim, answer, weight }| {
                let credential = claim.credential.as_ref().map_or(&[][..], |digest| &digest.0);
                let [deadline, ttl] =
                    [claim.deadline, claim.ttl].map(|us| us.div_ceil(MILLISECOND));
                let (owner, fingerprint) = (&claim.owner[..], &claim.fingerprint.0[..]);
                (verb, owner, fingerprint, credential, deadline, ttl, &claim.note, answer, weight)
            });
            let arguments = redis::ToRedisArgs::to_redis_args(&arguments.collect::<Vec<_>>());
            let first = calls.first().filter(|_| redis.is_cluster());
            let slot =
                self.slots.get(prefix(namespace, first.map_or(0, |call| slot_of(&call.claim.key))));
            slot.call(Some(deadline), async move {
                Ok((redis.eval(&CLAIM, &keys, arguments).await?, Access::Write))
            })
        };
        self.transfers.write(calls, |call| (slot_of(&call.claim.key), call.answer.len()), run).await
    }
}

fn entry(key: Digest, reply: Value) -> Result<Option<Entry>> {
    type Fields = (String, Vec<u8>, Vec<u8>, Vec<u8>, u64, bool, String, Stored, u64, u64);
    let parse = |reply: Value| {
        let (
            state,
            owner,
            fingerprint,
            credential,
            claimed,
            recovery,
            note,
            answer,
            expires_in,
            deadline_in,
        ) = Fields::from_redis_value(reply).ok()?;
        let (answer, unfetched) = match answer {
            Stored::Inline(answer) => (Some(answer), None),
            Stored::Size(0) => (None, None),
            Stored::Size(size) => (Some(Vec::new()), Some(size)),
        };
        let state = match state.as_str() {
            "running" => State::Running,
            "done" => State::Done(answer),
            _ => State::Unknown,
        };
        let record = Record {
            fingerprint: Digest(fingerprint.try_into().ok()?),
            credential: credential.try_into().ok().map(Digest),
            state,
            expires_in: expires_in * MILLISECOND,
        };
        let (owner, claimed) =
            (owner.try_into().ok()?, UNIX_EPOCH + Duration::from_millis(claimed));
        Some(Entry {
            key,
            store: Store::Redis,
            record,
            claimed,
            deadline_in: deadline_in * MILLISECOND,
            recovery,
            stored_note: note,
            owner,
            unfetched,
        })
    };
    match reply {
        Value::Nil => Ok(None),
        reply => parse(reply).map(Some).ok_or_else(|| Error::redis("a claim is garbled").lasting()),
    }
}
