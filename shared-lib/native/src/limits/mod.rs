//! Exact limits, decided in Redis.

mod activity;
mod batch;
mod operator;
mod overrides;
mod prober;
mod script;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub use activity::{KeyTraffic, KnownLimit};
pub use operator::{Counter, Operator};
pub use overrides::Override;
pub(crate) use overrides::{OVERRIDES, Overrides};
pub use prober::Prober;
use weir_core::{
    Micros,
    limits::{Charges, Debt, Verdict},
};

use crate::{Background, Name, Redis, Result, stores::slots::Slots};
use activity::Activity;
use batch::Batch;
use script::Purpose;

const PUBLISH_EVERY: Duration = Duration::from_secs(1);

/// The verdicts of one request, one for each of its charges.
pub type Verdicts = Vec<Option<Verdict>>;

pub struct Limiter {
    redis: Redis,
    slots: Slots,
    activity: Arc<Activity>,
    _publisher: Background,
}

impl Limiter {
    pub fn new(redis: Redis) -> Self {
        let activity = Arc::new(Activity::new(redis.clone()));
        let published = activity.clone();
        let publisher = Background::every(PUBLISH_EVERY, "publish the busiest keys", move || {
            let activity = published.clone();
            async move { activity.publish().await }
        });
        Self { slots: Slots::new(redis.clone()), redis, activity, _publisher: publisher }
    }

    /// Decides each request in turn, on Redis's clock.
    pub async fn charge(&self, namespace: &Name, requests: Vec<Charges>) -> Vec<Result<Verdicts>> {
        self.charge_and_record(namespace, requests, None).await
    }

    /// As [`Self::charge`], but ends by the deadline, with an error for each request whose slot has
    /// not answered. Nothing is sent after the deadline, or to a slot that has a call overdue.
    pub async fn charge_by(
        &self,
        namespace: &Name,
        requests: Vec<Charges>,
        deadline: Instant,
    ) -> Vec<Result<Verdicts>> {
        self.charge_and_record(namespace, requests, Some(deadline)).await
    }

    /// As [`Self::charge`], but on the caller's clock if `at` is given.
    pub async fn charge_at(
        &self,
        namespace: &Name,
        requests: &[Charges],
        at: Option<Micros>,
    ) -> Vec<Result<Verdicts>> {
        Batch { at, ..self.batch(namespace, None) }.decide(requests).await
    }

    /// Takes each debt's tokens, or all that are left. The deadline is as in [`Self::charge_by`].
    pub async fn collect_debts(
        &self,
        namespace: &Name,
        debts: &[Debt],
        deadline: Instant,
    ) -> Vec<Result<()>> {
        let batch = self.batch(namespace, Some(deadline));
        let debts: Vec<_> = debts.iter().map(|Debt(charge)| vec![charge]).collect();
        let run = |group| batch.call(group, Purpose::CollectDebt);
        let replies = self.redis.per_slot(debts, |own| script::shard(own[0]), run).await;
        replies.into_iter().map(|reply| reply.map(drop)).collect()
    }

    async fn charge_and_record(
        &self,
        namespace: &Name,
        requests: Vec<Charges>,
        deadline: Option<Instant>,
    ) -> Vec<Result<Verdicts>> {
        let verdicts = self.batch(namespace, deadline).decide(&requests).await;
        self.activity.record(namespace, requests, &verdicts);
        verdicts
    }

    fn batch<'b>(&'b self, namespace: &'b Name, deadline: Option<Instant>) -> Batch<'b> {
        Batch { redis: &self.redis, slots: &self.slots, namespace, at: None, deadline }
    }
}
