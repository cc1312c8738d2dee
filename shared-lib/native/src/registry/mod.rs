//! The device registry: client id -> device id -> tag groups, and presence.

mod change;
mod events;
mod import;
mod presence;

use std::collections::{BTreeMap, HashMap};

pub use change::Change;
pub use events::EventWorker;
pub use import::read_csv;
use serde::Deserialize;
use weir_core::tags::registry::{Changed, Changes, Device, Find, MAX_GROUPS, id_hash};

use crate::{
    DurableStore, Error, Name, Redis, Result,
    durable::{Collection, Kind, Record, collection_script},
};

collection_script!(FIND, "find.lua");
collection_script!(CHANGE, "change.lua");
collection_script!(CHANGED, "changed.lua");

pub(crate) static DEVICES: Kind = Kind {
    name: "devices",
    tag_suffix: ".registry",
    keys: &["journal", "devices", "clients"],
    change: &CHANGE,
};

/// Small enough that a call never delays a limit in Redis by more than a few milliseconds.
const CHANGES_PER_CALL: usize = 250;

#[derive(Clone)]
pub struct Registry {
    redis: Redis,
    namespace: Name,
    devices: Collection,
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

impl Entry {
    fn parse(id: String, json: &str) -> Result<Self> {
        let Stored { tags, clients, online } = serde_json::from_str(json)
            .map_err(|_| Error::Redis("a device's record is garbled".to_owned()))?;
        Ok(Self { device: Device { id, tags, online }, clients: clients.into_keys().collect() })
    }
}

/// A device's id and JSON.
type Found = Option<(String, String)>;

impl Registry {
    pub fn new(redis: Redis, namespace: Name) -> Self {
        Self { devices: Collection::new(&DEVICES, redis.clone(), &namespace), redis, namespace }
    }

    /// With a store, a change is in Postgres by the time that it is applied, and Postgres answers
    /// while Redis is being restored.
    #[must_use]
    pub fn with_store(mut self, store: Option<DurableStore>) -> Self {
        self.devices.store = store;
        self
    }

    /// Restores Redis and saves its changes, as a [`Syncer`](crate::Syncer) does by itself.
    pub async fn sync(&self) -> Result<()> {
        self.devices.sync().await
    }

    pub async fn find(&self, queries: &[Find]) -> Result<Vec<Option<Entry>>> {
        self.find_each(queries).await.into_iter().collect()
    }

    /// As [`Self::find`], but a query that cannot be answered fails no other.
    pub async fn find_each(&self, queries: &[Find]) -> Vec<Result<Option<Entry>>> {
        let pairs: Vec<_> = queries.iter().map(|find| (kind_of(find), find.id())).collect();
        let found = match self.devices.read::<(bool, Vec<Found>)>(&FIND, pairs).await {
            Ok((false, found)) if self.devices.store.is_some() => self.verify(queries, found).await,
            Ok((_, found)) => found.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error); queries.len()],
        };
        let entry = |found: Found| found.map(|(id, json)| Entry::parse(id, &json)).transpose();
        found.into_iter().map(|found| found.and_then(entry)).collect()
    }

    pub async fn changed(&self, since: &Changes) -> Result<Changed> {
        let (cursor, ids): (_, Option<String>) = self.devices.read(&CHANGED, &since.cursor).await?;
        Ok(Changed { cursor, devices: ids.map(|ids| ids.lines().map(id_hash).collect()) })
    }

    /// Redis may be empty or old, so its answer stands only for a device that Postgres never had.
    async fn verify(&self, queries: &[Find], in_redis: Vec<Found>) -> Vec<Result<Found>> {
        let (clients, devices): (Vec<_>, Vec<_>) =
            queries.iter().partition(|find| matches!(find, Find::Client(_)));
        let ids = in_redis.iter().flatten().map(|(id, _)| id.as_str());
        let ids = ids.chain(devices.into_iter().map(Find::id)).collect();
        let saved = match self.devices.saved(ids, clients.into_iter().map(Find::id).collect()).await
        {
            Ok(saved) => by_query(saved),
            // With Postgres down too, an old record is better than none. Nothing is called unknown.
            Err(error) => {
                let keep = |found: Found| found.map(Some).ok_or_else(|| error.clone());
                return in_redis.into_iter().map(keep).collect();
            }
        };
        let answer = |(query, in_redis): (&Find, Found)| match saved.get(query) {
            Some(found) => Ok(found.clone()),
            None => Ok(in_redis.filter(|(id, _)| !saved.contains_key(&Find::Device(id.clone())))),
        };
        queries.iter().zip(in_redis).map(answer).collect()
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
            let indexes: Vec<usize> = self.devices.change(&script_argument(&chunk)).await?;
            let first = indexes.first().and_then(|&index| chunk.get(index));
            refused = refused.or(first.map(|change| Error::invalid(too_large(change))));
            applied += chunk.len();
        }
    }

    /// Returns the indexes of the changes that were refused. Presence goes on while Postgres is
    /// down, and is saved later.
    async fn apply_events(&self, changes: &[Change]) -> Result<Vec<usize>> {
        let changes = script_argument(changes);
        match self.devices.change(&changes).await {
            Err(Error::Redis(cause)) => Err(Error::Redis(cause)),
            Err(_) => self.devices.change_in_redis(&changes).await,
            refused => refused,
        }
    }

    fn key(&self, name: &str) -> String {
        DEVICES.key(&self.namespace, name)
    }
}

fn kind_of(find: &Find) -> &'static str {
    if matches!(find, Find::Client(_)) { "client" } else { "device" }
}

fn script_argument(changes: &[Change]) -> String {
    serde_json::json!({ "max_size": MAX_GROUPS, "changes": changes }).to_string()
}

/// Each record under its own id, and under each of its clients.
fn by_query(records: Vec<Record>) -> HashMap<Find, Found> {
    let mut answers = HashMap::new();
    for (id, json) in records {
        let stored = json.as_deref().and_then(|json| serde_json::from_str::<Stored>(json).ok());
        let found = json.map(|json| (id.clone(), json));
        for client in stored.into_iter().flat_map(|stored| stored.clients.into_keys()) {
            answers.insert(Find::Client(client), found.clone());
        }
        answers.insert(Find::Device(id), found);
    }
    answers
}

fn too_large(change: &Change) -> String {
    format!("the device {:?} would have more than {MAX_GROUPS} tags or clients", change.device())
}
