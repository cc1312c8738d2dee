//! Stores overrides. One list of JSON is the record, and is what Postgres keeps. `charge.lua` reads
//! packed copies, which in a Cluster lie with their shards.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::json;
use weir_core::{Micros, limits::Quota};

use super::script;
use crate::{
    Name, Redis, Result,
    durable::{Collection, Kind, collection_script},
    stores::redis::{script, to_json},
};

script!(PACKED, "override.lua");
script!(TIME, "time.lua");
collection_script!(CHANGE, "override_change.lua");
collection_script!(LIST, "override_list.lua");

pub(crate) static OVERRIDES: Kind = Kind {
    name: "overrides",
    tag_suffix: "",
    keys: &["override-journal", "override-list"],
    change: &CHANGE,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Override {
    pub limit: String,
    pub subject: BTreeMap<String, String>,
    pub quota: Quota,
    pub expires: Micros,
    /// The counter's.
    pub(super) key: String,
}

impl Override {
    fn packed(&self) -> Vec<u8> {
        let mut packed = Vec::new();
        script::pack_quota(&self.quota, &mut packed);
        packed.extend((self.expires as f64).to_be_bytes());
        packed
    }
}

#[derive(Clone)]
pub(crate) struct Overrides {
    redis: Redis,
    namespace: Name,
    pub list: Collection,
}

/// By the counter's key.
type Packed = BTreeMap<String, Vec<u8>>;

impl Overrides {
    pub fn new(redis: Redis, namespace: Name) -> Self {
        Self { list: Collection::new(&OVERRIDES, redis.clone(), &namespace), redis, namespace }
    }

    pub async fn all(&self) -> Result<Vec<Override>> {
        self.list.sync().await?;
        Ok(self.listed().await?.1)
    }

    /// On the clock that will judge this counter's override.
    pub async fn expiry(&self, key: &str, ttl: Duration) -> Result<Micros> {
        let now: Micros = self.redis.eval(&TIME, &[key], None::<u8>).await?;
        Ok(now + ttl.as_micros() as Micros)
    }

    /// `None` removes the counter's override.
    pub async fn put(&self, key: &str, value: Option<&Override>) -> Result<()> {
        let change = json!({ "key": key, "value": value.map(to_json) });
        self.list.change::<()>(&change.to_string()).await?;
        let packed = value.map(Override::packed).unwrap_or_default();
        self.redis.eval(&PACKED, &[self.hash_of(key)], (key, packed)).await
    }

    /// Makes the packed copies agree with the list. Any node may have lost data by itself.
    pub async fn repair(&self) -> Result<()> {
        let shards = (0..=u8::MAX).map(Some).chain([None]);
        let hashes: BTreeSet<_> = shards
            .map(|shard| script::overrides_key(&self.redis, &self.namespace, shard))
            .collect();
        // Read before the list, which `put` writes first, so that no newer copy is undone.
        let copies = join_all(hashes.iter().map(|hash| self.read_packed(hash))).await;
        let (is_verified, listed) = self.listed().await?;
        if !is_verified {
            return Ok(());
        }
        let mut wanted: BTreeMap<String, Packed> = BTreeMap::new();
        for one in listed {
            wanted.entry(self.hash_of(&one.key)).or_default().insert(one.key.clone(), one.packed());
        }
        let mut result = Ok(());
        for (hash, found) in hashes.iter().zip(copies) {
            let wanted = wanted.remove(hash).unwrap_or_default();
            result = result.and(async { self.repair_hash(hash, &found?, wanted).await }.await);
        }
        result
    }

    async fn repair_hash(&self, hash: &str, found: &Packed, mut wanted: Packed) -> Result<()> {
        let unlisted = found.keys().filter(|key| !wanted.contains_key(*key));
        let unlisted: Vec<_> = unlisted.map(String::as_str).collect();
        // Release 0.1.0 lists an override last, so one that Postgres never knew may be new.
        if !unlisted.is_empty() {
            let removed = self.list.saved(unlisted, Vec::new()).await?;
            wanted.extend(removed.into_iter().map(|(key, _)| (key, Vec::new())));
        }
        for (key, packed) in wanted {
            let current = found.get(&key).cloned().unwrap_or_default();
            if current != packed {
                self.redis.eval::<()>(&PACKED, &[hash], (key, packed, current)).await?;
            }
        }
        Ok(())
    }

    async fn read_packed(&self, hash: &str) -> Result<Packed> {
        self.redis.run(redis::cmd("HGETALL").arg(hash)).await
    }

    /// Whether the list is verified, and its entries. One that this release cannot read is left out.
    async fn listed(&self) -> Result<(bool, Vec<Override>)> {
        let (is_verified, all): (bool, Vec<String>) = self.list.read(&LIST, None::<u8>).await?;
        Ok((is_verified, all.iter().flat_map(|json| serde_json::from_str(json)).collect()))
    }

    /// The hash that holds this counter's packed override.
    fn hash_of(&self, key: &str) -> String {
        match key.rsplit_once(':') {
            Some((shard, _)) if self.redis.is_cluster() => format!("{shard}:overrides"),
            _ => script::overrides_key(&self.redis, &self.namespace, None),
        }
    }
}
