//! `weir render envoy`.

use std::{collections::BTreeSet, path::PathBuf, slice, time::Duration};

use anyhow::{Result, ensure};
use weir_core::{
    config::{Limit, Policy, Protocol, Span},
    idempotency::carried,
    limits::Algorithm,
};

use super::{
    detach::{self, Routes},
    health_check,
    host_port::HostPort,
    parts,
};
use crate::{
    envoy::{
        any::Extension,
        bootstrap::{Admin, Bootstrap, InternalListener, StaticResources},
        cluster::{Cluster, Discovery, DnsLookupFamily, HttpProtocolOptions, HttpVersions},
        connection_manager::{ConnectionManager, UpgradeConfig},
        duration::Seconds,
        health_check::Codec,
        http_filters::{DataSource, HeaderMutation, HttpFilter},
        listener::{Listener, NetworkFilter, TrafficDirection},
        network_filters::{TCP_PROXY, TcpProxy},
        route::{Route, RouteAction, RouteConfiguration, RouteMatch, VirtualHost},
        wasm::AsyncDataSource,
    },
    files::read_config,
};

const APPLICATION: &str = "application";
const BROKER: &str = "broker";
/// Each device has a connection of its own to the broker.
const MAX_DEVICES: u32 = 1 << 24;
/// While a packet waits for its verdict, Envoy holds what follows it, and resets a WebSocket past this.
const WEBSOCKET_BUFFER_BYTES: usize = 32 << 20;
/// `tcp_proxy`'s own default.
const MQTT_IDLE_TIMEOUT: Duration = Duration::from_secs(3600);
const DEFAULT_BUFFER_BYTES: usize = 1 << 20;
const FILTER: &str = "weir";
/// Envoy's own default.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
/// The service closes an idle connection after 120 s.
const SERVICE_IDLE_TIMEOUT: Seconds = Seconds(60.0);

#[derive(clap::Args)]
pub struct Args {
    /// The filter JSON.
    file: PathBuf,
    /// Where Envoy finds weir.wasm.
    #[arg(long, value_name = "PATH", default_value = "dist/weir.wasm")]
    module: String,
    /// Where Envoy takes requests. Default: 127.0.0.1:8080, or for an MQTT filter --mqtt-listen.
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<HostPort>,
    /// Where Envoy serves its admin endpoint.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:9901")]
    admin: HostPort,
    /// Where the application is. Default: 127.0.0.1:8000, or for an MQTT filter --broker.
    #[arg(long, value_name = "HOST:PORT")]
    application: Option<HostPort>,
    /// A second filter JSON, for MQTT, to run in the same Envoy.
    #[arg(long, value_name = "FILE")]
    mqtt: Option<PathBuf>,
    /// Where Envoy takes MQTT connections.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:1883")]
    mqtt_listen: HostPort,
    /// Where the MQTT broker is.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:1884")]
    broker: HostPort,
    /// Where `weir serve` is. Repeat it for each replica, or give a name that resolves to them all.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7070")]
    service: Vec<HostPort>,
    /// End a stream on which nothing has happened for this long, as one does whose filter has
    /// trapped. Default: 5m, or just over the longest `detach.timeout`; for MQTT, 1h.
    #[arg(long, value_name = "TIME")]
    idle_timeout: Option<Span>,
}

pub fn render(args: &Args) -> Result<Bootstrap> {
    let (config, json) = read_config(&args.file)?;
    let (mut listeners, mut clusters) = (Vec::new(), Vec::new());
    let second = args.mqtt.as_deref().map(read_config).transpose()?;
    let protocols = second.as_ref().map(|(second, _)| [config.protocol, second.protocol]);
    ensure!(
        protocols.is_none_or(|both| both == [Protocol::Http, Protocol::Mqtt]),
        "--mqtt: expected a filter JSON with `\"protocol\": \"mqtt\"`, beside one for HTTP"
    );
    let mqtt = if config.protocol == Protocol::Mqtt {
        let listen = args.listen.as_ref().unwrap_or(&args.mqtt_listen);
        Some((
            mqtt_listener(args, listen, &config, &json),
            args.application.as_ref().unwrap_or(&args.broker),
        ))
    } else {
        listeners.push(ingress(args, &config, &json));
        let application = args.application.clone().unwrap_or(HostPort::loopback(8000));
        clusters.push(cluster(APPLICATION, &[application], parts::APPLICATION_IDLE_TIMEOUT));
        second.as_ref().map(|(config, json)| {
            (mqtt_listener(args, &args.mqtt_listen, config, json), &args.broker)
        })
    };
    let services =
        [&config].into_iter().chain(second.iter().map(|(it, _)| it)).flat_map(|it| &it.service);
    let services = BTreeSet::from_iter(services.map(|service| &service.cluster));
    clusters.extend(services.into_iter().map(|name| service_cluster(name, &args.service)));
    for name in detach::cluster_names(&config) {
        listeners.push(detach::listener(name, Routes::Inline(routes(&config))));
        clusters.push(detach::listener_cluster(name));
    }
    if let Some((listener, broker)) = mqtt {
        listeners.push(listener);
        clusters.push(resolved(
            parts::tcp_cluster(BROKER, vec![broker.address()], MAX_DEVICES),
            slice::from_ref(broker),
        ));
    }
    let internal = Extension::new("envoy.bootstrap.internal_listener", InternalListener {});
    Ok(Bootstrap {
        admin: Admin { address: args.admin.address() },
        bootstrap_extensions: vec![internal],
        static_resources: StaticResources { listeners, clusters },
    })
}

