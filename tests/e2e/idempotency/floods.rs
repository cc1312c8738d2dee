//! One caller's large answers cost no other caller an answer.

use weir_tests::{Stack, eventually, json};

use super::{detached, in_redis, order};

fn large(stack: &Stack, key: usize, bytes: usize) -> weir_tests::Call {
    let call = stack.post("/orders").header("x-user", "heavy").key(&key.to_string()).json("{}");
    call.header("x-reply-bytes", bytes.to_string())
}

#[tokio::test]
async fn answers_that_wait_to_be_stored_stop_their_own_callers_new_claims_and_none_is_dropped() {
    let (stack, relay) = crate::faults::behind_a_relay(super::rule(
        json!({ "store": "redis", "max_answer": "16MB" }),
    ))
    .await;
    let service = stack.service.client.keep_alive();
    relay.handle(move |batch| {
        let (service, is_large) = (service.clone(), batch.body.len() > 1 << 20);
        async move {
            let reply = if is_large {
                Default::default()
            } else {
                crate::faults::deliver(service, batch).await
            };
            weir_tests::Reply::new(reply)
        }
    });
    let one_connection = stack.keep_alive();
    let mut ran = 0;
    let send = |key: usize| {
        let call = one_connection.post("/orders").header("x-user", "heavy").key(&key.to_string());
        call.json("{}").header("x-reply-bytes", "16000000")
    };
    while send(ran).await.outcome() != "503 overloaded" {
        ran += 1;
        assert!(ran < 14, "the heavy caller is never refused");
    }
    assert_eq!(order(&one_connection, "k").await.outcome(), "201");
    assert_eq!(order(&one_connection, "k").await.outcome(), "201 replayed");

    crate::faults::relay_with(&relay, &stack, |_| {});
    for key in 0..ran {
        eventually("it is replayed", async || large(&stack, key, 0).await.is_replay()).await;
    }
}

#[tokio::test]
async fn a_caller_of_large_detached_answers_is_routed_once_they_fill_its_share() {
    let stack = in_redis(detached()).envoy(|envoy| envoy.workers = 1).start().await;
    for key in 0..6 {
        let answer = large(&stack, key, 25 << 20).await;
        assert!(answer.status == 201 && answer.body.len() >= 25 << 20);
    }
    assert_eq!(order(&stack, "k").await.outcome(), "201");
    stack.envoy.counts("idempotency__orders__ran", 7).await;
    assert_eq!(stack.envoy.counter("idempotency__orders__not_detached").await, 2);
}

#[tokio::test]
async fn of_many_large_detached_answers_at_once_each_is_whole_or_an_error() {
    let stack = in_redis(detached()).envoy(|envoy| envoy.workers = 1).start().await;
    let held = (0..12).map(|key| large(&stack, key, 25 << 20).header("x-reply-when", "released"));
    let release = async {
        stack.app.until_runs(12).await;
        stack.app.release();
    };
    let answers = tokio::join!(weir_tests::join_all(held.map(IntoFuture::into_future)), release).0;
    let (whole, refused): (Vec<_>, Vec<_>) =
        answers.iter().partition(|answer| answer.status == 201);
    assert!(whole.len() == 5 && whole.iter().all(|answer| answer.body.len() >= 25 << 20));
    assert!(refused.iter().all(|answer| answer.outcome() == "409 answer_not_stored"));
}
