//! An Envoy configuration with no Weir yet, for a user who has none: one application, one broker.

use std::{slice, time::Duration};

use serde_json::json;
use weir_core::{
    config::{Limit, Policy, Span},
    limits::Algorithm,
};

use super::{
    host_port::{HostPort, cluster_of},
    parts,
};
use crate::envoy::{
    bootstrap::{Admin, Bootstrap, InternalListener, StaticResources},
    cluster::{HttpProtocolOptions, HttpVersions},
    connection_manager::{ConnectionManager, UpgradeConfig},
    http_filters::HttpFilter,
    listener::{Listener, NetworkFilter, TrafficDirection},
    network_filters::{TCP_PROXY, TcpProxy},
    route::{Route, RouteAction, RouteConfiguration, RouteMatch, VirtualHost},
};

const APPLICATION: &str = "application";
const GRPC: &str = "application-grpc";
const BROKER: &str = "broker";
/// Each device has a connection of its own to the broker.
const MAX_DEVICES: u32 = 1 << 24;
/// Envoy's own default.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Base {
    pub bootstrap: Bootstrap,
    idle_timeout: Option<Span>,
}

impl Base {
    pub fn new(admin: &HostPort, idle_timeout: Option<Span>) -> Self {
        let bootstrap = Bootstrap {
            admin: Admin { address: admin.address() },
            bootstrap_extensions: vec![InternalListener::extension()],
            static_resources: StaticResources { listeners: Vec::new(), clusters: Vec::new() },
        };
        Self { bootstrap, idle_timeout }
    }

    pub fn add_http(&mut self, config: &Policy, listen: &HostPort, application: &HostPort) {
        let usual = if config.reads_mqtt() { parts::LONG_IDLE_TIMEOUT } else { IDLE_TIMEOUT };
        let manager = ConnectionManager {
            stat_prefix: Some("ingress".into()),
            // Otherwise Envoy takes the client's address from a header that the client wrote.
            use_remote_address: Some(true),
            stream_idle_timeout: Some(parts::idle_timeout(config, self.idle_timeout, usual)),
            upgrade_configs: Some(vec![UpgradeConfig {
                upgrade_type: "websocket".into(),
                ..Default::default()
            }]),
            route_config: Some(routes(config).into()),
            http_filters: vec![HttpFilter::router()],
            ..Default::default()
        };
        self.add_listener(listen, Listener::http("ingress", manager));
        let http1 = HttpProtocolOptions {
            explicit_http_config: Some(HttpVersions::HTTP1_WITH_TRAILERS),
            ..Default::default()
        };
        for (name, versions) in [(APPLICATION, http1), (GRPC, parts::as_downstream())] {
            let make =
                |hosts| parts::cluster(name, hosts, parts::APPLICATION_IDLE_TIMEOUT, versions);
            self.bootstrap
                .static_resources
                .clusters
                .push(cluster_of(slice::from_ref(application), make));
        }
    }

    pub fn add_mqtt(&mut self, config: &Policy, listen: &HostPort, broker: &HostPort) {
        let idle_timeout = parts::idle_timeout(config, self.idle_timeout, parts::LONG_IDLE_TIMEOUT);
        let proxy = HttpFilter::new(
            TCP_PROXY,
            TcpProxy { stat_prefix: "mqtt", cluster: BROKER, idle_timeout },
        );
        self.add_listener(listen, Listener::new("mqtt", vec![NetworkFilter(proxy)]));
        let make = |hosts| parts::tcp_cluster(BROKER, hosts, MAX_DEVICES);
        self.bootstrap.static_resources.clusters.push(cluster_of(slice::from_ref(broker), make));
    }

    fn add_listener(&mut self, listen: &HostPort, listener: Listener) {
        let (address, traffic_direction) =
            (Some(listen.address()), Some(TrafficDirection::Inbound));
        self.bootstrap.static_resources.listeners.push(Listener {
            address,
            traffic_direction,
            ..listener
        });
    }
}

/// gRPC needs HTTP/2. All else goes over HTTP/1.1, which every application speaks, whatever its client does.
fn routes(config: &Policy) -> RouteConfiguration {
    let is_slots = |limit: &Limit| limit.quota.algorithm() == Algorithm::Concurrent;
    let has_streams = config.limits.iter().any(|limit| limit.settle.is_some() || is_slots(limit));
    // A route's default of 15 s would cut a stream or a detached request short.
    let timeout =
        has_streams.then_some(Duration::ZERO).or(parts::max_detach_timeout(config)).map(Into::into);
    let route = |name: &str, headers| Route {
        name: Some(name.into()),
        r#match: RouteMatch { prefix: Some("/".into()), path: None, headers },
        route: Some(RouteAction { cluster: name.into(), timeout }),
    };
    let is_not_grpc = json!([{
        "name": "content-type", "string_match": { "prefix": "application/grpc" },
        "invert_match": true, "treat_missing_header_as_empty": true,
    }]);
    let routes = vec![route(APPLICATION, Some(is_not_grpc)), route(GRPC, None)];
    RouteConfiguration {
        name: None,
        virtual_hosts: vec![VirtualHost { name: "all".into(), domains: vec!["*".into()], routes }],
    }
}
