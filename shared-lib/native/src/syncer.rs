//! Keeps every namespace's registry and overrides the same in Redis and in Postgres.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::Mutex;

use crate::{
    Background, DurableStore, Redis, Result,
    durable::{Audit, Collection, Discovery},
    limits::OVERRIDES,
    registry::DEVICES,
};

const DISCOVER_EVERY: Duration = Duration::from_millis(500);
const SYNC_EVERY: Duration = Duration::from_millis(250);
const AUDIT_EVERY: Duration = Duration::from_secs(2);

/// Saves what was written to Redis alone, and restores a Redis that has lost data. Any number may
/// run on the same stores.
pub struct Syncer {
    redis: Redis,
    store: DurableStore,
    discoveries: [Discovery; 2],
    /// Each collection has tasks of its own, so a Cluster node that hangs stops no other's.
    tasks: BTreeMap<String, Vec<Background>>,
}

impl Syncer {
    pub fn start(redis: Redis, store: DurableStore) -> Background {
        let discoveries = [&DEVICES, &OVERRIDES].map(|kind| Discovery::new(redis.clone(), kind));
        let syncer = Self { redis, store, discoveries, tasks: BTreeMap::new() };
        let syncer = Arc::new(Mutex::new(syncer));
        Background::every(DISCOVER_EVERY, "look for registries and overrides", move || {
            let syncer = syncer.clone();
            async move { syncer.lock().await.discover().await }
        })
    }

    async fn discover(&mut self) -> Result<()> {
        let mut result = self.store.migrate().await;
        self.follow(self.store.collections().await?);
        let mut found = BTreeSet::new();
        for discovery in &mut self.discoveries {
            result = result.and(discovery.step(&mut found).await);
        }
        self.follow(found);
        result
    }

    fn follow(&mut self, names: BTreeSet<String>) {
        for name in names {
            if !self.tasks.contains_key(&name) {
                let tasks = self.start_tasks(&name);
                self.tasks.insert(name, tasks);
            }
        }
    }

    fn start_tasks(&self, name: &str) -> Vec<Background> {
        let mut tasks = Vec::new();
        for kind in [&DEVICES, &OVERRIDES] {
            if let Some(namespace) = kind.namespace_of(name) {
                let collection = Collection::new(kind, self.redis.clone(), &namespace);
                tasks.push(keep_in_sync(collection, self.store.clone()));
            }
        }
        tasks
    }
}

fn keep_in_sync(mut collection: Collection, store: DurableStore) -> Background {
    collection.store = Some(store.clone());
    let audit = Arc::new(Mutex::new((Audit::new(), Instant::now())));
    Background::every(SYNC_EVERY, "keep a registry or overrides in Postgres", move || {
        let (collection, store, audit) = (collection.clone(), store.clone(), audit.clone());
        async move {
            let (audit, due) = &mut *audit.lock().await;
            collection.sync().await?;
            while audit.is_urgent() || *due <= Instant::now() {
                audit.step(&collection, &store).await?;
                *due = Instant::now() + AUDIT_EVERY;
                collection.sync().await?;
            }
            Ok(())
        }
    })
}
