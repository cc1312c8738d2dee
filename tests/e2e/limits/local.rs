//! Counting inside the Envoy process: with no service, and in an outage.

use weir_tests::{Setup, Stack, eventually, json};

use super::{from, window, with};
use crate::{at_once, in_turn, passed};

#[tokio::test]
async fn with_no_service_limits_are_exact_across_workers_and_reloads() {
    let limits =
        [window("device", 30, "1h"), with(window("tenant", 40, "1h"), json!({ "per": [] }))];
    let stack = Setup::new(json!({ "service": null, "limits": limits }))
        .envoy(|envoy| envoy.workers = 4)
        .start()
        .await;
    assert_eq!(passed(&at_once(200, || from(&stack, "a")).await), 30);
    assert!(
        stack.reload(json!({ "service": null, "limits": limits, "limit_headers": "ietf" })).await
    );
    assert_eq!(passed(&at_once(200, || from(&stack, "b")).await), 10);
    assert_eq!(stack.redis.run::<u64>(&["DBSIZE"]).await, 0);
}

#[tokio::test]
async fn an_outage_remembers_what_was_just_admitted() {
    let stack = Stack::start(json!({ "limits": [window("device", 10, "1h")] })).await;
    assert_eq!(passed(&in_turn(6, || from(&stack, "d")).await), 6);
    stack.service.process.kill();
    assert_eq!(passed(&at_once(20, || from(&stack, "d")).await), 4);
    stack.envoy.counts("limit__device__fallback", 20).await;
}

#[tokio::test]
async fn an_outage_can_admit_a_share_everything_or_nothing() {
    let stack = Stack::start(json!({})).await;
    stack.redis.process.kill();
    for (settings, expected) in [
        (json!({ "outage_share": "30%" }), 3),
        (json!({ "on_outage": "allow" }), 20),
        (json!({ "on_outage": "deny" }), 0),
    ] {
        assert!(
            stack.reload(with(settings, json!({ "limits": [window("device", 10, "1h")] }))).await
        );
        assert_eq!(passed(&in_turn(20, || from(&stack, "d")).await), expected);
    }
    let denied = from(&stack, "d").await;
    assert_eq!(
        (denied.outcome().as_str(), denied.header("retry-after")),
        ("503 unavailable", Some("1"))
    );
}

#[tokio::test]
async fn an_outage_starts_from_the_stores_last_word_and_is_charged_to_it_afterwards() {
    let stack = Stack::start(json!({ "limits": [window("device", 5, "1h")] })).await;
    let (other, _service) = stack.another_proxy().await;
    let elsewhere = |device| other.client.get("/").header("x-device", device);
    assert_eq!(passed(&in_turn(5, || elsewhere("spent")).await), 5);
    assert_eq!(from(&stack, "spent").await.status, 429);

    stack.service.process.kill();
    weir_tests::sleep_ms(1100).await;
    assert_eq!(passed(&in_turn(7, || from(&stack, "spent")).await), 0);
    assert_eq!(passed(&in_turn(7, || from(&stack, "fresh")).await), 5);

    stack.service.restart().await;
    assert_eq!(passed(&in_turn(7, || from(&stack, "fresh")).await), 0);
    eventually("the debt is paid", async || stack.envoy.stat("weir_pending").await == 0).await;
    assert_eq!(passed(&in_turn(7, || elsewhere("fresh")).await), 0);
}

#[tokio::test]
async fn a_redis_that_stalls_for_half_a_second_is_no_outage() {
    let stack = Stack::start(
        json!({ "service": { "cluster": "weir" }, "limits": [window("device", 5, "1h")] }),
    )
    .await;
    let (other, _service) = stack.another_proxy().await;
    let elsewhere = || other.client.get("/").header("x-device", "d");
    eventually("the quota is used up", async || elsewhere().await.status == 429).await;
    stack.redis.run::<()>(&["CLIENT", "PAUSE", "500"]).await;
    assert_eq!(passed(&at_once(20, || from(&stack, "d")).await), 0);
    assert_eq!(stack.envoy.counter("limit__device__fallback").await, 0);
}

#[tokio::test]
async fn without_the_registry_devices_behind_one_address_are_counted_by_their_client_id() {
    let tags = json!({ "client": { "header": "x-client" }, "device": { "registry": "device" } });
    let filter = json!({ "tags": tags, "registry": { "client": "client" }, "limits": [window("device", 5, "1h")] });
    let stack = Stack::start(filter).await;
    stack.service.process.kill();
    for client in 0..20 {
        let sent = in_turn(6, || stack.get("/").header("x-client", client.to_string())).await;
        assert_eq!(passed(&sent), 5, "client {client}");
    }
}
