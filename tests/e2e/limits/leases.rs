//! A busy key needs few trips, and is still counted exactly.

use weir_tests::{Client, Stack, join_all, json};

use super::{from, window};
use crate::{in_turn, passed};

async fn flood(clients: &[&Client], each: usize) -> usize {
    let connections = clients.iter().flat_map(|client| [client.keep_alive(), client.keep_alive()]);
    let runs = connections.map(async |client| passed(&in_turn(each, || from(&client, "d1")).await));
    join_all(runs).await.into_iter().sum()
}

#[tokio::test]
async fn leased_tokens_are_all_spent_and_none_twice() {
    let limits = [
        window("device", 5000, "1h"),
        json!({ "name": "device", "cell": { "rate": 1, "period": "1h", "capacity": 5000 } }),
        json!({ "name": "device", "quota": { "max": 5000, "every": "month" } }),
    ];
    for limit in limits {
        let stack = Stack::start(json!({ "limits": [limit] })).await;
        let (other, _service) = stack.another_proxy().await;
        assert_eq!(flood(&[&stack, &other.client], 1500).await, 5000, "{limit}");
        assert!(stack.envoy.stat("^cluster.weir.upstream_rq_total$").await < 1000);
    }
}

#[tokio::test]
async fn with_leases_off_every_request_asks() {
    let stack =
        Stack::start(json!({ "limits": [window("device", 5000, "1h")], "leases": false })).await;
    assert_eq!(flood(&[&stack], 100).await, 200);
    assert_eq!(stack.envoy.counter("limit__device__leased").await, 0);
    assert!(stack.envoy.stat("^cluster.weir.upstream_rq_total$").await >= 100);
}

#[tokio::test]
async fn a_limit_with_a_ban_gives_no_lease() {
    let limit = super::with(window("device", 5000, "1h"), json!({ "ban": "1h" }));
    let stack = Stack::start(json!({ "limits": [limit] })).await;
    assert_eq!(flood(&[&stack], 100).await, 200);
    stack.envoy.counts("limit__device__allowed", 200).await;
    assert_eq!(stack.envoy.counter("limit__device__leased").await, 0);
}

#[tokio::test]
async fn a_short_window_that_is_nearly_used_gives_no_lease() {
    let stack = Stack::start(json!({ "limits": [window("device", 220, "19s")] })).await;
    assert_eq!(flood(&[&stack], 100).await, 200);
    stack.envoy.counts("limit__device__allowed", 200).await;
    assert_eq!(stack.envoy.counter("limit__device__leased").await, 0);
}
