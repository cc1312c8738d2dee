//! The guards of one configuration, on one of Envoy's workers.

use std::rc::Rc;

use weir_core::{config::Policy, outage::Probe};

use super::redirect::Handover;
use crate::{
    guards::{
        idempotency::{self, Idempotency},
        limits::Limiter,
        lookups::Lookups,
        tags::Tagger,
    },
    runtime::{Budget, Outages, Runtime},
};

pub struct Guards {
    pub(super) config: Policy,
    pub(super) tagger: Tagger,
    pub(super) limiter: Limiter,
    pub(super) idempotency: Idempotency,
    pub(super) lookups: Lookups,
    pub(super) handover: Handover,
    /// The application trusts headers that idempotency writes, so no client's copy may pass.
    pub(super) has_trusted_headers: bool,
    pub(super) forwards_tags: bool,
}

impl Guards {
    pub fn new(runtime: &Rc<Runtime>, body_budget: &Budget, config: Policy) -> Self {
        let together = if config.registry.is_some() {
            vec![Probe::Registry, Probe::WIDE_LIMITS]
        } else {
            Vec::new()
        };
        let outages = Rc::new(Outages::new(runtime.clone(), together));
        Self {
            tagger: Tagger::new(runtime.clone(), outages.clone(), &config),
            limiter: Limiter::new(runtime.clone(), outages.clone(), &config),
            idempotency: Idempotency::new(runtime.clone(), body_budget.clone(), &config),
            lookups: Lookups::new(runtime.clone(), outages, &config),
            handover: Handover::new(&config.namespace),
            has_trusted_headers: config.idempotency.iter().any(idempotency::writes_trusted_headers),
            forwards_tags: config.tags.values().any(|tag| tag.forward.is_some()),
            config,
        }
    }

    /// Must be called at the end of every callback.
    pub fn flush(&self) {
        self.limiter.flush();
    }
}
