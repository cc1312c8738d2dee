//! Checks the routes against what the filter JSON assumes of them.

use serde_json::Value;
use weir_core::http::grpc::MIRROR_PATH;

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
    let finding = format!("no route has the path {MIRROR_PATH}, so gRPC is not replayed");
    (filter.config.grpc_replay && !is_routed).then_some((Problem, finding))
}

pub fn retries(filter: &InstalledFilter) -> Fault {
    let rule = filter.config.idempotency.iter().find(|rule| rule.route_retries)?;
    let policies = find_fields(filter.routes_json(), "retry_on");
    let mut conditions = policies.iter().filter_map(|it| it.as_str()).flat_map(|it| it.split(','));
    let condition = conditions.find(|condition| !SAFE_RETRIES.contains(&condition.trim()))?;
    let finding = format!(
        "the rule `{}` has `route_retries`, and a route retries on `{condition}`, which can run a \
         request twice",
        rule.name
    );
    Some((Problem, finding))
}

pub fn names(filter: &InstalledFilter) -> Fault {
    let rule = filter.config.lookups.iter().find(|rule| rule.caches())?;
    filter.routes().find(|route| route.route.is_some() && route.name.is_none())?;
    let finding = format!(
        "on a route with no `name`, `{}` shares a document only between requests with the very same \
         headers",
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
