//! The device registry: client id -> device id -> tag groups, and presence.

mod change;
mod events;
mod export;
mod footer;
mod header;
mod import;
mod presence;

use std::collections::{BTreeMap, HashMap};

pub use change::Change;
pub use events::EventWorker;
pub use export::write_csv;
pub use header::Headings;
pub use import::{BadFile, DeviceFile, read_csv};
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
            .map_err(|_| Error::redis("a device's record is garbled").lasting())?;
        Ok(Self { device: Device { id, tags, online }, clients: clients.into_keys().collect() })
    }
}

/// How far a list of changes got.
#[derive(Debug, Default)]
pub struct Applied {
    pub count: usize,
    /// For each change that was refused, why.
    pub refused: Vec<String>,
    /// How many changes, after all of those, were on their way when a store failed.
    pub in_doubt: usize,
    pub failure: Option<Error>,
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
        let Applied { count, refused, failure, .. } = self.apply_all(changes, |_| {}).await;
        failure.or(refused.into_iter().next().map(Error::invalid)).map_or(Ok(count), Err)
    }

    /// Applies the changes in order until a store fails. `progress` is told how many are done.
    pub async fn apply_all(
        &self,
        changes: impl IntoIterator<Item = Change>,
        progress: impl Fn(usize),
    ) -> Applied {
        let (mut changes, mut applied) = (changes.into_iter(), Applied::default());
        loop {
            let chunk: Vec<Change> = changes.by_ref().take(CHANGES_PER_CALL).collect();
            if chunk.is_empty() {
                return applied;
            }
            match self.devices.change::<Vec<usize>>(&script_argument(&chunk)).await {
                Ok(refused) => {
                    applied.count += chunk.len() - refused.len();
                    applied
                        .refused
                        .extend(refused.iter().filter_map(|&it| chunk.get(it)).map(too_large));
                }
                Err(error) => {
                    return Applied { in_doubt: chunk.len(), failure: Some(error), ..applied };
                }
            }
            progress(applied.count + applied.refused.len());
        }
    }

    /// Every device that `is_wanted`, in the order of their ids. `progress` is told how many have
    /// been read, and how many there are. Presence from MQTT connections is left out.
    pub async fn all(
        &self,
        is_wanted: impl Fn(&Entry) -> bool,
        progress: impl Fn(u64, u64),
    ) -> Result<Vec<Entry>> {
        self.sync().await?;
        let key = self.key("devices");
        let total = self.redis.run(&redis::Cmd::hlen(&key)).await?;
        let (mut found, mut read, mut cursor) = (Vec::new(), 0, 0_u64);
        loop {
            let page: Vec<(Vec<u8>, String)>;
            (cursor, page) =
                self.redis.run(redis::cmd("HSCAN").arg((&key, cursor, "COUNT", 2000))).await?;
            read += page.len() as u64;
            // The collection's mark is in the same hash, under a name that no device can have.
            for (id, json) in
                page.into_iter().filter(|(id, _)| !id.iter().any(u8::is_ascii_control))
            {
                let entry = Entry::parse(String::from_utf8_lossy_owned(id), &json)?;
                found.extend(Some(entry).filter(&is_wanted));
            }
            progress(read, total);
            if cursor == 0 {
                found.sort_unstable_by(|a, b| a.device.id.cmp(&b.device.id));
                // A scan may give an entry twice.
                found.dedup_by(|a, b| a.device.id == b.device.id);
                return Ok(found);
            }
        }
    }

    /// Returns the indexes of the changes that were refused. Presence goes on while Postgres is
    /// down, and is saved later.
    async fn apply_events(&self, changes: &[Change]) -> Result<Vec<usize>> {
        let changes = script_argument(changes);
        match self.devices.change(&changes).await {
            Err(error) if error.is_from_redis() => Err(error),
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
