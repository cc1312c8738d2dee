//! Bytes that many requests draw on. Whoever holds most is refused first.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::INLINE_BYTES;

/// A room up to this size may use all of its budget.
const LIGHT_BYTES: usize = 128 << 10;
/// A room up to this size may use three quarters of it, and a larger one half.
const MEDIUM_BYTES: usize = 2 << 20;

/// Clones share their count.
#[derive(Clone)]
pub struct Budget {
    total: usize,
    per_room: usize,
    used: Arc<AtomicUsize>,
}

/// One request's part of a [`Budget`]. It is given back when the last clone is dropped.
#[derive(Clone)]
pub struct Room(Arc<Held>);

struct Held {
    budget: Budget,
    bytes: AtomicUsize,
}

impl Budget {
    pub fn new(total: usize) -> Self {
        Self { total, per_room: usize::MAX, used: Arc::default() }
    }

    /// A room that holds this much takes only small values.
    #[must_use]
    pub fn per_room(self, per_room: usize) -> Self {
        Self { per_room, ..self }
    }

    pub fn room(&self) -> Room {
        Room(Arc::new(Held { budget: self.clone(), bytes: AtomicUsize::new(0) }))
    }
}

impl Room {
    pub fn unlimited() -> Self {
        Budget::new(usize::MAX).room()
    }

    /// Counts these bytes, unless they do not fit.
    #[must_use]
    pub fn take(&self, bytes: usize) -> bool {
        let (budget, held) = (&self.0.budget, self.0.bytes.load(Relaxed));
        if held >= budget.per_room && bytes > INLINE_BYTES {
            return false;
        }
        let ceiling = match held.saturating_add(bytes) {
            after if after <= LIGHT_BYTES => budget.total,
            after if after <= MEDIUM_BYTES => budget.total / 4 * 3,
            _ => budget.total / 2,
        };
        let add = |used: usize| used.checked_add(bytes).filter(|used| *used <= ceiling);
        let fits = budget.used.try_update(Relaxed, Relaxed, add).is_ok();
        if fits {
            self.0.bytes.fetch_add(bytes, Relaxed);
        }
        fits
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(*self.bytes.get_mut(), Relaxed);
    }
}
