//! Redis for a large fleet: a Cluster, and the memory that a device takes.

use std::slice;

use weir_tests::{Redis, eventually, json};

use crate::{
    contestant::{Application, Stores, filter},
    load::{Requests, Sender},
    race::assert_no_fallback,
    report::{heading, met, whole},
};

const SLOTS: usize = 16_384;
const DEVICES: f64 = 1e6;

pub enum Shards {
    Single(Box<Redis>),
    Cluster(Vec<Redis>),
}

impl Shards {
    pub async fn cluster(count: usize) -> Self {
        let mut shards: Vec<Redis> = Vec::new();
        for index in 0..count {
            let shard = Redis::start_with(&["--cluster-enabled", "yes"]).await;
            let (ip, port) = (shard.address.ip().to_string(), shard.address.port().to_string());
            let (first, last) = (SLOTS * index / count, SLOTS * (index + 1) / count - 1);
            let (first, last) = (first.to_string(), last.to_string());
            shard.run::<()>(&["CONFIG", "SET", "cluster-announce-ip", &ip]).await;
            shard.run::<()>(&["CLUSTER", "ADDSLOTSRANGE", &first, &last]).await;
            for earlier in &shards {
                earlier.run::<()>(&["CLUSTER", "MEET", &ip, &port]).await;
            }
            shards.push(shard);
        }
        for shard in &shards {
            let info = async || shard.run::<String>(&["CLUSTER", "INFO"]).await;
            eventually("the cluster forms", async || info().await.contains("cluster_state:ok"))
                .await;
        }
        Self::Cluster(shards)
    }

    pub fn all(&self) -> &[Redis] {
        match self {
            Self::Single(redis) => slice::from_ref(redis),
            Self::Cluster(shards) => shards,
        }
    }

    pub fn url(&self) -> String {
        match self {
            Self::Single(redis) => redis.url(),
            Self::Cluster(shards) => format!("redis+cluster://{}", shards[0].address),
        }
    }
}

/// A window of 5 a second expires too soon to be counted. One of 5 an hour stores the same bytes,
/// and a cost of 5 fills it with one request.
pub async fn memory() {
    let window = json!({ "max": 5, "period": "1h" });
    let limit = json!({ "name": "device", "per": ["device"], "window": window, "cost": 5 });
    let (stores, application) = (Stores::redis_only().await, Application::start().await);
    let service = stores.serve().await;
    let envoy =
        application.envoy(&filter(json!({ "limits": [limit] })), service.address, |_| {}).await;
    let redis = &stores.redis.all()[0];
    let used = async || {
        let info: redis::InfoDict = redis.run(&["INFO", "memory"]).await;
        info.get::<f64>("used_memory").unwrap()
    };

    let (before, mut sender) = (used().await, Sender::new());
    let devices = async || redis.run::<f64>(&["DBSIZE"]).await;
    while devices().await < DEVICES {
        let sample = sender.send(Requests::NewDevices.over(128), envoy.client.address, 1).await;
        assert_eq!(sample.refused, 0.0);
    }
    assert_no_fallback(&envoy).await;
    let each = (used().await - before) / devices().await;
    heading("Devices with a full window of 5 | Redis bytes per device | Target | Met");
    println!("| {} | {each:.0} | ≤ 200 | {} |", whole(devices().await), met(each <= 200.0));
}
