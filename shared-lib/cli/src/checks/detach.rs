//! Checks that a detached request reaches the application as a routed one would.

use serde::Deserialize;
use serde_json::{Value, json};
use weir_core::{config::Detach, http::grpc::MIRROR_PATH, idempotency::carried};

use super::{
    installed::InstalledFilter,
    report::{
        Fault,
        Level::{Problem, Warning},
    },
    routes,
    search::{each_route, find_fields, has_field},
};
use crate::envoy::{
    any::Any,
    connection_manager::ConnectionManager,
    http_filters::Router,
    route::{HeaderValue, Route},
};

/// Prefixes of the header format commands that have the same value in both listeners.
const CARRIED_COMMANDS: [&str; 20] = [
    "CLUSTER_METADATA",
    "DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT",
    "DYNAMIC_METADATA",
    "ENVIRONMENT",
    "HOSTNAME",
    "METADATA(CLUSTER",
    "METADATA(DYNAMIC",
    "METADATA(ROUTE",
    "METADATA(UPSTREAM_HOST",
    "PATH",
    "QUERY_PARAM",
    "REQ(",
    "REQUEST_HEADER",
    "RESP",
    "ROUTE_NAME",
    "START_TIME",
    "STREAM_ID",
    "UNIQUE_ID",
    "UPSTREAM_",
    "VIRTUAL_CLUSTER_NAME",
];

/// Likewise of those that are empty unless the client has connected by TLS.
const TLS_COMMANDS: [&str; 7] = [
    "DOWNSTREAM_LOCAL_DNS_SAN",
    "DOWNSTREAM_LOCAL_SUBJECT",
    "DOWNSTREAM_LOCAL_URI_SAN",
    "DOWNSTREAM_PEER_",
    "DOWNSTREAM_TLS_",
    "REQUESTED_SERVER_NAME",
    "TLS_JA",
];

/// Filters whose effect on the choice of a host or a socket is not carried.
const STEERING_FILTERS: [&str; 2] = ["StatefulSession", "OriginalSrc"];

/// The same of clusters, as it shows in their configuration.
const STEERED_CLUSTERS: [&str; 2] = ["ORIGINAL_DST", "ProxyProtocolUpstreamTransport"];

/// Route settings that a request misses if it is sent straight to the application.
const ROUTE_EFFECTS: [&str; 8] = [
    "request_headers_to_add",
    "request_headers_to_remove",
    "response_headers_to_add",
    "response_headers_to_remove",
    "prefix_rewrite",
    "regex_rewrite",
    "host_rewrite_literal",
    "internal_redirect_policy",
];

pub fn check(filter: &InstalledFilter) -> Fault {
    let mut detaching = filter.config.idempotency.iter().filter_map(|rule| rule.detach.as_ref());
    let problem = detaching.clone().find_map(|detach| problem(filter, detach));
    problem
        .map(|it| (Problem, it))
        .or_else(|| detaching.find_map(|it| warning(filter, it)).map(|it| (Warning, it.into())))
}

fn stated_target<'f>(filter: &'f InstalledFilter) -> Option<&'f str> {
    filter
        .plugin
        .vm_config
        .environment_variables
        .key_values
        .get(carried::TARGET_VARIABLE)
        .map(|it| &**it)
}

fn detaches_tls(filter: &InstalledFilter, detach: &Detach) -> bool {
    detach.tls || stated_target(filter) == Some(carried::TARGET_CHECKED_LISTENER)
}

fn warning(filter: &InstalledFilter, detach: &Detach) -> Option<&'static str> {
    let inner = filter
        .proxy
        .listener_behind(filter.proxy.cluster(&detach.cluster)?)?
        .connection_managers()
        .next()?;
    let hosts = filter.proxy.route_config(&inner).into_iter().flat_map(|it| &it.virtual_hosts);
    let lacks_timeout = |route: &Route| {
        route.route.as_ref().is_some_and(|action| action.timeout.is_none())
            && route.r#match.path.as_deref() != Some(MIRROR_PATH)
    };
    if has_field(filter.listener.json(), "transport_socket") && !detaches_tls(filter, detach) {
        Some(
            "requests over TLS are routed, not detached, since a route may use a fact of their \
             connection; if none does, set `detach.tls`",
        )
    } else {
        hosts.flat_map(|host| &host.routes).any(lacks_timeout).then_some(
            "a route has no `timeout`, so Envoy ends its detached requests after 15 s; give it one as \
             long as `detach.timeout`",
        )
    }
}

