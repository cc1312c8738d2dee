//! Requests that are written differently and mean the same, and the other way round.

use std::io::{Read, Write};

use bytes::Bytes;
use flate2::{Compression, GzBuilder, read::GzDecoder};
use futures_util::{StreamExt, stream};
use http_body::Frame;
use weir_tests::{Stack, grpc, json, sleep_ms};

use super::{in_redis, order, rule};
use crate::limits::with;

fn gzip(text: &[u8], time: u32) -> Vec<u8> {
    let mut encoder = GzBuilder::new().mtime(time).write(Vec::new(), Compression::fast());
    encoder.write_all(text).unwrap();
    encoder.finish().unwrap()
}

#[tokio::test]
async fn another_spelling_of_the_path_is_no_second_run_and_safe_methods_pass() {
    let stack = in_redis(json!({ "match": { "path": "/orders/**" }, "key": "body" })).start().await;
    for path in
        ["/orders/new", "/Orders/new", "/x/../orders/new", "/orders;1/new", "/orders/x/../new"]
    {
        stack.post(path).header("x-user", "ann").json("{}").await;
        assert_eq!(stack.app.runs(), 1, "{path}");
    }
    for method in ["GET", "HEAD", "OPTIONS", "GET"] {
        assert_eq!(stack.call(method, "/orders").await.outcome(), "200");
    }
    assert!(stack.reload(rule(json!({ "store": "redis", "match": { "methods": "GET" } }))).await);
    assert_eq!(stack.get("/orders").header("x-user", "ann").await.outcome(), "400 missing_key");
}

#[tokio::test]
async fn a_body_is_compared_decoded_within_the_limit() {
    let stack = in_redis(json!({ "key": "body", "max_body": "64KB" })).start().await;
    let post =
        || stack.post("/").header("x-user", "ann").header("content-type", "application/json");
    let zipped = async |text: &[u8], time| {
        post().header("content-encoding", "gzip").body(gzip(text, time)).await.outcome()
    };
    assert_eq!(zipped(br#"{"a":1}"#, 1).await, "201");
    assert_eq!(zipped(br#"{"a":1}"#, 2).await, "201 replayed");
    assert_eq!(post().body(r#"{ "a": 1 }"#).await.outcome(), "201 replayed");
    assert_eq!(zipped(&vec![b' '; 5 << 20], 1).await, "413 body_too_large");
    assert_eq!(stack.app.received()[0].body, gzip(br#"{"a":1}"#, 1));
}

#[tokio::test]
async fn a_replay_comes_in_a_coding_that_the_retry_accepts() {
    let stack = in_redis(json!({})).start().await;
    stack.app.handle(async |request| {
        let reply = http::Response::builder().header("etag", "\"zipped\"");
        let reply = reply.header("content-encoding", request.header("accept-encoding").unwrap());
        reply.body(gzip(b"the answer", 1).into()).unwrap()
    });
    let accepting = |key, codings| order(&stack, key).header("accept-encoding", codings);
    accepting("k", "gzip").await;
    let (zipped, mut text) = (accepting("k", "br, GZIP;q=0.5").await, String::new());
    GzDecoder::new(&zipped.body[..]).read_to_string(&mut text).unwrap();
    assert_eq!((text.as_str(), zipped.is_replay()), ("the answer", true));
    for call in [accepting("k", "identity"), accepting("k", "*, gzip;q=0"), order(&stack, "k")] {
        let plain = call.await;
        let headers = ["content-encoding", "etag"].map(|name| plain.header(name));
        assert_eq!((plain.text().as_str(), headers), ("the answer", [None; 2]));
    }
    accepting("other", "br").await;
    assert_eq!(accepting("other", "gzip").await.outcome(), "409 answer_not_stored");
}

#[tokio::test]
async fn the_order_of_a_forms_list_and_some_headers_make_another_request() {
    let stack = in_redis(json!({ "key": "body", "headers": ["x-mode"] })).start().await;
    let form = |body| {
        let call = stack.post("/").header("x-user", "ann").body(body);
        call.header("content-type", "application/x-www-form-urlencoded")
    };
    for (case, call) in [
        form("i[][id]=1&i[][gift]=y&i[][id]=2&z=1"),
        form("i[][id]=1&i[][id]=2&i[][gift]=y&z=1"),
        form("a=1"),
        form("a=1").header("x-http-method-override", "DELETE"),
        form("a=1").header("if-match", "\"2\""),
        form("a=1").header("x-mode", "test"),
    ]
    .into_iter()
    .enumerate()
    {
        assert_eq!(call.await.outcome(), "201", "case {case}");
    }
    assert_eq!(form("z=1&i[][id]=1&i[][gift]=y&i[][id]=2").await.outcome(), "201 replayed");
}

#[tokio::test]
async fn a_unary_call_is_the_same_however_slowly_it_is_sent() {
    let stack =
        Stack::start(with(rule(json!({ "store": "redis" })), json!({ "grpc_replay": true }))).await;
    let client = stack.http2();
    let call = |key, [before, after]: [u64; 2]| {
        let message = stream::once(async move {
            sleep_ms(before).await;
            Some(Frame::data(Bytes::from_static(b"\0\0\0\0\x02\x08\x07")))
        });
        let end = stream::once(async move {
            sleep_ms(after).await;
            None
        });
        let call = client.post(grpc::CREATE).header("content-type", "application/grpc");
        call.header("x-user", "ann").key(key).frames(message.chain(end).filter_map(async |it| it))
    };
    for (key, first, retry) in
        [("a", [500, 0], [0, 0]), ("b", [0, 500], [0, 0]), ("c", [0, 0], [500, 500])]
    {
        let (first, retry) = (call(key, first).await, call(key, retry).await);
        assert!(retry.is_replay() && retry.body == first.body, "{key}: {retry:?}");
    }
    assert_eq!(stack.app.runs(), 3);

    // With no token the service cannot tell who calls its mirror, so the filter turns clients away.
    let mirror = client.post("/weir.v1.Replay/Mirror").header("x-weir-namespace", "shop");
    assert_eq!(mirror.header("x-weir-proof", "00").body("x").await.outcome(), "403 reserved_path");
}
