//! Lets an operator inspect, override and reset counters.

use std::{collections::BTreeMap, time::Duration};

use weir_core::{
    Micros,
    http::names,
    limits::{Action, Algorithm, Charge, Charges, Quota, Shard, Verdict, counter_key},
    tags::{Label, describe, is_masked, mask, shown},
    time::micros,
};

use super::{
    Allowance, KeyTraffic, KnownLimit, Override, Overrides, activity,
    batch::Batch,
    in_force::{self, Index},
    overrides::digest,
    script,
    usage::{self, Usage},
};
use crate::{DurableStore, Error, Name, Redis, Result, stores::slots::Slots};

pub struct Operator {
    redis: Redis,
    slots: Slots,
    namespace: Name,
    overrides: Overrides,
    usage: Option<Usage>,
}

/// The keys of one limit that have some tags: one device, a tenant's devices, or all.
pub struct Target {
    limit: Name,
    /// With secret values masked.
    subject: BTreeMap<String, String>,
    issuer: Option<String>,
    /// The quota in the filter JSON, if traffic has shown it.
    pub configured: Option<Quota>,
    /// If the target is one key.
    counter: Option<Charge>,
}

pub struct Standing {
    /// If the target is one key.
    pub verdict: Option<Verdict>,
    pub overridden: Option<Override>,
}

impl Target {
    fn names(&self, listed: &Override) -> bool {
        listed.limit == *self.limit
            && listed.subject.keys().eq(self.subject.keys())
            && listed.digests().eq(self.subject.values().map(|value| digest(value)))
            && (listed.issuer.is_none() || self.issuer.is_none() || listed.issuer == self.issuer)
    }
}

impl Operator {
    pub fn new(redis: Redis, namespace: Name) -> Self {
        let (overrides, slots) =
            (Overrides::new(redis.clone(), &namespace), Slots::new(redis.clone()));
        Self { redis, slots, namespace, overrides, usage: None }
    }

    /// With a store, an override is in Postgres by the time that it is set or reset.
    #[must_use]
    pub fn with_store(mut self, store: Option<DurableStore>) -> Self {
        (self.usage, self.overrides.list.store) = (store.clone().map(Usage::new), store);
        self
    }

    /// Rules live in the filter JSON, so these are the ones that traffic has shown.
    pub async fn limits(&self) -> Result<Vec<KnownLimit>> {
        activity::known_limits(&self.redis, &self.namespace).await
    }

    pub async fn busiest(&self) -> Result<Vec<KeyTraffic>> {
        activity::busiest(&self.redis, &self.namespace).await
    }

    /// `subject` gives values of `per` tags, or their masks; `*` is any. JWT tags take `issuer`, or
    /// else the last one seen.
    pub async fn target(
        &self,
        limit: &str,
        mut subject: BTreeMap<String, String>,
        issuer: Option<&str>,
    ) -> Result<Target> {
        let limit: Name = limit.parse().map_err(Error::invalid)?;
        subject.keys().try_for_each(|tag| tag.parse::<Name>().map(drop)).map_err(Error::invalid)?;
        let known = self.known(&limit, &subject).await?;
        let is_whole =
            known.as_ref().is_some_and(|it| it.per.keys().all(|tag| subject.contains_key(tag)))
                || subject.contains_key("address")
                    && known.as_ref().is_some_and(|it| !it.per.contains_key("address"));
        let has_wildcard = subject.extract_if(.., |_, value| value == "*").count() > 0;
        let is_folded = |tag| known.as_ref().is_some_and(|known| known.folded.contains(tag));
        for (_, value) in subject.iter_mut().filter(|(tag, _)| is_folded(*tag)) {
            *value = value.trim().to_lowercase();
        }

        let label = |(tag, value): (&String, &String)| {
            let seen = known.as_ref().and_then(|known| known.per.get(tag)?.as_deref());
            let is_secret = known
                .as_ref()
                .map_or(names::is_credential(&tag.to_lowercase()), |it| it.secret.contains(tag));
            let value = if is_secret && !is_masked(value) {
                mask(value.as_bytes())
            } else {
                shown(value.as_bytes())
            };
            Label {
                tag: tag.clone(),
                value,
                issuer: seen.map(|seen| issuer.unwrap_or(seen).to_owned()),
            }
        };
        let labels: Vec<Label> = subject.iter().map(label).collect();
        let counter = match &known {
            Some(known) if is_whole && !has_wildcard => {
                self.counter(&limit, known, &subject, &labels).await?
            }
            _ => None,
        };
        Ok(Target {
            issuer: issuer
                .map(String::from)
                .or_else(|| labels.iter().find_map(|it| it.issuer.clone())),
            subject: labels.into_iter().map(|label| (label.tag, label.value)).collect(),
            configured: known.map(|known| known.quota),
            limit,
            counter,
        })
    }

