//! A request's limits and its read of the cache share one trip's time.

use std::sync::Arc;

use tokio::sync::Semaphore;
use weir_core::{
    limits::Charges,
    lookups::{CacheRead, CacheWrite},
    wire::Operation,
};
use weir_tests::{App, Reply, Stack, eventually, json};

use super::rule;
use crate::{
    faults::replies::{behind_a_relay, deliver, relay_with},
    limits::with,
};

/// Each user has one request. `/items/7` is cached, and every worker has admitted many in a row.
async fn limited_cache() -> (Stack, App) {
    let lookups = rule(json!({ "bloom": null, "cache": { "ttl": "10m", "public": true } }));
    let limits = json!({
        "limits": [{ "name": "user", "per": ["user"], "window": { "max": 1, "period": "1h" } }],
    });
    let (stack, relay) = behind_a_relay(with(lookups, limits)).await;
    relay_with(&relay, &stack, |_| {});
    for user in 0..200 {
        assert_eq!(stack.get("/items/7").header("x-user", user.to_string()).await.status, 200);
    }
    (stack, relay)
}

/// From now on no charge is delivered until a read of the cache has been answered.
fn hold_charges_for_reads(relay: &App, stack: &Stack) {
    let (service, reads) = (stack.service.client.keep_alive(), Arc::new(Semaphore::new(0)));
    relay.handle(move |batch| {
        let (service, reads, path) = (service.clone(), reads.clone(), batch.path.clone());
        async move {
            if path == Charges::PATH {
                reads.acquire().await.unwrap().forget();
            }
            let reply = deliver(service, batch).await;
            reads.add_permits(usize::from(path == CacheRead::PATH));
            Reply::new(reply)
        }
    });
}

fn batches(relay: &App, path: &str) -> usize {
    relay.received().iter().filter(|batch| batch.path == path).count()
}

#[tokio::test]
async fn the_cache_is_read_once_and_without_waiting_for_the_limits() {
    let (stack, relay) = limited_cache().await;
    hold_charges_for_reads(&relay, &stack);
    let reads = batches(&relay, CacheRead::PATH);
    assert!(stack.get("/items/7").header("x-user", "new").await.header("age").is_some());
    assert_eq!(batches(&relay, CacheRead::PATH), reads + 1);

    let refused = stack.get("/items/7").header("x-user", "0").await;
    assert_eq!((refused.status, refused.json().get("run")), (429, None));
}

#[tokio::test]
async fn a_refused_request_gives_up_its_miss_and_a_refused_flood_reads_next_to_nothing() {
    let (stack, relay) = limited_cache().await;
    hold_charges_for_reads(&relay, &stack);
    let (runs, writes) = (stack.app.runs(), batches(&relay, CacheWrite::PATH));
    assert_eq!(stack.get("/items/8").header("x-user", "0").await.status, 429);
    eventually("the miss is ended", async || batches(&relay, CacheWrite::PATH) > writes).await;

    relay_with(&relay, &stack, |_| {});
    let reads = batches(&relay, CacheRead::PATH);
    for user in 1..200 {
        assert_eq!(stack.get("/items/8").header("x-user", user.to_string()).await.status, 429);
    }
    assert!(batches(&relay, CacheRead::PATH) <= reads + 1, "at most one, by the other worker");
    assert_eq!(stack.app.runs(), runs);
}
