//! Completes a request's tags from the device registry, and counts which were found.

mod changes;
mod devices;

use std::rc::Rc;

use strum::IntoStaticStr;
use weir_core::{
    config::{OnOutage, Policy},
    outage::Probe,
    refusal::Refusal,
    tags::{Proxy, Tags},
};

use crate::runtime::{NoAnswer, Outages, Outcome, Runtime, Unanswered};
use devices::Devices;

#[derive(IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
enum TagOutcome {
    Found,
    Missing,
}

impl Outcome for TagOutcome {
    const FAMILY: &str = "tag";
}

pub struct Tagger {
    runtime: Rc<Runtime>,
    outages: Rc<Outages>,
    devices: Devices,
    enforces_limits: bool,
    denies_in_outage: bool,
}

impl Tagger {
    pub fn new(runtime: Rc<Runtime>, outages: Rc<Outages>, config: &Policy) -> Self {
        Self {
            devices: Devices::new(runtime.clone(), outages.clone(), config),
            runtime,
            outages,
            enforces_limits: config.limits.iter().any(|limit| limit.enforce.of(1) > 0),
            denies_in_outage: config.on_outage == OnOutage::Deny,
        }
    }

    pub async fn complete<'c>(
        &self,
        config: &'c Policy,
        tags: &mut Tags<'c>,
        proxy: &impl Proxy,
    ) -> Result<(), Refusal> {
        self.add_device(config, tags).await?;
        tags.add_fallback_address(config, proxy);
        for (name, _) in config.tags.iter().filter(|(_, rule)| !rule.source.is_mqtt()) {
            let found = tags.get(name).map_or(TagOutcome::Missing, |_| TagOutcome::Found);
            self.runtime.metrics.count(name, found);
        }
        Ok(())
    }

    pub async fn add_device<'c>(
        &self,
        config: &'c Policy,
        tags: &mut Tags<'c>,
    ) -> Result<(), Refusal> {
        let Some(question) = tags.registry_question(config) else { return Ok(()) };
        match self.devices.find(question).await {
            Ok(Some(device)) => tags.add_device(config, &device),
            Ok(None) => {}
            Err(no_answer) if self.enforces_limits => {
                self.check_fallback(no_answer).await?;
                tags.do_without_registry(config);
            }
            Err(_) => tags.do_without_registry(config),
        }
        Ok(())
    }

    /// Without its device's tags a request would get a new quota, which only an outage of the
    /// limits' own store excuses.
    async fn check_fallback(&self, registry: NoAnswer) -> Result<(), Unanswered> {
        if let NoAnswer::Unproven(cause) = registry {
            return Err(cause);
        }
        let limits = Probe::WIDE_LIMITS;
        let may_fall_back = !self.denies_in_outage
            && Box::pin(self.outages.ask(&limits, &limits)).await == Err(NoAnswer::Outage);
        may_fall_back.ok_or(Unanswered::NotSent)
    }
}
