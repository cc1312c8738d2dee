//! Checks each Weir filter against the Envoy configuration around it.

use std::collections::HashSet;

use weir_core::config::{OnMissing, Policy, Protocol};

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
    search::has_field,
};
use crate::envoy::{
    any::{Any, StringValue},
    connection_manager::ConnectionManager,
    duration::Seconds,
    http_filters::{HttpFilter, JwtAuthentication, Rbac},
    network_filters::{NetworkRbac, TcpProxy},
    wasm::{FailurePolicy, NetworkWasm, PluginConfig, Wasm},
};

/// Returns the filter JSON of each filter that it found.
pub fn check_all(proxy: &Proxy, report: &mut Report) -> Vec<Policy> {
    let mut configs = Vec::new();
    for manager in proxy.connection_managers() {
        configs.extend(check_chain(
            proxy,
            Some(&manager),
            manager.http_filters.iter().collect(),
            report,
        ));
    }
    for chain in proxy.filter_chains() {
        configs.extend(check_chain(
            proxy,
            None,
            chain.filters.iter().map(|it| &it.0).collect(),
            report,
        ));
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

/// With no `manager`, they are network filters.
fn check_chain(
    proxy: &Proxy,
    manager: Option<&ConnectionManager>,
    filters: Vec<&HttpFilter>,
    report: &mut Report,
) -> Vec<Policy> {
    let (undelivered, mut configs) = (Any::default(), Vec::new());
    let chain =
        Vec::from_iter(filters.iter().map(|it| proxy.typed_config(it).unwrap_or(&undelivered)));
    for (index, HttpFilter { name, .. }) in filters.iter().enumerate() {
        let prefix = chain[index].unpack::<Rbac>().map(|rbac| rbac.rules_stat_prefix);
        let prefix = prefix.or(chain[index].unpack::<NetworkRbac>().map(|rbac| rbac.stat_prefix));
        if prefix.as_deref() == Some("wasm-default-deny") {
            let finding = format!(
                "{name}: Istio could not fetch the module, and denies every request; check its URL \
                 and sha256, and the log of istio-proxy"
            );
            report.add(Problem, "module", finding);
        }
        let Some((plugin, config)) = as_weir(chain[index]) else { continue };
        let (before, after) = (&chain[..index], &chain[index + 1..]);
        let kind = if manager.is_some() { "" } else { ", for MQTT" };
        report.add(Level::Ok, "filter", format!("{name}: namespace {}{kind}", config.namespace));
        let (none, plugin) = (ConnectionManager::default(), &plugin);
        let filter = InstalledFilter {
            proxy,
            manager: manager.unwrap_or(&none),
            before,
            after,
            plugin,
            config: &config,
        };
        let faults = if manager.is_some() { filter.check_http() } else { filter.check_network() };
        for (check, (level, finding)) in
            faults.into_iter().filter_map(|(check, it)| Some((check, it?)))
        {
            report.add(level, check, format!("{name}: {finding}"));
        }
        configs.push(config);
    }
    configs
}

/// A Wasm filter is taken for Weir if its configuration is a valid filter JSON.
fn as_weir(filter: &Any) -> Option<(PluginConfig, Policy)> {
    let plugin = filter.unpack::<Wasm>().map(|it| it.config);
    let plugin = plugin.or_else(|| Some(filter.unpack::<NetworkWasm>()?.config))?;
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
    fn check_network(&self) -> Vec<(&'static str, Fault)> {
        vec![
            ("protocol", self.protocol(Protocol::Mqtt)),
            ("failure_policy", self.failure_policy()),
            ("service", self.service()),
            ("ejection", self.ejection()),
            ("token", self.token()),
            ("tcp_proxy", self.tcp_proxy()),
        ]
    }

    fn check_http(&self) -> Vec<(&'static str, Fault)> {
        vec![
            ("protocol", self.protocol(Protocol::Http)),
            ("websocket", self.websocket()),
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
        ]
    }

    fn protocol(&self, expected: Protocol) -> Fault {
        let finding = match expected {
            Protocol::Http => {
                "an HTTP filter has `\"protocol\": \"mqtt\"`, so it refuses every request"
            }
            Protocol::Mqtt => {
                "a network filter lacks `\"protocol\": \"mqtt\"`, so it closes every connection"
            }
        };
        (self.config.protocol != expected).then(|| (Problem, finding.into()))
    }

    fn tcp_proxy(&self) -> Fault {
        let finding = "no `tcp_proxy` follows it; put Weir just before that filter";
        (!self.after.iter().any(|it| it.is::<TcpProxy>())).then(|| (Problem, finding.into()))
    }

    fn websocket(&self) -> Fault {
        let limits = ["request_body_buffer_limit", "per_request_buffer_limit_bytes"];
        let has_room = limits.iter().any(|name| has_field(self.routes_json(), name));
        let finding = "no route has `request_body_buffer_limit`, so a WebSocket is reset if over 1 MB \
                       of MQTT arrives while a packet waits for its verdict; set it to 33554432";
        let is_needed = self.config.protocol == Protocol::Http && self.config.reads_mqtt();
        (is_needed && !has_room).then(|| (Warning, finding.into()))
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
