//! Large values never fill Redis.

use weir_core::idempotency::{Claim, Decision, Outcome, Settle, Store};
use weir_tests::{Postgres, Redis, Setup, eventually, json};

use super::{
    Frame, LARGE, WON, ask, copies, fill, finished_key, info, is_hit, new_key, read, serve,
};

const MAX_MEMORY: usize = 32 << 20;
/// Together they are more than Redis can hold.
const MANY: usize = 40;

async fn small_redis() -> Redis {
    Redis::start_with(&["--maxmemory", &MAX_MEMORY.to_string()]).await
}

async fn percent_used(redis: &Redis) -> usize {
    info(redis, "used_memory:").await * 100 / MAX_MEMORY
}

#[tokio::test]
async fn large_copies_and_documents_of_two_replicas_leave_room_for_small_ones_and_for_limits() {
    let (redis, postgres) = (small_redis().await, Postgres::start().await);
    let replicas = [serve(&redis, Some(&postgres)).await, serve(&redis, Some(&postgres)).await];
    let mut retries = Vec::new();
    for (id, replica) in replicas.iter().cycle().take(MANY).enumerate() {
        retries.push(finished_key(replica, Store::Postgres, LARGE).await);
        fill(replica, &[read("large", id)], LARGE).await;
    }
    assert!(percent_used(&redis).await < 50);
    for kind in ["copy", "document"] {
        let name = format!("weir_values_not_kept_total{{kind=\"{kind}\"}}");
        assert!(replicas[0].metric(&name).await > 0.0);
    }

    let (service, before) = (&replicas[0], copies(&redis).await);
    assert!(before > 0);
    finished_key(service, Store::Postgres, 500).await;
    eventually("a small answer is copied", async || copies(&redis).await > before).await;
    fill(service, &[read("small", 0)], 500).await;
    assert!(is_hit(&ask(service, &[read("small", 0)]).await[0], 500));
    assert!(super::is_replay(&ask(service, &retries[MANY - 1..]).await[0], LARGE));
}

#[tokio::test]
async fn a_redis_that_is_nearly_full_refuses_the_heavy_callers_new_keys_and_loses_no_answer() {
    let filter = json!({
        "idempotency": [{ "name": "orders", "caller": ["user"], "store": "redis", "wait": "10s" }],
        "limits": [{ "name": "all", "per": ["user"], "window": { "max": 1000, "period": "1h" } }],
    });
    let setup = Setup::new(filter).service(&["--answer-key", &"11".repeat(32)]);
    let stack = setup.start_on(small_redis().await, None).await;
    let order = async |user: &str, key: usize, bytes: usize| {
        let call = stack.post(&format!("/orders/{key}")).header("x-user", user);
        call.key(&key.to_string()).header("x-reply-bytes", bytes.to_string()).await.outcome()
    };
    let mut accepted = 0;
    while order("heavy", accepted, LARGE).await == "201" {
        assert_eq!(order("heavy", accepted, LARGE).await, "201 replayed");
        accepted += 1;
        assert!(accepted < MANY);
    }
    assert_eq!(order("heavy", MANY, LARGE).await, "503 overloaded");
    assert_eq!(order("heavy", 0, LARGE).await, "201 replayed");
    assert_eq!(stack.app.runs(), accepted);
    for key in 0..20 {
        assert_eq!(order("light", key, 500).await, "201");
        assert_eq!(order("light", key, 500).await, "201 replayed");
    }
    assert!((55..85).contains(&percent_used(&stack.redis).await));
    assert_eq!(stack.service.metric("weir_store_failures_total").await, 0.0);
}

#[tokio::test]
async fn keys_that_were_all_running_at_once_are_marked_done_without_filling_redis() {
    let redis = small_redis().await;
    let service = serve(&redis, None).await;
    let claims: Vec<_> = (0..MANY).map(|_| new_key(Store::Redis)).collect();
    assert!(ask(&service, &claims).await.iter().all(|frame| *frame == WON));
    for claim in claims.iter().cloned() {
        let settle = Settle { claim, outcome: Outcome::Complete(Some(vec![7; LARGE])) };
        assert_eq!(ask(&service, &[settle]).await, [Frame::Reply(())]);
    }
    let retry = Claim { owner: rand::random(), ..claims[MANY - 1].clone() };
    assert_eq!(ask(&service, &[retry]).await, [Frame::Reply(Decision::NotStored)]);
    assert!(service.metric("weir_values_not_kept_total").await > 0.0);
    let other = Claim { note: "POST /orders by bob".to_owned(), ..new_key(Store::Redis) };
    assert_eq!(ask(&service, &[other]).await, [WON]);
}