    /// A limit that falls back to the address is known under two sets of tags.
    async fn known(
        &self,
        limit: &str,
        subject: &BTreeMap<String, String>,
    ) -> Result<Option<KnownLimit>> {
        let mut variants = self.limits().await?;
        variants.retain(|known| known.name == limit);
        let Some(first) = variants.first() else { return Ok(None) };
        let has_all = |known: &&KnownLimit| subject.keys().all(|tag| known.per.contains_key(tag));
        // Traffic that has lacked its tags says nothing of their names.
        let may_fit = subject.contains_key("address") || first.per.contains_key("address");
        match variants.iter().find(has_all) {
            Some(known) => Ok(Some(known.clone())),
            None if may_fit => Ok(subject.contains_key("address").then(|| first.clone())),
            None => {
                let wanted = describe(first.per.keys().map(|tag| format!("{tag}=VALUE")));
                let wanted = if wanted.is_empty() { "no tags" } else { &wanted };
                Err(Error::invalid(format!("expected {wanted} for the limit {limit:?}")))
            }
        }
    }

    /// A mask does not give a counter's key, so such a one is looked for among the busiest.
    async fn counter(
        &self,
        limit: &Name,
        known: &KnownLimit,
        values: &BTreeMap<String, String>,
        labels: &[Label],
    ) -> Result<Option<Charge>> {
        let place = if values.values().any(|value| is_masked(value)) {
            let mut busiest = self.busiest().await?.into_iter();
            busiest
                .find(|busy| busy.limit == **limit && busy.subject == labels)
                .and_then(|busy| busy.counter)
        } else {
            let identities = labels.iter().zip(values.values()).map(|(label, value)| {
                (
                    label.tag.as_str(),
                    [label.issuer.as_deref().unwrap_or_default(), value].map(str::as_bytes),
                )
            });
            let shard =
                |(by, count): &(String, _)| Some(Shard::of(by, values.get(by)?.as_bytes(), *count));
            Some((
                known.quota.key(counter_key(limit, identities)),
                known.shard_by.as_ref().and_then(shard),
            ))
        };
        let plain = |key| Charge::plain(limit.clone(), key, known.quota, 0);
        Ok(place.map(|(key, shard)| Charge { shard, subject: labels.into(), ..plain(key) }))
    }

    /// Looks without charging.
    pub async fn inspect(&self, target: &Target) -> Result<Standing> {
        let index = self.index().await?.0;
        let Some(mut charge) = target.counter.clone() else {
            let overridden = index.live().find(|listed| target.names(listed)).cloned();
            return Ok(Standing { verdict: None, overridden });
        };
        let overridden = index.find(&self.namespace, &charge).cloned();
        index.apply(&self.namespace, &mut charge);
        Ok(Standing { verdict: self.ask(Action::Look, charge).await?, overridden })
    }

    pub async fn overrides(&self) -> Result<Vec<Override>> {
        let mut live = Vec::from_iter(self.index().await?.0.live().cloned());
        live.sort_by(|a, b| (a.expires, &a.key).cmp(&(b.expires, &b.key)));
        Ok(live)
    }

