//! Exact limits, decided in Redis.

mod activity;
mod operator;
mod overrides;
mod script;

use std::{sync::Arc, time::Duration};

pub use activity::{KeyTraffic, KnownLimit};
pub use operator::{Counter, Operator};
pub use overrides::Override;
pub(crate) use overrides::{OVERRIDES, Overrides};
use weir_core::{
    Micros,
    limits::{Charge, Charges, Verdict, admits},
};

use crate::{Background, Name, Redis, Result};
use activity::Activity;

const PUBLISH_EVERY: Duration = Duration::from_secs(1);

/// The verdicts of one request, one for each of its charges.
pub type Verdicts = Vec<Option<Verdict>>;

pub struct Limiter {
    redis: Redis,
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
        Self { redis, activity, _publisher: publisher }
    }

    /// Decides each request in turn, on Redis's clock.
    pub async fn charge(&self, namespace: &Name, requests: Vec<Charges>) -> Vec<Result<Verdicts>> {
        let verdicts = self.charge_at(namespace, &requests, None).await;
        self.activity.record(namespace, requests, &verdicts);
        verdicts
    }

    /// As [`Self::charge`], but on the caller's clock if `at` is given.
    pub async fn charge_at(
        &self,
        namespace: &Name,
        requests: &[Charges],
        at: Option<Micros>,
    ) -> Vec<Result<Verdicts>> {
        let mut all: Vec<Result<Verdicts>> =
            requests.iter().map(|Charges(charges)| Ok(vec![None; charges.len()])).collect();
        // Sharded limits go first, so that one noisy device cannot drain a wider limit.
        for sharded in [true, false] {
            let in_round = |charge: &&Charge| charge.shard.is_some() == sharded;
            let open = requests.iter().zip(&mut all).filter(|(Charges(charges), so_far)| {
                charges.iter().any(|charge| in_round(&charge))
                    && so_far.as_ref().is_ok_and(|verdicts| admits(charges, verdicts))
            });
            let open: Vec<_> = open.collect();
            let asked = open.iter().map(|(Charges(own), _)| own.iter().filter(in_round).collect());
            let asked: Vec<Vec<&Charge>> = asked.collect();
            let shard =
                |own: &Vec<&Charge>| own.first().and_then(|c| script::shard(c)).unwrap_or(0);
            let run = |group| script::charge(&self.redis, namespace, group, at);
            let replies = self.redis.per_slot(asked, shard, run).await;

            for ((Charges(charges), so_far), reply) in open.into_iter().zip(replies) {
                match (so_far, reply) {
                    (Ok(verdicts), Ok(reply)) => {
                        let slots = charges.iter().zip(verdicts).filter(|(c, _)| in_round(c));
                        slots.zip(reply).for_each(|((_, slot), verdict)| *slot = Some(verdict));
                    }
                    (so_far, Err(error)) => *so_far = Err(error),
                    (Err(_), Ok(_)) => {}
                }
            }
        }
        all
    }
}
