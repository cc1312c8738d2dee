//! No write is undone in the cache by a hang-up, an outage or a Redis snapshot.

use std::time::Duration;

use futures_util::FutureExt;
use weir_core::{
    SECOND,
    lookups::{CacheEntry, CacheRead, CacheWrite, Cached, Fill, Version, document_key},
};
use weir_native::lookups::Lookups;
use weir_tests::{NAMESPACE, Redis, eventually, join_all};

/// A replica of the service, asked about one document.
struct Replica(Lookups);

fn entry() -> CacheEntry {
    CacheEntry { collection: "items".to_owned(), document: document_key("7"), variant: [1; 16] }
}

fn begin(writer: u8) -> CacheWrite {
    let CacheEntry { collection, document, .. } = entry();
    CacheWrite::Begin { collection, document, writer: [writer; 16] }
}

fn end(writer: u8, finished: bool) -> CacheWrite {
    let CacheEntry { collection, document, .. } = entry();
    CacheWrite::End { collection, document, writer: [writer; 16], finished }
}

fn invalidate() -> CacheWrite {
    CacheWrite::Invalidate { collection: entry().collection, document: entry().document }
}

fn clear() -> CacheWrite {
    CacheWrite::Clear { collection: entry().collection }
}

fn fill(version: Version) -> CacheWrite {
    let (variant, detail) = (entry().variant, b"document".to_vec());
    let fill = Fill::Store { variant, ttl: 3600 * SECOND, detail, meta: None };
    CacheWrite::Finish { entry: entry(), version, fill }
}

fn redis_key() -> String {
    format!("weir:{{shop.cache.items}}:{}", hex::encode(entry().document))
}

impl Replica {
    fn new(redis: &Redis) -> Self {
        Self(Lookups::new(redis.client(), Vec::new(), Duration::from_secs(60)))
    }

    async fn try_read(&self) -> weir_native::Result<Cached> {
        let read =
            CacheRead { entry: entry(), meta: false, missing_variant: None, follows_feed: false };
        self.0.read_cache(&NAMESPACE.parse().unwrap(), vec![read]).await.remove(0)
    }

    async fn try_write(&self, writes: &[CacheWrite]) -> weir_native::Result<()> {
        self.0.write_cache(&NAMESPACE.parse().unwrap(), writes.to_vec()).await.into_iter().collect()
    }

    async fn write(&self, writes: &[CacheWrite]) {
        self.try_write(writes).await.unwrap();
    }

    async fn hits(&self) -> bool {
        matches!(self.try_read().await.unwrap(), Cached::Hit { .. })
    }

    async fn bypasses(&self) -> bool {
        self.try_read().await.unwrap() == Cached::Bypass
    }

    async fn miss(&self) -> Version {
        match self.try_read().await.unwrap() {
            Cached::Miss(version) => version,
            other => panic!("expected a miss, found {other:?}"),
        }
    }

    /// The document must be absent, and is then cached.
    async fn misses_and_fills(&self) {
        self.write(&[fill(self.miss().await)]).await;
        assert!(self.hits().await);
    }
}

async fn start() -> (Replica, Redis) {
    let redis = Redis::start().await;
    (Replica::new(&redis), redis)
}

/// Makes the document's fences this much older.
async fn age_fences(redis: &Redis, seconds: u32) {
    let script = "local held, by = redis.call('HGET', KEYS[1], 'fences'), ARGV[1] * 1000
        for at = 1, #held, 24 do
          held = held:sub(1, at - 1) .. struct.pack('>d', struct.unpack('>d', held, at) - by) .. held:sub(at + 8)
        end
        redis.call('HSET', KEYS[1], 'fences', held)
        redis.call('PEXPIRE', KEYS[1], redis.call('PTTL', KEYS[1]) - by)";
    redis.run::<()>(&["EVAL", script, "1", &redis_key(), &seconds.to_string()]).await;
}

#[tokio::test]
async fn a_document_is_neither_served_nor_stored_until_its_last_writer_ends() {
    let (replica, _redis) = start().await;
    replica.misses_and_fills().await;
    replica.write(&[begin(1), begin(1), begin(2)]).await;
    assert!(replica.bypasses().await);
    replica.write(&[end(1, true), end(1, true)]).await;
    assert!(replica.bypasses().await);
    replica.write(&[end(2, true)]).await;

    let overtaken = replica.miss().await;
    replica.write(&[begin(3), fill(overtaken)]).await;
    assert!(replica.bypasses().await);
    replica.write(&[end(3, true), fill(overtaken)]).await;
    replica.misses_and_fills().await;

    replica.write(&[end(4, true)]).await;
    replica.misses_and_fills().await;
    replica.write(&[clear()]).await;
    replica.misses_and_fills().await;
}

