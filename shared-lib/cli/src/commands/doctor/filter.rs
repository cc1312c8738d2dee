//! Checks each Weir filter against the Envoy configuration around it.

use std::collections::HashSet;

use weir_core::config::{OnMissing, Policy};

use super::{
    detach,
    installed::InstalledFilter,
    proxy::Proxy,
    report::{
        Fault,
        Level::{self, Problem, Warning},
        Report,
    },
    routes,
};
use crate::envoy::{
    any::{Any, StringValue},
    duration::Seconds,
    http_filters::{JwtAuthentication, Rbac},
    wasm::{FailurePolicy, PluginConfig, Wasm},
};

/// Returns the filter JSON of each filter that it found.
pub fn check_all(proxy: &Proxy, report: &mut Report) -> Vec<Policy> {
    let mut configs = Vec::new();
    let undelivered = Any::default();
    for manager in proxy.connection_managers() {
        let filters = &manager.http_filters;
        let chain: Vec<_> = filters
            .iter()
            .map(|filter| proxy.typed_config(filter).unwrap_or(&undelivered))
            .collect();
        for (index, filter) in filters.iter().enumerate() {
            let (name, rbac) = (&filter.name, chain[index].unpack::<Rbac>());
            if rbac.is_some_and(|rbac| rbac.rules_stat_prefix == "wasm-default-deny") {
                let finding = format!(
                    "{name}: Istio could not fetch the module, and denies every request; check its \
                     URL and sha256, and the log of istio-proxy"
                );
                report.add(Problem, "module", finding);
            }
            let Some((plugin, config)) = as_weir(chain[index]) else { continue };
            let (before, after) = (&chain[..index], &chain[index + 1..]);
            report.add(Level::Ok, "filter", format!("{name}: namespace {}", config.namespace));
            let (manager, plugin) = (&manager, &plugin);
            InstalledFilter { proxy, manager, before, after, plugin, config: &config }
                .check(name, report);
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

/// A Wasm filter is taken for Weir if its configuration is a valid filter JSON.
fn as_weir(filter: &Any) -> Option<(PluginConfig, Policy)> {
    let plugin = filter.unpack::<Wasm>()?.config;
    let json = plugin.configuration.unpack::<StringValue>()?.value;
    Some((plugin, Policy::compile(json.as_bytes()).ok()?))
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

impl InstalledFilter<'_> {
    fn check(&self, name: &str, report: &mut Report) {
        for (check, fault) in [
            ("flag", self.flag()),
            ("failure_policy", self.failure_policy()),
            ("service", self.service()),
            ("ejection", self.ejection()),
            ("token", self.token()),
            ("idle_timeout", self.idle_timeout()),
            ("detach", detach::check(self)),
            ("grpc_replay", routes::grpc_replay(self)),
            ("retries", routes::retries(self)),
            ("route", routes::freshness(self)),
            ("route_names", routes::names(self)),
            ("authn", self.authn()),
            ("credential", self.credential()),
            ("authz", self.authz()),
            ("address", self.address()),
        ] {
            if let Some((level, finding)) = fault {
                report.add(level, check, format!("{name}: {finding}"));
            }
        }
    }

    fn flag(&self) -> Fault {
        let finding = "`allow_on_headers_stop_iteration` is not set, so keyed requests get 408; \
                       a WasmPlugin cannot set it, and Istio before 1.28 drops it";
        (!self.plugin.allow_on_headers_stop_iteration).then(|| (Problem, finding.into()))
    }

    fn failure_policy(&self) -> Fault {
        let finding =
            "`failure_policy` is not FAIL_RELOAD, so the filter never recovers from a trap";
        (self.plugin.failure_policy != Some(FailurePolicy::FailReload))
            .then(|| (Warning, finding.into()))
    }

    fn service(&self) -> Fault {
        let cluster = &self.config.service.as_ref()?.cluster;
        let fault = match self.proxy.cluster(cluster) {
            None => "is unknown to Envoy; in Istio, a Sidecar resource may hide it",
            Some(_) if self.proxy.host_count(cluster) == 0 => "has no hosts",
            Some(_) => return None,
        };
        Some((Problem, format!("the service's cluster {cluster:?} {fault}")))
    }

    fn ejection(&self) -> Fault {
        let name = &self.config.service.as_ref()?.cluster;
        let (cluster, hosts) = (self.proxy.cluster(name)?.json(), self.proxy.host_count(name));
        if hosts < 2 || cluster.get("health_checks").is_some() {
            return None;
        }
        let fault = match cluster.get("outlier_detection") {
            Some(_) => "only `outlier_detection`, so a busy worker can eject a sound replica",
            None => "no ejection, so a lost replica keeps its share of the batches",
        };
        let finding = format!(
            "the service's cluster {name:?} has {hosts} hosts and {fault}; add `health_checks` as \
             `weir render envoy` does, or in Istio apply `weir render health-check`"
        );
        Some((Warning, finding))
    }

    fn token(&self) -> Fault {
        let name = self.config.service.as_ref()?.token_env.as_str();
        let variables = &self.plugin.vm_config.environment_variables;
        let is_passed = variables.host_env_keys.iter().any(|key| key == name)
            || variables.key_values.contains_key(name);
        let finding = format!("`host_env_keys` lacks {name}, so the filter has no token");
        (!is_passed).then_some((Warning, finding))
    }

    fn idle_timeout(&self) -> Fault {
        let finding = "`stream_idle_timeout` is off, so a request that was paused when the filter \
                       trapped never ends";
        (self.manager.stream_idle_timeout == Some(Seconds::ZERO)).then(|| (Problem, finding.into()))
    }

    fn authn(&self) -> Fault {
        let mut tags = self.config.tags.iter();
        let (tag, _) = tags.find(|(_, tag)| tag.source.is_jwt())?;
        let payload = self.config.jwt_payload.as_str();
        let is_verified = (self.before.iter().filter_map(|it| it.unpack::<JwtAuthentication>()))
            .flat_map(|authn| authn.providers.into_values())
            .any(|provider| provider.payload_in_metadata.as_deref() == Some(payload));
        let finding = format!(
            "the tag `{tag}` is always missing: no `jwt_authn` filter before this one has \
             `payload_in_metadata: {payload}`"
        );
        (!is_verified).then_some((Problem, finding))
    }

    fn credential(&self) -> Fault {
        let rule = self.config.idempotency.iter().find(|rule| rule.credential.is_none())?;
        let (name, _) = (self.before.iter().filter_map(|it| it.unpack::<JwtAuthentication>()))
            .flat_map(|authn| authn.providers)
            .find(|(_, provider)| !provider.leaves_a_trace())?;
        let finding = format!(
            "the `jwt_authn` provider `{name}` removes its token and leaves no trace, so neither \
             `{}` nor the application can tell its users apart; give the provider `payload_in_metadata`",
            rule.name
        );
        Some((Problem, finding))
    }

    fn authz(&self) -> Fault {
        let answers_requests =
            !self.config.idempotency.is_empty() || !self.config.lookups.is_empty();
        let guards = ["JwtAuthentication", "RBAC", "ExtAuthz"];
        let late = guards
            .into_iter()
            .find(|&guard| self.after.iter().any(|it| it.short_name() == guard))?;
        let finding = format!(
            "it runs before {late}, which never sees replays, cached answers or detached requests"
        );
        answers_requests.then_some((Problem, finding))
    }

    fn address(&self) -> Fault {
        let config = self.config;
        let is_used = (config.tags.values()).any(|tag| tag.source.is_address())
            || (config.limits.iter())
                .any(|limit| !limit.per.is_empty() && limit.on_missing == OnMissing::Address);
        let finding = "`use_remote_address` is off, so `address` is the last entry of \
                       x-forwarded-for, which a client that connects directly can forge";
        (is_used && self.manager.use_remote_address != Some(true))
            .then(|| (Warning, finding.into()))
    }
}
