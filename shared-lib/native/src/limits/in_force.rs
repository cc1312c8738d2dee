//! Puts overrides in force. Each replica keeps a fresh copy of the list, and changes a charge's
//! quota before Redis sees it.

use std::{
    cmp::Reverse,
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use weir_core::{
    limits::{Charge, Quota},
    lru::Lru,
};

use super::{
    Override, Overrides,
    overrides::{Listing, digest},
    script::counter_key,
};
use crate::{Name, Redis, lock};

/// A copy this old is read again in the background.
const REFRESH_AFTER: Duration = Duration::from_millis(150);
/// For one this old, a batch waits.
pub const MAX_AGE: Duration = Duration::from_millis(300);
/// But not for a read that has taken this long, since the list may be on a node that hangs.
const MAX_WAIT: Duration = Duration::from_millis(80);
const MAX_NAMESPACES: usize = 4096;

/// The overrides of one namespace.
#[derive(Default)]
pub struct Index {
    /// For each limit, by the names of the tags that they go by, and then by their values' digests.
    by_limit: HashMap<String, HashMap<Vec<String>, ByValues>>,
    by_counter: HashMap<String, Entry>,
}

type ByValues = HashMap<Vec<String>, Vec<Entry>>;

#[derive(Clone)]
struct Entry {
    listed: Override,
    until: Instant,
}

impl Index {
    pub fn of(listing: Listing) -> Self {
        let (mut index, now) = (Self::default(), Instant::now());
        for listed in listing.entries.into_iter().flatten() {
            let until = now + Duration::from_micros(listed.expires.saturating_sub(listing.time));
            index.add(Entry { listed, until });
        }
        index
    }

    /// Unless it has one of the same name.
    fn add(&mut self, entry: Entry) {
        let listed = &entry.listed;
        if listed.is_by_counter() {
            self.by_counter.entry(listed.key.clone()).or_insert(entry);
            return;
        }
        let by_tags = self.by_limit.entry(listed.limit.clone()).or_default();
        let by_values = by_tags.entry(listed.subject.keys().cloned().collect()).or_default();
        let same = by_values.entry(listed.digests().collect()).or_default();
        if same.iter().all(|other| other.listed.key != listed.key) {
            same.push(entry);
        }
    }

    fn entries(&self) -> impl Iterator<Item = &Entry> {
        let by_values = self.by_limit.values().flat_map(HashMap::values);
        by_values.flat_map(HashMap::values).flatten().chain(self.by_counter.values())
    }

    pub fn live(&self) -> impl Iterator<Item = &Override> {
        self.entries().filter(|entry| entry.until > Instant::now()).map(|entry| &entry.listed)
    }

    /// The one that names most of the charge's tags, and of those the smallest.
    pub fn find(&self, namespace: &Name, charge: &Charge) -> Option<&Override> {
        let by_counter = (!self.by_counter.is_empty())
            .then(|| self.by_counter.get(&counter_key(namespace, charge)));
        let by_tags = self.by_limit.get(&*charge.limit).into_iter().flatten().filter_map(
            |(tags, by_values)| {
                let value = |tag: &String| {
                    Some(digest(&charge.subject.iter().find(|it| it.tag == *tag)?.value))
                };
                by_values.get(&tags.iter().map(value).collect::<Option<Vec<_>>>()?)
            },
        );
        let issuers = || charge.subject.iter().filter_map(|label| label.issuer.as_ref());
        let applies = |Entry { listed, until }: &&Entry| {
            *until > Instant::now() && listed.issuer.iter().all(|own| issuers().all(|it| it == own))
        };
        let found =
            by_tags.flatten().chain(by_counter.flatten()).filter(applies).map(|it| &it.listed);
        found.min_by_key(|it| (Reverse((it.subject.len(), it.issuer.is_some())), it.quota.size))
    }

    pub fn apply(&self, namespace: &Name, charge: &mut Charge) {
        let Some(Override { quota: allowance, .. }) = self.find(namespace, charge) else { return };
        // One that was set before any traffic may be too large for a window.
        let as_cell = || {
            let size = allowance.size.try_into().ok()?;
            Quota::cell(size, allowance.period.unwrap_or(charge.quota.period()), size)
                .ok()
                .filter(|_| !charge.is_slot())
        };
        charge.quota =
            allowance.applied_to(charge.quota).ok().or_else(as_cell).unwrap_or(charge.quota);
    }
}

#[derive(Default)]
struct ListCopy {
    index: Arc<Index>,
    version: String,
    was_verified: bool,
    /// When the latest read that succeeded began.
    read_at: Option<Instant>,
    reading: Option<(Instant, Shared<BoxFuture<'static, ()>>)>,
}

pub struct InForce {
    redis: Redis,
    has_postgres: bool,
    copies: Mutex<Lru<Name, Arc<Mutex<ListCopy>>>>,
}

impl InForce {
    pub fn new(redis: Redis, has_postgres: bool) -> Self {
        Self { redis, has_postgres, copies: Lru::new(MAX_NAMESPACES << 10).into() }
    }

    /// While Redis does not answer, it gives the last copy.
    pub async fn get(&self, namespace: &Name, deadline: Option<Instant>) -> Arc<Index> {
        let shared = self.copy_of(namespace);
        let (began, reading, is_first) = {
            let (mut copy, now) = (lock(&shared), Instant::now());
            let age = copy.read_at.map_or(Duration::MAX, |at| now - at);
            if age > REFRESH_AFTER && copy.reading.is_none() {
                copy.reading =
                    Some((now, self.start_reading(namespace, &shared, copy.version.clone())));
            }
            match copy.reading.clone().filter(|_| age > MAX_AGE) {
                Some((began, reading)) => (began, reading, copy.read_at.is_none()),
                None => return copy.index.clone(),
            }
        };
        let half = deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(began) / 2);
        let wait = half.min(if is_first { Duration::from_secs(1) } else { MAX_WAIT });
        _ = tokio::time::timeout_at((began + wait).into(), reading).await;
        lock(&shared).index.clone()
    }

    fn copy_of(&self, namespace: &Name) -> Arc<Mutex<ListCopy>> {
        let mut copies = lock(&self.copies);
        copies.get(namespace).cloned().unwrap_or_else(|| {
            let copy = Arc::<Mutex<ListCopy>>::default();
            copies.insert(namespace.clone(), copy.clone(), 1 << 10);
            copy
        })
    }

    fn start_reading(
        &self,
        namespace: &Name,
        copy: &Arc<Mutex<ListCopy>>,
        version: String,
    ) -> Shared<BoxFuture<'static, ()>> {
        let overrides = Overrides::new(self.redis.clone(), namespace);
        let (copy, has_postgres) = (copy.clone(), self.has_postgres);
        let task = tokio::spawn(async move {
            let (began, listing) = (Instant::now(), overrides.read(&version).await);
            let read = listing.map(|it| {
                (it.version.clone(), it.is_verified, it.entries.is_some().then(|| Index::of(it)))
            });
            let mut copy = lock(&copy);
            copy.reading = None;
            let Ok((version, is_verified, index)) = read else { return };
            if let Some(mut index) = index {
                // Until Postgres has restored the list, what Redis has lost stays in force.
                if has_postgres && copy.was_verified && !is_verified {
                    copy.index.entries().for_each(|entry| index.add(entry.clone()));
                }
                copy.index = index.into();
            }
            copy.was_verified |= is_verified;
            (copy.version, copy.read_at) = (version, Some(began));
        });
        task.map(drop).boxed().shared()
    }
}
