//! Clients that hang up, or take their time.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use weir_tests::{Stack, eventually, join_all, sleep_ms, traffic::Traffic};

use super::{BODY, ends_with_one_run, filter, held_order, requests_in_envoy, runs_of, under_load};

/// Writes an order's headers, without the empty line that ends them, and then `rest`.
async fn begin(stack: &Stack, key: &str, rest: &str) -> TcpStream {
    let (host, length) = (stack.address, BODY.len());
    let head = format!(
        "POST /orders HTTP/1.1\r\nhost: {host}\r\nx-user: tester\r\nidempotency-key: {key}\r\n\
         content-length: {length}\r\n"
    );
    stack.raw(head + rest).await
}

async fn hang_up_soon(socket: TcpStream) {
    sleep_ms(50).await;
    drop(socket);
}

#[tokio::test]
async fn a_client_may_hang_up_at_any_stage_and_retry() {
    let (stack, traffic) = under_load().await;
    let whole = format!("\r\n{BODY}");
    hang_up_soon(begin(&stack, "in-the-headers", "").await).await;
    hang_up_soon(begin(&stack, "in-the-body", "\r\ntwenty").await).await;
    assert_eq!(runs_of(&stack, "in-the-headers") + runs_of(&stack, "in-the-body"), 0);

    stack.service.process.freeze();
    hang_up_soon(begin(&stack, "before-the-claim", &whole).await).await;
    for path in ["/readings", "/items/1", "/items/999999999"] {
        hang_up_soon(stack.raw(format!("GET {path} HTTP/1.1\r\nhost: shop\r\n\r\n")).await).await;
    }
    stack.service.process.thaw();
    traffic.until_healthy().await;

    held_order(&stack, "while-it-runs").await.abort();
    // A duplicate, which is waiting for that answer.
    hang_up_soon(begin(&stack, "while-it-runs", &whole).await).await;
    stack.app.release();

    let mut socket =
        begin(&stack, "in-the-answer", &format!("x-reply-bytes: 900000\r\n{whole}")).await;
    socket.read_u8().await.unwrap();
    drop(socket);

    for key in
        ["in-the-headers", "in-the-body", "before-the-claim", "while-it-runs", "in-the-answer"]
    {
        ends_with_one_run(&stack, key).await;
    }
    traffic.judge().await;
    eventually("no request is left paused", async || requests_in_envoy(&stack).await == 0).await;
}

#[tokio::test]
async fn a_body_that_drips_is_refused_at_its_deadline_and_claims_nothing() {
    let mut filter = filter();
    filter["idempotency"][0]["body_timeout"] = "2s".into();
    let stack = Stack::with_postgres(filter).await;
    let traffic = Traffic::start(&stack).await;

    // The last byte never comes, however slow the machine.
    let drip = async |number| {
        let socket = begin(&stack, &format!("drip-{number}"), "\r\n").await;
        let (mut reader, mut writer) = socket.into_split();
        let mut status_line = [0; 12];
        let dripping = async {
            for byte in BODY.bytes().skip(1) {
                _ = writer.write_u8(byte).await;
                sleep_ms(300).await;
            }
            tokio::time::sleep(weir_tests::TIMEOUT).await;
        };
        tokio::select! {
            read = reader.read_exact(&mut status_line) => read.unwrap(),
            () = dripping => panic!("the request was never answered"),
        };
        assert_eq!(&status_line, b"HTTP/1.1 408");
    };
    tokio::join!(join_all((0..50).map(drip)), traffic.until_healthy());
    ends_with_one_run(&stack, "drip-0").await;
    traffic.judge().await;
}
