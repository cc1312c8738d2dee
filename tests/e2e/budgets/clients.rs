//! Clients of the service that stall.

use nix::sys::signal::Signal;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use weir_core::{
    idempotency::Settle,
    lookups::CacheRead,
    wire::{self, Operation},
};
use weir_tests::{Redis, Service, TIMEOUT, eventually};

use super::{LARGE, ask, batch, fill, is_hit, read, serve};

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
const HEALTH: &str = "GET /healthz HTTP/1.1\r\nhost: weir\r\n\r\n";

fn head(path: &str, length: usize) -> Vec<u8> {
    let kind = wire::CONTENT_TYPE;
    format!("POST {path} HTTP/1.1\r\nhost: weir\r\ncontent-type: {kind}\r\ncontent-length: {length}\r\n\r\n")
        .into_bytes()
}

/// The start of an HTTP/2 connection, and a batch's headers as uncompressed literals.
fn http2_head(path: &str) -> Vec<u8> {
    let fields = [
        (":method", "POST"),
        (":scheme", "http"),
        (":authority", "weir"),
        (":path", path),
        ("content-type", wire::CONTENT_TYPE),
    ];
    let text = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
    let block = fields.map(|(name, value)| [vec![0], text(name), text(value)].concat()).concat();
    [HTTP2_PREFACE, &[0, 0, block.len() as u8, 1, 4, 0, 0, 0, 1], &block].concat()
}

async fn is_healthy(socket: &mut TcpStream) -> bool {
    socket.write_all(HEALTH.as_bytes()).await.unwrap();
    let mut reply = Vec::new();
    while !reply.ends_with(b"ok\n") {
        if socket.read_buf(&mut reply).await.unwrap_or(0) == 0 {
            return false;
        }
    }
    true
}

/// Two hundred clients, stopped at every point of a request in either protocol.
async fn stalled_clients(service: &Service) -> Vec<TcpStream> {
    fill(service, &[read("items", 0)], LARGE).await;
    let (path, many, one) =
        (CacheRead::PATH, batch(&vec![read("items", 0); 10]), batch(&[read("items", 0)]));
    let unread = [
        [head(path, many.len()), many].concat(),
        [http2_head(path), vec![0, 0, one.len() as u8, 0, 1, 0, 0, 0, 1], one].concat(),
    ];
    let unfinished = [
        Vec::new(),
        HEALTH.as_bytes()[..20].to_vec(),
        [head(path, 1000), vec![1]].concat(),
        http2_head(path)[..HTTP2_PREFACE.len() + 12].to_vec(),
        http2_head(path),
    ];
    let mut sockets = Vec::new();
    for bytes in unread.iter().chain(unfinished.iter().cycle()).take(199) {
        sockets.push(service.client.raw(bytes).await);
    }
    let mut second_request = service.client.raw("").await;
    assert!(is_healthy(&mut second_request).await);
    second_request.write_all(b"GET /he").await.unwrap();
    sockets.push(second_request);
    sockets
}

#[tokio::test]
async fn stalled_clients_are_timed_out_and_an_idle_connection_is_kept() {
    let redis = Redis::start().await;
    let service = serve(&redis, None).await;
    let mut idle = service.client.raw("").await;
    assert!(is_healthy(&mut idle).await);
    let stalled = stalled_clients(&service).await;
    assert!(is_hit(&ask(&service, &[read("items", 0)]).await[0], LARGE));

    eventually("all are timed out", async || {
        service.metric("weir_stalled_clients_total").await == 200.0
    })
    .await;
    for mut socket in stalled {
        let closed = timeout(TIMEOUT, socket.read_to_end(&mut Vec::new())).await.is_ok();
        assert!(closed);
    }
    assert!(is_healthy(&mut idle).await);
}

#[tokio::test]
async fn sigterm_exits_cleanly_with_stalled_clients() {
    let redis = Redis::start().await;
    let service = serve(&redis, None).await;
    let _stalled = stalled_clients(&service).await;
    service.process.signal(Signal::SIGTERM);
    eventually("it exits", async || {
        service.process.exit_status().inspect(|status| assert!(status.success())).is_some()
    })
    .await;
    assert!(!service.process.log().contains("still open"));
}

#[tokio::test]
async fn large_bodies_are_refused_once_they_fill_their_share_and_small_ones_are_served() {
    let redis = Redis::start().await;
    let service = serve(&redis, None).await;
    let (body, mut sockets) = (vec![0; 19 << 20], Vec::new());
    for _ in 0..8 {
        let mut socket = service.client.raw(head(Settle::PATH, body.len() + 1)).await;
        // The service hangs up on one that it refuses.
        let _ = socket.write_all(&body).await;
        sockets.push(socket);
    }
    eventually("one is refused", async || service.metric("weir_no_room_total").await > 0.0).await;
    fill(&service, &[read("items", 0)], 500).await;

    drop(sockets);
    eventually("their room is free again", async || {
        let call = service.client.post(Settle::PATH).header("content-type", wire::CONTENT_TYPE);
        call.body(body.clone()).try_send().await.is_ok_and(|reply| reply.status == 400)
    })
    .await;
}
