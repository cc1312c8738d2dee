//! Lets an operator inspect, override and reset one counter.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use weir_core::{
    Micros,
    limits::{Charge, Quota, Shard, Verdict, counter_key},
    tags::{describe, mask},
};

use super::{KeyTraffic, KnownLimit, activity, script};
use crate::{
    Error, Name, Redis, Result,
    stores::{
        now,
        redis::{script, to_json},
    },
};

script!(OVERRIDE, "override.lua");

pub struct Operator {
    redis: Redis,
    namespace: Name,
}

/// One limit's counter for one device, product or tenant.
pub struct Counter {
    charge: Charge,
    /// For display, with secret values masked.
    subject: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Override {
    pub limit: String,
    pub subject: BTreeMap<String, String>,
    pub quota: Quota,
    pub expires: Micros,
    key: String,
}

impl Counter {
    /// The quota in the filter JSON.
    pub fn configured(&self) -> Quota {
        self.charge.quota
    }
}

impl Operator {
    pub fn new(redis: Redis, namespace: Name) -> Self {
        Self { redis, namespace }
    }

    /// Rules live in the filter JSON, so these are the ones that traffic has shown.
    pub async fn limits(&self) -> Result<Vec<KnownLimit>> {
        activity::known_limits(&self.redis, &self.namespace).await
    }

    pub async fn busiest(&self) -> Result<Vec<KeyTraffic>> {
        activity::busiest(&self.redis, &self.namespace).await
    }

    /// `subject` gives each `per` tag's value. JWT tags take `issuer`, or else the last one seen.
    pub async fn counter(
        &self,
        limit: &str,
        subject: BTreeMap<String, String>,
        issuer: Option<&str>,
    ) -> Result<Counter> {
        let mut variants = self.limits().await?;
        variants.retain(|known| known.name == limit);
        let first = variants.first().ok_or_else(|| {
            Error::invalid(format!("no request has been charged to a limit named {limit:?} lately"))
        })?;
        let known = variants.iter().find(|known| subject.keys().eq(known.per.keys()));
        let known =
            known.or(subject.contains_key("address").then_some(first)).ok_or_else(|| {
                let wanted = describe(first.per.keys().map(|tag| format!("{tag}=VALUE")));
                let wanted = if wanted.is_empty() { "no tags" } else { &wanted };
                Error::invalid(format!("expected {wanted} for the limit {limit:?}"))
            })?;
        let identities = subject.iter().map(|(tag, value)| {
            let seen = known.per.get(tag).and_then(Option::as_deref);
            let issuer = seen.map(|seen| issuer.unwrap_or(seen)).unwrap_or_default();
            (tag.as_str(), [issuer.as_bytes(), value.as_bytes()])
        });
        let shard = known
            .shard_by
            .as_ref()
            .and_then(|(by, count)| Some(Shard::of(by, subject.get(by)?.as_bytes(), *count)));
        let charge = Charge {
            key: counter_key(limit, identities).short(),
            shard,
            limit: known.name.clone(),
            quota: known.quota,
            cost: 0,
            enforced: true,
            subject: Vec::new(),
            refused_locally: 0,
        };
        let shown = |(tag, value): (String, String)| {
            let value = if known.secret.contains(&tag) { mask(value.as_bytes()) } else { value };
            (tag, value)
        };
        Ok(Counter { charge, subject: subject.into_iter().map(shown).collect() })
    }

    /// Looks without charging.
    pub async fn inspect(&self, counter: &Counter) -> Result<(Verdict, Option<Override>)> {
        let peek = vec![vec![&counter.charge]];
        let verdicts = script::charge(&self.redis, &self.namespace, peek, None).await?;
        let verdict = verdicts.concat().pop().ok_or(Error::Redis("no verdict".to_owned()))?;
        let key = self.key_of(counter);
        Ok((verdict, self.overrides().await?.into_iter().find(|found| found.key == key)))
    }

    pub async fn overrides(&self) -> Result<Vec<Override>> {
        let all: Vec<Override> = self.redis.json_values(&self.list_key()).await?;
        let (mut live, expired): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|o| o.expires > now());
        for gone in expired {
            self.redis.run::<()>(redis::cmd("HDEL").arg(self.list_key()).arg(gone.key)).await?;
        }
        live.sort_by_key(|found| found.expires);
        Ok(live)
    }

    /// What the counter has used stays used.
    pub async fn set(&self, counter: &Counter, quota: Quota, ttl: Duration) -> Result<()> {
        let (key, ttl) = (self.key_of(counter), ttl.as_micros() as Micros);
        let mut packed = Vec::new();
        script::pack_quota(&quota, &mut packed);
        self.redis
            .eval::<()>(&OVERRIDE, &[self.overrides_key_of(counter)], (&key, packed, ttl))
            .await?;

        let (limit, subject) = (counter.charge.limit.clone(), counter.subject.clone());
        let listed = Override { limit, subject, quota, expires: now() + ttl, key };
        let list = self.list_key();
        self.redis.run(redis::cmd("HSET").arg(list).arg(&listed.key).arg(to_json(&listed))).await
    }

    /// Removes the counter's override and gives it its whole quota back.
    pub async fn reset(&self, counter: &Counter) -> Result<()> {
        let key = self.key_of(counter);
        self.redis
            .run_all::<()>(redis::pipe().hdel(self.overrides_key_of(counter), &key).del(&key))
            .await?;
        self.redis.run(redis::cmd("HDEL").arg(self.list_key()).arg(key)).await
    }

    fn key_of(&self, counter: &Counter) -> String {
        script::counter_key(&self.namespace, &counter.charge)
    }

    fn overrides_key_of(&self, counter: &Counter) -> String {
        script::overrides_key(&self.redis, &self.namespace, script::shard(&counter.charge))
    }

    /// Overrides are stored packed, with their shards. This hash lists them all as JSON.
    fn list_key(&self) -> String {
        format!("weir:{{{}}}:override-list", self.namespace)
    }
}
