//! How much each caller has lately stored in Redis through this replica, so that a Redis that is
//! nearly full can refuse the heaviest first.

use std::{
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use weir_core::lru::Lru;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::Name;

/// Room for some 40,000 callers. A busy one is never the one that is forgotten.
const BUDGET_BYTES: usize = 4 << 20;
const HALF_LIFE: Duration = Duration::from_secs(3600);

pub struct Weights(Mutex<Lru<u64, (f64, Instant)>>);

impl Default for Weights {
    fn default() -> Self {
        Self(Mutex::new(Lru::new(BUDGET_BYTES)))
    }
}

impl Weights {
    /// Adds `bytes` for the caller that an unsealed note names, and returns its weight before that.
    pub fn add(&self, namespace: &Name, note: &str, bytes: usize) -> u64 {
        let caller = xxh3_64_with_seed(caller(note).as_bytes(), xxh3_64(namespace.as_bytes()));
        let mut weights = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let weight = weights.get(&caller).map_or(0.0, |(weight, at)| {
            *weight * 0.5_f64.powf(at.elapsed().div_duration_f64(HALF_LIFE))
        });
        if bytes > 0 {
            weights.insert(caller, (weight + bytes as f64, Instant::now()), 0);
        }
        weight as u64
    }
}

/// A key is a digest, so only the note tells whose it is. That is `METHOD PATH by CALLER`, perhaps
/// followed by `with key KEY`, or else `message "ID" for "CONSUMER"`.
fn caller(note: &str) -> &str {
    let split = match note.strip_prefix("message \"") {
        Some(message) => message.rsplit_once("\" for \""),
        None => note.split_once(" by "),
    };
    let caller = split.map_or("", |(_, caller)| caller);
    caller.split_once(" with key ").map_or(caller, |(caller, _)| caller)
}
