//! Concurrency, settling, bans and delays, with a service and without one.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use tokio::io::AsyncReadExt;
use weir_tests::{Call, Reply, Stack, Value, eventually, json, sleep_ms};

use super::{from, window, with};
use crate::{at_once, in_turn, passed, statuses};

async fn in_both_modes(limit: Value, test: impl AsyncFn(&Stack)) {
    for mode in [json!({}), json!({ "service": null })] {
        let filter = json!({ "limits": [limit], "limit_headers": "x-ratelimit" });
        test(&Stack::start(with(filter, mode)).await).await;
    }
}

fn slots(max: u32) -> Value {
    json!({ "name": "busy", "per": ["device"], "concurrent": { "max": max } })
}

fn slow(call: Call) -> Call {
    call.header("x-reply-when", "released")
}

async fn until_remaining(stack: &Stack, device: &str, expected: u32) {
    let look = || {
        from(stack, device).header("x-reply-header", "x-cost: 0").header("x-reply-status", "204")
    };
    eventually(&format!("{expected} tokens are left"), async || {
        look().await.header("x-ratelimit-remaining") == Some(&(expected - 1).to_string())
    })
    .await;
}

#[tokio::test]
async fn no_more_than_max_are_in_flight_and_every_ending_frees_a_slot() {
    in_both_modes(slots(3), async |stack| {
        slow(from(stack, "d1")).hang_up(stack.app.until_runs(1)).await;
        from(stack, "d1").header("x-reply-reset", "true").await;
        let release = async {
            stack.envoy.counts("limit__busy__refused", 17).await;
            stack.app.release();
        };
        let (responses, ()) = tokio::join!(at_once(20, || slow(from(stack, "d1"))), release);
        assert_eq!(passed(&responses), 3);
        assert_eq!(passed(&in_turn(20, || from(stack, "d1")).await), 20);
    })
    .await;
}

#[tokio::test]
async fn a_websocket_keeps_its_slot_until_its_proxy_dies() {
    let stack = Stack::start(json!({ "limits": [slots(1)] })).await;
    let (other, _service) = stack.another_proxy().await;
    let upgrade = "GET / HTTP/1.1\r\nhost: a\r\nx-device: d1\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n";
    let mut socket = other.client.raw(upgrade).await;
    socket.read_u8().await.unwrap();
    // Longer than a hold lasts unless it is renewed.
    sleep_ms(13_000).await;
    assert_eq!(from(&stack, "d1").await.outcome(), "429 limit_exceeded");
    other.process.kill();
    eventually("the slot is back", async || from(&stack, "d1").await.status == 200).await;
}

#[tokio::test]
async fn requests_queue_for_a_slot() {
    in_both_modes(with(slots(2), json!({ "delay": "30s" })), async |stack| {
        let responses = at_once(10, || from(stack, "d1").header("x-reply-after", "50")).await;
        assert_eq!(passed(&responses), 10);
    })
    .await;
}

#[tokio::test]
async fn only_wrong_passwords_count_and_no_concurrency_buys_a_guess() {
    let guesses = with(window("guesses", 5, "1h"), json!({ "settle": { "statuses": [401] } }));
    in_both_modes(guesses, async |stack| {
        assert_eq!(passed(&in_turn(12, || from(stack, "d1")).await), 12);
        let wrong = at_once(40, || from(stack, "d1").header("x-reply-status", "401")).await;
        assert_eq!(statuses(&wrong).iter().filter(|&&status| status == 401).count(), 5);
        assert_eq!(from(stack, "d1").await.status, 429);
    })
    .await;
}

fn tokens(settle: &Value) -> Value {
    let settle = with(json!({ "statuses": [200, 201] }), settle.clone());
    json!({ "name": "tokens", "per": ["device"], "cell": { "rate": 1000, "period": "1000h" }, "settle": settle })
}

#[tokio::test]
async fn a_header_gives_the_true_cost_and_later_requests_wait_for_a_debt() {
    in_both_modes(tokens(&json!({ "header": "x-cost" })), async |stack| {
        from(stack, "d1").header("x-reply-header", "x-cost: 300").await;
        until_remaining(stack, "d1", 700).await;
        from(stack, "d1").await;
        until_remaining(stack, "d1", 699).await;
        stack.envoy.counts("limit__tokens__unsettled", 1).await;

        from(stack, "d2").header("x-reply-header", "x-cost: 1010").await;
        sleep_ms(200).await;
        let wait: u32 = from(stack, "d2").await.header("retry-after").unwrap().parse().unwrap();
        assert_eq!(wait.div_ceil(3600), 11);
    })
    .await;
}

