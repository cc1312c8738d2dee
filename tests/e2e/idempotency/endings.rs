//! How a claim ends when the request does not simply succeed.

use weir_tests::{Stack, eventually, free_address, json};

use super::{detached, in_redis, on_both_stores, on_every_path, order};
use crate::{in_turn, limits::with};

async fn until_outcome(stack: &Stack, key: &str, expected: &str) -> weir_tests::Response {
    let mut last = None;
    eventually(&format!("{key} gets {expected}"), async || {
        last.insert(order(stack, key).await).outcome() == expected
    })
    .await;
    last.unwrap()
}

#[tokio::test]
async fn only_an_answer_that_declines_the_request_releases_its_claim() {
    on_every_path(json!({ "deadline": "1s" }), async |stack| {
        for status in ["401", "403", "429"] {
            assert_eq!(
                order(stack, status).header("x-reply-status", status).await.outcome(),
                status
            );
            assert_eq!(order(stack, status).await.outcome(), "201");
        }
        // Envoy's own 503 is not the application's answer, and the application did run it.
        assert_eq!(order(stack, "reset").header("x-reply-reset", "true").await.status, 503);
        until_outcome(stack, "reset", "409 outcome_unknown").await;
        assert_eq!(stack.app.runs(), 7);
    })
    .await;
}

#[tokio::test]
async fn envoys_retries_and_timeouts_never_run_or_answer_a_keyed_request_twice() {
    for settings in [json!({}), detached()] {
        let stack =
            in_redis(with(settings, json!({ "deadline": "1s", "match": { "path": "/orders" } })))
                .envoy(|envoy| {
                    let retry = json!({ "retry_on": "5xx,reset", "num_retries": 3 });
                    envoy.edit_routes(|routes| {
                routes[0]["route"] =
                    json!({ "cluster": "application", "retry_policy": retry, "timeout": "1s" });
            });
                });
        let stack = stack.start().await;
        let reset = order(&stack, "reset")
            .header("x-reply-reset", "true")
            .header("x-envoy-retry-on", "5xx");
        assert_eq!(reset.await.status, 503);
        assert_eq!(order(&stack, "error").header("x-reply-status", "500").await.status, 500);
        assert_eq!(order(&stack, "slow").header("x-reply-when", "released").await.status, 504);
        until_outcome(&stack, "slow", "409 outcome_unknown").await;
        assert_eq!(stack.app.runs(), 3);

        stack.post("/unkeyed").header("x-reply-status", "500").await;
        assert_eq!(stack.app.runs(), 7, "the route does retry other requests");
    }
}

#[tokio::test]
async fn a_request_that_never_reached_the_application_may_be_retried() {
    for settings in [json!({}), detached()] {
        let stack = in_redis(settings).envoy(|envoy| {
            envoy.add_cluster("down", &[free_address()]);
            let when_down =
                json!({ "prefix": "/", "headers": [{ "name": "x-down", "present_match": true }] });
            envoy.edit_routes(|routes| {
                routes.insert(0, json!({ "match": when_down, "route": { "cluster": "down" } }));
            });
        });
        let stack = stack.start().await;
        assert_eq!(order(&stack, "k").header("x-down", "1").await.status, 503);
        assert_eq!(order(&stack, "k").await.outcome(), "201");
    }
}

#[tokio::test]
async fn with_detach_a_client_that_hung_up_gets_the_real_answer_on_retry() {
    on_both_stores(with(detached(), json!({ "deadline": "2s", "wait": "1ms" })), &async |stack| {
        order(stack, "k").header("x-reply-when", "released").hang_up(stack.app.until_runs(1)).await;
        assert_eq!(order(stack, "k").await.status, 409);
        // Past the deadline the outcome is unknown, but the owner may still complete it.
        until_outcome(stack, "k", "409 outcome_unknown").await;
        stack.app.release();
        assert_eq!(until_outcome(stack, "k", "201 replayed").await.json(), json!({ "run": 1 }));
        assert_eq!(stack.app.runs(), 1);
    })
    .await;
}

#[tokio::test]
async fn an_unknown_detach_cluster_is_logged_and_the_request_still_runs_once() {
    let stack = in_redis(detached()).envoy(|envoy| drop(envoy.clusters().pop())).start().await;
    let outcomes = in_turn(2, || order(&stack, "k")).await;
    assert_eq!([outcomes[0].outcome(), outcomes[1].outcome()], ["201", "201 replayed"]);
    assert_eq!(stack.app.received()[0].body, r#"{"item":7}"#);
    stack.envoy.process.logs("cannot detach").await;
}

#[tokio::test]
async fn without_detach_the_outcome_stays_unknown_until_an_operator_decides() {
    on_both_stores(json!({ "deadline": "500ms" }), &async |stack| {
        let mut ids = Vec::new();
        for (runs, key) in [(1, "ran"), (2, "answered"), (3, "not-run")] {
            order(stack, key)
                .header("x-reply-when", "released")
                .hang_up(stack.app.until_runs(runs))
                .await;
            ids.push(
                until_outcome(stack, key, "409 outcome_unknown").await.json()["key"]
                    .as_str()
                    .unwrap()
                    .to_owned(),
            );
        }
        let shown = stack.weir(&format!("key show {}", ids[0])).await;
        assert_eq!(
            (&shown["state"], &shown["request"]),
            (&json!("unknown"), &json!("POST /orders by user=ann with key ran"))
        );

        stack.weir(&format!("key resolve {} --ran", ids[0])).await;
        stack.weir(&format!("key resolve {} --ran --status 202", ids[1])).await;
        stack.weir(&format!("key resolve {} --not-run", ids[2])).await;
        assert_eq!(order(stack, "ran").await.outcome(), "409 answer_not_stored");
        assert_eq!(order(stack, "answered").await.outcome(), "202 replayed");
        assert_eq!(order(stack, "not-run").await.outcome(), "201");
        assert!(!stack.try_weir(&["key", "resolve", &ids[0], "--not-run"]).await.status.success());
    })
    .await;
}

#[tokio::test]
async fn a_rule_can_forward_the_retry_of_an_unknown_outcome_as_a_recovery() {
    on_both_stores(json!({ "deadline": "1s", "on_unknown": "forward" }), &async |stack| {
        order(stack, "k").header("x-weir-recovery", "true").header("x-reply-reset", "true").await;
        // A recovery that is declined leaves the first attempt as unknown as it was.
        assert_eq!(order(stack, "k").header("x-reply-status", "429").await.outcome(), "429");
        assert_eq!(order(stack, "k").await.outcome(), "201");
        assert_eq!(order(stack, "k").await.outcome(), "201 replayed");
        let marks: Vec<_> = stack
            .app
            .received()
            .iter()
            .map(|request| request.header("x-weir-recovery").is_some())
            .collect();
        assert_eq!(marks, [false, true, true]);
    })
    .await;
}