fn problem(filter: &InstalledFilter, detach: &Detach) -> Option<String> {
    let (proxy, name) = (filter.proxy, &detach.cluster);
    let of_cluster = |fault: &str| Some(format!("the cluster {name:?} {fault}"));
    let Some(cluster) = proxy.cluster(name) else {
        return of_cluster("is unknown to Envoy; add it with `weir render`");
    };
    let listener = proxy.listener_behind(cluster);
    let json = listener.map_or(cluster.json(), |listener| listener.json()).to_string();
    if !json.contains("x-envoy-internal") {
        return of_cluster(
            "shows x-envoy-internal to the application; take it from `weir render` again",
        );
    }
    let is_stated = match stated_target(filter) {
        Some(carried::TARGET_LISTENER | carried::TARGET_CHECKED_LISTENER) => listener.is_some(),
        stated => listener.is_none() && stated == Some(carried::TARGET_APPLICATION),
    };
    if !is_stated || listener.is_some() && !json.contains(carried::HEADER) {
        return of_cluster(
            "and the filter are not set up to carry metadata and the client's address; take both \
             from `weir render` again",
        );
    }
    if filter.after.iter().any(|other| !other.is::<Router>()) {
        return Some(
            "a filter between Weir and the router never sees detached requests; put Weir last"
                .into(),
        );
    }

    if has_field(filter.listener.json(), "scoped_routes") {
        return Some(
            "Weir cannot tell what `scoped_routes` need of a detached request; leave `detach` out"
                .into(),
        );
    }

    let routes = filter.routes_json();
    let Some(listener) = listener else {
        let effect = ROUTE_EFFECTS.iter().find(|name| has_field(routes, name))?;
        return of_cluster(&format!(
            "leads straight to the application, past a route's `{effect}`; leave `detach` out"
        ));
    };
    for inner in listener.connection_managers() {
        let inner_routes = proxy.route_config(&inner).map_or(&Value::Null, |config| config.json());
        if comparable(inner_routes) != comparable(routes) {
            return of_cluster(
                "has other routes than the filter; run `weir render envoy --into` again or, in Istio, correct `--routes`",
            );
        }
        if let Some(name) = router_difference(&inner, filter) {
            return of_cluster(&format!(
                "has a router with another `{name}` than the filter's; make them equal"
            ));
        }
    }
    let is_only_weir = filter.before.iter().all(|other| other.short_name() == "HeaderMutation");
    if !is_only_weir && has_field(routes, "internal_redirect_policy") {
        return Some(
            "a detached request's internal redirect would skip the filters before Weir; do not \
             detach on a route with `internal_redirect_policy`"
                .into(),
        );
    }
    if let Some(name) = STEERING_FILTERS
        .iter()
        .find(|name| filter.before.iter().any(|it| it.short_name() == **name))
    {
        return Some(format!(
            "a detached request is not steered by the {name} filter; leave `detach` out"
        ));
    }
    let state_keys = find_fields(filter.listener.json(), "object_key");
    let may_be_used = |key: &&str| routes.is_null() || key.starts_with("envoy.");
    if let Some(key) = state_keys.iter().filter_map(|key| key.as_str()).find(may_be_used) {
        return Some(format!(
            "a detached request lacks the filter state `{key}`, which its route or cluster may use; leave `detach` out"
        ));
    }
    let names = routes::keyed(filter.config, routes)
        .into_iter()
        .flat_map(|(_, route)| routes::cluster_names(&route["route"]));
    let clusters =
        Value::from_iter(names.filter_map(|name| Some(proxy.cluster(&name)?.json().clone())));
    if let Some(name) = STEERED_CLUSTERS.iter().find(|name| clusters.to_string().contains(**name)) {
        return Some(format!(
            "a cluster with {name} needs the client's own connection, which a detached request lacks; leave `detach` out"
        ));
    }
    let router = filter.after.last().map(|it| &it.fields);
    not_carried(&json!([routes, router, clusters]), detaches_tls(filter, detach))
}

/// Without its name, or the timeouts, which are longer for detached requests.
fn comparable(routes: &Value) -> Value {
    let mut routes = routes.clone();
    routes.as_object_mut().map(|fields| fields.remove("name"));
    for action in
        each_route(&mut routes).filter_map(|route| route.get_mut("route")?.as_object_mut())
    {
        action.remove("timeout");
    }
    routes
}

/// The first setting that affects requests and differs between the two listeners' routers.
fn router_difference(inner: &ConnectionManager, filter: &InstalledFilter) -> Option<&'static str> {
    let routers = [
        inner.http_filters.last().and_then(|last| last.typed_config.as_ref()),
        filter.after.last().copied(),
    ];
    let [a, b] = routers.map(|it| it.and_then(Any::unpack::<Router>).unwrap_or_default());
    if a.upstream_http_filters != b.upstream_http_filters {
        return Some("upstream_http_filters");
    }
    (a.suppress_envoy_headers != b.suppress_envoy_headers).then_some("suppress_envoy_headers")
}

/// Something that a detached request lacks, and that these routes, routers or clusters use.
pub fn not_carried(settings: &Value, detaches_tls: bool) -> Option<String> {
    let matched = ["filter_state"].into_iter().chain(detaches_tls.then_some("tls_context"));
    let routes = Value::from_iter(find_fields(settings, "virtual_hosts").into_iter().cloned());
    if let Some(name) = matched.into_iter().find(|name| has_field(&routes, name)) {
        return Some(format!(
            "a route goes by `{name}`, which a detached request lacks; leave `detach` out"
        ));
    }
    let lists = [
        "request_headers_to_add",
        "response_headers_to_add",
        "http_filters",
        "upstream_http_filters",
    ];
    let lists = lists.iter().flat_map(|list| find_fields(settings, list));
    let added =
        lists.flat_map(|list| find_fields(list, "header")).flat_map(HeaderValue::deserialize);
    let lacking = added.filter_map(|HeaderValue { key: name, value: format }| {
        let is_carried = |command: &str| {
            let mut known =
                CARRIED_COMMANDS.iter().chain(TLS_COMMANDS.iter().filter(|_| !detaches_tls));
            known.any(|known| command.starts_with(known))
        };
        let command = commands(&format).find(|command| !is_carried(command))?;
        Some(format!("{name} from %{command}%"))
    });
    let lacking = Vec::from_iter(lacking).join(", ");
    (!lacking.is_empty()).then(|| {
        format!(
            "routes or upstream filters write {lacking}, which a detached request lacks; write those with a \
             `header_mutation` filter before Weir"
        )
    })
}

/// The `%COMMAND%`s in a header's format. Three capitals tell one from the `%Y` of a time format.
fn commands(format: &str) -> impl Iterator<Item = &str> {
    let is_command =
        |piece: &&str| piece.bytes().take(3).filter(u8::is_ascii_uppercase).count() == 3;
    format.split('%').skip(1).filter(is_command)
}
