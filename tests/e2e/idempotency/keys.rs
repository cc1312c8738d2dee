//! Which requests are the same operation, and which repeats are the same request.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body::Frame;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use weir_tests::{Setup, Stack, json, jwt, sleep_ms};

use super::{detached, in_redis, order, rule};
use crate::limits::with;

#[tokio::test]
async fn a_key_is_read_quoted_or_not_from_either_header_and_must_be_sound() {
    let stack = in_redis(json!({})).start().await;
    let post = || stack.post("/orders").header("x-user", "ann");
    assert_eq!(post().key("k 1").await.outcome(), "201");
    assert_eq!(post().key("\"k 1\"").await.outcome(), "201 replayed");
    assert_eq!(post().header("x-idempotency-key", "k 1").await.outcome(), "201 replayed");

    assert_eq!(post().await.outcome(), "400 missing_key");
    for malformed in ["", "\"\"", "\"open", "\"a\"b", "clé", &"k".repeat(256)] {
        assert_eq!(post().key(malformed).await.outcome(), "400 malformed_key", "{malformed}");
    }
    assert_eq!(post().key("a").key("b").await.outcome(), "400 malformed_key");
    assert_eq!(stack.app.runs(), 1);
}

#[tokio::test]
async fn callers_never_share_a_key() {
    let stack = in_redis(json!({})).start().await;
    let by = |user| stack.post("/orders").header("x-user", user).key("k");
    for expected in ["201", "201 replayed"] {
        for (user, run) in [("ann", 1), ("bob", 2)] {
            let response = by(user).await;
            assert_eq!(
                (response.outcome().as_str(), response.json()),
                (expected, json!({ "run": run }))
            );
        }
    }
    assert_eq!(stack.post("/orders").key("k").await.outcome(), "400 missing_tag");
}

#[tokio::test]
async fn an_unverified_caller_needs_the_first_authorization_header() {
    let stack = in_redis(json!({})).start().await;
    let client = stack.keep_alive();
    let with_token = |token| order(&client, "k").header("authorization", token);
    assert_eq!(with_token("Bearer a").await.outcome(), "201");
    assert_eq!(with_token("Bearer a").await.outcome(), "201 replayed");
    assert_eq!(with_token("Bearer b").await.outcome(), "403 other_credential");
    assert_eq!(order(&client, "k").await.outcome(), "403 other_credential");
    assert_eq!(stack.app.runs(), 1);
}

#[tokio::test]
async fn a_verified_caller_may_retry_with_a_fresh_token() {
    let filter =
        with(rule(json!({ "store": "redis" })), json!({ "tags": { "user": { "jwt": "sub" } } }));
    let stack = Setup::new(filter).envoy(|envoy| envoy.verify_jwts()).start().await;
    let by = |claims| stack.post("/orders").key("k").jwt(claims);
    assert_eq!(by(json!({ "sub": "ann", "jti": "1" })).await.outcome(), "201");
    assert_eq!(by(json!({ "sub": "ann", "jti": "2" })).await.outcome(), "201 replayed");
    assert_eq!(by(json!({ "sub": "ann", "iss": jwt::OTHER_ISSUER })).await.outcome(), "201");
}

