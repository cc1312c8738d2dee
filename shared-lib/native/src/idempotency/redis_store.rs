//! Claims that are kept in Redis alone.

use std::time::{Duration, UNIX_EPOCH};

use redis::{FromRedisValue, Value};
use weir_core::{
    MILLISECOND,
    digest::Digest,
    idempotency::{Claim, Decision, Outcome, Record, Settle, State, Store},
};

use super::entry::{Entry, decide};
use crate::{Error, Name, Redis, Result, stores::redis::script};

script!(CLAIM, "claim.lua");

/// Keys are spread over this many Cluster slots: enough to balance, and few enough to batch.
const SLOTS: u8 = 64;

pub fn slot_of(key: &Digest) -> u8 {
    key.0[0] % SLOTS
}

pub fn redis_key(namespace: &Name, kind: &str, key: &Digest) -> String {
    format!("weir:{{{namespace}.keys.{}}}:{kind}:{key}", slot_of(key))
}

pub struct RedisStore(pub Redis);

/// The script's verb, the claim, and an answer.
type Call<'a> = (&'static str, &'a Claim, &'a [u8]);

impl RedisStore {
    pub async fn claim(&self, namespace: &Name, claims: &[Claim]) -> Vec<Result<Decision>> {
        let verb = |claim: &Claim| if claim.recover { "recover" } else { "claim" };
        let calls = claims.iter().map(|claim| (verb(claim), claim, &[][..])).collect();
        let decision = |(reply, claim): (Result<Value>, &Claim)| match reply? {
            Value::Int(1) => Ok(Decision::Won { recovery: false }),
            reply => Ok(decide(entry(claim.key, reply)?.as_ref(), claim)),
        };
        self.run(namespace, calls).await.into_iter().zip(claims).map(decision).collect()
    }

    pub async fn settle(&self, namespace: &Name, all: &[Settle]) -> Vec<Result<()>> {
        let calls = all.iter().map(|Settle { claim, outcome }| match outcome {
            Outcome::Complete(answer) => ("complete", claim, answer.as_deref().unwrap_or_default()),
            Outcome::Release => ("release", claim, &[][..]),
            Outcome::Unknown => ("unknown", claim, &[][..]),
        });
        self.run(namespace, calls.collect())
            .await
            .into_iter()
            .map(|reply| reply.map(drop))
            .collect()
    }

    pub async fn find(&self, namespace: &Name, key: Digest) -> Result<Option<Entry>> {
        let keys = [redis_key(namespace, "claim", &key)];
        let (reply,): (Value,) = self.0.eval(&CLAIM, &keys, ("read", &[""; 7])).await?;
        entry(key, reply)
    }

    pub async fn forget(&self, namespace: &Name, claim: &Claim) -> Result<()> {
        self.run(namespace, vec![("forget", claim, &[])])
            .await
            .into_iter()
            .try_for_each(|r| r.map(drop))
    }

    async fn run(&self, namespace: &Name, calls: Vec<Call<'_>>) -> Vec<Result<Value>> {
        let run = |calls: Vec<Call<'_>>| {
            let keys: Vec<_> =
                calls.iter().map(|call| redis_key(namespace, "claim", &call.1.key)).collect();
            let arguments = calls.iter().map(|&(verb, claim, answer)| {
                let credential = claim.credential.as_ref().map_or(&[][..], |digest| &digest.0);
                let [deadline, ttl] =
                    [claim.deadline, claim.ttl].map(|us| us.div_ceil(MILLISECOND));
                let (owner, fingerprint) = (&claim.owner[..], &claim.fingerprint.0[..]);
                (verb, owner, fingerprint, credential, deadline, ttl, &claim.note, answer)
            });
            let arguments = redis::ToRedisArgs::to_redis_args(&arguments.collect::<Vec<_>>());
            async move { self.0.eval(&CLAIM, &keys, arguments).await }
        };
        self.0.per_slot(calls, |call| slot_of(&call.1.key), run).await
    }
}

fn entry(key: Digest, reply: Value) -> Result<Option<Entry>> {
    type Fields = (String, Vec<u8>, Vec<u8>, Vec<u8>, u64, bool, String, Vec<u8>, u64);
    let parse = |reply: Value| {
        let (state, owner, fingerprint, credential, claimed, recovery, note, answer, expires_in) =
            Fields::from_redis_value(reply).ok()?;
        let state = match state.as_str() {
            "running" => State::Running,
            "done" => State::Done((!answer.is_empty()).then_some(answer)),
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
            recovery,
            stored_note: note,
            owner,
        })
    };
    match reply {
        Value::Nil => Ok(None),
        reply => parse(reply).map(Some).ok_or(Error::Redis("a claim is garbled".to_owned())),
    }
}
