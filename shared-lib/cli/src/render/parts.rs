//! The pieces of Envoy configuration that Weir needs, on a plain Envoy and in Istio alike.

use std::time::Duration;

use serde_json::{Value, json};
use weir_core::{
    config::{Config, Span},
    http::grpc::MIRROR_PATH,
    idempotency::{OUTCOME_HEADER, REPORT_HEADER, REPORT_REQUEST_HEADER, carried},
};

pub const CONNECTION_MANAGER: &str = "envoy.filters.network.http_connection_manager";
pub const ROUTER: &str = "envoy.filters.http.router";
/// How a routed request ended, in the form that the filter reads.
const OUTCOME_FORMAT: &str =
    "%UPSTREAM_REQUEST_ATTEMPT_COUNT% %RESPONSE_CODE_DETAILS% %REQ(x-envoy-original-url):8%";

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

/// The Wasm filter's `typed_config`. `code` is an `AsyncDataSource`, and `detach_target` says what
/// the detach cluster leads to.
pub fn wasm(name: &str, config: &Config, json: &str, code: Value, detach_target: &str) -> Value {
    let mut vm = json!({ "vm_id": name, "runtime": "envoy.wasm.runtime.v8", "code": code });
    if let Some(service) = &config.service {
        vm["environment_variables"] = json!({ "host_env_keys": [service.token_env] });
    }
    vm["environment_variables"]["key_values"] = json!({ carried::TARGET_VARIABLE: detach_target });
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

/// A filter that changes nothing, but asks for the route. After `jwt_authn` or Lua has made Envoy
/// forget the route, Weir would otherwise still be told the old one.
pub fn route_refresher() -> Value {
    let nothing = typed("filters.http.header_mutation.v3.HeaderMutation", json!({}));
    json!({ "name": "weir-route", "typed_config": nothing })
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

/// The longest that a detached request may take.
pub fn longest_detach(config: &Config) -> Option<Duration> {
    config
        .idempotency
        .iter()
        .filter_map(|rule| Some(rule.detach.as_ref()?.timeout.duration()))
        .max()
}

/// A `stream_idle_timeout`, which alone ends a request that was paused in a VM that has trapped.
/// By default it is `usual`, or else just longer than any detached request.
pub fn idle_timeout(config: &Config, given: Option<Span>, usual: Duration) -> String {
    let detached = longest_detach(config).map(|timeout| timeout + Duration::from_secs(10));
    seconds(given.map_or(usual.max(detached.unwrap_or_default()), Span::duration))
}

pub fn seconds(span: Duration) -> String {
    format!("{}s", span.as_secs_f64())
}

fn header_mutation(requests: &[Value], response: &Value) -> Value {
    let mutations = json!({ "request_mutations": requests, "response_mutations": [response] });
    json!({
        // Under the extension's own name, a route's settings for the user's filter would apply here too.
        "name": "weir-headers",
        "typed_config": typed("filters.http.header_mutation.v3.HeaderMutation", json!({ "mutations": mutations })),
    })
}

/// Makes a detached request look like any other, and tells the filter who answered it: `outcome`
/// is Envoy's attempt count and response code details.
pub fn detach_mutation(also_to_requests: &[Value], outcome: &str) -> Value {
    let removed =
        ["x-envoy-internal", "x-envoy-original-dst-host", "x-envoy-expected-rq-timeout-ms"];
    let requests = [&removed.map(remove_header), also_to_requests].concat();
    header_mutation(&requests, &set_header(OUTCOME_HEADER, outcome))
}

/// The filter with which a backend's sidecar tells Weir how a keyed request ended. It turns that
/// sidecar's retries off for the request too, and leaves all other requests alone.
pub fn reporter() -> Value {
    let requests = [set_header("x-envoy-max-retries", "0"), remove_header(REPORT_REQUEST_HEADER)];
    let header = json!({
        "@type": "type.googleapis.com/envoy.type.matcher.v3.HttpRequestHeaderMatchInput",
        "header_name": REPORT_REQUEST_HEADER,
    });
    let is_wanted = json!({
        "single_predicate": {
            "input": { "name": "header", "typed_config": header },
            "value_match": { "exact": "true" },
        },
    });
    let skip = typed("filters.common.matcher.action.v3.SkipFilter", json!({}));
    let unless_wanted = json!({
        "predicate": { "not_matcher": is_wanted },
        "on_match": { "action": { "name": "skip", "typed_config": skip } },
    });
    let wrapped = json!({
        "extension_config": header_mutation(&requests, &set_header(REPORT_HEADER, OUTCOME_FORMAT)),
        "xds_matcher": { "matcher_list": { "matchers": [unless_wanted] } },
    });
    json!({ "name": "weir-reporter", "typed_config": typed("common.matching.v3.ExtensionWithMatcher", wrapped) })
}

/// The listener that takes detached requests through the same routes as all others. `routes` is
/// the connection manager's `route_config` or `rds` field.
pub fn detach_listener(name: &str, (routes_field, routes): (&str, Value)) -> Value {
    // The callout's own router has used up the filter's `x-envoy-max-retries`.
    let mutations = [
        set_header("x-envoy-max-retries", "0"),
        set_header("x-weir-connection", "%CONNECTION_ID%"),
        remove_header(carried::ADDRESS_HEADER),
    ];
    let code = json!({ "default_source_code": { "inline_string": include_str!("restore.lua") } });
    let restore =
        json!({ "name": "weir-restore", "typed_config": typed("filters.http.lua.v3.Lua", code) });
    let address = typed(
        "http.original_ip_detection.custom_header.v3.CustomHeaderConfig",
        json!({ "header_name": carried::ADDRESS_HEADER, "allow_extension_to_set_address_as_trusted": true }),
    );
    let everywhere = ["0.0.0.0", "::"].map(|all| json!({ "address_prefix": all, "prefix_len": 0 }));
    let manager = json!({
        "stat_prefix": "weir_detached",
        "original_ip_detection_extensions": [{ "name": "weir-address", "typed_config": address }],
        // The request has been through a connection manager already, and is to stay as that left it.
        "internal_address_config": { "cidr_ranges": everywhere },
        "generate_request_id": false,
        "forward_client_cert_details": "ALWAYS_FORWARD_ONLY",
        "server_header_transformation": "PASS_THROUGH",
        "common_http_protocol_options": { "max_headers_count": 1000 },
        "max_request_headers_kb": 96,
        // `detach.timeout` ends the wait.
        "stream_idle_timeout": "0s",
        routes_field: routes,
        "http_filters": [detach_mutation(&mutations, OUTCOME_FORMAT), restore, router()],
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
    json!([{ "filters": [connection_manager(manager)] }])
}

pub fn connection_manager(fields: Value) -> Value {
    let manager = typed("filters.network.http_connection_manager.v3.HttpConnectionManager", fields);
    json!({ "name": CONNECTION_MANAGER, "typed_config": manager })
}

fn set_header(name: &str, value: &str) -> Value {
    json!({ "append": { "header": { "key": name, "value": value }, "append_action": "OVERWRITE_IF_EXISTS_OR_ADD" } })
}

fn remove_header(name: &str) -> Value {
    json!({ "remove": name })
}
