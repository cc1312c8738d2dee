//! Costs, missing tags, rollouts, reloads, and what a refusal says.

use weir_tests::{Stack, Value, grpc, json};

use super::{from, window, with};
use crate::{in_turn, passed, statuses};

#[tokio::test]
async fn a_refusal_names_every_exhausted_limit_and_gives_the_longer_wait() {
    let stack =
        Stack::start(json!({ "limits": [window("minute", 1, "1m"), window("hour", 1, "1h")] }))
            .await;
    let client = stack.keep_alive();
    // The last is refused by the filter itself.
    for refused in &in_turn(3, || from(&client, "d")).await[1..] {
        assert_eq!(refused.outcome(), "429 limit_exceeded");
        assert_eq!(refused.json()["limits"], json!(["minute", "hour"]));
        assert!((3500..=3600).contains(&refused.header("retry-after").unwrap().parse().unwrap()));
        assert_eq!(refused.header("ratelimit"), None);
    }
}

#[tokio::test]
async fn quota_headers_come_in_the_style_that_is_set() {
    let limits = json!([window("device", 2, "1m"), { "name": "all", "cell": { "rate": 1, "period": "1h", "capacity": 9 } }]);
    let stack = Stack::start(json!({ "limits": limits, "limit_headers": "ietf" })).await;
    let first = from(&stack, "d").await;
    assert_eq!(first.header("ratelimit-policy"), Some(r#""device";q=2;w=60, "all";q=9;w=32400"#));
    assert_eq!(first.header("ratelimit"), Some(r#""device";r=1;t=60, "all";r=8;t=3600"#));

    assert!(stack.reload(json!({ "limits": limits, "limit_headers": "x-ratelimit" })).await);
    let second = from(&stack, "d").await;
    let trio =
        ["limit", "remaining", "reset"].map(|name| second.header(&format!("x-ratelimit-{name}")));
    assert_eq!(trio, [Some("2"), Some("0"), Some("60")]);
}

#[tokio::test]
async fn grpc_gets_resource_exhausted() {
    let stack = Stack::start(json!({ "limits": [window("device", 1, "1m")] })).await;
    let client = grpc::Client::connect(stack.address).await;
    client.create(grpc::order(1, ""), &[]).await.unwrap();
    let status = client.create(grpc::order(1, ""), &[]).await.unwrap_err();
    assert_eq!(
        (status.code(), status.message()),
        (tonic::Code::ResourceExhausted, "limit_exceeded: Limit exceeded: device.")
    );
    assert!(status.metadata().contains_key("retry-after"));
}

#[tokio::test]
async fn a_cost_above_the_capacity_is_refused_as_never_possible_and_charges_nothing() {
    let limit = json!({ "name": "all", "cell": { "rate": 1, "period": "1h", "capacity": 5 }, "cost": { "tag": "cost" } });
    let stack =
        Stack::start(json!({ "tags": { "cost": { "header": "x-cost" } }, "limits": [limit] }))
            .await;
    let client = stack.keep_alive();
    let mut outcomes = Vec::new();
    for cost in ["6", "99999999999999999999", "3", "3", "0", "0.5", "1"] {
        outcomes.push(client.get("/").header("x-cost", cost).await.outcome());
    }
    let (never, over) = ("429 cost_too_high", "429 limit_exceeded");
    assert_eq!(outcomes, [never, never, "200", over, "200", "200", over]);
}

#[tokio::test]
async fn a_missing_tag_is_counted_by_address_skipped_or_refused() {
    let rule = |name: &str| {
        with(
            window(name, 1, "1m"),
            json!({ "match": { "path": format!("/{name}") }, "on_missing": name }),
        )
    };
    let stack =
        Stack::start(json!({ "limits": [rule("address"), rule("skip"), rule("refuse")] })).await;
    for (path, expected) in
        [("/address", [200, 429]), ("/skip", [200, 200]), ("/refuse", [400, 400])]
    {
        assert_eq!(
            statuses(&in_turn(2, || stack.get(path).header("x-device", "")).await),
            expected
        );
    }
    // A device that names itself after the address has a count of its own.
    assert_eq!(stack.get("/address").header("x-device", "127.0.0.1").await.status, 200);
}

#[tokio::test]
async fn a_shadow_limit_counts_what_it_would_refuse_in_either_order() {
    let (shadow, enforced) =
        (with(window("shadow", 1, "1m"), json!({ "enforce": "0%" })), window("real", 3, "1m"));
    let stack = Stack::start(json!({ "limits": [shadow, enforced] })).await;
    let client = stack.keep_alive();
    assert_eq!(passed(&in_turn(5, || from(&client, "a")).await), 3);
    stack.envoy.counts("limit__shadow__would_refuse", 4).await;

    assert!(stack.reload(json!({ "limits": [enforced, shadow] })).await);
    assert_eq!(passed(&in_turn(5, || from(&stack, "b")).await), 3);
    stack.envoy.counts("limit__shadow__would_refuse", 8).await;
}

#[tokio::test]
async fn an_enforced_limit_replaces_another_and_a_shadow_one_does_not() {
    let special = |user: &str, enforce: &str| {
        let settings = json!({ "match": { "tags": { "user": user } }, "replaces": ["device"], "enforce": enforce });
        with(window(user, 4, "1m"), settings)
    };
    let limits = [window("device", 2, "1m"), special("premium", "100%"), special("trial", "0%")];
    let stack = Stack::start(json!({ "limits": limits })).await;
    for (user, expected) in [("premium", 4), ("trial", 2), ("other", 2)] {
        assert_eq!(
            passed(&in_turn(6, || from(&stack, user).header("x-user", user)).await),
            expected,
            "{user}"
        );
    }
}

#[tokio::test]
async fn a_wider_rollout_only_adds_devices_and_refills_none() {
    let at = |share: &str| json!({ "limits": [with(window("device", 1, "1h"), json!({ "enforce": share }))] });
    let stack = Stack::start(at("0%")).await;
    let client = stack.keep_alive();
    let refused = async || {
        let mut devices = std::collections::BTreeSet::new();
        for device in 0..200 {
            devices
                .extend((from(&client, &device.to_string()).await.status == 429).then_some(device));
        }
        devices
    };
    let mut before = refused().await;
    assert!(before.is_empty());
    for (share, expected) in [("5%", 3..=20), ("50%", 75..=125), ("100%", 200..=200)] {
        assert!(stack.reload(at(share)).await);
        let now = refused().await;
        assert!(
            now.is_superset(&before) && expected.contains(&now.len()),
            "{share}: {}",
            now.len()
        );
        before = now;
    }
}

#[tokio::test]
async fn a_reload_applies_at_once_and_grants_nothing() {
    let limits = |per_minute: u32, note: &str| -> Value {
        let cell = json!({ "name": "cell", "cell": { "rate": per_minute, "period": "1m" } });
        json!({ "$schema": note, "limits": [window("window", per_minute, "1m"), cell], "limit_headers": "ietf" })
    };
    let stack = Stack::start(limits(2, "first")).await;
    assert_eq!(statuses(&in_turn(3, || from(&stack, "d")).await), [200, 200, 429]);
    assert!(stack.reload(limits(2, "unchanged")).await);
    assert_eq!(from(&stack, "d").await.json()["limits"], json!(["window", "cell"]));

    assert!(stack.reload(limits(100, "raised")).await);
    let next = from(&stack, "d").await;
    assert_eq!(next.status, 200);
    assert!(next.header("ratelimit").unwrap().starts_with(r#""window";r=97;"#));
}
