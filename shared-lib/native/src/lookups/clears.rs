//! Clears a collection that may have missed a write, before this replica reads it.
//!
//! Proxies cannot report writes while the service or Redis is down. So a collection is suspect when
//! the replica starts, and again whenever a write to it fails.

use std::{
    mem::DropGuard,
    sync::{Mutex, MutexGuard, PoisonError},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use weir_core::{lookups::CacheWrite, lru::Lru};

use super::cache::Collection;
use crate::Result;

/// Room for tens of thousands of collections. One that is forgotten is only cleared once more.
const BUDGET_BYTES: usize = 16 << 20;
const CLEAR_BYTES: usize = 256;

/// Concurrent reads wait on the same attempt.
type Clear = Shared<BoxFuture<'static, Result<()>>>;

/// Each collection's clear, finished or under way. A collection with no entry is suspect.
pub struct Clears(Mutex<Lru<String, Clear>>);

impl Default for Clears {
    fn default() -> Self {
        Self(Mutex::new(Lru::new(BUDGET_BYTES)))
    }
}

impl Clears {
    pub async fn before_read(&self, collection: &Collection) -> Result<()> {
        self.clear_of(collection).await
    }

    /// A write whose caller stopped waiting counts as failed, since its end is never seen.
    pub async fn write(&self, collection: &Collection, writes: &[CacheWrite]) -> Result<()> {
        let unconfirmed = DropGuard::new(collection.prefix(), |key| drop(self.lock().remove(key)));
        collection.write(writes).await?;
        DropGuard::dismiss(unconfirmed);
        Ok(())
    }

    fn clear_of(&self, collection: &Collection) -> Clear {
        let (mut clears, key) = (self.lock(), collection.prefix());
        if let Some(clear) = clears.get(key).filter(|clear| !matches!(clear.peek(), Some(Err(_)))) {
            return clear.clone();
        }
        let own = collection.clone();
        let clear = async move { own.clear().await }.boxed().shared();
        clears.insert(key.to_owned(), clear.clone(), key.len() + CLEAR_BYTES);
        clear
    }

    fn lock(&self) -> MutexGuard<'_, Lru<String, Clear>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
