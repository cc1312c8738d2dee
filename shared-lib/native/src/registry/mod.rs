//! The device registry: client id -> device id -> tag groups, and presence.

mod change;
mod events;
mod import;

use std::collections::BTreeMap;

pub use change::Change;
pub use events::EventWorker;
pub use import::read_csv;
use serde::Deserialize;
use weir_core::tags::registry::{Device, Find, MAX_GROUPS};

use crate::{
    Error, Name, Redis, Result,
    stores::redis::{script, to_json},
};

script!(FIND, "find.lua");
script!(CHANGE, "change.lua");

/// Small enough that a call never delays a limit in Redis by more than a few milliseconds.
const CHANGES_PER_CALL: usize = 250;

#[derive(Clone)]
pub struct Registry {
    redis: Redis,
    namespace: Name,
}

#[derive(Deserialize)]
struct Stored {
    tags: BTreeMap<String, String>,
    clients: BTreeMap<String, bool>,
    #[serde(default)]
    online: bool,
}

/// A device with the client ids that are bound to it.
#[derive(Debug, serde::Serialize)]
pub struct Entry {
    #[serde(flatten)]
    pub device: Device,
    pub clients: Vec<String>,
}

impl Registry {
    pub fn new(redis: Redis, namespace: Name) -> Self {
        Self { redis, namespace }
    }

    pub async fn find(&self, queries: &[Find]) -> Result<Vec<Option<Entry>>> {
        let by = |find: &Find| if matches!(find, Find::Client(_)) { "client" } else { "device" };
        let pairs: Vec<_> = queries.iter().map(|find| (by(find), find.id())).collect();
        let found: Vec<Option<(String, String)>> =
            self.redis.eval(&FIND, &self.keys(), pairs).await?;
        let entry = |(id, json): (String, String)| {
            let Stored { tags, clients, online } = serde_json::from_str(&json)
                .map_err(|_| Error::Redis("a device's record is garbled".to_owned()))?;
            Ok(Entry {
                device: Device { id, tags, online },
                clients: clients.into_keys().collect(),
            })
        };
        found.into_iter().map(|found| found.map(entry).transpose()).collect()
    }

    /// Each change is atomic. One that would make a device too large is an error, and the others
    /// are still applied.
    pub async fn apply(&self, changes: impl IntoIterator<Item = Change>) -> Result<usize> {
        let (mut changes, mut applied, mut refused) = (changes.into_iter(), 0, None);
        loop {
            let chunk: Vec<Change> = changes.by_ref().take(CHANGES_PER_CALL).collect();
            if chunk.is_empty() {
                return refused.map_or(Ok(applied), Err);
            }
            let first = self.try_apply(&chunk).await?.first().and_then(|&index| chunk.get(index));
            refused = refused.or(first.map(|change| Error::invalid(too_large(change))));
            applied += chunk.len();
        }
    }

    /// Returns the indexes of the changes that were refused.
    async fn try_apply(&self, changes: &[Change]) -> Result<Vec<usize>> {
        self.redis.eval(&CHANGE, &self.keys(), (to_json(&changes), MAX_GROUPS)).await
    }

    fn keys(&self) -> [String; 2] {
        [self.key("devices"), self.key("clients")]
    }

    fn key(&self, name: &str) -> String {
        format!("weir:{{{}.registry}}:{name}", self.namespace)
    }
}

fn too_large(change: &Change) -> String {
    format!("the device {:?} would have more than {MAX_GROUPS} tags or clients", change.device())
}
