//! Completes a request's tags from the device registry, and counts which were found.

use std::{cell::RefCell, rc::Rc, time::Duration};

use strum::IntoStaticStr;
use weir_core::{
    config::Policy,
    lru::Lru,
    tags::{
        Proxy, Tags,
        registry::{Device, Find},
    },
    time::Instant,
};

use crate::{
    host::clock,
    runtime::{Outcome, Runtime},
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
    devices: RefCell<Lru<Find, Entry>>,
}

impl Tagger {
    pub fn new(runtime: Rc<Runtime>, cache_bytes: usize) -> Self {
        Self { runtime, devices: Lru::new(cache_bytes).into() }
    }

    pub async fn complete<'c>(&self, config: &'c Policy, tags: &mut Tags<'c>, proxy: &impl Proxy) {
        if let Some(question) = tags.registry_question(config)
            && let Some(device) = self.find_device(question).await
        {
            tags.add_device(config, &device);
        }
        tags.add_fallback_address(config, proxy);
        for name in config.tags.keys() {
            let found = tags.get(name).map_or(TagOutcome::Missing, |_| TagOutcome::Found);
            self.runtime.metrics.count(name, found);
        }
    }

    async fn find_device(&self, question: Find) -> Option<Rc<Device>> {
        let count = |outcome: RegistryOutcome| self.runtime.metrics.count("devices", outcome);
        let (asked, cached) = (clock::now(), self.devices.borrow_mut().get(&question).cloned());
        if let Some(entry) = cached.as_ref().filter(|entry| asked < entry.fresh_until) {
            count(RegistryOutcome::Cached);
            return entry.device.clone();
        }
        let Ok(device) = self.runtime.ask(&question).await else {
            // While the registry does not answer, an old entry is better than none.
            count(RegistryOutcome::Unavailable);
            return cached?.device;
        };
        count(RegistryOutcome::Fetched);
        let heap_bytes = question.id().len() + device.as_ref().map_or(0, Device::heap_bytes);
        let fresh_until = asked + if device.is_some() { KNOWN_TTL } else { UNKNOWN_TTL };
        let device = device.map(Rc::new);
        let entry = Entry { device: device.clone(), fresh_until };
        self.devices.borrow_mut().insert(question, entry, heap_bytes);
        device
    }
}
