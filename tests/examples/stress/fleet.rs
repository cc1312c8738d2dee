//! The stack that the scenarios share. Devices use up their quota through one proxy and are tried
//! through another, which has seen none of them. So a proxy that falls back lets them pass.

use std::ops::Range;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use weir_tests::{
    App, Call, Client, Envoy, Postgres, Redis, Setup, Stack, Value, json, traffic::QUOTA,
};

pub const LARGE_BYTES: usize = 900_000;
const HUGE_BYTES: usize = 25_000_000;

pub fn filter() -> Value {
    json!({
        "service": { "cluster": "weir" },
        "limits": [{
            "name": "device", "match": { "path": "/readings" }, "per": ["device"],
            "window": { "max": QUOTA, "period": "1h" },
        }],
        "idempotency": [{
            "name": "orders", "match": { "path": "/orders/**" }, "caller": ["user"],
            "detach": { "cluster": "weir-detached" },
        }],
        "lookups": [{
            "name": "documents", "match": { "path": "/documents/{id}" }, "id": "integer",
            "cache": { "ttl": "1h", "public": true },
        }],
    })
}

pub struct Fleet {
    /// The proxy that is judged, with the application and the stores.
    pub stack: Stack,
    /// It never falls back, so what it admits is in Redis.
    pub patient: Envoy,
}

impl Fleet {
    pub async fn start() -> Self {
        Self::start_on(filter(), |setup| setup, Redis::start().await).await
    }

    pub async fn start_on(mut filter: Value, edit: impl Fn(Setup) -> Setup, redis: Redis) -> Self {
        let postgres = Some(Postgres::start().await);
        let stack = edit(Setup::new(filter.clone())).start_on(redis, postgres).await;
        answer_by_path(&stack.app);
        filter["service"]["timeout"] = "10s".into();
        filter["on_outage"] = "deny".into();
        let patient = Setup::new(filter).start_envoy(&stack.app, &stack.service).await;
        let fleet = Self { stack, patient };
        // The service makes its tables in the background.
        weir_tests::eventually("keys can be claimed", async || {
            order(&fleet.patient.client, "first", "small", 0).await.status == 201
        })
        .await;
        fleet
    }

    pub async fn exhaust(&self, devices: Range<usize>) {
        let client = self.patient.client.keep_alive();
        let exhaust = async |device| {
            for _ in 0..QUOTA {
                assert_eq!(reading(&client, device).await.outcome(), "200");
            }
        };
        stream::iter(devices).for_each_concurrent(16, exhaust).await;
    }

    /// By the application's record, how many readings of each device were beyond its quota.
    pub fn excess(&self, devices: usize) -> Vec<usize> {
        let mut passed = vec![0_usize; devices];
        for request in self.stack.app.received() {
            if let Some(device) = request.header("x-device") {
                passed[device.parse::<usize>().unwrap()] += 1;
            }
        }
        passed.into_iter().map(|count| count.saturating_sub(QUOTA)).collect()
    }

    pub fn total_excess(&self, devices: usize) -> usize {
        self.excess(devices).iter().sum()
    }

    pub async fn fallbacks(&self) -> u64 {
        self.stack.envoy.counter("limit__device__fallback").await
    }
}

pub fn reading(client: &Client, device: usize) -> Call {
    client.get("/readings").header("x-device", device.to_string())
}

/// `size` is that of the answer: `small`, `large` or `huge`.
pub fn order(client: &Client, user: &str, size: &str, key: usize) -> Call {
    // The host is part of the payload, so it must not depend on the proxy.
    let call = client.post(&format!("/orders/{size}")).header("host", "shop");
    call.header("x-user", user).key(&key.to_string())
}

pub fn document(client: &Client, id: usize) -> Call {
    client.get(&format!("/documents/{id}"))
}

/// The bodies are made once, so that the application costs little. The one that is stored is
/// random, so that it does not compress away.
fn answer_by_path(app: &App) {
    let mut random = vec![0; LARGE_BYTES / 2 - 1];
    rand::fill(&mut random[..]);
    // Only JSON is cached.
    let large = Bytes::from(format!("\"{}\"", hex::encode(random)));
    let huge = Bytes::from(vec![b'1'; HUGE_BYTES]);
    app.handle(move |request| {
        let body = match &*request.path {
            "/readings" | "/orders/small" => Bytes::from_static(b"{}"),
            "/orders/huge" => huge.clone(),
            _ => large.clone(),
        };
        let reply = http::Response::builder()
            .status(if request.method == "POST" { 201 } else { 200 })
            .header("content-type", "application/json");
        std::future::ready(reply.body(body).unwrap())
    });
}
