//! MQTT over TCP, before real mosquitto.

mod bad_input;
mod connections;
mod packets;
mod sessions;
mod websocket;

use weir_tests::{
    Setup, Stack, Value, json,
    mqtt::{Device, Mosquitto},
};

use crate::limits::with;

const QUOTA_EXCEEDED: u8 = 0x97;

struct Fleet {
    stack: Stack,
    _broker: Mosquitto,
    watcher: Device,
}

pub fn filter(settings: Value) -> Value {
    let tags = json!({ "client": { "mqtt": "client_id" }, "site": { "topic": "sites/{site}/#" } });
    with(json!({ "protocol": "mqtt", "tags": tags }), settings)
}

/// So many an hour for each client.
pub fn hourly(max: u32) -> Value {
    json!({ "name": "device", "per": ["client"], "window": { "max": max, "period": "1h" } })
}

impl Fleet {
    async fn start(settings: Value) -> Self {
        let broker = Mosquitto::start().await;
        let stack = Setup::new(filter(settings)).before(broker.address).start().await;
        Self { stack, watcher: broker.watch().await, _broker: broker }
    }

    async fn limited(limit: Value) -> Self {
        Self::start(json!({ "limits": [limit] })).await
    }

    async fn connect(&self, level: u8, client_id: &str) -> Device {
        Device::connect(self.stack.address, level, client_id).await
    }
}
