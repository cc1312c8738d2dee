//! Exact limits, decided in Redis.

mod activity;
mod batch;
mod in_force;
mod operator;
mod overrides;
mod prober;
mod script;
mod usage;
mod usage_report;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub use activity::{KeyTraffic, KnownLimit};
pub use operator::{Operator, Standing, Target};
pub use overrides::{Allowance, Override};
pub(crate) use overrides::{OVERRIDES, Overrides};
pub use prober::Prober;
pub use usage_report::{PeriodUsage, UsageReport};
use weir_core::{
    Micros,
    limits::{Charges, Ruling},
};

use crate::{Background, DurableStore, Name, Redis, Result, stores::slots::Slots};
use activity::Activity;
use batch::Batch;
use in_force::InForce;
use usage::{Behind, Usage};

const PUBLISH_EVERY: Duration = Duration::from_secs(1);
const PRUNE_EVERY: Duration = Duration::from_secs(60);

pub struct Limiter {
    redis: Redis,
    slots: Slots,
    overrides: InForce,
    activity: Arc<Activity>,
    usage: Option<Arc<Usage>>,
    _tasks: Vec<Background>,
}

impl Limiter {
    pub fn new(redis: Redis) -> Self {
        Self::with_store(redis, None)
    }

    /// With a store, the usage of calendar quotas is saved there, and restored when Redis loses it.
    pub fn with_store(redis: Redis, store: Option<DurableStore>) -> Self {
        let (activity, usage) =
            (Arc::new(Activity::new(redis.clone())), store.map(Usage::new).map(Arc::new));
        let publish = async |activity: Arc<Activity>| activity.publish().await;
        let mut tasks =
            vec![Background::on(&activity, PUBLISH_EVERY, "publish the busiest keys", publish)];
        if let Some(usage) = &usage {
            let redis = redis.clone();
            let save = move |usage: Arc<Usage>| save_and_restore(redis.clone(), usage);
            let prune = async |usage: Arc<Usage>| usage.prune().await;
            tasks.push(Background::on(usage, usage::SAVE_EVERY, "save the usage of quotas", save));
            tasks.push(Background::on(usage, PRUNE_EVERY, "prune the usage of quotas", prune));
        }
        let (slots, overrides) =
            (Slots::new(redis.clone()), InForce::new(redis.clone(), usage.is_some()));
        Self { redis, slots, overrides, activity, usage, _tasks: tasks }
    }

    /// Applies each request in turn, on Redis's clock.
    pub async fn charge(&self, namespace: &Name, requests: Vec<Charges>) -> Vec<Result<Ruling>> {
        self.charge_and_record(namespace, requests, None).await
    }

    /// As [`Self::charge`], but ends by the deadline, with an error for each request whose slot has
    /// not answered. Nothing is sent after the deadline, or to a slot that has a call overdue.
    pub async fn charge_by(
        &self,
        namespace: &Name,
        requests: Vec<Charges>,
        deadline: Instant,
    ) -> Vec<Result<Ruling>> {
        self.charge_and_record(namespace, requests, Some(deadline)).await
    }

    /// As [`Self::charge`], but on the caller's clock if `at` is given, and with no overrides.
    pub async fn charge_at(
        &self,
        namespace: &Name,
        requests: &[Charges],
        at: Option<Micros>,
    ) -> Vec<Result<Ruling>> {
        Batch { at, ..self.batch(namespace, None) }.decide(requests).await
    }

    /// Saves the usage that is not saved yet. Call it before the process ends.
    pub async fn save_usage(&self) -> Result<()> {
        match &self.usage {
            Some(usage) => usage.save().await.map(drop),
            None => Ok(()),
        }
    }

    /// The namespaces that this replica has lately been asked about.
    pub fn namespaces(&self) -> Vec<Name> {
        self.activity.namespaces()
    }

    async fn charge_and_record(
        &self,
        namespace: &Name,
        mut requests: Vec<Charges>,
        deadline: Option<Instant>,
    ) -> Vec<Result<Ruling>> {
        self.activity.note_limits(namespace, &requests);
        let overrides = self.overrides.get(namespace, deadline).await;
        let charges = requests.iter_mut().flat_map(|request| &mut request.charges);
        charges.for_each(|charge| overrides.apply(namespace, charge));
        let rulings = self.batch(namespace, deadline).decide(&requests).await;
        self.activity.count(namespace, requests, &rulings);
        rulings
    }

    fn batch<'b>(&'b self, namespace: &'b Name, deadline: Option<Instant>) -> Batch<'b> {
        let (redis, slots, usage) = (&self.redis, &self.slots, self.usage.as_deref());
        Batch { redis, slots, usage, namespace, at: None, deadline }
    }
}

/// A Redis that lost its data may have been restored before every replica had saved its part.
async fn save_and_restore(redis: Redis, usage: Arc<Usage>) -> Result<()> {
    let slots = &Slots::new(redis.clone());
    for Behind { namespace, charge, ends, used } in usage.save().await? {
        let batch = Batch {
            redis: &redis,
            slots,
            usage: None,
            namespace: &namespace,
            at: None,
            deadline: None,
        };
        batch.raise(&charge, used, ends - 1).await?;
    }
    Ok(())
}
