//! Redis dies, hangs, fills up, is demoted, or turns Weir away.

use tokio::sync::watch;
use weir_tests::{
    Postgres, Redis, Setup, Stack, eventually, json,
    traffic::{Allowances, Kind, Traffic},
};

use super::{ITEMS_ARE_SERVED, LIMITS_REFUSE, endpoint::endpoint, filter, under_load};

/// Only limits need Redis. The failures must show in the service's metrics.
async fn goes_on_without_redis(stack: &Stack, traffic: &Traffic) {
    let others = [(Kind::Order, "201"), (Kind::Order, "201 replayed"), ITEMS_ARE_SERVED];
    traffic.sees(&[LIMITS_REFUSE]).await;
    traffic.sees(&others).await;
    traffic.sees(&[(Kind::NoItem, "404 not_found")]).await;
    let fallbacks = async || stack.envoy.counter("limit__device__fallback").await;
    eventually("it counts as an outage", async || fallbacks().await > 0).await;
}

async fn store_failures(stack: &Stack) -> f64 {
    stack.service.metric(r#"weir_store_failures_total{kind="limits"}"#).await
}

#[tokio::test]
async fn a_redis_that_comes_back_empty_refills_quotas_and_forgets_no_key() {
    let (stack, traffic) = under_load().await;
    stack.redis.process.kill();
    goes_on_without_redis(&stack, &traffic).await;
    assert!(store_failures(&stack).await > 0.0);
    stack.redis.restart().await;
    traffic.judge_with(Allowances { refills: 1, ..Allowances::default() }).await;
}

#[tokio::test]
async fn a_redis_that_never_answers_stops_only_limits() {
    let (stack, traffic) = under_load().await;
    stack.redis.process.freeze();
    goes_on_without_redis(&stack, &traffic).await;
    stack.redis.process.thaw();
    traffic.judge().await;
}

#[tokio::test]
async fn a_redis_out_of_memory_stops_only_limits() {
    let (stack, traffic) = under_load().await;
    stack.redis.run::<()>(&["CONFIG", "SET", "maxmemory", "1"]).await;
    goes_on_without_redis(&stack, &traffic).await;
    assert!(store_failures(&stack).await > 0.0);
    stack.redis.run::<()>(&["CONFIG", "SET", "maxmemory", "0"]).await;
    traffic.judge().await;
}

#[tokio::test]
async fn a_wrong_password_is_reported_and_tried_again() {
    let redis = Redis::start_with(&["--user", "weir", "on", ">hunter2", "~*", "+@all"]).await;
    let url = format!("redis://weir:hunter2@{}", redis.address);
    let setup = Setup::new(filter()).variable("WEIR_REDIS", url);
    let stack = setup.start_on(redis, Some(Postgres::start().await)).await;
    let traffic = Traffic::start(&stack).await;

    stack.redis.run::<()>(&["ACL", "SETUSER", "weir", "resetpass", ">other"]).await;
    stack.redis.run::<()>(&["CLIENT", "KILL", "USER", "weir"]).await;
    goes_on_without_redis(&stack, &traffic).await;
    assert!(store_failures(&stack).await > 0.0);
    stack.service.process.logs("WRONGPASS").await;
    assert!(!stack.service.process.log().contains("hunter2"));

    stack.redis.run::<()>(&["ACL", "SETUSER", "weir", ">hunter2"]).await;
    traffic.judge().await;
}

#[tokio::test]
async fn a_redis_demoted_with_its_sockets_open_is_left_for_the_new_primary() {
    let old = Redis::start_with(&["--repl-diskless-sync-delay", "0"]).await;
    let (ip, port) = (old.address.ip().to_string(), old.address.port().to_string());
    let new = Redis::start_with(&["--replicaof", &ip, &port, "--replica-announce-ip", &ip]).await;
    let primary = watch::Sender::new(old.address);
    let url = format!("redis://{}", endpoint(primary.subscribe()).await);
    let setup = Setup::new(filter()).variable("WEIR_REDIS", url);
    let stack = setup.start_on(old, Some(Postgres::start().await)).await;
    let traffic = Traffic::start(&stack).await;

    // FAILOVER waits for the replica to catch up, so nothing is lost.
    eventually("the failover starts", async || {
        stack.redis.try_run::<()>(&["FAILOVER"]).await.is_ok()
    })
    .await;
    traffic.sees(&[LIMITS_REFUSE]).await;
    stack.service.process.logs("read only").await;
    assert!(store_failures(&stack).await > 0.0);
    primary.send_replace(new.address);
    traffic.judge().await;
}

#[tokio::test]
async fn a_redis_that_falls_silent_is_left_although_the_filter_always_gives_up_first() {
    let (old, new) = (Redis::start().await, Redis::start().await);
    let primary = watch::Sender::new(old.address);
    let url = format!("redis://{}", endpoint(primary.subscribe()).await);
    // Limits alone, so that no patient background work notices the silence.
    let filter = filter();
    let filter =
        json!({ "service": filter["service"], "limits": filter["limits"], "on_outage": "deny" });
    let stack = Setup::new(filter).variable("WEIR_REDIS", url).start_on(old, None).await;
    let mut device = 0;
    let mut until_a_reading_passes = async || {
        eventually("a reading passes", async || {
            device += 1;
            stack.get("/readings").header("x-device", device.to_string()).await.status == 200
        })
        .await;
    };
    until_a_reading_passes().await;
    // From here on the service has nothing of its own to publish.
    eventually("the limit is published", async || {
        stack.redis.run(&["EXISTS", "weir:{shop}:top"]).await
    })
    .await;
    stack.redis.process.freeze();
    primary.send_replace(new.address);
    until_a_reading_passes().await;
}
