//! Checks one Weir filter against its own settings and the filters around it.

use weir_core::config::Protocol;

use super::{
    buffer, detach,
    installed::{InstalledFilter, as_weir},
    report::{
        Fault,
        Level::{Problem, Warning},
    },
    rerouting, routes,
    search::has_field,
};
use crate::envoy::{
    duration::Seconds,
    http_filters::{HttpFilter, JwtAuthentication},
    network_filters::TcpProxy,
    wasm::FailurePolicy,
};

impl InstalledFilter<'_> {
    pub fn check_network(&self) -> Vec<(&'static str, Fault)> {
        vec![
            ("protocol", self.protocol(Protocol::Mqtt)),
            ("failure_policy", self.failure_policy()),
            ("service", self.service()),
            ("ejection", self.ejection()),
            ("token", self.token()),
            ("tcp_proxy", self.tcp_proxy()),
        ]
    }

    pub fn check_http(&self) -> Vec<(&'static str, Fault)> {
        vec![
            ("protocol", self.protocol(Protocol::Http)),
            ("websocket", self.websocket()),
            ("flag", self.flag()),
            ("failure_policy", self.failure_policy()),
            ("service", self.service()),
            ("ejection", self.ejection()),
            ("token", self.token()),
            ("idle_timeout", self.idle_timeout()),
            ("buffer", buffer::check(self)),
            ("upgrades", self.upgrades()),
            ("detach", detach::check(self)),
            ("mirroring", routes::mirroring(self)),
            ("grpc_replay", routes::grpc_replay(self)),
            ("retries", routes::retries(self)),
            ("route", rerouting::check(self)),
            ("disabled", routes::disabled(self)),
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
                "an HTTP filter has `\"protocol\": \"mqtt\"`, so it refuses every request; remove that, or put the filter before `tcp_proxy`"
            }
            Protocol::Mqtt => {
                "a network filter lacks `\"protocol\": \"mqtt\"`, so it closes every connection; add that, or make it an HTTP filter"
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

    fn upgrades(&self) -> Fault {
        let chains = self.manager.upgrade_configs.iter().flatten();
        let has_weir = |it: &HttpFilter| self.proxy.typed_config(it).and_then(as_weir).is_some();
        let bypass = chains
            .into_iter()
            .find(|it| !it.filters.is_empty() && !it.filters.iter().any(has_weir))?;
        let name = &bypass.upgrade_type;
        Some((
            Problem,
            format!(
                "a `{name}` upgrade has filters of its own, and bypasses Weir; add Weir to them"
            ),
        ))
    }

    fn flag(&self) -> Fault {
        let finding = "`allow_on_headers_stop_iteration` is not set, so keyed requests get 408; set it \
                       to true. A WasmPlugin cannot, and Istio before 1.28 drops it";
        (!self.plugin.allow_on_headers_stop_iteration).then(|| (Problem, finding.into()))
    }

    fn failure_policy(&self) -> Fault {
        let finding = "the filter never recovers from a trap; set `failure_policy` to FAIL_RELOAD";
        (self.plugin.failure_policy != Some(FailurePolicy::FailReload))
            .then(|| (Warning, finding.into()))
    }

    fn service(&self) -> Fault {
        let cluster = &self.config.service.as_ref()?.cluster;
        let fault = match self.proxy.cluster(cluster) {
            None => {
                "is unknown to Envoy; add it with `weir render` or, in Istio, correct `--service` or list its namespace in the Sidecar resource"
            }
            Some(_) if self.proxy.host_count(cluster) == Some(0) => {
                "has no hosts; start `weir serve`, or correct the cluster's host name"
            }
            Some(_) => return None,
        };
        Some((Problem, format!("the service's cluster {cluster:?} {fault}")))
    }

    fn ejection(&self) -> Fault {
        let name = &self.config.service.as_ref()?.cluster;
        let (cluster, hosts) = (self.proxy.cluster(name)?.json(), self.proxy.host_count(name)?);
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
        let finding = format!("`host_env_keys` lacks {name}, so the filter has no token; add it");
        (!is_passed).then_some((Warning, finding))
    }

    fn idle_timeout(&self) -> Fault {
        let finding = "`stream_idle_timeout` is off, so a request that was paused when the filter \
                       trapped never ends; set one";
        (self.manager.stream_idle_timeout == Some(Seconds::ZERO)).then(|| (Problem, finding.into()))
    }

    fn authn(&self) -> Fault {
        let mut tags = self.config.tags.iter();
        let (tag, _) = tags.find(|(_, tag)| tag.source.is_jwt())?;
        let payload = self.config.jwt_payload.as_str();
        let is_verified = (self.before.iter().filter_map(|it| it.unpack::<JwtAuthentication>()))
            .filter(JwtAuthentication::has_requirements)
            .flat_map(|authn| authn.providers.into_values())
            .any(|provider| provider.payload_in_metadata.as_deref() == Some(payload));
        let finding = format!(
            "the tag `{tag}` is always missing: nothing verifies a token. Put a `jwt_authn` filter \
             before this one, with a rule and `payload_in_metadata: {payload}`, or render with `--jwks`. To leave the listener {:?} unguarded, name the others with `--listener`",
            self.listener.name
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
            "it runs before {late}, which never sees replays, cached answers or detached requests; put Weir last"
        );
        answers_requests.then_some((Problem, finding))
    }

    fn address(&self) -> Fault {
        let finding = "`use_remote_address` is off, so `address` is the last entry of \
                       x-forwarded-for, which a client that connects directly can forge; turn it on";
        (self.config.goes_by_address() && self.manager.use_remote_address != Some(true))
            .then(|| (Warning, finding.into()))
    }
}
