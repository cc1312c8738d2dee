//! Counting inside the Envoy process: with no service, and in an outage.

use weir_tests::{Setup, Stack, json};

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