#[tokio::test]
async fn the_true_cost_is_found_in_json_in_events_and_under_gzip() {
    let usage = r#"{"text":"\"total_tokens\":1","usage":{"total_tokens":250}}"#;
    let events = format!("data: {{\"usage\":null}}\n\ndata: {usage}\n\ndata: [DONE]\n\n");
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(usage.as_bytes()).unwrap();
    let answers = [
        ("content-type", "application/json", usage.as_bytes().to_vec()),
        ("content-type", "text/event-stream", events.into_bytes()),
        ("content-encoding", "gzip", gzip.finish().unwrap()),
    ];
    in_both_modes(tokens(&json!({ "json": "/usage/total_tokens" })), async |stack| {
        for (name, value, body) in answers.clone() {
            let reply = body.clone();
            stack.app.handle(move |_| std::future::ready(Reply::new(reply.clone().into())));
            let call = from(stack, value).header("x-reply-header", format!("{name}: {value}"));
            assert_eq!(call.header("accept-encoding", "br, gzip").await.body, body);
            assert_eq!(
                stack.app.received().pop().unwrap().header("accept-encoding"),
                Some("gzip, identity")
            );
            until_remaining(stack, value, 750).await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_replay_costs_no_tokens() {
    let stack = Stack::with_postgres(json!({
        "limits": [tokens(&json!({ "header": "x-cost" }))], "limit_headers": "x-ratelimit",
        "idempotency": [{ "name": "orders", "caller": ["device"] }],
    }))
    .await;
    let order = || {
        stack.post("/").header("x-device", "d1").key("k").header("x-reply-header", "x-cost: 100")
    };
    assert_eq!(in_turn(3, order).await[2].outcome(), "201 replayed");
    until_remaining(&stack, "d1", 900).await;
}

#[tokio::test]
async fn a_ban_outlasts_the_window() {
    in_both_modes(with(window("login", 2, "1s"), json!({ "ban": "1h" })), async |stack| {
        assert_eq!(passed(&at_once(6, || from(stack, "d1")).await), 2);
        sleep_ms(2100).await;
        let wait: u32 = from(stack, "d1").await.header("retry-after").unwrap().parse().unwrap();
        assert!((3500..3600).contains(&wait));
        assert_eq!(from(stack, "d2").await.status, 200);
    })
    .await;
}

#[tokio::test]
async fn a_delay_admits_those_whose_turn_comes_within_it() {
    let cell = json!({ "rate": 1, "period": "2s", "capacity": 1 });
    in_both_modes(json!({ "name": "smooth", "cell": cell, "delay": "4500ms" }), async |stack| {
        let began = std::time::Instant::now();
        assert_eq!(passed(&at_once(10, || stack.get("/")).await), 3);
        assert!(began.elapsed().as_secs() >= 4);
        stack.envoy.counts("limit__smooth__delayed", 2).await;
    })
    .await;
}

#[tokio::test]
async fn one_keys_queue_does_not_starve_a_shared_limit() {
    let paced = json!({ "name": "paced", "per": ["device"], "window": { "max": 1, "period": "2s" }, "delay": "40s" });
    let shared = json!({ "name": "shared", "window": { "max": 8, "period": "1s" } });
    let stack = Stack::start(json!({ "limits": [paced, shared] })).await;
    let others = async {
        weir_tests::sleep_ms(1100).await;
        for device in ["a", "b", "c", "d", "e"] {
            assert_eq!(from(&stack, device).await.status, 200);
        }
    };
    tokio::select! {
        _ = at_once(8, || from(&stack, "greedy")) => panic!("the queue has ended"),
        () = others => {}
    }
}

#[tokio::test]
async fn a_cost_is_charged_though_its_hold_or_its_number_is_lost() {
    let limit = tokens(&json!({ "header": "x-cost", "otherwise": 100 }));
    let stack = Stack::start(json!({ "limits": [limit], "limit_headers": "x-ratelimit" })).await;
    let lose_the_hold = async {
        stack.app.until_runs(1).await;
        stack.redis.run::<()>(&["FLUSHALL"]).await;
        stack.app.release();
    };
    let call = slow(from(&stack, "d1")).header("x-reply-header", "x-cost: 501");
    tokio::join!(call.into_future(), lose_the_hold);
    until_remaining(&stack, "d1", 500).await;
    from(&stack, "d1").await;
    until_remaining(&stack, "d1", 400).await;
}

#[tokio::test]
async fn a_stream_that_lacks_its_usage_costs_a_token_for_each_event() {
    in_both_modes(tokens(&json!({ "json": "/usage/total_tokens" })), async |stack| {
        let events = "data: {\"delta\":\"word\"}\n\n: keep-alive\n\n".repeat(300);
        stack.app.handle(move |_| std::future::ready(Reply::new(events.clone().into())));
        from(stack, "d1").header("x-reply-header", "content-type: text/event-stream").await;
        until_remaining(stack, "d1", 700).await;
    })
    .await;
}

#[tokio::test]
async fn requests_that_wait_for_a_settlement_keep_their_order() {
    let settings = json!({ "settle": { "statuses": [401] }, "delay": "20s" });
    in_both_modes(with(window("guesses", 1, "1h"), settings), async |stack| {
        let arrive = async |place: u64| {
            sleep_ms(300 * place).await;
            slow(from(stack, "d1")).header("x-place", place.to_string()).await
        };
        let release = async {
            sleep_ms(2100).await;
            stack.app.release();
        };
        let (responses, ()) = tokio::join!(weir_tests::join_all((0..6).map(arrive)), release);
        assert_eq!(passed(&responses), 6);
        let received = stack.app.received();
        assert_eq!(
            String::from_iter(received.iter().flat_map(|it| it.header("x-place"))),
            "012345"
        );
    })
    .await;
}

#[tokio::test]
async fn a_detached_request_is_charged_its_true_cost_after_its_client_has_gone() {
    let rule = json!({ "name": "all", "match": { "path": "/orders" }, "caller": ["device"], "store": "redis", "detach": { "cluster": "detached" } });
    let stack = Stack::start(
        json!({ "limits": [tokens(&json!({ "header": "x-cost" }))], "idempotency": [rule], "limit_headers": "x-ratelimit" }),
    )
    .await;
    let order = stack
        .post("/orders")
        .header("x-device", "d1")
        .key("k")
        .header("x-reply-header", "x-cost: 300");
    slow(order).hang_up(stack.app.until_runs(1)).await;
    sleep_ms(100).await;
    stack.app.release();
    until_remaining(&stack, "d1", 700).await;
}
