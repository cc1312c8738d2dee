//! Overrides of many keys at once, through the commands and the API.

use weir_tests::{Setup, Stack, Value, eventually, json};

use super::{from, window, with};
use crate::{in_turn, passed};

fn filter() -> Value {
    json!({ "limits": [with(window("device", 1, "1h"), json!({ "per": ["user", "device"] }))] })
}

async fn admitted(stack: &Stack, user: &str, device: &str) -> usize {
    passed(&in_turn(8, || from(stack, device).header("x-user", user)).await)
}

#[tokio::test]
async fn the_most_specific_override_wins_even_before_any_traffic() {
    let stack = Stack::with_postgres(filter()).await;
    stack.weir("limit set device --max 2").await;
    stack.weir("limit set device user=ann --max 3 --permanent").await;
    stack.weir("limit set device user=ann device=big --max 6").await;
    stack.weir("limit set device user=eve --max 0").await;
    for (user, device, max) in
        [("bob", "d1", 2), ("ann", "d1", 3), ("ann", "big", 6), ("eve", "d1", 0)]
    {
        assert_eq!(admitted(&stack, user, device).await, max, "{user} {device}");
    }
    stack.weir("limit unset device user=eve").await;
    assert_eq!(admitted(&stack, "eve", "d2").await, 2);

    stack.redis.run::<()>(&["FLUSHALL"]).await;
    let mut device = 0;
    eventually("the override is restored", async || {
        device += 1;
        admitted(&stack, "ann", &device.to_string()).await == 3
    })
    .await;
}

#[tokio::test]
async fn the_api_sets_overrides_and_shows_the_busiest_keys() {
    let stack = Setup::new(filter()).service(&["--top-metrics=1"]).start().await;
    let api = |method, path: &str| {
        stack.service.client.call(method, &format!("/v1/namespaces/shop/{path}"))
    };
    let set = api("PUT", "limits/device/override?user=ann").json(json!({ "max": 4 })).await;
    assert_eq!(set.status, 200, "{set:?}");
    assert_eq!(admitted(&stack, "ann", "d\"1").await, 4);
    assert_eq!(api("GET", "overrides").await.json().as_array().unwrap().len(), 1);
    assert_eq!(
        api("PUT", "limits/device/override").json(json!({ "max": -1 })).await.status / 100,
        4
    );

    eventually("the key is among the busiest", async || {
        admitted(&stack, "ann", "d\"1").await;
        from(&stack, "d2").header("x-user", "bob").await;
        api("GET", "top").await.json().as_array().unwrap().len() == 2
    })
    .await;
    let page = stack.service.client.get("/metrics").await.text();
    let series = Vec::from_iter(page.lines().filter(|line| line.starts_with("weir_top_requests")));
    assert!(
        matches!(series[..], [only] if only.contains(r#"key="device=d%221 user=ann"}"#)),
        "{series:?}"
    );

    assert_eq!(api("DELETE", "limits/device/override?user=ann").await.status, 200);
    assert_eq!(admitted(&stack, "ann", "d3").await, 1);
}

#[tokio::test]
async fn two_long_values_with_one_start_have_an_override_each() {
    let stack = Stack::start(json!({ "limits": [window("device", 5, "1h")] })).await;
    let [blocked, other] = ["a", "b"].map(|end| "d".repeat(200) + end);
    stack.weir(&format!("limit set device device={blocked} --max 0")).await;
    weir_tests::eventually("it is blocked", async || from(&stack, &blocked).await.status == 429)
        .await;
    assert_eq!(from(&stack, &other).await.status, 200);
}
