//! This worker's copies of registry entries.

use std::{cell::RefCell, rc::Rc, time::Duration};

use strum::IntoStaticStr;
use weir_core::{
    config::{Policy, TagSource},
    lru::Lru,
    outage::Probe,
    tags::registry::{Device, Find},
    time::Instant,
    wire,
};

use super::changes::{ChangeFeed, Generation, MAX_STALENESS};
use crate::{
    host::clock,
    runtime::{NoAnswer, Outages, Outcome, Runtime},
};

/// A client that is unknown has often just connected, with its event on the way.
const UNKNOWN_TTL: Duration = Duration::from_millis(200);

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

struct Entry {
    /// An `Option<Device>`, encoded because that takes a tenth of the room.
    device: Box<[u8]>,
    /// After this, only the feed can vouch for it.
    fresh_until: Instant,
    asked_in: Generation,
}

pub struct Devices {
    runtime: Rc<Runtime>,
    outages: Rc<Outages>,
    /// The only ones that are kept.
    groups: Vec<String>,
    /// `None` if a tag shows presence, which also changes by running out.
    feed: Option<Rc<ChangeFeed>>,
    entries: RefCell<Lru<Find, Entry>>,
}

impl Devices {
    pub fn new(runtime: Rc<Runtime>, outages: Rc<Outages>, config: &Policy) -> Self {
        let groups = Vec::from_iter(config.tags.values().filter_map(|rule| match &rule.source {
            TagSource::Registry(group) => Some(group.to_string()),
            _ => None,
        }));
        let shows_presence = groups.iter().any(|group| group == "presence");
        Self {
            feed: (!shows_presence).then(|| ChangeFeed::new(runtime.clone()).into()),
            entries: Lru::new(config.memory.registry.0).into(),
            runtime,
            outages,
            groups,
        }
    }

    /// `None` if the registry does not have it.
    pub async fn find(&self, question: Find) -> Result<Option<Device>, NoAnswer> {
        let count = |outcome: RegistryOutcome| self.runtime.metrics.count("devices", outcome);
        let asked = clock::now();
        let asked_in = self.feed.as_ref().map_or_default(ChangeFeed::follow);
        let cached = self.entries.borrow_mut().get(&question).and_then(|entry| self.open(entry));
        if let Some((device, true)) = cached {
            count(RegistryOutcome::Cached);
            return Ok(device);
        }
        // Boxed, so that a request that needs no trip has a small task.
        let mut device = match Box::pin(self.outages.ask(&question, &Probe::Registry)).await {
            Ok(device) => device,
            Err(no_answer) => {
                // While the registry does not answer, an old entry is better than none.
                count(RegistryOutcome::Unavailable);
                return cached.map(|(device, _)| device).ok_or(no_answer);
            }
        };
        count(RegistryOutcome::Fetched);
        device.iter_mut().for_each(|it| it.tags.retain(|group, _| self.groups.contains(group)));
        let fresh_until = asked + if device.is_some() { MAX_STALENESS } else { UNKNOWN_TTL };
        let entry = Entry { device: wire::encode(&device).into(), fresh_until, asked_in };
        let heap_bytes = question.id().len() + entry.device.len();
        self.entries.borrow_mut().insert(question, entry, heap_bytes);
        Ok(device)
    }

    /// Also says whether it can be trusted.
    fn open(&self, entry: &Entry) -> Option<(Option<Device>, bool)> {
        let device: Option<Device> = wire::decode(&entry.device).ok()?;
        let is_vouched_for = |(feed, device): (&Rc<ChangeFeed>, &Device)| {
            feed.is_unchanged(&device.id, entry.asked_in)
        };
        let is_fresh = clock::now() < entry.fresh_until
            || self.feed.as_ref().zip(device.as_ref()).is_some_and(is_vouched_for);
        Some((device, is_fresh))
    }
}
