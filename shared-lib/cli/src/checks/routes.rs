//! Checks the routes against what the filter JSON assumes of them.

use serde_json::Value;
use weir_core::{config::Policy, http::grpc::MIRROR_PATH};

use super::{
    installed::InstalledFilter,
    report::{
        Fault,
        Level::{Problem, Warning},
    },
    search::find_fields,
};
use crate::envoy::any::Any;

/// The `retry_on` conditions under which nothing was sent.
const SAFE_RETRIES: [&str; 3] = ["connect-failure", "refused-stream", "reset-before-request"];
/// Filters that can clear the route with no `clear_route_cache` setting to show it.
const MAY_CLEAR_ROUTE: [&str; 4] = ["Lua", "ExternalProcessor", "Wasm", "GrpcJsonTranscoder"];
/// Filters that ask for the route, which makes Envoy choose it again if it was cleared.
const REFRESH_ROUTE: [&str; 4] = ["HeaderMutation", "Cors", "HTTPFault", "RBAC"];

pub fn grpc_replay(filter: &InstalledFilter) -> Fault {
    let is_routed = filter.routes().any(|route| route.r#match.path.as_deref() == Some(MIRROR_PATH));
    let finding = format!(
        "no route has the path {MIRROR_PATH}, so gRPC is not replayed; put one first that leads to the service, or turn `grpc_replay` off"
    );
    (filter.config.grpc_replay && !is_routed).then_some((Problem, finding))
}

pub fn retries(filter: &InstalledFilter) -> Fault {
    let rule = filter.config.idempotency.iter().find(|rule| rule.route_retries)?;
    let policies = find_fields(filter.routes_json(), "retry_on");
    let mut conditions = policies.iter().filter_map(|it| it.as_str()).flat_map(|it| it.split(','));
    let condition = conditions.find(|condition| !SAFE_RETRIES.contains(&condition.trim()))?;
    let finding = format!(
        "the rule `{}` has `route_retries`, and a route retries on `{condition}`, which can run a \
         request twice; remove one of the two",
        rule.name
    );
    Some((Problem, finding))
}

pub fn mirroring(filter: &InstalledFilter) -> Fault {
    let all = filter.routes_json();
    let mirrors = |place: &Value| place["request_mirror_policies"].get(0).is_some();
    let is_mirrored =
        |(host, route): &(&Value, &Value)| [all, host, &route["route"]].into_iter().any(mirrors);
    let (_, route) = keyed(filter.config, all).into_iter().find(is_mirrored)?;
    let finding = format!(
        "the route that matches {} is mirrored, so a keyed request is delivered twice; give the keyed \
         paths a route before it, with no `request_mirror_policies` on it or around it",
        route["match"]
    );
    Some((Problem, finding))
}

/// Each route that forwards requests which an idempotency rule may be about, with its virtual host.
pub fn keyed<'r>(config: &Policy, routes: &'r Value) -> Vec<(&'r Value, &'r Value)> {
    let paths = config.idempotency.iter().flat_map(|rule| match rule.matches.paths() {
        [] => vec![(String::new(), true)],
        paths => paths.iter().map(|path| path.literal_start()).collect(),
    });
    let mut found = Vec::new();
    for (start, may_go_on) in paths {
        for host in routes["virtual_hosts"].as_array().into_iter().flatten() {
            for route in host["routes"].as_array().into_iter().flatten() {
                let overlap = overlap(&route["match"], &start, may_go_on);
                found.extend(
                    (overlap != Overlap::None && route.get("route").is_some())
                        .then_some((host, route)),
                );
                if overlap == Overlap::All {
                    break;
                }
            }
        }
    }
    found
}

#[derive(PartialEq)]
enum Overlap {
    None,
    Some,
    All,
}

/// How many of the paths with this start a route takes.
fn overlap(matches: &Value, start: &str, may_go_on: bool) -> Overlap {
    let prefix = matches["prefix"].as_str().or(matches["path_separated_prefix"].as_str());
    let Some(text) = prefix.or(matches["path"].as_str()) else { return Overlap::Some };
    let has_conditions = matches
        .as_object()
        .is_some_and(|it| it.keys().filter(|it| *it != "case_sensitive").count() > 1);
    let (own, start) = (text.to_lowercase(), start.to_lowercase());
    let takes_start = own == start || prefix.is_some() && (own == "/" || start.starts_with(&own));
    match takes_start {
        true if !has_conditions && (prefix.is_some() || !may_go_on) => Overlap::All,
        false if !(may_go_on && own.starts_with(&(start + "/"))) => Overlap::None,
        _ => Overlap::Some,
    }
}

pub fn names(filter: &InstalledFilter) -> Fault {
    let rule = filter.config.lookups.iter().find(|rule| rule.caches())?;
    filter.routes().find(|route| route.route.is_some() && route.name.is_none())?;
    let finding = format!(
        "on a route with no `name`, `{}` shares a document only between requests with the very same \
         headers; name each route",
        rule.name
    );
    Some((Warning, finding))
}

pub fn freshness(filter: &InstalledFilter) -> Fault {
    let may_clear_route = |other: &&Any| {
        MAY_CLEAR_ROUTE.contains(&other.short_name())
            || find_fields(&other.fields, "clear_route_cache").contains(&&Value::Bool(true))
    };
    let mut since_refresh =
        filter.before.iter().rev().take_while(|other| !REFRESH_ROUTE.contains(&other.short_name()));
    let finding = "an earlier filter may change the route, and Weir would be told the old one; put the \
                   `weir-route` filter from `weir render envoy` directly before Weir or, in Istio, \
                   insert the earlier filter before `envoy.filters.http.cors`";
    (filter.config.goes_by_route() && since_refresh.any(may_clear_route))
        .then(|| (Problem, finding.into()))
}
