//! Compares the two stores page by page, to save what no journal names: all that release 0.1.0
//! writes, and changes that have dropped out of a full journal.

use std::collections::BTreeSet;

use super::{
    Collection, DurableStore, PAGE, Record,
    copy::{Fence, Version},
};
use crate::Result;

/// Two walks, since each store may hold ids that the other lacks.
pub struct Audit {
    redis_cursor: u64,
    postgres_cursor: String,
    /// How many more times each walk must reach its end before the audit may slow down.
    urgent_laps: [u8; 2],
}

impl Audit {
    /// The first lap is urgent.
    pub fn new() -> Self {
        Self { redis_cursor: 0, postgres_cursor: String::new(), urgent_laps: [1; 2] }
    }

    pub fn is_urgent(&self) -> bool {
        self.urgent_laps != [0; 2]
    }

    pub async fn step(&mut self, collection: &Collection, store: &DurableStore) -> Result<()> {
        let Collection { name, copy, .. } = collection;
        // Redis is marked before Postgres commits, so in this order a sound copy is never behind.
        let Version { origin, number: saved_version } = store.version(name).await?;
        let copied_version = copy.status().await?.fence.version(origin).number;
        if copied_version < saved_version || saved_version == 0 {
            return collection.save(&[]).await;
        }

        let (redis_cursor, in_redis) = copy.scan(self.redis_cursor).await?;
        let ids = in_redis.iter().map(|(id, _)| id.as_str()).collect();
        let their_saved = store.find(name, ids, Vec::new()).await?;
        let saved = store.page_after(name, &self.postgres_cursor).await?;
        let ids: Vec<_> = saved.iter().map(|(id, _)| id.clone()).collect();
        let their_copies = copy.read(&Fence::default(), &ids).await?;

        // These are only suspects. `save` reads them again, under the lock and after any restore.
        let mut differing = ids_not_in(&their_saved, in_redis);
        differing.extend(ids_not_in(&saved, their_copies));
        if !differing.is_empty() {
            // A difference that no change in between explains seldom comes alone.
            let after = copy.status().await?;
            let is_quiet =
                !after.has_unsaved && after.fence.version(origin).number == saved_version;
            if is_quiet && !self.is_urgent() {
                self.urgent_laps = [2; 2];
            }
            collection.save(&Vec::from_iter(differing)).await?;
        }

        self.redis_cursor = redis_cursor;
        self.postgres_cursor = ids.get(PAGE - 1).cloned().unwrap_or_default();
        let ended = [redis_cursor == 0, self.postgres_cursor.is_empty()];
        for (laps, ended) in self.urgent_laps.iter_mut().zip(ended) {
            *laps = laps.saturating_sub(ended.into());
        }
        Ok(())
    }
}

fn ids_not_in(saved: &[Record], copies: Vec<Record>) -> BTreeSet<String> {
    let saved: BTreeSet<_> = saved.iter().collect();
    copies.into_iter().filter(|copy| !saved.contains(copy)).map(|(id, _)| id).collect()
}
