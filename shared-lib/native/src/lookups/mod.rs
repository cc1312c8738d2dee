//! Lookups: blooms that follow a table, remembered 404s, and the cache of documents.

mod cache;
mod clears;
mod copy;
mod directory;
mod follower;
mod id_file;
mod invalidator;
mod missing;
mod preload;
mod saved;
mod source;
mod sweep;
mod upkeep;

use std::time::Duration;

pub use cache::Reading;
pub use id_file::read_ids;
pub use preload::Progress;
pub use source::{Attach, Column, DEFAULT_FALSE_POSITIVE_RATE, Definition, Ids, not_attached};
use tokio::sync::oneshot;
pub use upkeep::{BloomManager, Status};
use weir_core::lookups::{CacheRead, CacheWrite, Cached, Check, Pages, PagesReply, Presence};

use crate::{
    Background, Error, Name, Postgres, Redis, Result,
    budgets::{Room, Transfers},
    grouped::in_groups,
};
use cache::Collection;
use clears::Clears;
use directory::Directory;
use follower::Job;

/// Answers the filter's questions about ids and documents.
pub struct Lookups {
    transfers: Transfers,
    directory: Directory,
    clears: Clears,
    _watchers: Vec<Background>,
}

impl Lookups {
    /// Follows every bloom that is attached in these databases, now or later.
    pub fn new(redis: Redis, sources: Vec<Postgres>, feed_retention: Duration) -> Self {
        let directory = Directory::new(redis.clone(), feed_retention);
        let watchers =
            sources.into_iter().enumerate().flat_map(|(at, one)| directory.watch(at, one));
        Self {
            transfers: redis.into(),
            _watchers: watchers.collect(),
            directory,
            clears: Clears::default(),
        }
    }

    pub fn definition(&self, namespace: &Name, name: &str) -> Result<Definition> {
        let followed = self.directory.find(namespace, name).map_err(Error::invalid)?;
        Ok(followed.definition.clone())
    }

    /// Says whether each id may exist, counting every row that was committed before this call.
    pub async fn check(
        &self,
        namespace: &Name,
        checks: Vec<Check>,
    ) -> Vec<Result<(Presence, u64)>> {
        let check = |name: Name, checks: Vec<Check>| async move {
            let count = checks.len();
            let answers = self.ask(namespace, &name, |reply| Job::Check(checks, reply)).await;
            Ok(answers.unwrap_or_else(|reason| vec![(Presence::NotReady(reason), 0); count]))
        };
        per_name(checks, |check| &check.bloom, check).await
    }

    pub async fn pages(&self, namespace: &Name, wanted: &Pages) -> Option<PagesReply> {
        self.ask(namespace, &wanted.bloom, |reply| Job::Pages(wanted.first, reply)).await.ok()?
    }

    pub async fn read_cache(&self, namespace: &Name, reads: Vec<CacheRead>) -> Vec<Result<Cached>> {
        self.read_cache_within(namespace, Reading::ToFill, reads, &Room::unlimited()).await
    }

    /// A hit that does not fit in `room` gets [`Error::no_room`].
    pub async fn read_cache_within(
        &self,
        namespace: &Name,
        how: Reading,
        reads: Vec<CacheRead>,
        room: &Room,
    ) -> Vec<Result<Cached>> {
        let read = |name: Name, reads: Vec<CacheRead>| async move {
            let current =
                self.directory.find(namespace, &name).is_ok_and(|f| f.invalidator.is_current());
            if !current && reads.iter().any(|read| read.follows_feed) {
                return Ok(vec![Ok(Cached::Bypass); reads.len()]);
            }
            let collection = self.collection(namespace, &name);
            self.clears.before_read(&collection).await?;
            collection.read(how, &reads, room).await
        };
        let found = per_name(reads, |read| &read.entry.collection, read).await;
        found.into_iter().map(Result::flatten).collect()
    }

    pub async fn write_cache(&self, namespace: &Name, writes: Vec<CacheWrite>) -> Vec<Result<()>> {
        let write = |name: Name, writes: Vec<CacheWrite>| async move {
            self.clears.write(&self.collection(namespace, &name), &writes).await?;
            Ok(vec![(); writes.len()])
        };
        per_name(writes, CacheWrite::collection, write).await
    }

    fn collection(&self, namespace: &Name, name: &Name) -> Collection {
        Collection::new(self.transfers.clone(), namespace, name)
    }

    async fn ask<T>(
        &self,
        namespace: &Name,
        name: &str,
        job: impl FnOnce(oneshot::Sender<T>) -> Job,
    ) -> Result<T, String> {
        let (reply, replied) = oneshot::channel();
        let jobs = self.directory.find(namespace, name)?.jobs.clone();
        jobs.try_send(job(reply)).map_err(|_| "the feed is behind".to_owned())?;
        replied.await.map_err(|_| "the bloom was detached".to_owned())
    }
}

/// Calls `run` once for the operations of each bloom or collection, and keeps their order.
async fn per_name<I, O, F>(
    operations: Vec<I>,
    name_of: impl Fn(&I) -> &str,
    run: impl Fn(Name, Vec<I>) -> F,
) -> Vec<Result<O>>
where
    F: Future<Output = Result<Vec<O>>>,
{
    let run = |name: String, group| {
        let running = name.parse().map(|name| run(name, group));
        async { running.map_err(Error::invalid)?.await }
    };
    in_groups(operations, |operation| name_of(operation).to_owned(), run).await
}

/// Up to a fifth shorter, so that what was remembered together does not expire together.
fn jittered(micros: u64) -> Duration {
    Duration::from_micros(micros).mul_f64(rand::random_range(0.8..=1.0))
}
