//! Where in one of Istio's proxies the filter goes.

use anyhow::{Result, bail, ensure};
use weir_core::config::{Policy, Protocol};

use super::{
    detach,
    envoy_filter::{Context, FilterChainMatch, ListenerMatch},
    host_port::HostPort,
    proxies::Proxies,
};

/// A waypoint's only listener for traffic.
const MAIN_INTERNAL: &str = "main_internal";
const HTTPS_PORTS: [u16; 2] = [443, 8443];

#[derive(clap::Args)]
#[command(mut_group("proxies", |group| group.required(true)))]
#[command(group = clap::ArgGroup::new("edge").args(["gateway", "gateway_name"]).multiple(true).requires("port"))]
pub struct Placement {
    #[command(flatten)]
    pub proxies: Proxies,
    /// Guard only this port, as the pod listens on it.
    #[arg(long, conflicts_with = "waypoint")]
    port: Option<u16>,
    /// The pods are an ingress gateway, not a workload with sidecars.
    #[arg(long, conflicts_with = "waypoint")]
    gateway: bool,
    /// Guard only the gateway's TLS server for this host, as the Gateway writes it. For `*`, that
    /// must be the port's only server.
    #[arg(long, value_name = "HOST", requires = "edge")]
    sni: Option<String>,
    /// The name of the gateway's routes for this server, as `istioctl proxy-config routes` lists
    /// it. Default, for plain HTTP: `http.PORT`.
    #[arg(long, value_name = "NAME", requires = "edge")]
    routes: Option<String>,
    /// Guard only this Service of the waypoint, by its full name and its port.
    #[arg(long, value_name = "HOST:PORT", requires = "waypoint")]
    for_service: Option<HostPort>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Sidecar,
    Gateway,
    Waypoint,
}

impl Placement {
    pub fn role(&self) -> Role {
        match &self.proxies {
            Proxies { waypoint: Some(_), .. } => Role::Waypoint,
            Proxies { gateway_name: None, .. } if !self.gateway => Role::Sidecar,
            _ => Role::Gateway,
        }
    }

    pub fn context(&self) -> Context {
        if self.role() == Role::Gateway { Context::Gateway } else { Context::SidecarInbound }
    }

    pub fn check(&self, config: &Policy) -> Result<()> {
        ensure!(
            config.protocol == Protocol::Http || self.port.is_some() || self.for_service.is_some(),
            "expected --port, or for a waypoint --for-service, since other TCP ports carry no MQTT"
        );
        self.for_service.iter().try_for_each(|it| it.ensure_full_name("--for-service"))?;
        let names_routes = config.grpc_replay || !detach::cluster_names(config).is_empty();
        match (self.role(), &self.routes, &self.sni) {
            _ if !names_routes => Ok(()),
            (Role::Waypoint, ..) => bail!(
                "--waypoint: leave `detach` and `grpc_replay` out, since no patch can share or change a waypoint's routes"
            ),
            (Role::Gateway, None, _) if self.is_https(config) => {
                bail!(
                    "expected --routes for an HTTPS server; for plain HTTP on this port, give --routes http.PORT"
                )
            }
            (Role::Gateway, Some(routes), None) if routes.starts_with("https.") => {
                bail!(
                    "expected --sni, since each HTTPS server has routes of its own; for the server of all hosts, give --sni '*'"
                )
            }
            _ => Ok(()),
        }
    }

    pub fn is_https(&self, config: &Policy) -> bool {
        let detaches_tls =
            config.idempotency.iter().flat_map(|rule| &rule.detach).any(|detach| detach.tls);
        let guess = || {
            self.sni.is_some()
                || detaches_tls
                || self.port.is_some_and(|port| HTTPS_PORTS.contains(&port))
        };
        self.role() == Role::Gateway
            && self.routes.as_ref().map_or_else(guess, |name| name.starts_with("https."))
    }

    /// `None` for all of the context's listeners.
    pub fn listeners(&self) -> Option<ListenerMatch> {
        match self.role() {
            Role::Sidecar => None,
            Role::Gateway => Some(ListenerMatch { port_number: self.port, ..Default::default() }),
            Role::Waypoint => {
                Some(ListenerMatch { name: Some(MAIN_INTERNAL), ..Default::default() })
            }
        }
    }

    pub fn chains(&self, protocol: Protocol) -> ListenerMatch {
        let kind = if protocol == Protocol::Http { "http" } else { "tcp" };
        let chain = FilterChainMatch {
            name: self
                .for_service
                .as_ref()
                .map(|it| format!("inbound-vip|{}|{kind}|{}", it.port, it.host)),
            // Istio gives the server of all hosts a chain with no name to match.
            sni: self.sni.clone().filter(|host| host != "*"),
            // `portNumber` would miss the listener on which HBONE arrives.
            destination_port: self.port.filter(|_| self.role() == Role::Sidecar),
            filter: None,
        };
        ListenerMatch { filter_chain: Some(chain), ..self.listeners().unwrap_or_default() }
    }

    pub fn gateway_routes(&self) -> Option<String> {
        let port = self.port.filter(|_| self.role() == Role::Gateway)?;
        Some(self.routes.clone().unwrap_or_else(|| format!("http.{port}")))
    }
}
