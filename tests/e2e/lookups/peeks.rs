//! A request's limits and its read of the cache share one trip's time.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use tokio::sync::Semaphore;
use weir_core::{
    limits::Charges,
    lookups::{CachePeek, CacheRead},
    wire::{self, Operation},
};
use weir_tests::{App, Reply, Stack, join_all, json};

use super::rule;
use crate::{
    faults::replies::{behind_a_relay, deliver, relay_with},
    limits::with,
};

const READERS: usize = 200;

/// Each user may make one request, and the first [`READERS`] have used it on `/items/7`.
async fn limited_cache() -> (Stack, App) {
    let lookups = rule(json!({ "bloom": null, "cache": { "ttl": "10m", "public": true } }));
    let limit = json!({ "name": "user", "per": ["user"], "window": { "max": 1, "period": "1h" } });
    let (stack, relay) = behind_a_relay(with(lookups, json!({ "limits": [limit] }))).await;
    relay_with(&relay, &stack, |_| {});
    for user in 0..READERS {
        assert_eq!(stack.get("/items/7").header("x-user", user.to_string()).await.status, 200);
    }
    (stack, relay)
}

/// From now on no charge is delivered until a peek has been answered. Counts those answers' bytes.
fn hold_charges_for_peeks(relay: &App, stack: &Stack) -> Arc<AtomicUsize> {
    let (service, peeks) = (stack.service.client.keep_alive(), Arc::new(Semaphore::new(0)));
    let bytes = Arc::new(AtomicUsize::new(0));
    let counted = bytes.clone();
    relay.handle(move |batch| {
        let (service, peeks, bytes, path) =
            (service.clone(), peeks.clone(), counted.clone(), batch.path.clone());
        async move {
            if path == Charges::PATH {
                peeks.acquire().await.unwrap().forget();
            }
            let reply = deliver(service, batch).await;
            if path == CachePeek::PATH {
                bytes.fetch_add(reply.len(), SeqCst);
                peeks.add_permits(1);
            }
            Reply::new(reply)
        }
    });
    bytes
}

fn sent<O: Operation>(relay: &App) -> usize {
    let batches = relay.received().into_iter().filter(|batch| batch.path == O::PATH);
    batches.map(|batch| wire::decode_batch::<O>(&batch.body).unwrap().operations.len()).sum()
}

#[tokio::test]
async fn a_hit_waits_for_no_second_trip_and_goes_only_to_an_admitted_request() {
    let (stack, relay) = limited_cache().await;
    hold_charges_for_peeks(&relay, &stack);
    let reads = sent::<CacheRead>(&relay);
    assert!(stack.get("/items/7").header("x-user", "new").await.header("age").is_some());
    assert_eq!(sent::<CacheRead>(&relay), reads);

    let refused = stack.get("/items/7").header("x-user", "0").await;
    assert_eq!((refused.status, refused.json().get("run")), (429, None));
}

#[tokio::test]
async fn a_peek_sees_a_write_and_fetches_no_large_document() {
    let (stack, relay) = limited_cache().await;
    assert!(stack.call("PATCH", "/items/7").header("x-user", "writer").await.status < 300);
    let peeked = hold_charges_for_peeks(&relay, &stack);
    assert_eq!(stack.get("/items/7").header("x-user", "new").await.header("age"), None);

    let large = json!({ "story": "x".repeat(100_000) }).to_string();
    stack.app.handle(move |_| {
        let reply = http::Response::builder().header("content-type", "application/json");
        std::future::ready(reply.body(large.clone().into()).unwrap())
    });
    stack.get("/items/8").header("x-user", "first").await;
    for user in ["second", "third"] {
        assert!(stack.get("/items/8").header("x-user", user).await.header("age").is_some());
    }
    assert!(peeked.load(SeqCst) < 1000);
}

#[tokio::test]
async fn a_refused_burst_makes_few_peeks_and_costs_the_cache_no_document() {
    let (stack, relay) = limited_cache().await;
    let (peeks, reads) = (sent::<CachePeek>(&relay), sent::<CacheRead>(&relay));
    let request =
        |user: usize| stack.get(&format!("/items/7?q={user}")).header("x-user", user.to_string());
    assert!(
        join_all((0..READERS).map(|user| request(user).into_future()))
            .await
            .iter()
            .all(|response| response.status == 429)
    );
    assert!((1..=READERS / 8).contains(&(sent::<CachePeek>(&relay) - peeks)));
    assert_eq!(sent::<CacheRead>(&relay), reads);
    assert!(stack.get("/items/7").header("x-user", "new").await.header("age").is_some());
}
