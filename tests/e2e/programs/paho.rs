//! paho before two brokers, over TCP and WebSocket.

use std::net::SocketAddr;

use tempfile::TempDir;
use weir_tests::{Process, Setup, Stack, Value, free_address, json, mqtt::Mosquitto};

use super::{python, run_client};
use crate::{
    limits::with,
    mqtt::{filter, hourly},
};

async fn before(broker: SocketAddr, protocol: &str) -> Stack {
    let limit = with(hourly(5), json!({ "match": { "mqtt": { "topic": "readings" } } }));
    let filter = filter(json!({ "protocol": protocol, "limits": [limit] }));
    Setup::new(filter).before(broker).start().await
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

#[tokio::test]
async fn another_broker_is_guarded_over_tcp_and_websocket() {
    for (listener, transport, protocol) in [("tcp", "tcp", "mqtt"), ("ws", "websockets", "http")] {
        let (address, directory) = (free_address(), TempDir::new().unwrap());
        let mut command = python("amqtt_broker.py");
        command.arg(address.to_string()).arg(listener);
        let broker = Process::spawn("amqtt", command, directory.path().join("log"));
        broker.logs("ready").await;
        let stack = before(address, protocol).await;
        for (qos, bytes, acknowledged) in [(0, 10, 8), (1, 10, 5), (0, 300_000, 8)] {
            let codes = publish(&stack, address, transport, (4, qos, bytes)).await;
            assert_eq!(codes, json!(vec![0; acknowledged]));
        }
        if listener == "ws" {
            let mut command = python("paho_once.py");
            command.args([stack.address, address].map(|it| it.to_string()));
            assert_eq!(run_client(command).await, json!(vec!["readings"; 10]));
        }
    }
}
