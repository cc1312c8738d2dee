//! Answers a proxy that asks whether the store is at work.

use std::sync::Arc;

use futures_util::future::{join_all, try_join_all};
use weir_core::outage::Probe;

use super::Limiter;
use crate::{
    Name, Redis, Result,
    stores::slots::{Slot, Slots},
};

pub struct Prober {
    slots: Slots,
}

impl Prober {
    /// `registry` is the connection that the registry is read over.
    pub fn new(registry: Redis) -> Self {
        Self { slots: Slots::new(registry) }
    }

    /// Ends within [`Probe::STORE_TIMEOUT`].
    pub async fn probe(
        &self,
        limiter: &Limiter,
        namespace: &Name,
        probes: &[Probe],
    ) -> Vec<Result<()>> {
        let answers = probes.iter().map(|probe| {
            let slots = match *probe {
                Probe::Limits { shard, wide } => {
                    let parts = shard.map(Some).into_iter().chain(wide.then_some(None));
                    parts.map(|shard| limiter.batch(namespace, None).slot(shard)).collect()
                }
                Probe::Cache(ref collection) => {
                    vec![self.slots.get(format!("weir:{{{namespace}.cache.{collection}}}:"))]
                }
                Probe::Registry => vec![self.registry_slot(namespace)],
            };
            async { try_join_all(slots.into_iter().map(Slot::probe)).await.map(drop) }
        });
        join_all(answers).await
    }

    /// Call this when a read of the registry has succeeded.
    pub fn note_registry_read(&self, namespace: &Name) {
        self.registry_slot(namespace).note_success();
    }

    fn registry_slot(&self, namespace: &Name) -> Arc<Slot> {
        self.slots.get(format!("weir:{{{namespace}.registry}}:"))
    }
}