    /// What the keys have used stays used. With no `ttl` it is permanent. It is in force by the time
    /// that this returns.
    pub async fn set(
        &self,
        target: &Target,
        allowance: Allowance,
        ttl: Option<Duration>,
    ) -> Result<()> {
        let any = || {
            Quota::window(1, allowance.period.unwrap_or(1)).and_then(|it| allowance.applied_to(it))
        };
        let quota = match target.configured {
            Some(own) => allowance.applied_to(own).map_err(Error::invalid)?.into(),
            None if allowance.rate.is_some() => any().map(|_| allowance).map_err(Error::invalid)?,
            None => allowance,
        };
        let (index, time) = self.index().await?;
        let digests = target.subject.iter().map(|(tag, value)| format!("{tag}={}", digest(value)));
        let issuer = target.issuer.iter().map(|issuer| digest(issuer));
        let listed = Override {
            key: describe([target.limit.to_string()].into_iter().chain(digests).chain(issuer)),
            limit: target.limit.to_string(),
            subject: target.subject.clone(),
            issuer: target.issuer.clone(),
            quota,
            expires: ttl.map_or(Override::NEVER, |ttl| time + micros(ttl)),
        };
        self.overrides.put(&listed.key, Some(&listed)).await?;
        self.remove(&index, target, &listed.key).await
    }

    /// Removes the target's override, and leaves what its keys have used.
    pub async fn unset(&self, target: &Target) -> Result<()> {
        self.remove(&self.index().await?.0, target, "").await
    }

    /// Removes the target's override and, if it is one key, gives it its whole quota back.
    pub async fn reset(&self, target: &Target) -> Result<()> {
        let index = self.index().await?.0;
        self.remove(&index, target, "").await?;
        if target.configured.is_none() && !index.live().any(|listed| target.names(listed)) {
            return Err(Error::invalid(
                "no count was reset, because Redis has seen no request for this limit lately; try again after one",
            ));
        }
        let Some(charge) = &target.counter else { return Ok(()) };
        self.ask(Action::Reset, charge.clone()).await?;
        if let (Some(usage), Algorithm::Calendar(..)) = (&self.usage, charge.quota.algorithm()) {
            // A replica may still have the old count to save.
            tokio::time::sleep(usage::SAVE_EVERY * 3 / 2).await;
            usage.clear(&self.namespace, charge).await?;
            // That save may have put it back into Redis.
            self.ask(Action::Reset, charge.clone()).await?;
        }
        Ok(())
    }

    /// Removes the target's entries but `kept`, and waits until every replica has read the list.
    async fn remove(&self, index: &Index, target: &Target, kept: &str) -> Result<()> {
        let counter = target.counter.as_ref().map(|it| script::counter_key(&self.namespace, it));
        for listed in index.live().filter(|listed| listed.key != kept) {
            if target.names(listed) && !listed.is_by_counter()
                || counter.as_ref() == Some(&listed.key)
            {
                self.overrides.put(&listed.key, None).await?;
            }
        }
        if let Some(charge) = &target.counter {
            let packed = script::overrides_key(&self.redis, &self.namespace, script::shard(charge));
            self.redis.run::<()>(redis::cmd("HDEL").arg(packed).arg(counter)).await?;
        }
        tokio::time::sleep(in_force::MAX_AGE).await;
        Ok(())
    }

    /// With the time on Redis's clock.
    async fn index(&self) -> Result<(Index, Micros)> {
        self.overrides.list.sync().await?;
        let listing = self.overrides.read("").await?;
        let time = listing.time;
        Ok((Index::of(listing), time))
    }

    async fn ask(&self, action: Action, charge: Charge) -> Result<Option<Verdict>> {
        let Self { redis, slots, namespace, usage, .. } = self;
        let batch =
            Batch { redis, slots, usage: usage.as_ref(), namespace, at: None, deadline: None };
        let ruling = batch.decide(&[Charges::new(action, vec![charge])]).await.pop().transpose()?;
        Ok(ruling.and_then(|mut ruling| ruling.verdicts.pop()?))
    }
}
