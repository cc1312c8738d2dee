//! Real Envoy in the shape that istiod gives a sidecar, a gateway or a waypoint, with EnvoyFilters
//! applied to it by istiod's rules for matching.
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
use crate::limits::with;

const TOKEN: &str = "a-token-that-only-these-tests-use";
const SERVICE: &str = "outbound|7070||weir.weir-system.svc.cluster.local";
const GATEWAY_ROUTES: &str = "http.8080";

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Sidecar,
    /// A sidecar's listener for callers that arrive over HBONE.
    Tunnelled,
    Gateway,
    Waypoint,
}

/// Whom the tunnel's certificate would name.
pub const TUNNEL_PEER: &str = "spiffe://cluster.local/ns/shop/sa/cart";
const POD_PORT: u16 = 8000;
const GATEWAY_PORT: u16 = 8080;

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
    merged_into_manager: Value,
    merged_into_listener: Value,
    directory: TempDir,
}

impl Proxy {
    fn new(role: Role, app: SocketAddr, service: SocketAddr) -> Self {
        let both = json!({ "use_downstream_protocol_config": { "http_protocol_options": {}, "http2_protocol_options": {} } });
        let mut application = cluster("outbound|8000||shop.shop.svc.cluster.local", app, both);
        if matches!(role, Role::Sidecar | Role::Tunnelled) {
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
            merged_into_manager: json!({}),
            merged_into_listener: json!({}),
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

    fn listener_name(&self) -> &'static str {
        match self.role {
            Role::Sidecar => "virtualInbound",
            Role::Gateway => "0.0.0.0_8080",
            Role::Tunnelled | Role::Waypoint => "main_internal",
        }
    }

    /// As `listenerMatch` and `filterChainMatch` in istiod.
    fn is_matched(&self, wanted: &Value) -> bool {
        let (port_number, destination_port, chain_name) = match self.role {
            Role::Sidecar => (json!(POD_PORT), json!(POD_PORT), json!("0.0.0.0_8000")),
            Role::Tunnelled => (Value::Null, json!(POD_PORT), json!("0.0.0.0_8000")),
            Role::Gateway => (json!(GATEWAY_PORT), Value::Null, Value::Null),
            Role::Waypoint => (
                Value::Null,
                Value::Null,
                json!("inbound-vip|8000|http|shop.shop.svc.cluster.local"),
            ),
        };
        let own = [
            ("/name", json!(self.listener_name())),
            ("/portNumber", port_number),
            ("/filterChain/destinationPort", destination_port),
            ("/filterChain/name", chain_name),
            ("/filterChain/sni", Value::Null),
        ];
        own.iter().all(|(field, own)| wanted.pointer(field).is_none_or(|wanted| wanted == own))
    }

    fn apply(&mut self, patch: &Value) {
        if !self.is_matched(&patch["match"]["listener"]) {
            return;
        }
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
                self.merged_into_manager =
                    with(self.merged_into_manager.take(), value["typed_config"].take());
            }
            ["LISTENER", "MERGE"] => self.merged_into_listener = value,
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
            "stream_idle_timeout": "0s",
            // In place of the header that mTLS would add.
            "forward_client_cert_details": "ALWAYS_FORWARD_ONLY",
            "http_filters": self.filters,
        });
        let mut listener = json!({ "name": self.listener_name(), "address": socket(listen) });
        let (mut listeners, mut clusters) = (self.added_listeners.clone(), self.clusters.clone());
        if self.role != Role::Gateway {
            manager["route_config"] = routes;
            listener["traffic_direction"] = "INBOUND".into();
            let restore = typed("filters.listener.proxy_protocol.v3.ProxyProtocol", json!({}));
            listener["listener_filters"] = json!([{ "name": "restore", "typed_config": restore }]);
            if self.role != Role::Sidecar {
                let (outer, inner, between) = through_tunnel(listener);
                listener = inner;
                listeners.push(outer);
                clusters.push(between);
            }
        } else {
            // As under the EDGE connection profile.
            listener["per_connection_buffer_limit_bytes"] = 32768.into();
            routes["name"] = GATEWAY_ROUTES.into();
            let source = self.source(&routes["name"]);
            manager["rds"] =
                json!({ "route_config_name": GATEWAY_ROUTES, "config_source": source });
            self.publish("route.v3.RouteConfiguration", routes);
        }
        let manager = typed(
            "filters.network.http_connection_manager.v3.HttpConnectionManager",
            with(manager, self.merged_into_manager.clone()),
        );
        listener["filter_chains"] =
            json!([{ "filters": [{ "name": "http", "typed_config": manager }] }]);

        let internal = typed(
            "bootstrap.internal_listener.v3.InternalListener",
            json!({ "buffer_size_kb": 64 }),
        );
        listeners.insert(0, with(listener, self.merged_into_listener.clone()));
        // Envoy 1.40 turns an internal listener's close into a reset, which loses the last response.
        let fix =
            json!({ "envoy.reloadable_features.enable_send_rst_on_user_space_socket": false });
        let json = json!({
            "admin": { "address": socket(admin) },
            "layered_runtime": { "layers": [{ "name": "fixes", "static_layer": fix }] },
            "bootstrap_extensions": [{ "name": "envoy.bootstrap.internal_listener", "typed_config": internal }],
            "static_resources": { "listeners": listeners, "clusters": clusters },
        });
        let environment = vec![("WEIR_TOKEN".to_owned(), TOKEN.to_owned())];
        Bootstrap { json, listen, admin, workers: 1, environment, with_drain: false }
    }
}

