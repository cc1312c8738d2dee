//! One namespace's records of one kind, in Redis and, if there is one, in Postgres.

use std::sync::LazyLock;

use redis::{FromRedisValue, ToRedisArgs};

use super::{
    DurableStore, Record,
    copy::{Fence, RedisCopy},
    turn::Turn,
};
use crate::{Name, Redis, Result, stores::redis::Script};

/// A set of the collections that were changed with no Postgres at hand.
pub(super) const ANNOUNCED: &str = "weir:collections";
/// A turn is taken again if Redis loses its data in the middle.
const MAX_TURNS: usize = 4;

pub struct Kind {
    pub name: &'static str,
    /// What follows the namespace in the hash tag of its keys.
    pub tag_suffix: &'static str,
    /// How its keys end, in the order of `prelude.lua`.
    pub keys: &'static [&'static str],
    /// Takes a change, and a fence if it is a replay. Making a change twice must be harmless.
    pub change: &'static LazyLock<Script>,
}

impl Kind {
    pub fn key(&self, namespace: &Name, ending: &str) -> String {
        format!("weir:{{{namespace}{}}}:{ending}", self.tag_suffix)
    }

    pub fn collection_name(&self, namespace: &str) -> String {
        format!("{namespace}/{}", self.name)
    }

    pub fn namespace_of(&self, collection_name: &str) -> Option<Name> {
        collection_name.strip_suffix(self.name)?.strip_suffix('/')?.parse().ok()
    }
}

#[derive(Clone)]
pub struct Collection {
    pub(super) name: String,
    pub(super) copy: RedisCopy,
    pub store: Option<DurableStore>,
}

impl Collection {
    pub fn new(kind: &Kind, redis: Redis, namespace: &Name) -> Self {
        let keys = kind.keys.iter().map(|ending| kind.key(namespace, ending)).collect();
        let copy = RedisCopy { redis, keys, change: kind.change };
        Self { name: kind.collection_name(namespace), copy, store: None }
    }

    /// Runs a script that only reads, or drops what has expired.
    pub async fn read<T: FromRedisValue>(
        &self,
        script: &Script,
        arguments: impl ToRedisArgs + Send + Sync,
    ) -> Result<T> {
        self.copy.redis.eval(script, &self.copy.keys, arguments).await
    }

    /// With Postgres, the change is saved there before this returns.
    pub async fn change<T: FromRedisValue + Send>(&self, change: &str) -> Result<T> {
        match &self.store {
            Some(store) => self.in_turn(store, &[], || self.copy.apply(change)).await,
            None => self.change_in_redis(change).await,
        }
    }

    /// Leaves it to a service that has Postgres to save the change.
    pub async fn change_in_redis<T: FromRedisValue + Send>(&self, change: &str) -> Result<T> {
        let reply = self.copy.apply(change).await?;
        // If this fails, the service's scan finds the collection later.
        _ = self.copy.redis.run::<()>(redis::cmd("SADD").arg(ANNOUNCED).arg(&self.name)).await;
        Ok(reply)
    }

    /// Restores and saves, unless Redis shows that neither is needed.
    pub async fn sync(&self) -> Result<()> {
        if self.store.is_none() {
            return Ok(());
        }
        let status = self.copy.status().await?;
        if status.is_verified && !status.has_unsaved { Ok(()) } else { self.save(&[]).await }
    }

    /// What Postgres has under these ids, and the devices there that have these clients.
    pub async fn saved(&self, ids: Vec<&str>, clients: Vec<&str>) -> Result<Vec<Record>> {
        let Some(store) = &self.store else { return Ok(Vec::new()) };
        store.want(&self.name);
        // Postgres refuses text with a NUL, so none is stored.
        let [ids, clients] =
            [ids, clients].map(|all| all.into_iter().filter(|id| !id.contains('\0')).collect());
        store.find(&self.name, ids, clients).await
    }

    /// Restores Redis if it is behind, and then saves these records and those in the journal.
    pub(super) async fn save(&self, ids: &[String]) -> Result<()> {
        let Some(store) = &self.store else { return Ok(()) };
        self.in_turn(store, ids, || std::future::ready(Ok(()))).await
    }

    async fn in_turn<T, F: Future<Output = Result<T>>>(
        &self,
        store: &DurableStore,
        ids: &[String],
        work: impl Fn() -> F,
    ) -> Result<T> {
        let mut turns = 1;
        loop {
            let attempt = async {
                let turn = Turn::begin(store, &self.name, &self.copy).await?;
                let output = work().await?;
                turn.commit(ids).await.map(|()| output)
            };
            match attempt.await {
                Err(error) if Fence::caused(&error) && turns < MAX_TURNS => turns += 1,
                result => return result,
            }
        }
    }
}
