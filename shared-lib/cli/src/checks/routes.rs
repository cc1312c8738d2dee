//! Checks the routes against what the filter JSON assumes of them.

use std::collections::BTreeSet;

use serde_json::Value;
use weir_core::{config::Policy, http::grpc::MIRROR_PATH};

use super::{
    installed::InstalledFilter,
    report::{
        Fault,
        Level::{Problem, Warning},
    },
    search::{find_fields, has_field},
};

const MIRRORS: &str = "request_mirror_policies";
/// The `retry_on` conditions under which nothing was sent.
const SAFE_RETRIES: [&str; 3] = ["connect-failure", "refused-stream", "reset-before-request"];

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
    filter.config.idempotency.first()?;
    let all = filter.routes_json();
    let is_mirrored = |(host, route): &(&Value, &Value)| {
        let mut clusters =
            cluster_names(&route["route"]).into_iter().filter_map(|it| filter.proxy.cluster(&it));
        [all, host, &route["route"]].iter().any(|place| place[MIRRORS].get(0).is_some())
            || clusters.any(|cluster| has_field(cluster.json(), MIRRORS))
    };
    let mut unread = find_fields(all, "matcher")
        .into_iter()
        .chain(find_fields(filter.listener.json(), "scoped_routes"));
    let route = match keyed(filter.config, all).into_iter().find(is_mirrored) {
        Some((_, route)) => format!("the route that matches {}", route["match"]),
        None => unread
            .find(|it| has_field(it, MIRRORS))
            .map(|_| "a route in a `matcher` or in `scoped_routes`".into())?,
    };
    let finding = format!(
        "{route} is mirrored, so a keyed request is delivered twice; give the keyed paths a route \
         before it, with no `{MIRRORS}` on it, around it or on its cluster"
    );
    Some((Problem, finding))
}

pub fn disabled(filter: &InstalledFilter) -> Fault {
    let settings = find_fields(filter.routes_json(), "typed_per_filter_config");
    settings.into_iter().find(|all| all[filter.name]["disabled"] == true)?;
    let finding = "a route turns this filter off, so its requests pass unguarded; remove that from its `typed_per_filter_config`, and use `except` to exempt requests";
    Some((Warning, finding.into()))
}

/// Those that a route's action names.
pub fn cluster_names(action: &Value) -> BTreeSet<String> {
    let weighted = find_fields(&action["weighted_clusters"], "name");
    weighted
        .into_iter()
        .chain([&action["cluster"]])
        .filter_map(Value::as_str)
        .map(String::from)
        .collect()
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
    let is_exact = start.starts_with(text) || text == "/" || matches["case_sensitive"] == false;
    let (own, start) = (text.to_lowercase(), start.to_lowercase());
    let boundary = if matches.get("prefix").is_some() { "" } else { "/" };
    let takes_start = own == start
        || prefix.is_some() && (own == "/" || start.starts_with(&(own.clone() + boundary)));
    match takes_start {
        true if is_exact && !has_conditions && (prefix.is_some() || !may_go_on) => Overlap::All,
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