/// Both kinds have one `vm_id`, so that with no service they still share their counts.
fn weir(args: &Args, config: &Policy, json: &str) -> HttpFilter {
    let code = AsyncDataSource::Local(DataSource::Filename(args.module.clone()));
    parts::weir_filter(FILTER, config, json, code, carried::TARGET_LISTENER).into()
}

fn mqtt_listener(args: &Args, listen: &HostPort, config: &Policy, json: &str) -> Listener {
    let idle_timeout = parts::idle_timeout(config, args.idle_timeout, MQTT_IDLE_TIMEOUT);
    let proxy =
        HttpFilter::new(TCP_PROXY, TcpProxy { stat_prefix: "mqtt", cluster: BROKER, idle_timeout });
    Listener {
        address: Some(listen.address()),
        traffic_direction: Some(TrafficDirection::Inbound),
        ..Listener::new("mqtt", [weir(args, config, json), proxy].map(NetworkFilter).into())
    }
}

fn ingress(args: &Args, config: &Policy, json: &str) -> Listener {
    let mut http_filters = vec![weir(args, config, json), HttpFilter::router()];
    if config.goes_by_route() {
        // It changes nothing, but asks for the route. After `jwt_authn` or Lua has cleared the
        // route, Weir would otherwise still be told the old one.
        http_filters.insert(0, HttpFilter::new("weir-route", HeaderMutation::default()));
    }
    let manager = ConnectionManager {
        stat_prefix: Some("ingress".into()),
        // Otherwise Envoy takes the client's address from a header that the client wrote.
        use_remote_address: Some(true),
        stream_idle_timeout: Some(parts::idle_timeout(
            config,
            args.idle_timeout,
            if config.reads_mqtt() { MQTT_IDLE_TIMEOUT } else { IDLE_TIMEOUT },
        )),
        upgrade_configs: Some(vec![UpgradeConfig { upgrade_type: "websocket" }]),
        route_config: Some(routes(config).into()),
        http_filters,
        ..Default::default()
    };
    let max_body = config.idempotency.iter().map(|rule| rule.max_body.0).max();
    Listener {
        address: Some(args.listen.clone().unwrap_or(HostPort::loopback(8080)).address()),
        // So that a drain can close this listener and leave the one for detached requests open.
        traffic_direction: Some(TrafficDirection::Inbound),
        // Envoy itself holds a keyed body while it is claimed, and answers 413 to one over this limit.
        per_connection_buffer_limit_bytes: max_body.filter(|&bytes| bytes > DEFAULT_BUFFER_BYTES),
        ..Listener::http("ingress", manager)
    }
}

fn routes(config: &Policy) -> RouteConfiguration {
    let is_slots = |limit: &Limit| limit.quota.algorithm() == Algorithm::Concurrent;
    let has_streams = config.limits.iter().any(|limit| limit.settle.is_some() || is_slots(limit));
    let mirror_service = config.service.iter().filter(|_| config.grpc_replay);
    let mut routes = Vec::from_iter(mirror_service.map(|it| parts::mirror_route(&it.cluster)));
    routes.push(Route {
        name: Some(APPLICATION.into()),
        r#match: RouteMatch { prefix: Some("/".into()), ..Default::default() },
        route: Some(RouteAction {
            cluster: APPLICATION.into(),
            // A route's default of 15 s would cut a stream or a detached request short.
            timeout: has_streams
                .then_some(Duration::ZERO)
                .or(parts::max_detach_timeout(config))
                .map(Into::into),
        }),
        request_body_buffer_limit: config.reads_mqtt().then_some(WEBSOCKET_BUFFER_BYTES),
    });
    let host = VirtualHost { name: "all".into(), domains: vec!["*".into()], routes };
    RouteConfiguration { name: None, virtual_hosts: vec![host] }
}

fn service_cluster(name: &str, replicas: &[HostPort]) -> Cluster {
    let cluster = cluster(name, replicas, SERVICE_IDLE_TIMEOUT);
    match replicas {
        [only] if !only.is_name() => cluster,
        _ => health_check::add_to(cluster, Codec::Http1),
    }
}

/// It uses the client's HTTP version, so gRPC gets HTTP/2, and callouts get the cheaper HTTP/1.1.
fn cluster(name: &str, hosts: &[HostPort], idle_timeout: Seconds) -> Cluster {
    let options = HttpProtocolOptions {
        use_downstream_protocol_config: Some(HttpVersions::BOTH),
        ..Default::default()
    };
    resolved(
        parts::cluster(name, hosts.iter().map(HostPort::address).collect(), idle_timeout, options),
        hosts,
    )
}

fn resolved(cluster: Cluster, hosts: &[HostPort]) -> Cluster {
    let dns = Discovery::StrictDns { dns_lookup_family: DnsLookupFamily::V4Preferred };
    Cluster { discovery: hosts.iter().any(HostPort::is_name).then_some(dns), ..cluster }
}
