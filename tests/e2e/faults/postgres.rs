//! Postgres dies or hangs.

use weir_tests::traffic::Kind;

use super::{ITEMS_ARE_SERVED, LOOKUPS_PASS, ORDERS_ARE_REFUSED, under_load};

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
