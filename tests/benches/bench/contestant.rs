//! One Envoy under test, with all that stands behind it.

use std::{fs, net::SocketAddr, process::Command};

use tempfile::TempDir;
use weir_tests::{
    Bootstrap, Envoy, NAMESPACE, Postgres, Process, Redis, Service, Value, free_address, json,
};

use crate::{
    bloom,
    fleet::Shards,
    limitador,
    load::{Layout, Load, Requests},
    machine::{self, Cores},
    relay,
};

/// Each tag, with what it may send in a period. A minute keeps every device's counter alive.
pub type Limits = &'static [(&'static str, u32)];
pub const ONE: Limits = &[("device", 100)];
pub const THREE: Limits = &[ONE[0], ("product", 600_000), ("tenant", 6_000_000)];
pub const GENEROUS: Limits = &[("device", 6_000_000)];
pub const PERIOD_SECONDS: u32 = 60;
pub const DEVICES: u32 = 100_000;
pub const ITEMS: u32 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Proxy {
    Bare,
    EmptyFilter,
    /// Envoy's own limiter, with one bucket for each device.
    LocalRateLimit,
    Limitador(Limits),
    /// Limitador's inexact mode, which answers from its own memory.
    LimitadorCached(Limits),
    Cells(Limits),
    /// The limit of [`ONE`], with these settings. A `null` removes one.
    Variant(&'static str),
    NoService,
    /// A limit on a claim of the JWT.
    Tenant,
    /// The limit of [`ONE`], for the device that the body names.
    BodyTag,
    /// The limit of [`ONE`], for the device that the registry binds a client to.
    Registry,
    /// One rule of each guard, none of which matches.
    Unmatched,
    /// So many limits on different paths, of which the last matches.
    Rules(usize),
    /// On a Redis Cluster of so many nodes.
    Sharded(usize),
    KeysInRedis,
    KeysInPostgres,
    Detached,
    /// With no room in the filter for answers.
    DetachedUncached,
    Bloom,
    Cache,
    /// The same, behind a limit for each document, with no leases.
    LimitedCache,
}

fn cell((tag, max): (&str, u32)) -> Value {
    let quota = json!({ "rate": max, "period": format!("{PERIOD_SECONDS}s") });
    json!({ "name": tag, "per": [tag], "cell": quota })
}

pub fn with(mut object: Value, more: Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

/// Filter JSON with these rules, and the tags that they name.
pub fn filter(rules: Value) -> Value {
    let text = rules.to_string();
    let tags = ["device", "product", "tenant", "user"].into_iter();
    let tags = tags.filter(|tag| text.contains(&format!("\"{tag}\"")));
    let tags = tags.map(|tag| (tag, json!({ "header": format!("x-{tag}") })));
    // A stall then shows as latency, and not as a fallback that ends the run.
    let service = json!({ "cluster": "weir", "timeout": "10s" });
    with(
        json!({ "namespace": NAMESPACE, "service": service, "tags": Value::from_iter(tags) }),
        rules,
    )
}

impl Proxy {
    pub fn is_weir(self) -> bool {
        !matches!(self, Self::Bare | Self::EmptyFilter | Self::LocalRateLimit)
            && self.peer_storage().is_none()
    }

    /// Limitador's storage, and its limits.
    pub fn peer_storage(self) -> Option<(&'static str, Limits)> {
        match self {
            Self::Limitador(limits) => Some(("redis", limits)),
            Self::LimitadorCached(limits) => Some(("redis_cached", limits)),
            _ => None,
        }
    }

    pub fn has_quota(self) -> bool {
        matches!(self, Self::Variant(settings) if settings.contains("quota"))
    }

    pub fn filter(self) -> Value {
        let path = |pattern: &str| json!({ "match": { "path": pattern } });
        let device = cell(ONE[0]);
        let orders =
            json!({ "name": "orders", "match": { "methods": ["POST"] }, "caller": ["user"] });
        let keys = |more: Value| json!({ "idempotency": [with(orders.clone(), more)] });
        let detached = keys(json!({ "detach": { "cluster": "weir-detached" } }));
        let items = json!({ "name": "items", "id": "integer", "bloom": "items" });
        let items = with(items, path("/items/{id}"));
        let cache = json!({ "cache": { "ttl": "10m", "public": true } });
        let cached = json!({ "lookups": [with(items.clone(), cache)] });
        filter(match self {
            Self::Bare
            | Self::EmptyFilter
            | Self::LocalRateLimit
            | Self::Limitador(_)
            | Self::LimitadorCached(_) => json!({}),
            Self::Cells(limits) => {
                json!({ "limits": Value::from_iter(limits.iter().copied().map(cell)) })
            }
            Self::Variant(settings) => {
                json!({ "limits": [with(device, serde_json::from_str(settings).unwrap())] })
            }
            Self::NoService => json!({ "limits": [device], "service": null }),
            Self::Tenant => {
                json!({ "tags": { "device": { "jwt": "tenant" } }, "limits": [cell(GENEROUS[0])] })
            }
            Self::BodyTag => {
                json!({ "tags": { "device": { "body": "/device" } }, "limits": [device] })
            }
            Self::Registry => json!({
                "tags": { "client": { "header": "x-device" }, "device": { "registry": "device" } },
                "registry": { "client": "client" }, "limits": [device],
            }),
            Self::Unmatched => json!({
                "limits": [with(device, path("/v2/**"))], "idempotency": [orders], "lookups": [items],
            }),
            Self::Rules(count) => {
                let other = |number: usize| {
                    let named = with(device.clone(), json!({ "name": format!("api{number}") }));
                    with(named, path(&format!("/v1/api{number}/**")))
                };
                let last = with(device.clone(), path("/v1/telemetry/**"));
                json!({ "limits": Value::from_iter((1..count).map(other).chain([last])) })
            }
            Self::Sharded(_) => json!({ "limits": [device], "shard_by": "device" }),
            Self::KeysInRedis => keys(json!({ "store": "redis" })),
            Self::KeysInPostgres => keys(json!({})),
            Self::Detached => detached,
            Self::DetachedUncached => with(detached, json!({ "memory": { "replays": "1KB" } })),
            Self::Bloom => json!({ "lookups": [items] }),
            Self::Cache => cached,
            Self::LimitedCache => {
                let limit = with(cell(GENEROUS[0]), json!({ "per": ["path"] }));
                with(cached, json!({ "limits": [limit], "leases": false }))
            }
        })
    }
}

fn local_rate_limit() -> Value {
    let bucket = |max: u32| json!({ "max_tokens": max, "tokens_per_fill": max, "fill_interval": format!("{PERIOD_SECONDS}s") });
    let always = json!({ "runtime_key": "on", "default_value": { "numerator": 100 } });
    let action =
        json!({ "request_headers": { "header_name": "x-device", "descriptor_key": "device" } });
    let settings = json!({
        "stat_prefix": "local", "filter_enabled": always, "filter_enforced": always,
        "token_bucket": bucket(u32::MAX), "always_consume_default_token_bucket": false,
        "rate_limits": [{ "actions": [action] }], "max_dynamic_descriptors": DEVICES,
        "descriptors": [{ "entries": [{ "key": "device" }], "token_bucket": bucket(ONE[0].1) }],
    });
    weir_tests::http_filter("local_ratelimit.v3.LocalRateLimit", settings)
}

pub struct Stores {
    pub redis: Shards,
    pub postgres: Option<Postgres>,
}

impl Stores {
    pub async fn redis_only() -> Self {
        Self { redis: Shards::Single(Redis::start().await.into()), postgres: None }
    }

    /// Postgres keeps its default durability: each commit is flushed.
    pub async fn with_postgres() -> Self {
        let postgres = Postgres::start_with(&["max_connections=200"]).await;
        Self { postgres: Some(postgres), ..Self::redis_only().await }
    }

    pub fn postgres(&self) -> &Postgres {
        self.postgres.as_ref().unwrap()
    }

    /// A `weir` command, given as words, on these stores.
    pub fn weir(&self, words: &str) -> tokio::process::Command {
        let mut command = tokio::process::Command::from(weir_tests::tools::weir());
        command.args(words.split(' ')).env("WEIR_NAMESPACE", NAMESPACE);
        command.env("WEIR_REDIS", self.redis.url());
        command.envs(self.postgres.iter().map(|postgres| ("WEIR_POSTGRES", postgres.url())));
        command
    }

    pub async fn serve(&self) -> Service {
        Service::start_command(self.weir("serve").into_std()).await
    }
}

pub struct Application {
    pub address: SocketAddr,
    _process: Process,
    _directory: TempDir,
}

impl Application {
    pub async fn start() -> Self {
        let (address, directory) = (free_address(), TempDir::new().unwrap());
        let mut command = Command::new(machine::native_program());
        command.args(["application", &address.to_string()]);
        let process = Process::spawn("application", command, directory.path().join("log"));
        until_listening(&process, address).await;
        Self { address, _process: process, _directory: directory }
    }

    pub async fn envoy(
        &self,
        filter: &Value,
        service: SocketAddr,
        edit: impl FnOnce(&mut Bootstrap),
    ) -> Envoy {
        envoy_before(self.address, filter, service, edit).await
    }
}

/// With one worker on Envoy's own core, unless `edit` asks for more.
pub async fn envoy_before(
    upstream: SocketAddr,
    filter: &Value,
    service: SocketAddr,
    edit: impl FnOnce(&mut Bootstrap),
) -> Envoy {
    let mut bootstrap = Bootstrap::render(filter, upstream, service);
    bootstrap.workers = 1;
    edit(&mut bootstrap);
    machine::run_on(if bootstrap.workers == 1 { Cores::Envoy } else { Cores::Both });
    let envoy = Envoy::start(bootstrap).await;
    machine::run_on(Cores::Rest);
    envoy
}

pub async fn until_listening(process: &Process, address: SocketAddr) {
    process.until_ready(async || tokio::net::TcpStream::connect(address).await.is_ok()).await;
}

/// How many requests this Envoy has sent to the application.
pub async fn forwarded(envoy: &Envoy) -> f64 {
    envoy.stat(r"^cluster\.application(-grpc)?\.upstream_rq_total$").await as f64
}

pub struct Contestant {
    pub proxy: Proxy,
    pub envoy: Envoy,
    service: Option<Service>,
    peer: Option<Process>,
    stores: Stores,
    _directory: TempDir,
}

impl Contestant {
    pub async fn start(proxy: Proxy, load: Load, application: &Application) -> Self {
        use Proxy::*;
        let stores = match proxy {
            Sharded(count) => Stores { redis: Shards::cluster(count).await, postgres: None },
            _ if proxy.has_quota() => Stores::with_postgres().await,
            KeysInPostgres | Detached | DetachedUncached | Bloom | Cache | LimitedCache => {
                Stores::with_postgres().await
            }
            _ => Stores::redis_only().await,
        };
        let directory = TempDir::new().unwrap();
        let (mut service, mut peer, mut address) = (None, None, free_address());
        let reach = |address| {
            if load.layout == Layout::Distant { relay::distant(address) } else { address }
        };
        let redis = match load.layout {
            Layout::Distant => format!("redis://{}", reach(stores.redis.all()[0].address)),
            _ => stores.redis.url(),
        };
        if let Some((storage, limits)) = proxy.peer_storage() {
            let started = limitador::start(limits, [storage, &redis], directory.path()).await;
            (peer, address) = (Some(started.0), reach(started.1));
        } else if proxy.is_weir() {
            let mut serve = stores.weir("serve").into_std();
            serve.env("WEIR_REDIS", redis);
            address = reach(service.insert(Service::start_command(serve).await).address);
        }
        let edit = |bootstrap: &mut Bootstrap| {
            match proxy {
                Bare => drop(bootstrap.filters().remove(0)),
                EmptyFilter => {
                    bootstrap.plugin()["vm_config"]["code"]["local"]["filename"] =
                        json!(machine::wasm_module());
                }
                LocalRateLimit => bootstrap.filters()[0] = local_rate_limit(),
                Limitador(limits) | LimitadorCached(limits) => {
                    limitador::install(bootstrap, limits);
                }
                _ => {}
            }
            if load.requests == Requests::Signed {
                bootstrap.verify_jwts();
            }
            bootstrap.workers += usize::from(load.layout == Layout::TwoWorkers);
        };
        let envoy = application.envoy(&proxy.filter(), address, edit).await;
        if proxy == Registry {
            let (file, rows) = (
                directory.path().join("fleet.csv"),
                (0..DEVICES).map(|it| format!("s{it},d{it}\n")),
            );
            fs::write(&file, "device,client\n".to_owned() + &String::from_iter(rows)).unwrap();
            machine::output_of(stores.weir("device import").arg(file)).await;
        } else if matches!(proxy, Bloom | Cache | LimitedCache) {
            bloom::attach(&stores, ITEMS).await;
            bloom::until_loaded(&envoy).await;
        }
        Self { proxy, envoy, service, peer, stores, _directory: directory }
    }

    /// How many keys Redis holds.
    pub async fn keys(&self) -> u64 {
        self.stores.redis.all()[0].run(&["DBSIZE"]).await
    }

    /// Of Envoy, the service, Redis and Postgres.
    pub fn cpu_micros(&self) -> [f64; 4] {
        let service = self.service.as_ref().map(|service| &service.process).or(self.peer.as_ref());
        let redis = self.stores.redis.all().iter().map(|redis| &redis.process);
        let postgres = self.stores.postgres.as_ref().map(|postgres| &postgres.process);
        [
            machine::cpu_micros(&self.envoy.process),
            service.map_or(0.0, machine::cpu_micros),
            redis.map(machine::cpu_micros).sum(),
            postgres.map_or(0.0, machine::cpu_micros),
        ]
    }
}
