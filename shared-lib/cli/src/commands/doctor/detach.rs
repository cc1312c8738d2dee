//! Checks that a detached request reaches the application as a routed one would.

use serde::Deserialize;
use serde_json::Value;
use weir_core::{config::Detach, http::grpc::MIRROR_PATH, idempotency::carried};

use super::{
    installed::InstalledFilter,
    report::{
        Fault,
        Level::{Problem, Warning},
    },
    search::{find_fields, has_field},
};
use crate::envoy::{
    any::Any,
    connection_manager::ConnectionManager,
    http_filters::Router,
    route::{HeaderValue, HeaderValueOption, Route},
};

/// Prefixes of the header format commands that have the same value in both listeners.
const CARRIED_COMMANDS: [&str; 17] = [
    "CLUSTER_METADATA",
    "DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT",
    "DYNAMIC_METADATA",
    "ENVIRONMENT",
    "HOSTNAME",
    "METADATA",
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
    problem.map(|finding| (Problem, finding)).or_else(|| {
        detaching.next()?;
        let lacks_timeout = |route: &&Route| {
            route.route.as_ref().is_some_and(|action| action.timeout.is_none())
                && route.r#match.path.as_deref() != Some(MIRROR_PATH)
        };
        let finding = "a route has no `timeout`, so Envoy ends its detached requests after 15 s, \
                       whatever `detach.timeout` says";
        filter.routes().find(lacks_timeout).map(|_| (Warning, finding.to_owned()))
    })
}

fn problem(filter: &InstalledFilter, detach: &Detach) -> Option<String> {
    let (proxy, name) = (filter.proxy, &detach.cluster);
    let of_cluster = |fault: &str| Some(format!("the cluster {name:?} {fault}"));
    let Some(cluster) = proxy.cluster(name) else { return of_cluster("is unknown to Envoy") };
    let listener = proxy.listener_behind(cluster);
    let json = listener.map_or(cluster.json(), |listener| listener.json()).to_string();
    if !json.contains("x-envoy-internal") {
        return of_cluster("shows x-envoy-internal to the application; see `weir render`");
    }
    let target = listener.map_or(carried::TARGET_APPLICATION, |_| carried::TARGET_LISTENER);
    let variables = &filter.plugin.vm_config.environment_variables.key_values;
    if listener.is_some() && !json.contains(carried::HEADER)
        || variables.get(carried::TARGET_VARIABLE).is_none_or(|stated| stated != target)
    {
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

    let routes = filter.routes_json();
    let Some(listener) = listener else {
        let effect = ROUTE_EFFECTS.iter().find(|name| has_field(routes, name))?;
        return of_cluster(&format!(
            "leads straight to the application, past a route's `{effect}`"
        ));
    };
    for inner in listener.connection_managers() {
        let inner_routes = proxy.route_config(&inner).map_or(&Value::Null, |config| config.json());
        if !without_name(inner_routes).eq(without_name(routes)) {
            return of_cluster("has other routes than the filter");
        }
        if let Some(name) = router_difference(&inner, filter) {
            return of_cluster(&format!("has a router with another `{name}` than the filter's"));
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
    not_carried(routes, detach)
}

fn without_name(routes: &Value) -> impl Iterator<Item = (&String, &Value)> {
    routes.as_object().into_iter().flatten().filter(|(field, _)| *field != "name")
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

/// Something that the routes use and a detached request lacks.
fn not_carried(routes: &Value, detach: &Detach) -> Option<String> {
    let matched = ["filter_state"].into_iter().chain(detach.mtls.then_some("tls_context"));
    if let Some(name) = matched.into_iter().find(|name| has_field(routes, name)) {
        return Some(format!("a route goes by `{name}`, which a detached request lacks"));
    }
    let lists = ["request_headers_to_add", "response_headers_to_add"];
    let lists = lists.iter().flat_map(|list| find_fields(routes, list));
    let added =
        lists.filter_map(Value::as_array).flatten().flat_map(HeaderValueOption::deserialize);
    let lacking =
        added.map(|option| option.header).filter_map(|HeaderValue { key: name, value: format }| {
            // Without `detach.mtls`, a request that has a client certificate is routed.
            let is_carried = |command: &str| {
                CARRIED_COMMANDS.iter().any(|known| command.starts_with(known))
                    || !detach.mtls && command.starts_with("DOWNSTREAM_PEER_")
            };
            let command = commands(&format).find(|command| !is_carried(command))?;
            Some(format!("{name} from %{command}%"))
        });
    let lacking = Vec::from_iter(lacking).join(", ");
    (!lacking.is_empty()).then(|| {
        format!(
            "routes write {lacking}, which a detached request lacks; write those with a \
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
