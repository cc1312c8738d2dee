//! Gets a replica a good copy of a bloom, and keeps the saved one fresh.

use std::time::Duration;

use serde::Serialize;
use weir_core::lookups::{
    IdKind,
    bloom::{self, Bloom, PAGE_BYTES},
};

use super::{
    Column, Definition,
    copy::{self, BloomCopy, Read},
    preload::{Progress, preload},
    saved::{BloomStore, Manifest},
};
use crate::{ErrorKind, Redis, Result, stores::now};

/// A bloom's size and readiness.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
#[deny(missing_docs)]
pub struct Status {
    /// The name that a lookup's `bloom` refers to.
    pub name: String,
    /// The type of its ids.
    pub kind: IdKind,
    /// Where its ids are. For a set, that is a table of Weir's own.
    #[serde(flatten)]
    pub column: Column,
    /// Why the bloom refuses nothing now, if that is so.
    pub not_ready: Option<String>,
    /// About how many ids it holds.
    pub ids: u64,
    /// How many it can hold before the service builds a larger one.
    pub capacity: u64,
    /// Its size in Redis, in each replica and in each Envoy.
    pub bytes: usize,
    /// The share of its bits that are set.
    pub fill: f64,
    /// The share of absent ids that pass, estimated from `fill`.
    pub false_positive_rate: f64,
}

/// What a replica holds now.
#[derive(Clone, Copy)]
pub(super) struct LocalCopy {
    pub seed: u64,
    pub outgrown: bool,
}

pub(super) enum Upkeep {
    Nothing,
    Adopt(BloomCopy),
    /// The saved copy is lost or old, and the one that the replica holds should take its place.
    Save,
}

/// Builds, saves, inspects and detaches one bloom.
#[derive(Clone)]
pub struct BloomManager {
    pub(super) definition: Definition,
    store: BloomStore,
}

impl BloomManager {
    pub fn new(redis: Redis, definition: Definition) -> Self {
        Self { store: BloomStore::new(redis, &definition), definition }
    }

    /// Builds the bloom afresh and saves it. Replicas swap it in within seconds.
    pub async fn rebuild(&self, progress: Progress<'_>) -> Result<Status> {
        loop {
            if let Some(copy) = self.store.try_with_lock(self.build(progress)).await? {
                return Ok(self.describe(Some(&copy), None));
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    pub async fn status(&self) -> Result<Status> {
        let signature = match copy::signature(&self.definition).await {
            Err(problem) if problem.kind() == ErrorKind::Invalid => {
                return Ok(self.describe(None, Some(problem.to_string())));
            }
            signature => signature?,
        };
        let copy = self.load(self.store.manifest().await?, &signature).await?;
        let waiting =
            "it is not built yet, or the table has changed; a rebuild or the service builds it";
        Ok(self.describe(copy.as_ref(), copy.is_none().then(|| waiting.to_owned())))
    }

    pub async fn detach(&self) -> Result<()> {
        self.definition.drop_from_source().await?;
        self.store.delete().await
    }

    pub(super) async fn upkeep(
        &self,
        local: Option<LocalCopy>,
        save_every: Duration,
    ) -> Result<Upkeep> {
        let manifest = self.store.manifest().await?;
        let own =
            manifest.as_ref().filter(|m| local.is_some_and(|it| it.seed == m.state.layout.seed));
        let fresh = own.is_some_and(|m| now().abs_diff(m.saved) < save_every.as_micros() as u64);
        let seen = manifest.as_ref().map(|manifest| manifest.saved);
        if own.is_none() {
            let signature = copy::signature(&self.definition).await?;
            if let Some(copy) = self.load(manifest, &signature).await? {
                return Ok(Upkeep::Adopt(copy));
            }
        }
        if local.is_some_and(|local| !local.outgrown) {
            return Ok(if fresh { Upkeep::Nothing } else { Upkeep::Save });
        }
        let built = self.store.try_with_lock(async {
            // Another replica may have finished a build since the manifest was read.
            let unchanged = self.store.manifest().await?.map(|manifest| manifest.saved) == seen;
            if unchanged { self.build(&|_, _| {}).await.map(Some) } else { Ok(None) }
        });
        Ok(built.await?.flatten().map_or(Upkeep::Nothing, Upkeep::Adopt))
    }

    pub(super) async fn save(&self, copy: BloomCopy) -> Result<Upkeep> {
        self.store.try_with_lock(self.store.save(&copy)).await.map(|_| Upkeep::Nothing)
    }

    async fn build(&self, progress: Progress<'_>) -> Result<BloomCopy> {
        let copy = preload(&self.definition, progress).await?;
        self.store.save(&copy).await?;
        metrics::counter!("weir_bloom_builds_total", &self.definition.labels()).increment(1);
        Ok(copy)
    }

    /// The saved copy, if it is whole and the feed can bring it up to date.
    async fn load(&self, manifest: Option<Manifest>, signature: &str) -> Result<Option<BloomCopy>> {
        let Some(manifest) = manifest.filter(|found| found.state.signature == signature) else {
            return Ok(None);
        };
        let Some(mut copy) = self.store.load(manifest).await? else { return Ok(None) };
        let read = copy.catch_up(&self.definition, copy::MAX_READ_TIMEOUT, |_, _| {}).await?;
        Ok((read == Read::CaughtUp).then_some(copy))
    }

    fn describe(&self, copy: Option<&BloomCopy>, not_ready: Option<String>) -> Status {
        let Definition { name, kind, ids, false_positive_rate: rate, .. } = &self.definition;
        let fill = copy.map_or(0.0, |copy| fill_ratio(&copy.bloom));
        Status {
            name: name.to_string(),
            kind: *kind,
            column: ids.clone(),
            not_ready,
            ids: copy.map_or(0, |copy| copy.state.ids),
            capacity: copy.map_or(0, |copy| copy.state.layout.capacity(*rate)),
            bytes: copy.map_or(0, |copy| copy.bloom.pages().len() * PAGE_BYTES),
            fill,
            false_positive_rate: bloom::false_positive_rate(fill),
        }
    }
}

/// The share of bits that are set, in the first pages. Ids spread evenly, so a few will do.
pub(super) fn fill_ratio(bloom: &Bloom) -> f64 {
    let sample = bloom.pages()[..bloom.pages().len().min(64)].as_flattened();
    let set: u64 = sample.iter().map(|byte| u64::from(byte.count_ones())).sum();
    set as f64 / (sample.len() * 8).max(1) as f64
}
