//! Carries the feed's changes to the cache, in a separate task so that Redis cannot delay a check.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::{sync::Notify, time::Instant};
use weir_core::{digest::ShortDigest, lookups::document_key};

use super::cache::Collection;
use crate::Background;

/// Beyond this many changed ids, it is cheaper to drop the whole collection. The triggers rely on
/// this: they record only one more than this of a statement's changes.
const MAX_IDS: usize = 20_000;
/// The cache is bypassed when it may be further behind the table than this.
const MAX_LAG: Duration = Duration::from_millis(900);

pub enum Changes {
    Documents(Vec<ShortDigest>),
    Everything,
}

impl Default for Changes {
    fn default() -> Self {
        Self::Documents(Vec::new())
    }
}

impl Changes {
    pub fn add(&mut self, id: &str) {
        if let Self::Documents(documents) = self {
            documents.push(document_key(id));
            if documents.len() > MAX_IDS {
                *self = Self::Everything;
            }
        }
    }

    fn merge(&mut self, other: Self) {
        match (&mut *self, other) {
            (Self::Documents(own), Self::Documents(more)) if own.len() <= MAX_IDS => {
                own.extend(more);
            }
            _ => *self = Self::Everything,
        }
    }
}

#[derive(Default)]
struct State {
    pending: Changes,
    /// When the latest feed read began.
    read_at: Option<Instant>,
    /// The cache knows of every commit before this moment.
    current_at: Option<Instant>,
}

#[derive(Default)]
pub struct Invalidator {
    state: Mutex<State>,
    pushed: Notify,
}

impl Invalidator {
    pub fn start(collection: Collection) -> (Arc<Self>, Background) {
        let invalidator = Arc::new(Self::default());
        let own = invalidator.clone();
        let task = Background::spawn(async move {
            loop {
                own.pushed.notified().await;
                own.apply(&collection).await;
            }
        });
        (invalidator, task)
    }

    pub fn push(&self, changes: Changes, read_at: Instant) {
        let mut state = self.state();
        state.pending.merge(changes);
        state.read_at = Some(read_at);
        self.pushed.notify_one();
    }

    pub fn is_current(&self) -> bool {
        self.state().current_at.is_some_and(|at| at.elapsed() < MAX_LAG)
    }

    async fn apply(&self, collection: &Collection) {
        let (changes, read_at) = {
            let mut state = self.state();
            (std::mem::take(&mut state.pending), state.read_at)
        };
        let applied = match &changes {
            Changes::Documents(documents) => collection.invalidate(documents).await,
            Changes::Everything => collection.clear().await,
        };
        match applied {
            Ok(()) => self.state().current_at = read_at,
            Err(_) => self.state().pending.merge(changes),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
