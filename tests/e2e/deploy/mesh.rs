//! Real Envoy in the shape that istiod gives a sidecar or a gateway, with the checked-in
//! EnvoyFilters applied to it.
//!
//! Files stand in for ADS, and a local path for the module that the agent would download. The one
//! change to the filter JSON is a service timeout that suits a busy machine.

use std::{fs, net::SocketAddr};

use tempfile::TempDir;
use tokio::{
    io::{AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
};
use weir_tests::*;

use super::{items, read_yaml};

const TOKEN: &str = "a-token-that-only-these-tests-use";
const SERVICE: &str = "outbound|7070||weir.weir-system.svc.cluster.local";
const GATEWAY_ROUTES: &str = "http.8080";

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Sidecar,
    Gateway,
}

pub struct Mesh {
    pub client: Client,
    pub envoy: Envoy,
    pub app: App,
    pub service: Service,
    _rest: (Redis, Postgres, TempDir),
}

fn typed(name: &str, mut fields: Value) -> Value {
    fields["@type"] = format!("type.googleapis.com/envoy.extensions.{name}").into();
    fields
}

fn socket(address: SocketAddr) -> Value {
    json!({ "socket_address": { "address": address.ip(), "port_value": address.port() } })
}

fn cluster(name: &str, address: SocketAddr, protocol: Value) -> Value {
    let options = "upstreams.http.v3.HttpProtocolOptions";
    let endpoints = json!([{ "lb_endpoints": [{ "endpoint": { "address": socket(address) } }] }]);
    json!({
        "name": name,
        "load_assignment": { "cluster_name": name, "endpoints": endpoints },
        "typed_extension_protocol_options": { format!("envoy.extensions.{options}"): typed(options, protocol) },
    })
}

/// As an AuthorizationPolicy that denies requests with the header `x-banned`.
fn rbac() -> Value {
    let policy = json!({
        "permissions": [{ "any": true }],
        "principals": [{ "header": { "name": "x-banned", "present_match": true } }],
    });
    let rules = json!({ "rules": { "action": "DENY", "policies": { "banned": policy } } });
    json!({ "name": "envoy.filters.http.rbac", "typed_config": typed("filters.http.rbac.v3.RBAC", rules) })
}

/// What istiod builds before it applies any EnvoyFilter.
struct Proxy {
    role: Role,
    filters: Vec<Value>,
    routes: Vec<Value>,
    clusters: Vec<Value>,
    added_listeners: Vec<Value>,
    idle_timeout: Value,
    directory: TempDir,
}

impl Proxy {
    fn new(role: Role, app: SocketAddr, service: SocketAddr) -> Self {
        let both = json!({ "use_downstream_protocol_config": { "http_protocol_options": {}, "http2_protocol_options": {} } });
        let mut application = cluster("outbound|8000||shop.shop.svc.cluster.local", app, both);
        if role == Role::Sidecar {
            application["name"] = "inbound|8000||".into();
            application["type"] = "ORIGINAL_DST".into();
            application["lb_policy"] = "CLUSTER_PROVIDED".into();
            application.as_object_mut().unwrap().remove("load_assignment");
        }
        let route = json!({
            "cluster": application["name"],
            "timeout": "0s",
            "retry_policy": { "retry_on": "5xx", "num_retries": 2 },
        });
        let http2 = json!({ "explicit_http_config": { "http2_protocol_options": {} } });
        let router = typed("filters.http.router.v3.Router", json!({}));
        let router = json!({ "name": "envoy.filters.http.router", "typed_config": router });
        Self {
            role,
            filters: vec![jwt::filter(), rbac(), router],
            routes: vec![json!({ "name": "default", "match": { "prefix": "/" }, "route": route })],
            clusters: vec![application, cluster(SERVICE, service, http2)],
            added_listeners: Vec::new(),
            idle_timeout: "0s".into(),
            directory: TempDir::new().unwrap(),
        }
    }

    fn source(&self, name: &Value) -> Value {
        let path = self.directory.path().join(format!("{}.json", name.as_str().unwrap()));
        json!({ "path_config_source": { "path": path } })
    }

    fn publish(&self, kind: &str, mut resource: Value) {
        resource["@type"] = format!("type.googleapis.com/envoy.config.{kind}").into();
        let source = self.source(&resource["name"]);
        let path = source["path_config_source"]["path"].as_str().unwrap();
        fs::write(path, json!({ "resources": [resource] }).to_string()).unwrap();
    }

    fn apply(&mut self, patch: &Value) {
        let context = if self.role == Role::Gateway { "GATEWAY" } else { "SIDECAR_INBOUND" };
        assert!([context, "ANY"].contains(&patch["match"]["context"].as_str().unwrap()));
        let mut value = patch["patch"]["value"].clone();
        let action =
            [&patch["applyTo"], &patch["patch"]["operation"]].map(|it| it.as_str().unwrap());
        match action {
            ["EXTENSION_CONFIG", "ADD"] => {
                let plugin = &mut value["typed_config"]["config"];
                plugin["vm_config"]["code"] = json!({ "local": { "filename": tools::module() } });
                let text = &mut plugin["configuration"]["value"];
                let mut filter: Value = serde_json::from_str(text.as_str().unwrap()).unwrap();
                filter["service"]["timeout"] = "10s".into();
                *text = filter.to_string().into();
                self.publish("core.v3.TypedExtensionConfig", value);
            }
            ["HTTP_FILTER", operation] => {
                value["config_discovery"]["config_source"] = self.source(&value["name"]);
                let next =
                    &patch["match"]["listener"]["filterChain"]["filter"]["subFilter"]["name"];
                let place = match operation {
                    "INSERT_FIRST" => Some(0),
                    "INSERT_BEFORE" => self.filters.iter().position(|it| it["name"] == *next),
                    _ => None,
                };
                self.filters.insert(place.unwrap(), value);
            }
            ["LISTENER", "ADD"] => {
                let rds = &mut value["filter_chains"][0]["filters"][0]["typed_config"]["rds"];
                rds["config_source"] = self.source(&rds["route_config_name"]);
                self.added_listeners.push(value);
            }
            ["NETWORK_FILTER", "MERGE"] => {
                self.idle_timeout = value["typed_config"]["stream_idle_timeout"].clone();
            }
            ["CLUSTER", "ADD"] => self.clusters.push(value),
            ["CLUSTER", "MERGE"] => {
                let name = &patch["match"]["cluster"]["name"];
                let cluster = self.clusters.iter_mut().find(|it| it["name"] == *name).unwrap();
                for (field, value) in value.as_object().unwrap() {
                    assert_eq!(cluster.get(field), None, "Istio would merge the two");
                    cluster[field] = value.clone();
                }
            }
            ["HTTP_ROUTE", "INSERT_FIRST"] => self.routes.insert(0, value),
            other => panic!("unexpected patch {other:?}"),
        }
    }

