//! Lets an operator inspect, override and reset one counter.

use std::{collections::BTreeMap, time::Duration};

use weir_core::{
    limits::{Charge, Quota, Shard, Verdict, counter_key},
    tags::{describe, mask},
};

use super::{KeyTraffic, KnownLimit, Override, Overrides, activity, script};
use crate::{DurableStore, Error, Name, Redis, Result};

pub struct Operator {
    redis: Redis,
    namespace: Name,
    overrides: Overrides,
}

/// One limit's counter for one device, product or tenant.
pub struct Counter {
    charge: Charge,
    /// For display, with secret values masked.
    subject: BTreeMap<String, String>,
}

impl Counter {
    /// The quota in the filter JSON.
    pub fn configured(&self) -> Quota {
        self.charge.quota
    }
}

impl Operator {
    pub fn new(redis: Redis, namespace: Name) -> Self {
        Self { overrides: Overrides::new(redis.clone(), namespace.clone()), redis, namespace }
    }

    /// With a store, an override is in Postgres by the time that it is set or reset.
    #[must_use]
    pub fn with_store(mut self, store: Option<DurableStore>) -> Self {
        self.overrides.list.store = store;
        self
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
        let mut live = self.overrides.all().await?;
        live.sort_by_key(|found| found.expires);
        Ok(live)
    }

    /// What the counter has used stays used.
    pub async fn set(&self, counter: &Counter, quota: Quota, ttl: Duration) -> Result<()> {
        let key = self.key_of(counter);
        let expires = self.overrides.expiry(&key, ttl).await?;
        let (limit, subject) = (counter.charge.limit.clone(), counter.subject.clone());
        let listed = Override { limit, subject, quota, expires, key };
        self.overrides.put(&listed.key, Some(&listed)).await
    }

    /// Removes the counter's override and gives it its whole quota back.
    pub async fn reset(&self, counter: &Counter) -> Result<()> {
        let key = self.key_of(counter);
        self.overrides.put(&key, None).await?;
        self.redis.run(redis::cmd("DEL").arg(key)).await
    }

    fn key_of(&self, counter: &Counter) -> String {
        script::counter_key(&self.namespace, &counter.charge)
    }
}
