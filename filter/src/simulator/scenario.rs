//! What one seed sets up: the fleet, the filter JSON, and the kinds of fault that may happen.

use fastrand::Rng;
use serde_json::{Value, json};

pub const USERS: [&str; 3] = ["ann", "bob", "cyd"];
pub const MAX_READINGS_PER_USER: usize = 3;
pub const MAX_READINGS: usize = 7;
/// Envoy's own limit, for a paused request.
pub const BUFFER_BYTES: usize = 400;

#[derive(Debug)]
pub struct Scenario {
    pub proxies: usize,
    pub workers: usize,
    /// It loses the chunk that follows a resume in mid-body.
    pub is_old_envoy: bool,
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
            rewords_replies: chance(0.2),
            filter,
            faults,
        }
    }
}

impl Filter {
    pub fn json(&self) -> String {
        let window = |max| json!({ "max": max, "period": "24h" });
        let readings = json!({ "path": "/readings" });
        let mut filter = json!({
            "namespace": "shop",
            "tags": { "user": { "header": "x-user" } },
            "on_outage": if self.falls_back { "local" } else { "deny" },
            "limit_headers": "ietf",
            "limits": [
                { "name": "user", "match": readings, "per": ["user"], "window": window(MAX_READINGS_PER_USER) },
                { "name": "all", "match": readings, "window": window(MAX_READINGS) },
                { "name": "orders", "match": { "path": "/orders/**" }, "window": window(1000) },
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
        }
        if self.has_registry {
            filter["registry"] = json!({ "client": "user" });
            filter["tags"]["site"] = json!({ "registry": "site" });
        }
        if self.forwards_tag {
            filter["tags"]["user"]["forward"] = "x-verified".into();
        }
        filter.to_string()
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
