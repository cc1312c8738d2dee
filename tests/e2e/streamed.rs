//! A body that goes on in its middle arrives once, on a route whose router keeps a copy of it.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use weir_tests::{Bootstrap, Setup, Stack, Value, json, sleep_ms};

/// Has the router keep every body, if `keeps`.
pub fn redirecting(keeps: bool) -> impl Fn(&mut Bootstrap) {
    move |envoy| {
        let policy = if keeps { json!({}) } else { Value::Null };
        envoy.edit_routes(|routes| {
            for route in routes.iter_mut() {
                route["route"]["internal_redirect_policy"] = policy.clone();
            }
        });
    }
}

/// Sends the first part while the registry is being asked, and each other after a pause.
async fn upload(stack: &Stack, device: &str, framing: &str, parts: &[&str]) -> String {
    stack.service.process.freeze();
    let head = format!("POST / HTTP/1.1\r\nhost: a\r\nx-client: {device}\r\nconnection: close");
    let mut socket = stack.raw(format!("{head}\r\n{framing}\r\n\r\n{}", parts[0])).await;
    sleep_ms(100).await;
    stack.service.process.thaw();
    for part in &parts[1..] {
        sleep_ms(200).await;
        socket.write_all(part.as_bytes()).await.unwrap();
    }
    let mut response = String::new();
    socket.read_to_string(&mut response).await.unwrap();
    assert!(response.starts_with("HTTP/1.1 201"), "{response}");
    String::from_utf8(stack.app.received().pop().unwrap().body.into()).unwrap()
}

#[tokio::test]
async fn a_body_that_is_admitted_in_its_middle_is_neither_repeated_nor_cut() {
    // The body is buffered while the registry is asked, in case the rule turns out to need it.
    let filter = json!({
        "tags": { "client": { "header": "x-client" }, "device": { "registry": "device" } },
        "registry": { "client": "client" },
        "idempotency": [{ "name": "orders", "caller": ["client"], "store": "redis", "required": false }],
    });
    for keeps in [true, false] {
        let stack = Setup::new(filter.clone()).envoy(redirecting(keeps)).start().await;
        // Equal parts, so that a copy cannot be told by its bytes.
        assert_eq!(
            upload(&stack, "c1", "content-length: 7", &["aa", "aa", "aab"]).await,
            "aaaaaab"
        );
        let chunks = ["2\r\naa\r\n", "2\r\naa\r\n", "3\r\naab\r\n", "0\r\n\r\n"];
        assert_eq!(upload(&stack, "c2", "transfer-encoding: chunked", &chunks).await, "aaaaaab");
    }
}
