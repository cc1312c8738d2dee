//! Checks the routes against what the filter JSON assumes of them.

use serde_json::Value;
use weir_core::http::grpc::MIRROR_PATH;

use super::{
    Level::{Problem, Warning},
    admin::{all_named, is},
    placed::{Found, Placed},
};

/// The `retry_on` conditions under which nothing was sent.
const SAFE_RETRIES: [&str; 3] = ["connect-failure", "refused-stream", "reset-before-request"];

pub fn grpc_replay(placed: &Placed) -> Found {
    let is_routed = placed.routes().any(|route| route["match"]["path"] == MIRROR_PATH);
    let finding = format!("no route has the path {MIRROR_PATH}, so gRPC is not replayed");
    (placed.config.grpc_replay && !is_routed).then_some((Problem, finding))
}

pub fn retries(placed: &Placed) -> Found {
    let rule = placed.config.idempotency.iter().find(|rule| rule.route_retries)?;
    let policies = all_named(placed.route_config(), "retry_on");
    let mut conditions = policies.iter().filter_map(|it| it.as_str()).flat_map(|it| it.split(','));
    let condition = conditions.find(|condition| !SAFE_RETRIES.contains(&condition.trim()))?;
    let finding = format!(
        "the rule `{}` has `route_retries`, and a route retries on `{condition}`, which can run a \
         request twice",
        rule.name
    );
    Some((Problem, finding))
}

pub fn names(placed: &Placed) -> Found {
    let rule = placed.config.lookups.iter().find(|rule| rule.caches())?;
    placed.routes().find(|route| route.get("route").is_some() && route.get("name").is_none())?;
    let finding = format!(
        "on a route with no `name`, `{}` shares a document only between requests with the very same \
         headers",
        rule.name
    );
    Some((Warning, finding))
}

pub fn freshness(placed: &Placed) -> Found {
    let may_reroute = |typed: &&&Value| {
        ["Lua", "ExternalProcessor", "Wasm", "GrpcJsonTranscoder"]
            .iter()
            .any(|name| is(typed, name))
            || all_named(typed, "clear_route_cache").contains(&&Value::Bool(true))
    };
    let asks_for_route = |typed: &&&Value| {
        ["HeaderMutation", "Cors", "HTTPFault", "RBAC"].iter().any(|name| is(typed, name))
    };
    let mut since = placed.before.iter().rev().take_while(|typed| !asks_for_route(typed));
    let finding = "an earlier filter may change the route, and Weir would be told the old one; put the \
                   `weir-route` filter from `weir render` directly before Weir";
    (placed.config.goes_by_route() && since.any(|typed| may_reroute(&typed)))
        .then(|| (Problem, finding.into()))
}
