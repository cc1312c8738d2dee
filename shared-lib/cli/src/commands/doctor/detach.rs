//! Checks that a detached request reaches the application as a routed one would.

use serde_json::Value;
use weir_core::{config::Detach, idempotency::carried};

use super::{
    Level::{Problem, Warning},
    admin::{all_named, connection_managers, is, items},
    placed::{Found, Placed},
};

/// The commands of a header's format, or their beginnings, that give the same in both listeners.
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

/// What a route may do to a request, none of which happens on the way straight to the application.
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

pub fn check(placed: &Placed) -> Found {
    let mut detaching = placed.config.idempotency.iter().filter_map(|rule| rule.detach.as_ref());
    let problem = detaching.clone().find_map(|detach| problem(placed, detach));
    problem.map(|finding| (Problem, finding)).or_else(|| {
        detaching.next()?;
        let is_hasty = |route: &&Value| {
            route.get("route").is_some_and(|action| action.get("timeout").is_none())
                && route["match"]["path"] != weir_core::http::grpc::MIRROR_PATH
        };
        let finding = "a route has no `timeout`, so Envoy ends its detached requests after 15 s, \
                       whatever `detach.timeout` says";
        placed.routes().find(is_hasty).map(|_| (Warning, finding.to_owned()))
    })
}

fn problem(placed: &Placed, detach: &Detach) -> Option<String> {
    let (proxy, name) = (placed.proxy, &detach.cluster);
    let of_cluster = |fault: &str| Some(format!("the cluster {name:?} {fault}"));
    let Some(cluster) = proxy.cluster(name) else { return of_cluster("is unknown to Envoy") };
    let listener = proxy.listener_behind(cluster);
    if !listener.unwrap_or(cluster).to_string().contains("x-envoy-internal") {
        return of_cluster("shows x-envoy-internal to the application; see `weir render`");
    }
    let target = listener.map_or(carried::TARGET_APPLICATION, |_| carried::TARGET_LISTENER);
    let stated = &placed.plugin["vm_config"]["environment_variables"]["key_values"];
    if listener.is_some_and(|listener| !listener.to_string().contains(carried::HEADER))
        || stated[carried::TARGET_VARIABLE] != target
    {
        return of_cluster(
            "and the filter are not set up to carry metadata and the client's address; take both \
             from `weir render` again",
        );
    }
    if placed.after.iter().any(|typed| !is(typed, "Router")) {
        return Some(
            "a filter between Weir and the router never sees detached requests; put Weir last"
                .into(),
        );
    }

    let routes = placed.route_config();
    let Some(listener) = listener else {
        let effect = ROUTE_EFFECTS.iter().find(|name| !all_named(routes, name).is_empty())?;
        return of_cluster(&format!(
            "leads straight to the application, past a route's `{effect}`"
        ));
    };
    let without_name = |routes: &Value| {
        let members = routes.as_object().into_iter().flatten();
        members
            .filter(|(name, _)| *name != "name")
            .map(|(n, it)| (n.clone(), it.clone()))
            .collect::<Vec<_>>()
    };
    for inner in connection_managers(listener) {
        if without_name(proxy.route_config(inner)) != without_name(routes) {
            return of_cluster("has other routes than the filter");
        }
        let router = items(&inner["http_filters"]).last().map(|filter| &filter["typed_config"]);
        let differs =
            |name: &&str| router.map(|it| &it[name]) != placed.after.last().map(|it| &it[name]);
        if let Some(name) =
            ["upstream_http_filters", "suppress_envoy_headers"].into_iter().find(differs)
        {
            return of_cluster(&format!("has a router with another `{name}` than the filter's"));
        }
    }
    not_carried(routes, detach)
}

/// Something that the routes use and a detached request lacks.
fn not_carried(routes: &Value, detach: &Detach) -> Option<String> {
    let matched = ["filter_state"].into_iter().chain(detach.mtls.then_some("tls_context"));
    if let Some(name) = matched.into_iter().find(|name| !all_named(routes, name).is_empty()) {
        return Some(format!("a route goes by `{name}`, which a detached request lacks"));
    }
    let lists = ["request_headers_to_add", "response_headers_to_add"];
    let mut headers = lists.iter().flat_map(|list| all_named(routes, list)).flat_map(items);
    headers.find_map(|added| {
        let (name, format) = (added["header"]["key"].as_str()?, added["header"]["value"].as_str()?);
        // Without `detach.mtls`, a request that has a client certificate is routed.
        let is_carried = |command: &str| {
            CARRIED_COMMANDS.iter().any(|known| command.starts_with(known))
                || !detach.mtls && command.starts_with("DOWNSTREAM_PEER_")
        };
        let command = commands(format).find(|command| !is_carried(command))?;
        Some(format!(
            "a route writes {name} from %{command}%, which a detached request lacks; write it \
             with a `header_mutation` filter before Weir"
        ))
    })
}

/// What stands between a format's percent signs. A time's own format has some too.
fn commands(format: &str) -> impl Iterator<Item = &str> {
    let is_command =
        |piece: &&str| piece.bytes().take(3).filter(u8::is_ascii_uppercase).count() == 3;
    format.split('%').skip(1).filter(is_command)
}