#[tokio::test]
async fn a_key_on_another_request_gets_422_and_never_the_first_answer() {
    let stack = in_redis(json!({})).start().await;
    let send =
        |method, path, body| stack.call(method, path).header("x-user", "ann").key("k").json(body);
    let first = r#"{"id": 9007199254740992, "note": "é"}"#;
    assert_eq!(send("POST", "/orders?a=1&b=2", first).await.outcome(), "201");
    for other in [
        send("POST", "/orders/1/cancel?a=1&b=2", first),
        send("POST", "/orders?a=1", first),
        send("PATCH", "/orders?a=1&b=2", first),
        send("POST", "/orders?a=1&b=2", first).header("host", "other.example"),
        send("POST", "/orders?a=1&b=2", r#"{"id": 9007199254740993, "note": "é"}"#),
    ] {
        assert_eq!(other.await.outcome(), "422 other_payload");
    }
    let respelled = r#"{ "note":"\u00e9", "id":9007199254740992.0 }"#;
    assert_eq!(send("POST", "/orders?b=2&a=1", respelled).await.outcome(), "201 replayed");
    assert_eq!(stack.app.runs(), 1);
}

#[tokio::test]
async fn forms_and_multipart_are_compared_by_meaning_and_the_rest_by_bytes() {
    let stack = in_redis(json!({ "ignore": ["/sent_at"] })).start().await;
    let multipart = |boundary: &str, file: &str| {
        let body = format!(
            "--{boundary}\r\nContent-Disposition: form-data; name=\"f\"; filename=\"a\"\r\n\r\n{file}\r\n--{boundary}--\r\n"
        );
        (format!("multipart/form-data; boundary={boundary}"), body)
    };
    let typed = |media_type: &str, body: &str| (media_type.to_owned(), body.to_owned());
    let (form, json) = ("application/x-www-form-urlencoded", "application/json");
    let cases = [
        [multipart("one", "abc"), multipart("two", "abc"), multipart("two", "abd")],
        [
            typed(form, "a=1+2&b=%41&sent_at=1"),
            typed(form, "sent_at=2&b=A&a=1%202"),
            typed(form, "a=1&b=A"),
        ],
        [
            typed(json, r#"{"a":1,"sent_at":1}"#),
            typed(json, r#"{"sent_at":2,"a":1}"#),
            typed(json, r#"{"a":2}"#),
        ],
        [typed("text/plain", "{ }"), typed("text/plain", "{ }"), typed("text/plain", "{}")],
    ];
    for (key, requests) in cases.into_iter().enumerate() {
        for ((media_type, body), expected) in
            requests.into_iter().zip(["201", "201 replayed", "422 other_payload"])
        {
            let call = stack.post("/orders").header("x-user", "ann").key(&key.to_string());
            assert_eq!(
                call.header("content-type", media_type).body(body).await.outcome(),
                expected,
                "case {key}"
            );
        }
    }
}

#[tokio::test]
async fn requests_that_lack_the_key_fields_are_never_duplicates() {
    let from_fields = |required| json!({ "store": "redis", "key": { "fields": ["/order_id"] }, "required": required });
    let stack = Stack::start(rule(from_fields(true))).await;
    let send =
        async |body| stack.post("/events").header("x-user", "ann").json(body).await.outcome();
    assert_eq!(send(r#"{"order_id": 1, "a": 1}"#).await, "201");
    assert_eq!(send(r#"{"a": 1, "order_id": 1}"#).await, "201 replayed");
    assert_eq!(send(r#"{"order_id": 1, "a": 2}"#).await, "422 other_payload");
    assert_eq!(send(r#"{"order_id": "1", "a": 1}"#).await, "201");

    let keyless = [
        r#"{"a": 1}"#,
        r#"{"a": 2}"#,
        r#"{"order_id": null}"#,
        r#"{"order_id": null}"#,
        "not json",
    ];
    for body in keyless {
        assert_eq!(send(body).await, "400 missing_key");
    }
    assert!(stack.reload(rule(from_fields(false))).await);
    for body in keyless {
        assert_eq!(send(body).await, "201");
    }
}

#[tokio::test]
async fn the_whole_body_can_be_the_key_and_renaming_the_rule_forgets_nothing() {
    let named = |name: &str| rule(json!({ "name": name, "store": "redis", "key": "body" }));
    let stack = Stack::start(named("before")).await;
    let send =
        async |path, body| stack.post(path).header("x-user", "ann").json(body).await.outcome();
    assert_eq!(
        [send("/a", "[1]").await, send("/a", "[2]").await, send("/b", "[1]").await],
        ["201"; 3]
    );
    assert!(stack.reload(named("after")).await);
    assert_eq!(send("/a", "[ 1 ]").await, "201 replayed");
}

#[tokio::test]
async fn an_http2_body_in_many_frames_with_trailers_is_fingerprinted_whole_and_forwarded_intact() {
    let stack = in_redis(json!({})).start().await;
    let client = stack.http2();
    let send = |last: &'static str| {
        let pieces = (0..40_u8).map(|piece| Bytes::from(vec![piece; 5000])).chain([last.into()]);
        let trailers = Frame::trailers(
            [("x-sum".parse().unwrap(), "1".parse().unwrap())].into_iter().collect(),
        );
        let frames = stream::iter(pieces.map(Frame::data).chain([trailers])).then(async |frame| {
            sleep_ms(1).await;
            frame
        });
        client.post("/orders").header("x-user", "ann").key("k").frames(frames)
    };
    assert_eq!(send("a").await.outcome(), "201");
    assert_eq!(send("a").await.outcome(), "201 replayed");
    assert_eq!(send("b").await.outcome(), "422 other_payload");

    let [request] = &stack.app.received()[..] else { panic!("expected one run") };
    assert!(
        request.body == (0..40_u8).flat_map(|piece| [piece; 5000]).chain(*b"a").collect::<Vec<_>>()
    );
    assert_eq!(request.trailers.as_ref().unwrap()["x-sum"], "1");
}

#[tokio::test]
async fn a_body_over_the_limit_gets_413_before_it_is_sent() {
    let stack = in_redis(with(detached(), json!({ "max_body": "64KB" }))).start().await;
    let post = |key| stack.post("/orders").header("x-user", "ann").key(key);
    assert_eq!(post("fits").body(vec![0; 64 << 10]).await.outcome(), "201");
    let unending =
        stream::iter([Frame::data(vec![0; (64 << 10) + 1].into())]).chain(stream::pending());
    assert_eq!(post("chunked").frames(unending).await.outcome(), "413 body_too_large");

    let mut socket = stack.raw("POST / HTTP/1.1\r\nhost: a\r\nx-user: a\r\nidempotency-key: k\r\ncontent-length: 9999999\r\n\r\n").await;
    let mut line = [0; 12];
    socket.read_exact(&mut line).await.unwrap();
    assert_eq!((&line, stack.app.runs()), (b"HTTP/1.1 413", 1));
}

#[tokio::test]
async fn a_body_of_exactly_the_limit_is_guarded_whatever_the_limit_is() {
    for (settings, bytes) in
        [(json!({}), 1 << 20), (with(detached(), json!({ "max_body": "4MB" })), 4 << 20)]
    {
        let stack = in_redis(settings).start().await;
        let send = async || {
            stack
                .post("/orders")
                .header("x-user", "ann")
                .key("k")
                .body(vec![7; bytes])
                .await
                .outcome()
        };
        assert_eq!([send().await, send().await], ["201", "201 replayed"]);
        assert_eq!(stack.app.received()[0].body.len(), bytes);
    }
}

#[tokio::test]
async fn without_envoys_flag_the_request_ends_and_the_log_names_the_setting() {
    let stack = in_redis(json!({}))
        .envoy(|envoy| envoy.plugin()["allow_on_headers_stop_iteration"] = false.into());
    let stack = stack.start().await;
    assert_eq!(order(&stack, "k").await.outcome(), "408 body_timeout");
    stack.envoy.process.logs("allow_on_headers_stop_iteration").await;
    assert_eq!(stack.app.runs(), 0);
}

#[tokio::test]
async fn a_websocket_passes_unharmed() {
    let stack = in_redis(detached()).start().await;
    let mut socket = stack
        .raw("GET /chat HTTP/1.1\r\nhost: a\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n")
        .await;
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(socket.read_u8().await.unwrap());
    }
    assert!(head.starts_with(b"HTTP/1.1 101"));
    socket.write_u64(42).await.unwrap();
    assert_eq!(socket.read_u64().await.unwrap(), 42);
}

#[tokio::test]
async fn tracing_carries_the_key_and_drops_a_clients_own_copies() {
    let stack = in_redis(json!({ "trace": true, "match": { "path": "/orders" } })).start().await;
    let parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let forge = |call: weir_tests::Call| {
        call.header("baggage", "team=a, idempotency-key=x").header("x-weir-fingerprint", "x")
    };
    forge(order(&stack, "a,b c")).header("traceparent", parent).await;
    forge(stack.get("/other")).await;

    let [keyed, other] = &stack.app.received()[..] else { panic!("expected two runs") };
    assert_eq!(keyed.header("baggage"), Some("team=a,idempotency-key=a%2Cb%20c"));
    assert_eq!(keyed.header("traceparent"), Some(parent));
    assert_eq!(keyed.header("x-weir-fingerprint").map(str::len), Some(64));
    assert_eq!(
        (other.header("baggage"), other.header("x-weir-fingerprint")),
        (Some("team=a"), None)
    );
}

#[tokio::test]
async fn with_no_service_a_rule_that_only_observes_still_sends_the_fingerprint() {
    let stack = Stack::start(with(
        rule(json!({ "enforce": "0%", "trace": true })),
        json!({ "service": null }),
    ))
    .await;
    let post = || stack.post("/orders").header("x-user", "ann").key("k");
    for call in [
        post().json("[1]"),
        post().json("[ 1.0 ]"),
        post().json("[2]"),
        post().body(vec![0; 3 << 20]),
    ] {
        assert_eq!(call.await.outcome(), "201");
    }
    let received = stack.app.received();
    let [a, b, c, too_large] = [0, 1, 2, 3].map(|run| received[run].header("x-weir-fingerprint"));
    assert!(a.is_some() && a == b && a != c && too_large.is_none());
}

#[tokio::test]
async fn at_zero_percent_nothing_is_refused_or_replayed_but_all_is_counted() {
    let stack = in_redis(with(detached(), json!({ "enforce": "0%" }))).start().await;
    let post = || stack.post("/orders").header("x-user", "ann");
    assert_eq!(order(&stack, "k").await.outcome(), "201");
    stack.envoy.counts("idempotency__orders__would_run", 1).await;
    for call in
        [order(&stack, "k"), post().key("k"), post(), post().key("large").body(vec![0; 3 << 20])]
    {
        assert_eq!(call.await.outcome(), "201");
    }
    stack.envoy.counts("idempotency__orders__would_replay", 1).await;
    stack.envoy.counts("idempotency__orders__would_refuse", 3).await;
}
