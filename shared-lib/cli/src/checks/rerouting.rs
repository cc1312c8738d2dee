//! Checks that Weir sees a request on the route that it will take, and leaves it on that route.

use serde_json::Value;

use super::{
    installed::InstalledFilter,
    report::{
        Fault,
        Level::{Problem, Warning},
    },
    search::find_fields,
};
use crate::envoy::any::Any;

/// Filters that can clear the route with no `clear_route_cache` setting to show it.
const MAY_CLEAR_ROUTE: [&str; 4] = ["Lua", "ExternalProcessor", "Wasm", "GrpcJsonTranscoder"];
/// Filters that ask for the route, which makes Envoy choose it again if it was cleared.
const REFRESH_ROUTE: [&str; 4] = ["HeaderMutation", "Cors", "HTTPFault", "RBAC"];
/// Stands among the names of headers for any dynamic metadata.
const METADATA: &str = "dynamic_metadata";

pub fn check(filter: &InstalledFilter) -> Fault {
    is_stale(filter).or_else(|| would_change(filter))
}

fn clears_route(settings: &Value) -> bool {
    find_fields(settings, "clear_route_cache").contains(&&Value::Bool(true))
}

fn is_stale(filter: &InstalledFilter) -> Fault {
    let may_clear_route =
        |other: &&Any| MAY_CLEAR_ROUTE.contains(&other.short_name()) || clears_route(&other.fields);
    let mut since_refresh =
        filter.before.iter().rev().take_while(|other| !REFRESH_ROUTE.contains(&other.short_name()));
    let finding = "an earlier filter may change the route, and Weir would be told the old one; put the \
                   `weir-route` filter from `weir render envoy` directly before Weir or, in Istio, \
                   insert the earlier filter before `envoy.filters.http.cors`";
    (filter.config.goes_by_route() && since_refresh.any(may_clear_route))
        .then(|| (Problem, finding.into()))
}

/// Envoy chooses a keyed request's route again. If an earlier filter has changed what routes go by
/// and has kept the old route, the request gets to another than the one that it was authorised for.
fn would_change(filter: &InstalledFilter) -> Fault {
    filter.config.idempotency.first()?;
    let used = routed_by(filter.routes_json());
    let finding = |kind: &str, what: &str| {
        format!(
            "routes go by `{what}`, which the {kind} filter may change without choosing the route \
             again, so keyed requests would take other routes than the rest; give that filter \
             `clear_route_cache: true`, or route by something else"
        )
    };
    let changed = filter.before.iter().find_map(|other| {
        let name =
            changed_by(other).into_iter().find(|name| used.contains(&name.to_lowercase()))?;
        Some((Problem, finding(other.short_name(), name)))
    });
    changed.or_else(|| {
        // Which headers it writes is up to its server.
        filter
            .before
            .iter()
            .find(|it| it.short_name() == "ExtAuthz" && !clears_route(&it.fields))?;
        let name = used.iter().find(|name| !name.starts_with(':') && *name != "content-type")?;
        Some((Warning, finding("ExtAuthz", name)))
    })
}

fn routed_by(routes: &Value) -> Vec<String> {
    let matches = find_fields(routes, "match");
    let headers = matches.iter().flat_map(|it| texts(&it["headers"], "name"));
    let metadata = matches.iter().filter_map(|it| it.get(METADATA).and(Some(METADATA)));
    let all = headers.chain(metadata).chain(texts(routes, "cluster_header"));
    all.map(str::to_lowercase).collect()
}

fn changed_by(filter: &Any) -> Vec<&str> {
    match filter.short_name() {
        "HeaderMutation" => {
            let mutations = &filter.fields["mutations"]["request_mutations"];
            [texts(mutations, "key"), texts(mutations, "remove")].concat()
        }
        "JwtAuthentication" => {
            let providers =
                filter.fields["providers"].as_object().into_iter().flat_map(|all| all.values());
            providers.filter(|it| !clears_route(it)).flat_map(changed_by_provider).collect()
        }
        _ => Vec::new(),
    }
}

fn changed_by_provider(provider: &Value) -> Vec<&str> {
    let mut names =
        [texts(provider, "header_name"), texts(provider, "forward_payload_header")].concat();
    names.extend(provider.get("payload_in_metadata").and(Some(METADATA)));
    if provider["forward"] != true {
        names.extend(texts(&provider["from_headers"], "name").into_iter().chain(["authorization"]));
    }
    names
}

fn texts<'v>(json: &'v Value, field: &str) -> Vec<&'v str> {
    find_fields(json, field).into_iter().filter_map(Value::as_str).collect()
}
