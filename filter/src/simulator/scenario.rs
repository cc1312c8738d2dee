//! What one seed sets up: the fleet, the filter JSON, and the kinds of fault that may happen.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::host::abi::Transport;

pub const USERS: [&str; 3] = ["ann", "bob", "cyd"];
pub const MAX_READINGS_PER_USER: usize = 3;
pub const MAX_READINGS: usize = 7;
pub const MAX_JOBS: usize = 2;
pub const MAX_GUESSES: usize = 3;
pub const MAX_LOGINS: usize = 2;
/// An override allows this user one log-in.
pub const OVERRIDDEN_USER: &str = "cyd";
pub const WORDED_STATUS: u16 = 420;
pub const MAX_PINGS: usize = 150;
pub const MAX_PUBLISHES: usize = 6;
/// Envoy's own limit, for a paused request.
pub const BUFFER_BYTES: usize = 400;

#[derive(Debug)]
pub struct Scenario {
    pub proxies: usize,
    pub workers: usize,
    /// It loses the chunk that follows a resume in mid-body.
    pub is_old_envoy: bool,
    /// For retries, in the buffer that the filter pauses into.
    pub router_keeps_body: bool,
    /// `local_reply_config` changes every local reply.
    pub rewords_replies: bool,
    pub filter: Filter,
    pub faults: Faults,
}

#[derive(Debug)]
pub struct Filter {
    pub has_service: bool,
    pub falls_back: bool,
    pub has_registry: bool,
    pub forwards_tag: bool,
    pub detaches: bool,
    pub enforces_keys: bool,
    pub traces: bool,
    pub has_bloom: bool,
    pub queues_jobs: bool,
    pub words_refusals: bool,
    /// In such a run all clients speak MQTT, over this transport.
    pub mqtt: Option<Transport>,
}

/// Each kind is absent from most runs, so that it does not hide the others. The numbers are the
/// chance for each batch, client or forwarded request.
#[derive(Debug, Default)]
pub struct Faults {
    pub service: f32,
    pub hang_ups: f32,
    pub slow_clients: f32,
    pub backend: f32,
    pub outages: bool,
    /// One of two replicas dies or freezes, and no Envoy ejects it.
    pub loses_a_replica: bool,
    /// A worker is so busy that each turn of its loop outlasts a callout.
    pub floods: bool,
    pub stalls: bool,
    pub config_swaps: bool,
    pub clock_steps: bool,
    pub crashes: bool,
}

impl Scenario {
    pub fn new(rng: &mut Rng) -> Self {
        let (proxies, workers) = (rng.usize(1..=3), rng.usize(1..=2));
        let mut chance = |chance: f32| rng.f32() < chance;
        let has_service = chance(0.93);
        let filter = Filter {
            has_service,
            falls_back: chance(0.5),
            has_registry: has_service && chance(0.3),
            forwards_tag: chance(0.2),
            detaches: chance(0.5),
            enforces_keys: chance(0.9),
            traces: chance(0.2),
            has_bloom: chance(0.7),
            queues_jobs: chance(0.5),
            words_refusals: chance(0.3),
            mqtt: chance(0.25).then(|| if chance(0.5) { Transport::Tcp } else { Transport::Http }),
        };
        let mut rate = |rate: f32| if chance(0.35) { rate } else { 0.0 };
        let (service, hang_ups, slow_clients, backend) =
            (rate(0.2), rate(0.3), rate(0.1), rate(0.3));
        let faults = Faults {
            service,
            hang_ups,
            slow_clients,
            backend,
            outages: chance(0.2),
            loses_a_replica: chance(0.15),
            floods: chance(0.1),
            stalls: chance(0.2),
            config_swaps: chance(0.3),
            clock_steps: chance(0.2),
            crashes: chance(0.1),
        };
        Self {
            proxies,
            workers,
            is_old_envoy: chance(0.5),
            router_keeps_body: chance(0.5),
            rewords_replies: chance(0.2),
            filter,
            faults,
        }
    }
}

