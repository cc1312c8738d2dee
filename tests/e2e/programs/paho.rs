//! paho before two brokers, over TCP and WebSocket.

use std::net::SocketAddr;

use tempfile::TempDir;
use weir_tests::{Process, Setup, Stack, Value, free_address, json, jwt, mqtt::Mosquitto};

use super::{python, run_client};
use crate::{
    limits::with,
    mqtt::{filter, hourly},
    streamed::redirecting,
};

async fn before(broker: SocketAddr, protocol: &str) -> Stack {
    let limit = with(hourly(5), json!({ "match": { "mqtt": { "topic": "readings" } } }));
    let connects = with(
        hourly(9),
        json!({ "name": "connects", "match": { "mqtt": { "packets": ["connect"] } } }),
    );
    let filter = filter(json!({ "protocol": protocol, "limits": [limit, connects] }));
    let setup = Setup::new(filter).before(broker);
    if protocol == "http" { setup.envoy(redirecting(true)) } else { setup }.start().await
}

/// Publishes eight messages, and gives the code of each that was acknowledged. Five must arrive.
async fn publish(
    stack: &Stack,
    broker: SocketAddr,
    transport: &str,
    (version, qos, bytes): (u8, u8, usize),
) -> Value {
    let call = json!({
        "proxy": stack.address, "broker": broker, "transport": transport, "version": version,
        "qos": qos, "count": 8, "bytes": bytes, "client_id": format!("d{version}-{qos}-{bytes}"),
    });
    let mut command = python("paho_client.py");
    command.arg(call.to_string());
    let result = run_client(command).await;
    assert_eq!(result["delivered"], json!(vec![bytes; 5]), "{call}");
    result["codes"].clone()
}

#[tokio::test]
async fn paho_is_told_the_truth_in_every_version() {
    let broker = Mosquitto::start().await;
    let stack = before(broker.address, "mqtt").await;
    let codes =
        async |version, qos| publish(&stack, broker.address, "tcp", (version, qos, 10)).await;
    assert_eq!(codes(5, 1).await, json!([0, 0, 0, 0, 0, 0x97, 0x97, 0x97]));
    for version in [3, 4] {
        assert_eq!(codes(version, 1).await, json!([0, 0, 0, 0, 0]));
    }
    assert_eq!(codes(4, 0).await, json!(vec![0; 8]));
}

async fn listening(script: &str, argument: &str) -> (SocketAddr, Process, TempDir) {
    let (address, directory) = (free_address(), TempDir::new().unwrap());
    let mut command = python(script);
    command.arg(address.to_string()).arg(argument);
    let broker = Process::spawn("broker", command, directory.path().join("log"));
    broker.logs("ready").await;
    (address, broker, directory)
}

/// How many of the 30 messages arrive, from ten clients that hang up as soon as they have published.
async fn publish_and_leave(stack: &Stack, broker: SocketAddr, user: &str, idle: f32) -> Value {
    let mut command = python("paho_once.py");
    command.args([stack.address, broker].map(|it| it.to_string()));
    command.arg(jwt::token(json!({ "sub": user }))).arg(idle.to_string());
    run_client(command).await
}

#[tokio::test]
async fn another_broker_is_guarded_over_tcp_and_websocket() {
    let ways = [("tcp", "tcp", "mqtt"), ("ws", "websockets", "mqtt"), ("ws", "websockets", "http")];
    for (listener, transport, protocol) in ways {
        let (address, _broker, _directory) = listening("amqtt_broker.py", listener).await;
        let stack = before(address, protocol).await;
        for (qos, bytes, acknowledged) in [(0, 10, 8), (1, 10, 5), (0, 300_000, 8)] {
            let codes = publish(&stack, address, transport, (4, qos, bytes)).await;
            assert_eq!(codes, json!(vec![0; acknowledged]));
        }
    }
}

/// amqtt would not do, since it drops what a client sends just before it leaves.
#[tokio::test]
async fn a_websocket_that_publishes_and_hangs_up_at_once_loses_nothing() {
    let broker = Mosquitto::start().await;
    let (address, _bridge, _directory) =
        listening("websocket_bridge.py", &broker.address.to_string()).await;
    for (protocol, idle) in [("http", 0.0), ("mqtt", 0.0), ("mqtt", 0.6)] {
        let stack = before(address, protocol).await;
        assert_eq!(publish_and_leave(&stack, address, "ann", idle).await, 30, "{protocol} {idle}");
    }
}

#[tokio::test]
async fn a_websockets_packets_are_counted_by_the_jwt_that_opened_it() {
    let broker = Mosquitto::start().await;
    let (address, _bridge, _directory) =
        listening("websocket_bridge.py", &broker.address.to_string()).await;
    let limit = with(hourly(1), json!({ "match": { "mqtt": {} }, "per": ["user"] }));
    let filter = json!({ "tags": { "user": { "jwt": "sub" } }, "limits": [limit] });
    let stack = Setup::new(filter).before(address).envoy(|envoy| envoy.verify_jwts()).start().await;
    for user in ["ann", "bob"] {
        assert!(publish_and_leave(&stack, address, user, 0.0).await.as_u64() <= Some(1));
        assert_eq!(stack.weir(&format!("limit show device user={user}")).await["remaining"], 0);
    }
}
