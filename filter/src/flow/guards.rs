//! The guards of one configuration, on one of Envoy's workers.

use std::rc::Rc;

use weir_core::{
    config::{Policy, TagSource},
    outage::Probe,
};

use super::redirect::Handover;
use crate::{
    guards::{
        idempotency::{self, Idempotency},
        limits::Limiter,
        lookups::Lookups,
        presence::Presence,
        tags::Tagger,
    },
    runtime::{Budget, Outages, Runtime},
};

pub struct Guards {
    pub config: Policy,
    pub(super) runtime: Rc<Runtime>,
    pub(super) tagger: Tagger,
    pub(super) limiter: Limiter,
    pub(super) idempotency: Idempotency,
    pub(super) lookups: Lookups,
    pub(super) presence: Rc<Presence>,
    pub(super) handover: Handover,
    /// The application trusts headers that idempotency writes, so no client's copy may pass.
    pub(super) has_trusted_headers: bool,
    pub(super) forwards_tags: bool,
    pub(super) has_body_tags: bool,
}

impl Guards {
    pub fn new(runtime: &Rc<Runtime>, body_budget: &Budget, config: Policy) -> Self {
        let together = if config.registry.is_some() {
            vec![Probe::Registry, Probe::WIDE_LIMITS]
        } else {
            Vec::new()
        };
        let outages = Rc::new(Outages::new(runtime.clone(), &config.namespace, together));
        Self {
            tagger: Tagger::new(runtime.clone(), outages.clone(), &config),
            limiter: Limiter::new(runtime.clone(), outages.clone(), &config),
            idempotency: Idempotency::new(runtime.clone(), body_budget.clone(), &config),
            lookups: Lookups::new(runtime.clone(), outages, &config),
            presence: Presence::new(runtime.clone()).into(),
            handover: Handover::new(runtime.clone(), &config.namespace),
            runtime: runtime.clone(),
            has_body_tags: config
                .tags
                .values()
                .any(|tag| matches!(tag.source, TagSource::Body { .. })),
            has_trusted_headers: config.idempotency.iter().any(idempotency::writes_trusted_headers),
            forwards_tags: config.tags.values().any(|tag| tag.forward.is_some()),
            config,
        }
    }
}
