//! `weir limit` and `weir top`.

use weir_tests::{Setup, Stack, eventually, json};

use super::{from, window, with};
use crate::{in_turn, passed};

async fn until_listed(stack: &Stack) {
    eventually("the limit is listed", async || {
        stack.weir("limit list").await["limits"][0].is_object()
    })
    .await;
}

#[tokio::test]
async fn an_override_reaches_one_device_and_expires() {
    let stack =
        Stack::start(json!({ "limits": [window("device", 2, "1h")], "shard_by": "device" })).await;
    let client = stack.keep_alive();
    assert_eq!(passed(&in_turn(4, || from(&client, "d1")).await), 2);
    until_listed(&stack).await;
    assert_eq!(stack.weir("limit show device device=d1").await["remaining"], 0);

    assert_eq!(stack.weir("limit set device device=d1 --max 5").await["remaining"], 3);
    assert_eq!(stack.weir("limit list").await["overrides"][0]["quota"], "window 5/1h");
    eventually("the override applies", async || from(&client, "d1").await.status == 200).await;
    assert_eq!(passed(&in_turn(4, || from(&client, "d1")).await), 2);
    assert_eq!(passed(&in_turn(4, || from(&client, "d2")).await), 2);

    stack.weir("limit set device device=d1 --max 100 --for 1s").await;
    eventually("it expires", async || {
        stack.weir("limit show device device=d1").await["remaining"] == 0
    })
    .await;
    eventually("it is no longer listed", async || {
        stack.weir("limit list").await["overrides"] == json!([])
    })
    .await;
}

#[tokio::test]
async fn a_reset_gives_a_verified_device_its_quota_back() {
    let tags = json!({ "tenant": { "jwt": "tenant" }, "device": { "jwt": "sub" } });
    let limit = with(window("device", 1, "1h"), json!({ "per": ["tenant", "device"] }));
    let stack = Setup::new(json!({ "tags": tags, "limits": [limit] }))
        .envoy(|envoy| envoy.verify_jwts())
        .start()
        .await;
    let send = || stack.get("/").jwt(json!({ "tenant": "acme", "sub": "d1" }));
    assert_eq!(passed(&in_turn(2, send).await), 1);
    until_listed(&stack).await;

    let wrong = stack.try_weir(&["limit", "reset", "device", "devise=d1"]).await;
    assert!(String::from_utf8_lossy(&wrong.stderr).contains("expected device=VALUE tenant=VALUE"));
    assert_eq!(stack.weir("limit reset device tenant=acme device=d1").await["remaining"], 1);
    eventually("the device passes again", async || send().await.status == 200).await;
}

#[tokio::test]
async fn top_shows_the_noisy_device_with_the_refusals_that_never_left_the_proxy() {
    let stack = Stack::start(json!({ "limits": [window("device", 5, "1h")] })).await;
    let client = stack.keep_alive();
    eventually("top shows the flood", async || {
        from(&client, "quiet").await;
        in_turn(100, || from(&client, "noisy")).await;
        let first = &stack.weir("top").await[0];
        first["key"] == "device=noisy"
            && first["remaining"] == 0
            && first["refused_per_second"].as_f64() > Some(20.0)
    })
    .await;
}

#[tokio::test]
async fn anonymous_traffic_does_not_change_which_counter_a_command_means() {
    let filter =
        json!({ "tags": { "device": { "jwt": "sub" } }, "limits": [window("device", 5, "1h")] });
    let stack = Setup::new(filter).envoy(|envoy| envoy.verify_jwts()).start().await;
    stack.get("/").jwt(json!({ "sub": "d1" })).await;
    until_listed(&stack).await;
    stack.get("/").await;
    eventually("it is listed by address too", async || {
        stack.weir("limit list").await["limits"][1]["per"] == json!(["address"])
    })
    .await;
    assert_eq!(stack.weir("limit show device device=d1").await["remaining"], 4);
    assert!(!stack.try_weir(&["limit", "show", "device", "devise=d1"]).await.status.success());
}

#[tokio::test]
async fn an_override_for_an_api_key_does_not_list_the_key() {
    let tags = json!({ "device": { "header": "x-api-key" } });
    let stack = Stack::start(json!({ "tags": tags, "limits": [window("device", 1, "1h")] })).await;
    stack.get("/").header("x-api-key", "sk_live_1").await;
    until_listed(&stack).await;
    assert_eq!(stack.weir("limit set device device=sk_live_1 --max 5").await["remaining"], 4);
    let listed = &stack.weir("limit list").await["overrides"][0]["for"]["device"];
    assert!(listed.as_str().unwrap().starts_with("secret:"), "{listed}");
}
