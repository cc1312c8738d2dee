//! What a duplicate gets.

use weir_tests::{Setup, eventually, json, sleep_ms};

use super::{detached, in_redis, on_both_stores, on_every_path, order, rule};
use crate::{at_once, in_turn, limits::with};

#[tokio::test]
async fn two_hundred_copies_through_two_proxies_run_once() {
    on_both_stores(detached(), &async |stack| {
        let (second, _service) = stack.another_proxy().await;
        let copies =
            |client| at_once(100, move || order(client, "k").header("x-reply-after", "200"));
        let (here, there) = tokio::join!(copies(&stack.envoy.client), copies(&second.client));
        let all = [here, there].concat();
        assert!(all.iter().all(|response| response.status == 201 && response.body == all[0].body));
        assert_eq!(all.iter().filter(|response| response.is_replay()).count(), 199);
        assert_eq!(stack.app.runs(), 1);
    })
    .await;
}

#[tokio::test]
async fn a_replay_is_the_first_answer_byte_for_byte_less_its_cookies() {
    on_every_path(json!({ "max_answer": "200KB" }), async |stack| {
        let headers: [&[u8]; 7] = [
            b"set-cookie: session=1",
            b"location: /orders/1",
            b"content-encoding: gzip",
            b"link: <a>",
            b"link: <b>",
            b"x-name: caf\xe9",
            b"keep-alive: timeout=5",
        ];
        let send = |key, bytes: usize| {
            let call = order(stack, key).header("x-reply-bytes", bytes.to_string());
            headers.iter().fold(call, |call, header| call.header("x-reply-header", header))
        };
        // The retry is sent the instant that the first response ends.
        let (mut first, mut replay) = (send("fits", 200 << 10).await, send("fits", 0).await);
        assert_eq!((first.body.len(), first.header("set-cookie")), (200 << 10, Some("session=1")));
        assert!(
            replay.headers.remove("idempotent-replayed").is_some() && replay.body == first.body
        );
        first.headers.remove("set-cookie");
        first.headers.remove("x-envoy-upstream-service-time");
        assert_eq!((replay.status, replay.headers), (201, first.headers));

        assert_eq!(send("over", (200 << 10) + 1).await.body.len(), (200 << 10) + 1);
        assert_eq!(send("over", 0).await.outcome(), "409 answer_not_stored");
        assert_eq!(send("huge", 5 << 20).await.body.len(), 5 << 20);

        for status in ["500", "501", "404", "204"] {
            let twice = in_turn(2, || order(stack, status).header("x-reply-status", status)).await;
            assert_eq!(
                [twice[0].outcome(), twice[1].outcome()],
                [status.to_owned(), format!("{status} replayed")]
            );
        }
        assert_eq!(stack.app.runs(), 7);
    })
    .await;
}

#[tokio::test]
async fn a_duplicate_waits_briefly_and_then_gets_409() {
    let stack = in_redis(json!({ "wait": "200ms" })).start().await;
    let first = tokio::spawn(order(&stack, "k").header("x-reply-when", "released").into_future());
    stack.app.until_runs(1).await;
    let duplicate = order(&stack, "k").await;
    assert_eq!(
        (duplicate.outcome().as_str(), duplicate.header("retry-after")),
        ("409 still_running", Some("1"))
    );
    stack.app.release();
    assert_eq!((first.await.unwrap().status, stack.app.runs()), (201, 1));
}

#[tokio::test]
async fn a_retry_storm_is_served_with_no_callout_within_the_byte_budget() {
    let stack = Setup::new(with(
        rule(json!({ "store": "redis" })),
        json!({ "memory": { "replays": "64KB" } }),
    ))
    .start()
    .await;
    let client = stack.keep_alive();
    in_turn(10, || order(&client, "large").header("x-reply-bytes", "100000")).await;
    stack.envoy.counts("idempotency__orders__replayed", 9).await;

    in_turn(2, || order(&client, "small")).await;
    stack.service.process.kill();
    assert!(
        in_turn(20, || order(&client, "small")).await.iter().all(|response| response.is_replay())
    );
    stack.envoy.counts("idempotency__orders__replayed_locally", 20).await;
}

#[tokio::test]
async fn a_key_is_forgotten_after_its_ttl() {
    on_both_stores(json!({ "ttl": "1s" }), &async |stack| {
        assert_eq!(order(stack, "k").await.outcome(), "201");
        sleep_ms(1000).await;
        eventually("it runs again", async || order(stack, "k").await.outcome() == "201").await;
        assert_eq!(stack.app.runs(), 2);
    })
    .await;
}

#[tokio::test]
async fn replays_are_charged_to_limits_and_a_429_claims_nothing() {
    let limits = |max: u32| json!({ "limits": [{ "name": "all", "window": { "max": max, "period": "1h" } }] });
    let filter = |max| with(rule(json!({ "store": "redis" })), limits(max));
    let stack = Setup::new(filter(2)).start().await;
    let outcomes: Vec<_> =
        in_turn(3, || order(&stack, "a")).await.iter().map(|response| response.outcome()).collect();
    assert_eq!(outcomes, ["201", "201 replayed", "429 limit_exceeded"]);
    assert_eq!(order(&stack, "b").await.status, 429);
    assert!(stack.reload(filter(3)).await);
    assert_eq!(order(&stack, "b").await.outcome(), "201");
}
