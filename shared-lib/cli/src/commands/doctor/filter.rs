//! Checks each Weir filter against the Envoy configuration around it.

use std::collections::HashSet;

use weir_core::config::{Config, OnMissing};

use super::{
    Level::{self, Problem, Warning},
    Report,
    admin::{Proxy, connection_managers, is, items},
    detach,
    placed::{Found, Placed},
    routes,
};

/// Returns the filter JSON of each filter that it found.
pub fn check_all(proxy: &Proxy, report: &mut Report) -> Vec<Config> {
    let mut configs = Vec::new();
    for manager in proxy.listeners().flat_map(connection_managers) {
        let filters = || items(&manager["http_filters"]);
        let chain: Vec<_> = filters().map(|filter| proxy.typed_config(filter)).collect();
        for (place, filter) in filters().enumerate() {
            let (name, plugin) =
                (filter["name"].as_str().unwrap_or_default(), &chain[place]["config"]);
            if chain[place]["rules_stat_prefix"] == "wasm-default-deny" {
                let finding = format!(
                    "{name}: Istio could not fetch the module, and denies every request; check its \
                     URL and sha256, and the log of istio-proxy"
                );
                report.add(Problem, "module", finding);
            }
            let json = plugin["configuration"]["value"].as_str().unwrap_or_default();
            // Any other Wasm filter's configuration is no filter JSON.
            let Ok(config) = Config::parse(json.as_bytes()) else { continue };
            let (before, after) = (&chain[..place], &chain[place + 1..]);
            report.add(Level::Ok, "filter", format!("{name}: namespace {}", config.namespace));
            Placed { proxy, manager, before, after, plugin, config: &config }.check(name, report);
            configs.push(config);
        }
    }
    if configs.is_empty() {
        report.add(
            Problem,
            "filter",
            "no listener has a Weir filter; Envoy's log says if it refused one",
        );
    }
    check_callouts(proxy, report);
    // A sidecar has the same filter in many chains.
    let mut seen = HashSet::new();
    report.0.retain(|found| seen.insert(found.finding.clone()));
    configs
}

fn check_callouts(proxy: &Proxy, report: &mut Report) {
    let (answered, failed) = (proxy.callouts("answered"), proxy.callouts("failed"));
    let (level, advice) = match (answered, failed) {
        (0, 0) => return,
        (_, 0) => (Level::Ok, ""),
        (0, _) => (Problem, "; is it running, and is the token right? Envoy's log has the reason"),
        _ => (Warning, "; Envoy's log has the reason"),
    };
    let finding =
        format!("the service answered {answered} of {} batches{advice}", answered + failed);
    report.add(level, "callouts", finding);
}

impl Placed<'_> {
    fn check(&self, name: &str, report: &mut Report) {
        for (check, found) in [
            ("flag", self.flag()),
            ("failure_policy", self.failure_policy()),
            ("service", self.service()),
            ("token", self.token()),
            ("idle_timeout", self.idle_timeout()),
            ("detach", detach::check(self)),
            ("grpc_replay", routes::grpc_replay(self)),
            ("retries", routes::retries(self)),
            ("route", routes::freshness(self)),
            ("route_names", routes::names(self)),
            ("authn", self.authn()),
            ("authz", self.authz()),
            ("address", self.address()),
        ] {
            if let Some((level, finding)) = found {
                report.add(level, check, format!("{name}: {finding}"));
            }
        }
    }

    fn flag(&self) -> Found {
        let finding = "`allow_on_headers_stop_iteration` is not set, so keyed requests hang; \
                       a WasmPlugin cannot set it, and Istio before 1.28 drops it";
        (self.plugin["allow_on_headers_stop_iteration"] != true).then(|| (Problem, finding.into()))
    }

    fn failure_policy(&self) -> Found {
        let finding =
            "`failure_policy` is not FAIL_RELOAD, so the filter never recovers from a trap";
        (self.plugin["failure_policy"] != "FAIL_RELOAD").then(|| (Warning, finding.into()))
    }

    fn service(&self) -> Found {
        let cluster = &self.config.service.as_ref()?.cluster;
        let fault = match self.proxy.cluster(cluster) {
            None => "is unknown to Envoy; in Istio, a Sidecar resource may hide it",
            Some(_) if !self.proxy.has_hosts(cluster) => "has no hosts",
            Some(_) => return None,
        };
        Some((Problem, format!("the service's cluster {cluster:?} {fault}")))
    }

    fn token(&self) -> Found {
        let name = self.config.service.as_ref()?.token_env.as_str();
        let variables = &self.plugin["vm_config"]["environment_variables"];
        let is_passed = items(&variables["host_env_keys"]).any(|key| key == name)
            || variables["key_values"].get(name).is_some();
        let finding = format!("`host_env_keys` lacks {name}, so the filter has no token");
        (!is_passed).then_some((Warning, finding))
    }

    fn idle_timeout(&self) -> Found {
        let finding = "`stream_idle_timeout` is off, so a request that was paused when the filter \
                       trapped never ends";
        (self.manager["stream_idle_timeout"] == "0s").then(|| (Problem, finding.into()))
    }

    fn authn(&self) -> Found {
        let mut tags = self.config.tags.iter();
        let (tag, _) = tags.find(|(_, tag)| tag.source.is_jwt())?;
        let payload = self.config.jwt_payload.as_str();
        let is_verified = (self.before.iter().filter(|typed| is(typed, "JwtAuthentication")))
            .flat_map(|typed| typed["providers"].as_object())
            .any(|providers| providers.values().any(|it| it["payload_in_metadata"] == payload));
        let finding = format!(
            "the tag `{tag}` is always missing: no `jwt_authn` filter before this one has \
             `payload_in_metadata: {payload}`"
        );
        (!is_verified).then_some((Problem, finding))
    }

    fn authz(&self) -> Found {
        let answers = !self.config.idempotency.is_empty() || !self.config.lookups.is_empty();
        let guards = ["JwtAuthentication", "RBAC", "ExtAuthz"];
        let late = guards.iter().find(|guard| self.after.iter().any(|typed| is(typed, guard)))?;
        let finding = format!(
            "it runs before {late}, which never sees replays, cached answers or detached requests"
        );
        answers.then_some((Problem, finding))
    }

    fn address(&self) -> Found {
        let config = self.config;
        let is_used = (config.tags.values()).any(|tag| tag.source.is_address())
            || (config.limits.iter())
                .any(|limit| !limit.per.is_empty() && limit.on_missing == OnMissing::Address);
        let finding = "`use_remote_address` is off, so `address` is the last entry of \
                       x-forwarded-for, which a client that connects directly can forge";
        (is_used && self.manager["use_remote_address"] != true).then(|| (Warning, finding.into()))
    }
}
