//! One collection of cached documents in Redis.

use redis::{FromRedisValue, ToRedisArgs};
use weir_core::{
    MILLISECOND,
    digest::ShortDigest,
    lookups::{CacheEntry, CacheRead, CacheWrite, Cached, Fill, Version},
};

use super::jittered;
use crate::{Name, Redis, Result, stores::redis::script};

script!(CACHE, "cache.lua");

const INVALIDATE_BATCH_SIZE: usize = 500;

#[derive(Clone)]
pub struct Collection {
    redis: Redis,
    prefix: String,
}

impl Collection {
    pub fn new(redis: Redis, namespace: &Name, name: &Name) -> Self {
        Self { redis, prefix: format!("weir:{{{namespace}.cache.{name}}}:") }
    }

    pub async fn read(&self, reads: &[&CacheRead]) -> Result<Vec<Cached>> {
        let operations = reads.iter().map(|read| {
            let missing = read.missing_variant.as_ref().map_or(&[][..], |variant| variant);
            let part = if read.meta { "m" } else { "d" };
            (&read.entry.document, (part, &read.entry.variant[..], missing))
        });
        let found: Vec<Option<(String, Vec<u8>, u64)>> =
            self.run("read", operations.collect()).await?;
        let cached = |(what, value, age): (String, Vec<u8>, u64)| match what.as_str() {
            "hit" => Cached::Hit { answer: value, age: age * MILLISECOND },
            "miss" => value.try_into().map_or(Cached::Bypass, Cached::Miss),
            "filling" => Cached::Filling,
            _ => Cached::Bypass,
        };
        Ok(found.into_iter().map(|found| found.map_or(Cached::Bypass, cached)).collect())
    }

    /// Fills come last, so that none outlives a write of the same batch.
    pub async fn write(&self, writes: &[CacheWrite]) -> Result<()> {
        let (mut clear, mut invalid, mut fences, mut fills) = (false, vec![], vec![], vec![]);
        for write in writes {
            match write {
                CacheWrite::Clear { .. } => clear = true,
                CacheWrite::Invalidate { document, .. } => invalid.push(*document),
                CacheWrite::Begin { document, writer, .. } => {
                    fences.push((document, ("begin", &writer[..])));
                }
                CacheWrite::End { document, writer, finished, .. } => {
                    let step = if *finished { "finished" } else { "abandoned" };
                    fences.push((document, (step, &writer[..])));
                }
                CacheWrite::Finish { entry, version, fill } => fills.push((entry, version, fill)),
            }
        }
        self.run::<()>("fence", fences).await?;
        self.invalidate(&invalid).await?;
        if clear {
            self.clear().await?;
        }
        self.finish(&fills).await
    }

    async fn finish(&self, fills: &[(&CacheEntry, &Version, &Fill)]) -> Result<()> {
        let operations = fills.iter().map(|&(entry, version, fill)| {
            let none = &[][..];
            let (how, variant, ttl, detail, meta) = match fill {
                Fill::Store { variant, ttl, detail, meta } => {
                    let ttl = jittered(*ttl).as_millis() as u64;
                    ("store", &variant[..], ttl, &detail[..], meta.as_deref().unwrap_or(none))
                }
                Fill::Uncacheable => ("uncacheable", none, 0, none, none),
                Fill::Abandoned => ("abandoned", none, 0, none, none),
            };
            (&entry.document, (&version[..], &entry.variant[..], how, variant, ttl, detail, meta))
        });
        self.run::<()>("finish", operations.collect()).await.map(drop)
    }

    pub async fn invalidate(&self, documents: &[ShortDigest]) -> Result<()> {
        for chunk in documents.chunks(INVALIDATE_BATCH_SIZE) {
            let operations = chunk.iter().map(|document| (document, None::<u8>)).collect();
            self.run::<()>("invalidate", operations).await?;
        }
        Ok(())
    }

    pub async fn clear(&self) -> Result<()> {
        self.redis.run(redis::cmd("DEL").arg(self.epoch_key())).await
    }

    /// What the keys of this collection, and of no other, start with.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    fn epoch_key(&self) -> String {
        [&self.prefix, "epoch"].concat()
    }

    async fn run<T: FromRedisValue>(
        &self,
        verb: &str,
        operations: Vec<(&ShortDigest, impl ToRedisArgs + Sync)>,
    ) -> Result<Vec<T>> {
        if operations.is_empty() {
            return Ok(Vec::new());
        }
        let mut keys = vec![self.epoch_key(), [&self.prefix, "server"].concat()];
        let (documents, arguments): (Vec<_>, Vec<_>) = operations.into_iter().unzip();
        keys.extend(
            documents.into_iter().map(|key: &ShortDigest| self.prefix.clone() + &hex::encode(key)),
        );
        let random: Version = rand::random();
        self.redis.eval(&CACHE, &keys, (verb, &random[..], arguments)).await
    }
}