impl Filter {
    pub fn json(&self) -> String {
        let window = |max| json!({ "max": max, "period": "24h" });
        if let Some(transport) = self.mqtt {
            return self.mqtt_json(transport).to_string();
        }
        let readings = json!({ "path": "/readings" });
        let mut filter = json!({
            "namespace": "shop",
            "tags": { "user": { "header": "x-user" }, "login": { "body": "/name" } },
            "on_outage": if self.falls_back { "local" } else { "deny" },
            "limit_headers": "ietf",
            "limits": [
                { "name": "user", "match": readings, "per": ["user"], "window": window(MAX_READINGS_PER_USER) },
                { "name": "all", "match": readings, "window": window(MAX_READINGS) },
                { "name": "orders", "match": { "path": "/orders/**" }, "window": window(1000) },
                { "name": "jobs", "match": { "path": "/jobs" }, "concurrent": { "max": MAX_JOBS }, "delay": self.queues_jobs.then_some("2s") },
                { "name": "guesses", "match": { "path": "/guesses" }, "window": window(MAX_GUESSES), "settle": { "statuses": [401] }, "ban": "10s", "delay": self.queues_jobs.then_some("2s") },
                { "name": "logins", "match": { "path": "/logins" }, "per": ["login"], "window": window(MAX_LOGINS) },
                { "name": "paced", "match": { "path": "/paced" }, "cell": { "rate": 2, "period": "1s", "capacity": 1 }, "delay": "1s" },
                { "name": "readers", "match": { "path": "/items/{id}" }, "window": { "max": 40, "period": "5s" }, "ban": "1s" },
                { "name": "pings", "match": { "path": "/pings" }, "window": window(MAX_PINGS) },
            ],
            "idempotency": [{
                "name": "orders", "match": { "path": "/orders/**" }, "caller": ["user"],
                "required": false, "max_body": "200B", "trace": self.traces,
                "enforce": if self.enforces_keys { "100%" } else { "0%" },
                "detach": self.detaches.then(|| json!({ "cluster": "detach", "timeout": "20s" })),
            }],
        });
        if self.has_service {
            filter["service"] = json!({ "cluster": "weir" });
            filter["lookups"] = json!([self.lookup()]);
            filter["limits"].as_array_mut().unwrap().push(json!({
                "name": "tokens", "match": { "path": "/tokens" },
                "quota": { "max": 10_000, "every": "day" }, "settle": { "json": "/usage/tokens" },
            }));
        }
        if self.has_registry {
            filter["registry"] = json!({ "client": "user" });
            filter["tags"]["site"] = json!({ "registry": "site" });
        }
        if self.words_refusals {
            let wording = json!({ "status": WORDED_STATUS, "json": { "error": "{type}" } });
            filter["refusals"] = json!({ "limit_exceeded": wording });
        }
        if self.forwards_tag {
            filter["tags"]["user"]["forward"] = "x-verified".into();
        }
        filter.to_string()
    }

    fn mqtt_json(&self, transport: Transport) -> Value {
        let on = |packet| json!({ "mqtt": { "packets": [packet] } });
        json!({
            "namespace": "shop",
            "protocol": if transport == Transport::Tcp { "mqtt" } else { "http" },
            "service": self.has_service.then(|| json!({ "cluster": "weir" })),
            "on_outage": if self.falls_back { "local" } else { "deny" },
            "tags": { "client": { "mqtt": "client_id" } },
            "registry": self.has_registry.then(|| json!({ "client": "client" })),
            "mqtt": { "presence": self.has_registry },
            "limits": [
                { "name": "publishes", "match": on("publish"), "per": ["client"], "window": { "max": MAX_PUBLISHES, "period": "24h" } },
                { "name": "paced", "match": on("publish"), "per": ["client"], "cell": { "rate": 20, "period": "1s", "capacity": 3 }, "delay": "5s" },
                { "name": "sessions", "match": on("connect"), "per": ["client"], "concurrent": { "max": 100 } },
            ],
        })
    }

    fn lookup(&self) -> Value {
        json!({
            "name": "items", "match": { "path": "/items/{id}" }, "id": "integer",
            "bloom": self.has_bloom.then_some("items"),
            "cache_missing": self.has_bloom.then_some("1m"),
            "cache": { "ttl": "10m", "meta": ["/id", "/version", "/owner", "/backend"] },
        })
    }
}
