//! A bloom's copy in Redis, which spares other replicas a scan of the table.
//!
//! It is one hash: `manifest` is JSON, and the fields `0`, `1`, … are runs of pages.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use weir_core::{
    Micros,
    lookups::bloom::{Bloom, MAX_PAGES},
};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Definition,
    copy::{BloomCopy, CopyState},
};
use crate::{
    Background, Redis, Result,
    stores::{
        now,
        redis::{script, to_json},
    },
};

script!(SWAP, "swap.lua");

const FORMAT: u8 = 1;
const PAGES_PER_FIELD: usize = 128;
const DRAFT_TTL_SECONDS: i64 = 600;
const LOCK_TTL: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    format: u8,
    pub state: CopyState,
    pub saved: Micros,
    /// One for each field, to detect one that is truncated or from another save.
    checksums: Vec<u64>,
}

#[derive(Clone)]
pub struct BloomStore {
    redis: Redis,
    prefix: String,
}

impl BloomStore {
    pub fn new(redis: Redis, definition: &Definition) -> Self {
        Self {
            redis,
            prefix: format!("weir:{{{}.bloom.{}}}:", definition.namespace, definition.name),
        }
    }

    fn key(&self, name: &str) -> String {
        [&self.prefix, name].concat()
    }

    pub async fn manifest(&self) -> Result<Option<Manifest>> {
        let json: Vec<u8> = self.field("manifest").await?;
        let manifest = serde_json::from_slice::<Manifest>(&json).ok();
        Ok(manifest.filter(|found| found.format == FORMAT && found.state.layout.pages <= MAX_PAGES))
    }

    /// `None` if the pages are not the ones that the manifest describes.
    pub async fn load(&self, manifest: Manifest) -> Result<Option<BloomCopy>> {
        let mut bloom = Bloom::empty(manifest.state.layout);
        for (index, run) in bloom.pages_mut().chunks_mut(PAGES_PER_FIELD).enumerate() {
            let (run, bytes) = (run.as_flattened_mut(), self.field(&index.to_string()).await?);
            if bytes.len() != run.len() || manifest.checksums.get(index) != Some(&xxh3_64(&bytes)) {
                return Ok(None);
            }
            run.copy_from_slice(&bytes);
        }
        Ok(Some(BloomCopy { bloom, state: manifest.state }))
    }

    pub async fn save(&self, copy: &BloomCopy) -> Result<()> {
        let draft = self.key(&format!("draft:{:x}", rand::random::<u64>()));
        let saved = self.save_via_draft(&draft, copy).await;
        if saved.is_err() {
            // The draft may be what has filled Redis. If this fails too, it expires.
            let _ = self.redis.run::<()>(redis::cmd("UNLINK").arg(draft)).await;
        }
        saved
    }

    async fn save_via_draft(&self, draft: &str, copy: &BloomCopy) -> Result<()> {
        let mut checksums = Vec::new();
        for (index, run) in copy.bloom.pages().chunks(PAGES_PER_FIELD).enumerate() {
            let mut write = redis::pipe();
            write.hset(draft, index, run.as_flattened()).expire(draft, DRAFT_TTL_SECONDS);
            self.redis.run_all::<()>(&write).await?;
            checksums.push(xxh3_64(run.as_flattened()));
        }
        let fields = checksums.len() + 1;
        let manifest =
            Manifest { format: FORMAT, state: copy.state.clone(), saved: now(), checksums };
        self.redis
            .run::<()>(redis::cmd("HSET").arg((draft, "manifest", to_json(&manifest))))
            .await?;
        self.redis.eval(&SWAP, &[draft, &self.key("pages")], fields).await
    }

    pub async fn delete(&self) -> Result<()> {
        self.redis.run(redis::cmd("UNLINK").arg(self.key("pages"))).await
    }

    /// Runs `work` unless another process is building or saving. The lock only saves effort: two
    /// writers would each save a whole and correct copy.
    pub async fn try_with_lock<T>(
        &self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<Option<T>> {
        let (key, ttl) = (self.key("lock"), LOCK_TTL.as_secs());
        if !self.redis.run(redis::cmd("SET").arg((&key, 1, "NX", "EX", ttl))).await? {
            return Ok(None);
        }
        let (redis, held) = (self.redis.clone(), key.clone());
        let renewal = Background::every(LOCK_TTL / 5, "hold a bloom's lock", move || {
            let (redis, held) = (redis.clone(), held.clone());
            async move { redis.run(redis::cmd("EXPIRE").arg((held, ttl))).await }
        });
        let result = work.await;
        drop(renewal);
        // If this fails, the lock expires.
        let _ = self.redis.run::<()>(redis::cmd("DEL").arg(key)).await;
        result.map(Some)
    }

    async fn field(&self, name: &str) -> Result<Vec<u8>> {
        self.redis.run(redis::cmd("HGET").arg(self.key("pages")).arg(name)).await
    }
}