    fn bootstrap(&self) -> Bootstrap {
        let (listen, admin) = (free_address(), free_address());
        let host = json!({ "name": "all", "domains": ["*"], "routes": self.routes });
        let mut routes = json!({ "validate_clusters": false, "virtual_hosts": [host] });
        let mut manager = json!({
            "stat_prefix": "mesh",
            "use_remote_address": self.role == Role::Gateway,
            "normalize_path": true,
            "stream_idle_timeout": self.idle_timeout,
            // In place of the header that mTLS would add.
            "forward_client_cert_details": "ALWAYS_FORWARD_ONLY",
            "http_filters": self.filters,
        });
        let mut listener = json!({ "name": "mesh", "address": socket(listen) });
        if self.role == Role::Sidecar {
            manager["route_config"] = routes;
            listener["traffic_direction"] = "INBOUND".into();
            let restore = typed("filters.listener.proxy_protocol.v3.ProxyProtocol", json!({}));
            listener["listener_filters"] = json!([{ "name": "restore", "typed_config": restore }]);
        } else {
            routes["name"] = GATEWAY_ROUTES.into();
            let source = self.source(&routes["name"]);
            manager["rds"] =
                json!({ "route_config_name": GATEWAY_ROUTES, "config_source": source });
            self.publish("route.v3.RouteConfiguration", routes);
        }
        let manager =
            typed("filters.network.http_connection_manager.v3.HttpConnectionManager", manager);
        listener["filter_chains"] =
            json!([{ "filters": [{ "name": "http", "typed_config": manager }] }]);

        let internal = typed(
            "bootstrap.internal_listener.v3.InternalListener",
            json!({ "buffer_size_kb": 64 }),
        );
        let listeners = [vec![listener], self.added_listeners.clone()].concat();
        let json = json!({
            "admin": { "address": socket(admin) },
            "bootstrap_extensions": [{ "name": "envoy.bootstrap.internal_listener", "typed_config": internal }],
            "static_resources": { "listeners": listeners, "clusters": self.clusters },
        });
        let environment = vec![("WEIR_TOKEN".to_owned(), TOKEN.to_owned())];
        Bootstrap { json, listen, admin, workers: 1, environment, with_drain: false }
    }
}

/// In place of iptables: takes each connection to Envoy, and tells it the original destination.
async fn intercept(envoy: SocketAddr, app: SocketAddr) -> SocketAddr {
    let address = free_address();
    let listener = TcpListener::bind(address).await.unwrap();
    tokio::spawn(async move {
        while let Ok((mut client, peer)) = listener.accept().await {
            tokio::spawn(async move {
                let mut proxy = TcpStream::connect(envoy).await?;
                let line = format!(
                    "PROXY TCP4 {} {} {} {}\r\n",
                    peer.ip(),
                    app.ip(),
                    peer.port(),
                    app.port()
                );
                proxy.write_all(line.as_bytes()).await?;
                copy_bidirectional(&mut client, &mut proxy).await
            });
        }
    });
    address
}

impl Mesh {
    pub async fn start(role: Role) -> Self {
        let app = App::start().await;
        Self::start_for(role, app.address, app).await
    }

    /// The proxy takes the application to be at `destination`.
    pub async fn start_for(role: Role, destination: SocketAddr, app: App) -> Self {
        let (namespace, bases) = match role {
            Role::Sidecar => ("shop", &["sidecar"][..]),
            Role::Gateway => ("edge", &["gateway", "gateway-addresses"][..]),
        };
        let (redis, postgres) = (Redis::start().await, Postgres::start().await);
        let service = Service::start(&[
            format!("--redis={}", redis.url()),
            format!("--postgres={}", postgres.url()),
            format!("--token={namespace}={TOKEN}"),
        ])
        .await;

        let mut proxy = Proxy::new(role, destination, service.address);
        let filters = bases.iter().map(|base| format!("istio/{base}/envoyfilter.yaml"));
        for path in filters.chain([format!("istio/{}/health-check.yaml", bases[0])]) {
            let resource = read_yaml(&path);
            items(&resource["spec"]["configPatches"]).for_each(|patch| proxy.apply(patch));
        }
        let envoy = Envoy::start(proxy.bootstrap()).await;
        let client = match role {
            Role::Sidecar => Client::new(intercept(envoy.client.address, destination).await),
            Role::Gateway => envoy.client.clone(),
        };
        Self { client, envoy, app, service, _rest: (redis, postgres, proxy.directory) }
    }
}
