//! The pieces of Envoy configuration that Weir needs, on a plain Envoy and in Istio alike.

use serde_json::{Value, json};
use weir_core::{config::Config, http::grpc::MIRROR_PATH, idempotency::OUTCOME_HEADER};

pub const CONNECTION_MANAGER: &str = "envoy.filters.network.http_connection_manager";
pub const ROUTER: &str = "envoy.filters.http.router";

/// For an Envoy extension, such as `filters.http.router.v3.Router`.
pub fn type_url(name: &str) -> String {
    format!("type.googleapis.com/envoy.extensions.{name}")
}

/// An object with the `@type` of an Envoy extension.
pub fn typed(name: &str, fields: Value) -> Value {
    let mut all = json!({ "@type": type_url(name) });
    for (name, value) in fields.as_object().into_iter().flatten() {
        all[name] = value.clone();
    }
    all
}

/// The Wasm filter's `typed_config`. `code` is an `AsyncDataSource`.
pub fn wasm(name: &str, config: &Config, json: &str, code: Value) -> Value {
    let mut vm = json!({ "vm_id": name, "runtime": "envoy.wasm.runtime.v8", "code": code });
    if let Some(service) = &config.service {
        vm["environment_variables"] = json!({ "host_env_keys": [service.token_env] });
    }
    let plugin = json!({
        "name": name,
        "allow_on_headers_stop_iteration": true,
        // The default would answer 503 for ever after one trap.
        "failure_policy": "FAIL_RELOAD",
        "vm_config": vm,
        "configuration": {
            "@type": "type.googleapis.com/google.protobuf.StringValue",
            "value": json.replace("\r\n", "\n"),
        },
    });
    typed("filters.http.wasm.v3.Wasm", json!({ "config": plugin }))
}

pub fn router() -> Value {
    json!({ "name": ROUTER, "typed_config": typed("filters.http.router.v3.Router", json!({})) })
}

/// The route that replays gRPC answers through the service.
pub fn mirror_route(service_cluster: &str) -> Value {
    json!({ "name": "weir-grpc-replay", "match": { "path": MIRROR_PATH }, "route": { "cluster": service_cluster } })
}

/// Each `detach.cluster`, once.
pub fn detach_clusters(config: &Config) -> std::collections::BTreeSet<&str> {
    config
        .idempotency
        .iter()
        .filter_map(|rule| Some(rule.detach.as_ref()?.cluster.as_str()))
        .collect()
}

/// Makes a detached request look like any other, and tells the filter who answered it: `outcome`
/// is Envoy's attempt count and response code details.
pub fn detach_mutation(also_to_requests: &[Value], outcome: &str) -> Value {
    let removed =
        ["x-envoy-internal", "x-envoy-original-dst-host", "x-envoy-expected-rq-timeout-ms"];
    let requests = removed
        .iter()
        .map(|name| json!({ "remove": name }))
        .chain(also_to_requests.iter().cloned());
    let mutations = json!({
        "request_mutations": requests.collect::<Vec<_>>(),
        "response_mutations": [set_header(OUTCOME_HEADER, outcome)],
    });
    json!({
        "name": "envoy.filters.http.header_mutation",
        "typed_config": typed("filters.http.header_mutation.v3.HeaderMutation", json!({ "mutations": mutations })),
    })
}

/// The listener that takes detached requests through the same routes as all others. `routes` is
/// the connection manager's `route_config` or `rds` field.
pub fn detach_listener(name: &str, (routes_field, routes): (&str, Value)) -> Value {
    // The callout's own router has used up the filter's copy of this header.
    let no_retries = set_header("x-envoy-max-retries", "0");
    let outcome = "%UPSTREAM_REQUEST_ATTEMPT_COUNT% %RESPONSE_CODE_DETAILS%";
    let manager = json!({
        "stat_prefix": "weir_detached",
        // The request has been through a connection manager already, and is to stay as that left it.
        "generate_request_id": false,
        "forward_client_cert_details": "ALWAYS_FORWARD_ONLY",
        "server_header_transformation": "PASS_THROUGH",
        "common_http_protocol_options": { "max_headers_count": 1000 },
        "max_request_headers_kb": 96,
        // `detach.timeout` ends the wait.
        "stream_idle_timeout": "0s",
        routes_field: routes,
        "http_filters": [detach_mutation(&[no_retries], outcome), router()],
    });
    json!({ "name": name, "internal_listener": {}, "filter_chains": filter_chains(manager) })
}

/// The cluster that leads to [`detach_listener`]. It speaks HTTP/1.1, which every application does.
pub fn detach_cluster(name: &str) -> Value {
    cluster(name, json!({ "envoy_internal_address": { "server_listener_name": name } }))
}

pub fn cluster(name: &str, address: Value) -> Value {
    let endpoints = json!([{ "lb_endpoints": [{ "endpoint": { "address": address } }] }]);
    json!({
        "name": name,
        "connect_timeout": "1s",
        "circuit_breakers": no_circuit_breaker(),
        "load_assignment": { "cluster_name": name, "endpoints": endpoints },
    })
}

/// Envoy's default of 1,024 would shed requests that Weir has admitted.
pub fn no_circuit_breaker() -> Value {
    json!({ "thresholds": [{ "max_connections": 65_536, "max_pending_requests": 65_536, "max_requests": 65_536 }] })
}

/// A cluster's `typed_extension_protocol_options`.
pub fn http_options(options: Value) -> Value {
    let name = "upstreams.http.v3.HttpProtocolOptions";
    json!({ format!("envoy.extensions.{name}"): typed(name, options) })
}

pub fn filter_chains(manager: Value) -> Value {
    let manager =
        typed("filters.network.http_connection_manager.v3.HttpConnectionManager", manager);
    json!([{ "filters": [{ "name": CONNECTION_MANAGER, "typed_config": manager }] }])
}

fn set_header(name: &str, value: &str) -> Value {
    json!({ "append": { "header": { "key": name, "value": value }, "append_action": "OVERWRITE_IF_EXISTS_OR_ADD" } })
}
