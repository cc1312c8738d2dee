//! Postgres dies, hangs, or fails over.

use tokio::sync::watch;
use weir_tests::{
    Postgres, Redis, Setup,
    traffic::{Kind, Traffic},
};

use super::{
    ITEMS_ARE_SERVED, LOOKUPS_PASS, ORDERS_ARE_REFUSED, endpoint::endpoint, filter, under_load,
};

/// Only limits go on as before.
const WITHOUT_POSTGRES: &[(Kind, &str)] = &[
    ORDERS_ARE_REFUSED,
    LOOKUPS_PASS,
    ITEMS_ARE_SERVED,
    (Kind::Reading, "200"),
    (Kind::Reading, "429 limit_exceeded"),
];

#[tokio::test]
async fn with_postgres_killed_new_keys_are_refused_and_lookups_pass() {
    let (stack, traffic) = under_load().await;
    stack.postgres().process.kill();
    traffic.sees(WITHOUT_POSTGRES).await;
    stack.postgres().restart().await;
    traffic.judge().await;
}

#[tokio::test]
async fn a_postgres_that_never_answers_holds_up_no_request() {
    let (stack, traffic) = under_load().await;
    stack.postgres().process.freeze();
    traffic.sees(WITHOUT_POSTGRES).await;
    assert!(stack.service.metric("weir_store_failures_total").await > 0.0);
    stack.postgres().process.thaw();
    traffic.judge().await;
}

#[tokio::test]
async fn a_failover_to_a_synchronous_standby_forgets_no_key_and_no_row() {
    let mut old = Postgres::start_with(&["fsync=off", "synchronous_standby_names=*"]).await;
    let standby = old.start_standby().await;
    let primary = watch::Sender::new(old.address);
    old.address = endpoint(primary.subscribe()).await;
    let stack = Setup::new(filter()).start_on(Redis::start().await, Some(old)).await;
    let traffic = Traffic::start(&stack).await;

    // Frozen, as when its machine is lost: no socket closes.
    stack.postgres().process.freeze();
    traffic.sees(WITHOUT_POSTGRES).await;
    standby.run("select pg_promote()").await;
    primary.send_replace(standby.address);
    // So that every replay must come from the new primary.
    let copies: Vec<String> = stack.redis.run(&["KEYS", "weir:{shop.keys.*"]).await;
    let delete: Vec<_> = ["DEL"].into_iter().chain(copies.iter().map(|key| &**key)).collect();
    stack.redis.run::<()>(&delete).await;
    traffic.until_healthy().await;
    // Only now, for the sake of the traffic's own connection.
    stack.postgres().process.kill();
    traffic.judge().await;
}
