//! No write is undone by a hang-up, an outage or a Redis snapshot.

use weir_tests::{Setup, Stack, eventually, json};

use super::{
    cache::{plain_cache, until_cached},
    rule,
};

async fn document(client: &weir_tests::Client) -> String {
    client.get("/items/7").await.text()
}

#[tokio::test]
async fn a_document_is_not_cached_while_a_write_may_still_commit() {
    let stack = plain_cache().await;
    let uncached = async |path| stack.get(path).await.body != stack.get(path).await.body;
    for path in ["/items/7", "/items/8", "/items/9"] {
        until_cached(&stack, path).await;
    }
    let runs = stack.app.runs();
    let write = stack.call("PUT", "/items/7").header("x-reply-when", "released").hang_up(async {
        stack.app.until_runs(runs + 1).await;
        assert!(uncached("/items/7").await);
    });
    write.await;
    assert!(uncached("/items/7").await, "the client has gone, and the application has not");

    stack.call("PUT", "/items/8.json").header("x-reply-status", "504").await;
    stack.call("PUT", "/items/9").await;
    until_cached(&stack, "/items/9").await;
    assert!(uncached("/items/8").await);
}

#[tokio::test]
async fn a_write_while_the_service_is_away_drops_the_document_when_it_is_back() {
    let mut filter = rule(json!({ "bloom": null, "cache": { "ttl": "10m", "public": true } }));
    filter["service"] = json!({ "cluster": "weir", "timeout": "1s" });
    let stack = Stack::start(filter).await;
    let (second, _service) = stack.another_proxy().await;
    until_cached(&stack, "/items/7").await;
    let old = document(&second.client).await;

    stack.service.process.kill();
    assert_eq!(stack.call("PUT", "/items/7").await.status, 200);
    weir_tests::sleep_ms(15_000).await;
    stack.service.restart().await;
    eventually("the other proxy drops it too", async || document(&second.client).await != old)
        .await;
    until_cached(&stack, "/items/7").await;
    let old = document(&stack).await;

    // Even if the proxy that saw the write is gone by then.
    stack.service.process.kill();
    stack.call("PUT", "/items/7").await;
    stack.envoy.restart().await;
    stack.service.restart().await;
    assert_ne!(document(&stack).await, old);
}

#[tokio::test]
async fn a_redis_that_restarts_from_a_snapshot_brings_no_old_document_back() {
    let stack = plain_cache().await;
    until_cached(&stack, "/items/7").await;
    let old = document(&stack).await;
    stack.redis.run::<()>(&["SAVE"]).await;
    stack.call("PUT", "/items/7").await;
    until_cached(&stack, "/items/7").await;
    stack.redis.restart().await;
    eventually("a document is cached again", async || {
        let response = stack.get("/items/7").await;
        assert_ne!(response.text(), old);
        response.header("age").is_some()
    })
    .await;
}

#[tokio::test]
async fn a_write_that_envoy_retried_may_still_commit() {
    let setup =
        Setup::new(rule(json!({ "bloom": null, "cache": { "ttl": "10m", "public": true } })));
    let policy = json!({ "retry_on": "5xx", "per_try_timeout": "0.5s" });
    let setup = setup.envoy(move |envoy| {
        envoy.edit_routes(|routes| routes[0]["route"]["retry_policy"] = policy.clone());
    });
    let stack = setup.start().await;
    let write = stack.call("PUT", "/items/7").header("x-reply-when", "released");
    let release_the_retry = async {
        stack.app.until_runs(2).await;
        stack.app.release();
    };
    assert_eq!(tokio::join!(write.into_future(), release_the_retry).0.status, 200);
    until_cached(&stack, "/items/8").await;
    assert_ne!(document(&stack).await, document(&stack).await);
}

#[tokio::test]
async fn with_deny_a_proxy_that_is_cut_off_refuses_a_write_that_others_would_not_see() {
    let mut filter = rule(json!({ "bloom": null, "cache": { "ttl": "10m", "public": true } }));
    filter["service"] = json!({ "cluster": "weir" });
    filter["on_outage"] = "deny".into();
    let stack = Stack::start(filter).await;
    stack.service.process.kill();
    assert_eq!(stack.call("PUT", "/items/7").await.outcome(), "503 unavailable");
    assert_eq!(stack.app.runs(), 0);
    stack.service.restart().await;
    eventually("writes pass", async || stack.call("PUT", "/items/7").await.status == 200).await;
    until_cached(&stack, "/items/7").await;
}

#[tokio::test]
async fn a_frozen_replica_lets_no_write_past_its_fence() {
    let mut filter = rule(json!({ "bloom": null, "cache": { "ttl": "10m", "public": true } }));
    filter["service"] = json!({ "cluster": "weir", "timeout": "500ms" });
    let setup = Setup::new(filter).replicas(2).envoy(|envoy| {
        envoy.cluster("weir").as_object_mut().unwrap().remove("health_checks");
    });
    let stack = setup.start().await;
    let (second, _service) = stack.another_proxy().await;
    let paths = ["/items/1", "/items/2", "/items/3", "/items/4"];
    stack.other_replicas[0].process.freeze();
    let mut written = 0;
    for path in paths {
        until_cached(&second.client, path).await;
        let old = second.client.get(path).await.body;
        if stack.call("PUT", path).await.status == 200 {
            assert_ne!(second.client.get(path).await.body, old, "{path}");
            written += 1;
        }
    }
    assert!(written > 0);
}
