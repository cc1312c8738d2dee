//! Keeps one follower running for each bloom that the sources define.

use std::{
    collections::HashMap,
    sync::{Arc, PoisonError, RwLock},
    time::Duration,
};

use tokio::sync::{mpsc, watch};

use super::{
    BloomManager, Definition,
    cache::Collection,
    follower::{Follower, Job, Pacer},
    invalidator::Invalidator,
    source::not_attached,
    sweep::{self, Sweeps},
};
use crate::{Background, Name, Postgres, Redis, Result};

const POLL_EVERY: Duration = Duration::from_millis(500);

pub struct Followed {
    pub definition: Definition,
    pub jobs: mpsc::Sender<Job>,
    pub invalidator: Arc<Invalidator>,
    _tasks: [Background; 2],
}

/// Each source's blooms, by the source's index in the list.
type Blooms = HashMap<usize, Vec<Arc<Followed>>>;

#[derive(Clone)]
pub struct Directory {
    redis: Redis,
    /// For saved blooms, whose large values would hold up the cache.
    bulk_redis: Redis,
    feed_retention: Duration,
    pacer: Pacer,
    blooms: Arc<RwLock<Blooms>>,
}

impl Directory {
    pub fn new(redis: Redis, feed_retention: Duration) -> Self {
        let bulk_redis = redis.separate();
        Self { redis, bulk_redis, feed_retention, pacer: Pacer::default(), blooms: Arc::default() }
    }

    pub fn watch(&self, index: usize, source: Postgres) -> [Background; 3] {
        let (directory, listed, sweeps) = (self.clone(), source.clone(), watch::Sender::new(None));
        let sweeping = sweep::start(source.clone(), sweeps.clone());
        let listing = Background::every(POLL_EVERY, "list a source's blooms", move || {
            let (directory, source, sweeps) = (directory.clone(), listed.clone(), sweeps.clone());
            async move {
                let found = Definition::all(&source).await?;
                directory.update(index, found, &sweeps.subscribe());
                Ok(())
            }
        });
        let retention = self.feed_retention;
        let pruning = Background::every(retention / 10, "prune a feed", move || {
            prune(source.clone(), retention)
        });
        [listing, sweeping, pruning]
    }

    /// The error says whether there is no bloom of this name, or more than one.
    pub fn find(&self, namespace: &Name, name: &str) -> Result<Arc<Followed>, String> {
        let blooms = self.blooms.read().unwrap_or_else(PoisonError::into_inner);
        let mut named = blooms.values().flatten().filter(|followed| {
            followed.definition.namespace == *namespace && *followed.definition.name == *name
        });
        match (named.next(), named.next()) {
            (Some(only), None) => Ok(only.clone()),
            (Some(_), Some(_)) => Err(format!("the bloom `{name}` is attached in two sources")),
            (None, _) => Err(not_attached(namespace, name).to_string()),
        }
    }

    fn update(&self, index: usize, found: Vec<Definition>, sweeps: &Sweeps) {
        let mut blooms = self.blooms.write().unwrap_or_else(PoisonError::into_inner);
        let before = blooms.remove(&index).unwrap_or_default();
        let followed = |definition: Definition| {
            let same = |old: &&Arc<Followed>| old.definition.is_same_as(&definition);
            before
                .iter()
                .find(same)
                .cloned()
                .unwrap_or_else(|| Arc::new(self.follow(definition, sweeps.clone())))
        };
        blooms.insert(index, found.into_iter().map(followed).collect());
    }

    fn follow(&self, definition: Definition, sweeps: Sweeps) -> Followed {
        let (redis, retention) = (&self.redis, self.feed_retention);
        let collection = Collection::new(redis.clone(), &definition.namespace, &definition.name);
        let (invalidator, invalidating) = Invalidator::start(collection);
        let manager = BloomManager::new(self.bulk_redis.clone(), definition.clone());
        // A saved copy is of use only while the feed reaches back to it.
        let save_every = retention / 3;
        let (jobs, following) =
            Follower::start(manager, invalidator.clone(), self.pacer.clone(), sweeps, save_every);
        Followed { definition, jobs, invalidator, _tasks: [invalidating, following] }
    }
}

/// One feed at a time, so that commits that hang hold one connection and not the whole pool.
async fn prune(source: Postgres, retention: Duration) -> Result<()> {
    for definition in Definition::all(&source).await? {
        definition.prune_feed(retention).await?;
    }
    Ok(())
}
