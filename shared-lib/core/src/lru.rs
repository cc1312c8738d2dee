//! A cache that is bounded in bytes.

use std::{borrow::Borrow, hash::Hash};

use hashlink::LruCache;

/// What the map spends on an entry, besides its key and value.
const ENTRY_OVERHEAD: usize = 48;

pub struct Lru<K, V> {
    entries: LruCache<K, (V, usize)>,
    budget: usize,
    used: usize,
}

impl<K: Hash + Eq, V> Lru<K, V> {
    pub fn new(budget: usize) -> Self {
        Self { entries: LruCache::new_unbounded(), budget, used: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn get<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        self.entries.get_mut(key).map(|(value, _)| value)
    }

    /// `heap` is how many bytes the key and the value own beyond their own size.
    pub fn insert(&mut self, key: K, value: V, heap: usize) {
        self.remove(&key);
        let weight = heap.saturating_add(size_of::<(K, V)>() + ENTRY_OVERHEAD);
        if weight > self.budget {
            return;
        }
        while self.used > self.budget - weight {
            let Some((_, (_, freed))) = self.entries.remove_lru() else { break };
            self.used -= freed;
        }
        self.used += weight;
        self.entries.insert(key, (value, weight));
    }

    pub fn remove<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let (value, weight) = self.entries.remove(key)?;
        self.used -= weight;
        Some(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_entry_makes_room() {
        let mut cache = Lru::new(2_500);
        cache.insert(1, (), 1_000);
        cache.insert(2, (), 1_000);
        cache.get(&1);
        cache.insert(3, (), 1_000);
        cache.insert(4, (), 9_000);
        assert_eq!([1, 2, 3, 4].map(|key| cache.get(&key).is_some()), [true, false, true, false]);
    }
}
