//! One collection of cached documents in Redis.

use std::collections::HashMap;

use redis::{FromRedisValue, ToRedisArgs};
use weir_core::{
    MILLISECOND,
    digest::ShortDigest,
    lookups::{CacheEntry, CacheRead, CacheWrite, Cached, Fill, Version},
};

use super::jittered;
use crate::{
    Error, Name, Redis, Result,
    budgets::{Room, Stored, Transfers, budgeted_script, count_not_kept, fetch},
};

budgeted_script!(CACHE, "cache.lua");

const INVALIDATE_BATCH_SIZE: usize = 500;

#[derive(Clone)]
pub struct Collection {
    transfers: Transfers,
    prefix: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    /// Whoever misses is to fill the cache.
    ToFill,
    /// As [`weir_core::lookups::CachePeek`] says.
    Peek,
}

/// The script's word, an answer or a version, the answer's age, and its field and stamp.
type Found = (String, Stored, u64, Vec<u8>);
type Finish<'a> = (&'a CacheEntry, &'a Version, &'a Fill);

impl Collection {
    pub fn new(redis: impl Into<Transfers>, namespace: &Name, name: &Name) -> Self {
        Self { transfers: redis.into(), prefix: format!("weir:{{{namespace}.cache.{name}}}:") }
    }

    /// Identical reads are made once.
    pub async fn read(
        &self,
        how: Reading,
        reads: &[CacheRead],
        room: &Room,
    ) -> Result<Vec<Result<Cached>>> {
        let (mut operations, mut indexes, mut asked) = (Vec::new(), HashMap::new(), Vec::new());
        for read in reads {
            let missing = read.missing_variant.as_ref().map_or(&[][..], |variant| variant);
            let part = if read.meta { "m" } else { "d" };
            let operation = (&read.entry.document, (part, &read.entry.variant[..], missing));
            let index = *indexes.entry(operation).or_insert(operations.len());
            let is_first = index == operations.len();
            operations.extend(is_first.then_some(operation));
            asked.push((index, is_first));
        }
        let verb = if how == Reading::Peek { "peek" } else { "read" };
        let found: Vec<Found> = self.run(&self.transfers.redis, verb, operations).await?;

        let mut wanted = Vec::new();
        for (read, (index, _)) in reads.iter().zip(&asked) {
            if let Some((_, stored, _, place)) = found.get(*index).filter(|it| it.0 == "hit") {
                wanted.push(((read.entry.document, place.clone()), stored.clone()));
            }
        }
        let get = |(document, place), size| self.answer(document, place, size);
        let mut answers = fetch(room, wanted, get).await.into_iter();

        let cached = |(index, is_first): (usize, bool)| {
            let Some((what, stored, age, _)) = found.get(index) else { return Ok(Cached::Bypass) };
            Ok(match (what.as_str(), stored) {
                ("hit", _) => {
                    // If it has just been dropped, asking again gives a miss.
                    let answer =
                        answers.next().transpose()?.flatten().ok_or_else(Error::no_room)?;
                    Cached::Hit { answer, age: age * MILLISECOND }
                }
                ("lease", _) if !is_first => Cached::Filling,
                ("lease" | "miss", Stored::Inline(version)) => {
                    version[..].try_into().map_or(Cached::Bypass, Cached::Miss)
                }
                ("filling", _) => Cached::Filling,
                _ => Cached::Bypass,
            })
        };
        Ok(asked.into_iter().map(cached).collect())
    }

    /// The answer that the script found, unless it has been dropped or replaced since.
    async fn answer(
        &self,
        document: ShortDigest,
        place: Vec<u8>,
        size: usize,
    ) -> Result<Option<Vec<u8>>> {
        let Some((field, stamp)) = place.split_at_checked(1 + size_of::<ShortDigest>()) else {
            return Ok(None);
        };
        let mut command = redis::cmd("HMGET");
        command.arg(self.key(&document)).arg([b"t", &field[1..]].concat()).arg(field);
        let (stamp_now, answer): (Option<Vec<u8>>, Option<Vec<u8>>) =
            self.transfers.read(size, command).await?;
        Ok(answer.filter(|_| stamp_now.as_deref() == Some(stamp)))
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
        self.run::<()>(&self.transfers.redis, "fence", fences).await?;
        self.invalidate(&invalid).await?;
        if clear {
            self.clear().await?;
        }
        let slot_and_size = |(.., fill): &Finish<'_>| match fill {
            Fill::Store { detail, meta, .. } => {
                (0, detail.len() + meta.as_ref().map_or(0, Vec::len))
            }
            Fill::Uncacheable | Fill::Abandoned => (0, 0),
        };
        let finish = |redis, fills| self.finish(redis, fills);
        let dropped = self.transfers.write(fills, slot_and_size, finish).await;
        count_not_kept("document", dropped.iter().filter(|it| **it == Ok(true)).count());
        dropped.into_iter().try_for_each(|dropped| dropped.map(drop))
    }

    /// For each fill, whether it was dropped for want of memory.
    async fn finish(&self, redis: Redis, fills: Vec<Finish<'_>>) -> Result<Vec<bool>> {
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
        self.run(&redis, "finish", operations.collect()).await
    }

    pub async fn invalidate(&self, documents: &[ShortDigest]) -> Result<()> {
        for chunk in documents.chunks(INVALIDATE_BATCH_SIZE) {
            let operations = chunk.iter().map(|document| (document, None::<u8>)).collect();
            self.run::<()>(&self.transfers.redis, "invalidate", operations).await?;
        }
        Ok(())
    }

    pub async fn clear(&self) -> Result<()> {
        self.transfers.redis.run(redis::cmd("DEL").arg(self.epoch_key())).await
    }

    /// What the keys of this collection, and of no other, start with.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    fn key(&self, document: &ShortDigest) -> String {
        self.prefix.clone() + &hex::encode(document)
    }

    fn epoch_key(&self) -> String {
        [&self.prefix, "epoch"].concat()
    }

    async fn run<T: FromRedisValue>(
        &self,
        redis: &Redis,
        verb: &str,
        operations: Vec<(&ShortDigest, impl ToRedisArgs + Sync)>,
    ) -> Result<Vec<T>> {
        if operations.is_empty() {
            return Ok(Vec::new());
        }
        let mut keys = vec![self.epoch_key(), [&self.prefix, "server"].concat()];
        let (documents, arguments): (Vec<_>, Vec<_>) = operations.into_iter().unzip();
        keys.extend(documents.into_iter().map(|key: &ShortDigest| self.key(key)));
        let random: Version = rand::random();
        redis.eval(&CACHE, &keys, (verb, &random[..], arguments)).await
    }
}
