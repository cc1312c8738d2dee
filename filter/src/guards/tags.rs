//! Completes a request's tags from the device registry, and counts which were found.

use std::{cell::RefCell, rc::Rc, time::Duration};

use strum::IntoStaticStr;
use weir_core::{
    config::{OnOutage, Policy},
    lru::Lru,
    outage::Probe,
    refusal::Refusal,
    tags::{
        Proxy, Tags,
        registry::{Device, Find},
    },
    time::Instant,
};

use crate::{
    host::clock,
    runtime::{NoAnswer, Outages, Outcome, Runtime, Unanswered},
};

/// How long a registry entry is trusted, from when it was asked for.
const KNOWN_TTL: Duration = Duration::from_millis(1500);
/// A client that is unknown has often just connected, with its event on the way.
const UNKNOWN_TTL: Duration = Duration::from_millis(200);

#[derive(IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
enum TagOutcome {
    Found,
    Missing,
}

impl Outcome for TagOutcome {
    const FAMILY: &str = "tag";
}

#[derive(IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
enum RegistryOutcome {
    Cached,
    Fetched,
    Unavailable,
}

impl Outcome for RegistryOutcome {
    const FAMILY: &str = "registry";
}

#[derive(Clone)]
struct Entry {
    /// `None` if the registry does not have it.
    device: Option<Rc<Device>>,
    fresh_until: Instant,
}

pub struct Tagger {
    runtime: Rc<Runtime>,
    outages: Rc<Outages>,
    devices: RefCell<Lru<Find, Entry>>,
    enforces_limits: bool,
    denies_in_outage: bool,
}

impl Tagger {
    pub fn new(runtime: Rc<Runtime>, outages: Rc<Outages>, config: &Policy) -> Self {
        Self {
            runtime,
            outages,
            devices: Lru::new(config.memory.registry.0).into(),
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
        match self.find_device(question).await {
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
        may_fall_back.then_some(()).ok_or(Unanswered::NotSent)
    }

    /// `None` if the registry does not have it.
    async fn find_device(&self, question: Find) -> Result<Option<Rc<Device>>, NoAnswer> {
        let count = |outcome: RegistryOutcome| self.runtime.metrics.count("devices", outcome);
        let (asked, cached) = (clock::now(), self.devices.borrow_mut().get(&question).cloned());
        if let Some(entry) = cached.as_ref().filter(|entry| asked < entry.fresh_until) {
            count(RegistryOutcome::Cached);
            return Ok(entry.device.clone());
        }
        let device = match self.outages.ask(&question, &Probe::Registry).await {
            Ok(device) => device,
            Err(no_answer) => {
                // While the registry does not answer, an old entry is better than none.
                count(RegistryOutcome::Unavailable);
                return cached.map(|entry| entry.device).ok_or(no_answer);
            }
        };
        count(RegistryOutcome::Fetched);
        let heap_bytes = question.id().len() + device.as_ref().map_or(0, Device::heap_bytes);
        let fresh_until = asked + if device.is_some() { KNOWN_TTL } else { UNKNOWN_TTL };
        let device = device.map(Rc::new);
        let entry = Entry { device: device.clone(), fresh_until };
        self.devices.borrow_mut().insert(question, entry, heap_bytes);
        Ok(device)
    }
}
