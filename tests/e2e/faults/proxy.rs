//! Envoy takes a new config, or drains, with requests in its hands.

use weir_tests::{
    Setup, Stack, eventually,
    traffic::{Allowances, Traffic},
};

use super::{ends_with_one_run, filter, held_order, order, requests_in_envoy, under_load};

#[tokio::test]
async fn a_config_update_lets_paused_and_detached_requests_finish() {
    let mut filter = filter();
    filter["service"]["timeout"] = "7s".into();
    let stack = Stack::with_postgres(filter.clone()).await;
    let traffic = Traffic::start(&stack).await;
    let running = held_order(&stack, "running").await;

    for size in ["100KB", "200KB"] {
        stack.service.process.freeze();
        eventually("the clients are paused", async || requests_in_envoy(&stack).await >= 12).await;
        filter["idempotency"][0]["max_body"] = size.into();
        assert!(stack.reload(filter.clone()).await);
        stack.service.process.thaw();
        traffic.until_healthy().await;
    }
    // With its client gone, only the callout keeps the first config's context alive.
    running.abort();
    traffic.until_healthy().await;
    stack.app.release();
    ends_with_one_run(&stack, "running").await;
    traffic.judge().await;
}

#[tokio::test]
async fn a_draining_envoy_finishes_its_requests_and_stores_their_answers() {
    let (stack, traffic) = under_load().await;
    let running = held_order(&stack, "running").await;
    let admin = async |path| assert_eq!(stack.envoy.admin.post(path).await.status, 200);

    // First every answer closes its connection, and then the listeners close.
    admin("/healthcheck/fail").await;
    admin("/drain_listeners?graceful").await;
    traffic.until_healthy().await;
    admin("/drain_listeners").await;
    stack.app.release();
    assert_eq!(running.await.unwrap(), 201);
    eventually("every claim is settled", async || {
        let running = "select count(*) from weir.claims where state = 'running'";
        requests_in_envoy(&stack).await == 0 && stack.postgres().number(running).await == 0
    })
    .await;

    stack.envoy.restart().await;
    eventually("it is replayed", async || order(&stack, "running").await.is_replay()).await;
    traffic.judge_with(Allowances { envoy_ends: true, ..Allowances::default() }).await;
}

#[tokio::test]
async fn the_idle_timeout_ends_a_request_that_the_filter_does_not() {
    let mut filter = filter();
    filter["service"]["timeout"] = "1m".into();
    let setup = Setup::new(filter).postgres().envoy(|envoy| {
        assert_eq!(envoy.manager()["stream_idle_timeout"], "310s", "every rendered config has one");
        envoy.manager()["stream_idle_timeout"] = "1s".into();
    });
    let stack = setup.start().await;
    stack.service.process.freeze();
    assert_eq!(order(&stack, "k").await.text(), "stream timeout");
    stack.service.process.thaw();
    ends_with_one_run(&stack, "k").await;
}
