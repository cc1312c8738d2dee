//! The network filter's side of a WebSocket's upgrade, with the test as the broker.

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};
use weir_tests::{Setup, Stack, json};

use super::{filter, hourly};

const REQUEST: &str = "GET /mqtt?site=a HTTP/1.1\r\nHost: broker\r\nUpgrade: WebSocket\r\n";

/// Gives the client's socket and the broker's, and the request as the broker got it.
async fn upgrade(more_headers: &str) -> (Stack, TcpStream, BufReader<TcpStream>, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let setup = Setup::new(filter(json!({ "limits": [hourly(5)] })));
    let stack = setup.before(listener.local_addr().unwrap()).start().await;
    let mut client = TcpStream::connect(stack.address).await.unwrap();
    client.write_all(format!("{REQUEST}{more_headers}\r\n").as_bytes()).await.unwrap();
    loop {
        let (mut broker, mut head) =
            (BufReader::new(listener.accept().await.unwrap().0), String::new());
        while !head.ends_with("\r\n\r\n") && broker.read_line(&mut head).await.unwrap() > 0 {}
        // The harness has connected too, to see that Envoy listens.
        if !head.is_empty() {
            return (stack, client, broker, head);
        }
    }
}

#[tokio::test]
async fn the_broker_is_not_offered_compression() {
    let (.., head) = upgrade("Sec-WebSocket-Extensions: permessage-deflate\r\n").await;
    assert_eq!(head, format!("{REQUEST}\r\n"));
}

#[tokio::test]
async fn a_refused_upgrade_reaches_the_client_and_ends_the_connection() {
    const RESPONSE: &str = "HTTP/1.1 403 Forbidden\r\ncontent-length: 2\r\n\r\nno";
    let (stack, mut client, mut broker, _) = upgrade("").await;
    broker.write_all(RESPONSE.as_bytes()).await.unwrap();
    let mut received = String::new();
    client.read_to_string(&mut received).await.unwrap();
    assert_eq!(received, RESPONSE);
    stack.envoy.process.logs("the broker has not opened its WebSocket").await;
}