#[tokio::test]
async fn a_fence_needs_no_epoch_and_outlasts_every_way_of_dropping_documents() {
    let (replica, redis) = start().await;
    replica.write(&[begin(1)]).await;
    for write in [invalidate(), clear(), invalidate()] {
        assert!(replica.bypasses().await);
        replica.write(&[write]).await;
    }
    redis.run::<()>(&["SET", "weir:{shop.cache.items}:server", "another"]).await;
    assert!(replica.bypasses().await);
    replica.write(&[end(1, true)]).await;
    replica.misses_and_fills().await;
}

#[tokio::test]
async fn a_hang_up_fences_for_five_minutes_even_if_its_write_was_never_announced() {
    let (replica, redis) = start().await;
    replica.misses_and_fills().await;
    replica.write(&[end(1, false), begin(0), end(0, true)]).await;
    age_fences(&redis, 200).await;
    assert!(replica.bypasses().await);
    age_fences(&redis, 101).await;
    replica.misses_and_fills().await;
}

#[tokio::test]
async fn a_leaked_fence_expires_while_other_writers_keep_the_document_busy() {
    let (replica, redis) = start().await;
    replica.write(&[begin(1), end(2, false)]).await;
    age_fences(&redis, 200).await;
    replica.write(&[begin(3)]).await;
    age_fences(&redis, 101).await;
    assert!(replica.bypasses().await);
    replica.write(&[end(3, true)]).await;
    replica.misses_and_fills().await;
}

#[tokio::test]
async fn fences_take_bounded_space_and_a_writer_with_no_room_is_still_fenced() {
    let (replica, redis) = start().await;
    let bytes = async || redis.run::<usize>(&["HSTRLEN", &redis_key(), "fences"]).await;
    let hang_ups: Vec<_> = (0..=255).flat_map(|one| [begin(one), end(one, false)]).collect();
    replica.write(&hang_ups).await;
    assert_eq!(bytes().await, 8);
    age_fences(&redis, 301).await;

    replica.write(&(0..=255).map(begin).collect::<Vec<_>>()).await;
    assert!(bytes().await < 4096);
    replica.write(&(0..255).map(|one| end(one, true)).collect::<Vec<_>>()).await;
    assert!(replica.bypasses().await);
}

#[tokio::test]
async fn a_redis_that_restarts_from_a_snapshot_serves_nothing_from_it() {
    let (replica, redis) = start().await;
    replica.misses_and_fills().await;
    redis.run::<()>(&["SAVE"]).await;
    replica.write(&[begin(1), end(1, true)]).await;
    redis.restart().await;
    eventually("the snapshot is loaded", async || {
        redis.try_run(&["EXISTS", &redis_key()]).await == Ok(true)
    })
    .await;
    eventually("it reads again", async || match replica.try_read().await {
        Ok(Cached::Hit { .. }) => panic!("the old document came back"),
        read => read.is_ok(),
    })
    .await;
}

#[tokio::test]
async fn a_primary_that_was_demoted_serves_nothing_then_or_once_promoted() {
    let primary = Redis::start_with(&["--repl-diskless-sync-delay", "0"]).await;
    let (second, standby) = start().await;
    second.misses_and_fills().await;
    let (ip, port) = (primary.address.ip().to_string(), primary.address.port().to_string());
    standby.run::<()>(&["REPLICAOF", &ip, &port]).await;
    eventually("it replicates", async || {
        standby.run::<String>(&["INFO", "replication"]).await.contains("master_link_status:up")
    })
    .await;
    let first = Replica::new(&primary);
    first.misses_and_fills().await;
    eventually("it has the document", async || {
        standby.run::<usize>(&["HLEN", &redis_key()]).await == 4
    })
    .await;
    assert!(second.try_read().await.is_err());
    standby.run::<()>(&["REPLICAOF", "NO", "ONE"]).await;
    second.misses_and_fills().await;
}

#[tokio::test]
async fn a_replica_clears_a_collection_once_before_its_first_reads() {
    let (first, redis) = start().await;
    first.misses_and_fills().await;
    redis.run::<()>(&["CONFIG", "RESETSTAT"]).await;
    let second = Replica::new(&redis);
    assert_eq!(join_all((0..50).map(|_| second.hits())).await, [false; 50]);
    assert!(!second.hits().await);
    let calls: String = redis.run(&["INFO", "commandstats"]).await;
    assert!(calls.contains("cmdstat_del:calls=1,"), "{calls}");
}

#[tokio::test]
async fn a_write_that_failed_or_was_given_up_clears_the_collection_before_the_next_read() {
    let (replica, redis) = start().await;
    replica.misses_and_fills().await;
    redis.run::<()>(&["CONFIG", "SET", "min-replicas-to-write", "1"]).await;
    assert!(replica.try_write(&[begin(1)]).await.is_err());
    assert!(replica.try_read().await.is_err(), "nothing is served until the clear is done");
    redis.run::<()>(&["CONFIG", "SET", "min-replicas-to-write", "0"]).await;
    replica.misses_and_fills().await;

    let CacheEntry { collection, .. } = entry();
    let other = [CacheWrite::Invalidate { collection, document: document_key("8") }];
    assert_eq!(replica.try_write(&other).now_or_never(), None);
    replica.misses_and_fills().await;
}