/// As `connect_terminate` does, but for HTTP/2 CONNECT and mTLS: an outer listener leaves the peer and
/// the destination in filter state, and passes the connection to an internal one. Gives the two, and
/// the cluster between them.
fn through_tunnel(listener: Value) -> (Value, Value, Value) {
    let shared = |key: &str, factory: &str, text: &str| {
        let format = json!({ "text_format_source": { "inline_string": text } });
        json!({ "object_key": key, "factory_key": factory, "format_string": format, "shared_with_upstream": "ONCE" })
    };
    let destination = "envoy.filters.listener.original_dst.local_ip";
    let state = [
        shared("io.istio.peer_principal", "envoy.string", TUNNEL_PEER),
        shared(destination, destination, "%DOWNSTREAM_LOCAL_ADDRESS%"),
    ];
    let filters = json!([
        { "name": "state", "typed_config": typed("filters.network.set_filter_state.v3.Config", json!({ "on_new_connection": state })) },
        { "name": "tcp", "typed_config": typed("filters.network.tcp_proxy.v3.TcpProxy", json!({ "stat_prefix": "tunnel", "cluster": "main_internal" })) },
    ]);
    let outer = with(
        listener,
        json!({ "name": "connect_terminate", "filter_chains": [{ "filters": filters }] }),
    );
    let restore = json!({ "name": "restore", "typed_config": typed("filters.listener.original_dst.v3.OriginalDst", json!({})) });
    let inner = json!({ "name": "main_internal", "internal_listener": {}, "traffic_direction": "INBOUND", "listener_filters": [restore] });

    let raw = json!({ "name": "raw", "typed_config": typed("transport_sockets.raw_buffer.v3.RawBuffer", json!({})) });
    let transport = typed(
        "transport_sockets.internal_upstream.v3.InternalUpstreamTransport",
        json!({ "transport_socket": raw }),
    );
    let endpoint = json!({ "endpoint": { "address": { "envoy_internal_address": { "server_listener_name": "main_internal" } } } });
    let between = json!({
        "name": "main_internal",
        "load_assignment": { "cluster_name": "main_internal", "endpoints": [{ "lb_endpoints": [endpoint] }] },
        "transport_socket": { "name": "internal", "typed_config": transport },
    });
    (outer, inner, between)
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

    /// With the checked-in EnvoyFilters. The proxy takes the application to be at `destination`.
    pub async fn start_for(role: Role, destination: SocketAddr, app: App) -> Self {
        let (namespace, bases) = match role {
            Role::Gateway => ("edge", &["gateway", "gateway-addresses"][..]),
            _ => ("shop", &["sidecar"][..]),
        };
        let filters = bases.iter().map(|base| format!("istio/{base}/envoyfilter.yaml"));
        let paths = filters.chain([format!("istio/{}/health-check.yaml", bases[0])]);
        Self::start_with(
            role,
            namespace,
            &Vec::from_iter(paths.map(|path| read_yaml(&path))),
            destination,
            app,
        )
        .await
    }

    pub async fn start_with(
        role: Role,
        namespace: &str,
        envoy_filters: &[Value],
        destination: SocketAddr,
        app: App,
    ) -> Self {
        let (redis, postgres) = (Redis::start().await, Postgres::start().await);
        let service = Service::start(&[
            format!("--redis={}", redis.url()),
            format!("--postgres={}", postgres.url()),
            format!("--token={namespace}={TOKEN}"),
        ])
        .await;

        let mut proxy = Proxy::new(role, destination, service.address);
        for resource in envoy_filters {
            items(&resource["spec"]["configPatches"]).for_each(|patch| proxy.apply(patch));
        }
        let envoy = Envoy::start(proxy.bootstrap()).await;
        let client = match role {
            Role::Gateway => envoy.client.clone(),
            _ => Client::new(intercept(envoy.client.address, destination).await),
        };
        Self { client, envoy, app, service, _rest: (redis, postgres, proxy.directory) }
    }
}
