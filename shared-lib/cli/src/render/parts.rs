//! The pieces of Envoy configuration that Weir needs, on a plain Envoy and in Istio alike.

use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use weir_core::{
    config::{Policy, Protocol, Span},
    http::grpc::MIRROR_PATH,
    idempotency::carried,
};

use crate::checks::search::items_mut;
use crate::envoy::{
    address::Address,
    any::{Any, Extension, StringValue},
    cluster::{
        CircuitBreakers, Cluster, HttpProtocolOptions, HttpVersions, LoadAssignment, Thresholds,
    },
    connection_manager::CommonHttpOptions,
    duration::Seconds,
    http_filters::{HeaderMutation, Mutation, Mutations},
    route::{Route, RouteAction, RouteMatch},
    wasm::{
        AsyncDataSource, EnvironmentVariables, FailurePolicy, NetworkWasm, PluginConfig, VmConfig,
        Wasm,
    },
};

/// Envoy's default of 1,024 would shed requests that Weir has admitted.
const CIRCUIT_BREAKER_MAX: u32 = 65_536;

pub const MIRROR_ROUTE: &str = "weir-grpc-replay";
/// As long as Envoy keeps an idle TCP connection, and Istio any.
pub const LONG_IDLE_TIMEOUT: Duration = Duration::from_secs(3600);

/// Where `istio/service` puts `weir serve`.
pub const ISTIO_SERVICE: &str = "weir.weir-system.svc.cluster.local:7070";

/// A keyed request that meets the close of an idle connection has an unknown outcome, so Envoy
/// must close first. gunicorn closes after 2 s, and uvicorn and Node.js after 5 s.
pub const APPLICATION_IDLE_TIMEOUT: Seconds = Seconds(1.0);

/// The Weir filter. `detach_target` says what the detach cluster leads to. Filters with one `vm_id`
/// share their counts when there is no service, and must have the same `detach_target`.
pub fn weir_filter(
    name: &str,
    vm_id: &str,
    config: &Policy,
    json: &str,
    code: AsyncDataSource,
    detach_target: &str,
) -> Extension {
    let environment_variables = EnvironmentVariables {
        host_env_keys: config.service.iter().map(|service| service.token_env.clone()).collect(),
        key_values: [(carried::TARGET_VARIABLE.into(), detach_target.into())].into(),
    };
    let plugin = PluginConfig {
        name: name.into(),
        allow_on_headers_stop_iteration: true,
        // The default would answer 503 for ever after one trap.
        failure_policy: Some(FailurePolicy::FailReload),
        vm_config: VmConfig {
            vm_id: vm_id.into(),
            runtime: "envoy.wasm.runtime.v8".into(),
            code: Some(code),
            environment_variables,
        },
        configuration: Any::pack(StringValue { value: json.replace("\r\n", "\n") }),
    };
    match config.protocol {
        Protocol::Http => Extension::new(name, Wasm { config: plugin }),
        Protocol::Mqtt => Extension::new(name, NetworkWasm { config: plugin }),
    }
}

/// The filter JSON with other names for its clusters. If none changes, it stays as it was written.
pub fn with_clusters(
    text: &str,
    service: Option<&str>,
    detached: impl Fn(&str) -> String,
) -> Result<String> {
    let written: Value = serde_json::from_str(text)?;
    let mut json = written.clone();
    if let Some((cluster, name)) = json.pointer_mut("/service/cluster").zip(service) {
        *cluster = name.into();
    }
    for cluster in
        items_mut(&mut json, "idempotency").filter_map(|rule| rule.pointer_mut("/detach/cluster"))
    {
        *cluster = detached(cluster.as_str().unwrap_or_default()).into();
    }
    Ok(if json == written { text.to_owned() } else { format!("{json:#}\n") })
}

/// The route that replays gRPC answers through the service.
pub fn mirror_route(service_cluster: &str) -> Route {
    Route {
        name: Some(MIRROR_ROUTE.into()),
        r#match: RouteMatch { path: Some(MIRROR_PATH.into()), ..Default::default() },
        route: Some(RouteAction { cluster: service_cluster.into(), timeout: None }),
    }
}

pub fn max_detach_timeout(config: &Policy) -> Option<Duration> {
    config
        .idempotency
        .iter()
        .filter_map(|rule| Some(rule.detach.as_ref()?.timeout.duration()))
        .max()
}

/// The `stream_idle_timeout`. Nothing else ends a request that was paused in a VM that has trapped.
/// Unless it is given, it is `default`, raised if need be to outlast any detached request.
pub fn idle_timeout(config: &Policy, given: Option<Span>, default: Duration) -> Seconds {
    let detached = max_detach_timeout(config).map(|timeout| timeout + Duration::from_secs(10));
    given.map_or(default.max(detached.unwrap_or_default()), Span::duration).into()
}

pub fn header_mutation(request_mutations: Vec<Mutation>, response: Mutation) -> Extension {
    let mutations = Mutations { request_mutations, response_mutations: vec![response] };
    // Under the extension's own name, a route's settings for the user's filter would apply here too.
    Extension::new("weir-headers", HeaderMutation { mutations: Some(mutations) })
}

pub fn tcp_cluster(name: &str, hosts: Vec<Address>, max_connections: u32) -> Cluster {
    let thresholds = vec![Thresholds {
        max_connections,
        max_pending_requests: CIRCUIT_BREAKER_MAX,
        max_requests: CIRCUIT_BREAKER_MAX,
    }];
    Cluster {
        name: name.into(),
        connect_timeout: Some(Seconds(1.0)),
        circuit_breakers: Some(CircuitBreakers { thresholds }),
        load_assignment: (!hosts.is_empty()).then(|| LoadAssignment::new(name, hosts)),
        ..Default::default()
    }
}

/// A cluster that closes a connection after `idle_timeout` with no request.
pub fn cluster(
    name: &str,
    hosts: Vec<Address>,
    idle_timeout: Seconds,
    options: HttpProtocolOptions,
) -> Cluster {
    let common = CommonHttpOptions { idle_timeout: Some(idle_timeout), ..Default::default() };
    tcp_cluster(name, hosts, CIRCUIT_BREAKER_MAX).with_http_options(HttpProtocolOptions {
        common_http_protocol_options: Some(common),
        ..options
    })
}

/// How a routed request ended, in the form that the filter reads. `redirected` is a format that is
/// empty unless Envoy has followed an internal redirect.
pub fn outcome_format(redirected: &str) -> String {
    format!("%UPSTREAM_REQUEST_ATTEMPT_COUNT% %RESPONSE_CODE_DETAILS% {redirected}")
}

/// It uses the client's HTTP version, so gRPC gets HTTP/2, and callouts get the cheaper HTTP/1.1.
pub fn as_downstream() -> HttpProtocolOptions {
    HttpProtocolOptions {
        use_downstream_protocol_config: Some(HttpVersions::BOTH),
        ..Default::default()
    }
}

pub fn http1() -> HttpProtocolOptions {
    HttpProtocolOptions { explicit_http_config: Some(HttpVersions::HTTP1), ..Default::default() }
}
