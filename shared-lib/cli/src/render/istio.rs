//! `weir render istio`.
//!
//! It takes an EnvoyFilter, because a WasmPlugin cannot set `allow_on_headers_stop_iteration`.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use weir_core::{
    config::{Policy, Protocol, Span},
    idempotency::carried,
};

use super::{
    detach::{self, Routes},
    envoy_filter::{
        ConfigPatch, Context, EnvoyFilter, ListenerMatch, Metadata, Operation, PatchValue,
    },
    host_port::HostPort,
    parts,
};
use crate::{
    envoy::{
        any::type_url,
        connection_manager::ConnectionManager,
        discovery::{ApiVersion, ConfigSource, ExtensionConfigSource, Rds},
        duration::Seconds,
        http_filters::{DataSource, HttpFilter, ROUTER, Rbac},
        listener::NetworkFilter,
        network_filters::{NetworkRbac, TCP_PROXY},
        wasm::{AsyncDataSource, HttpUri, NetworkWasm, Wasm},
    },
    files::{pair, read_config},
};

#[derive(clap::Args)]
pub struct Args {
    /// The filter JSON. Its cluster names are replaced by Istio's.
    file: PathBuf,
    /// Where the proxy gets weir.wasm: an oci://, https:// or http:// URL, or a path in its container.
    #[arg(long, value_name = "URL")]
    module: String,
    /// The SHA-256 of weir.wasm; for an oci:// URL, the digest of the image.
    #[arg(long, value_name = "HEX", value_parser = sha256)]
    sha256: Option<String>,
    /// The Kubernetes namespace of the pods.
    #[arg(long, short, value_name = "NAME")]
    namespace: String,
    /// A label of the pods. May be repeated.
    #[arg(long, short = 'l', value_name = "LABEL=VALUE", value_parser = pair, required = true)]
    selector: Vec<(String, String)>,
    /// The EnvoyFilter's name. Default: `weir-` and the filter JSON's namespace, with `-mqtt` for MQTT.
    #[arg(long)]
    name: Option<String>,
    /// The Kubernetes service of `weir serve`, by its full name.
    #[arg(long, value_name = "HOST:PORT")]
    #[arg(default_value = parts::ISTIO_SERVICE)]
    service: HostPort,
    /// Guard only this port, as the pod listens on it.
    #[arg(long)]
    port: Option<u16>,
    /// The pods are an ingress gateway, not a workload with sidecars.
    #[arg(long, requires = "port")]
    gateway: bool,
    /// Guard only the gateway's TLS server for this host. HTTPS needs --routes too.
    #[arg(long, value_name = "HOST", requires = "gateway")]
    sni: Option<String>,
    /// The name of the gateway's routes for this port, as `istioctl proxy-config routes` lists
    /// it. Default: `http.PORT`.
    #[arg(long, value_name = "NAME", requires = "gateway")]
    routes: Option<String>,
    /// Run before authentication and authorisation, which suits only limits by address or header.
    #[arg(long)]
    before_authn: bool,
    /// End a stream on which nothing has happened for this long, as one does whose filter has
    /// trapped. Istio ends none. Default: 1h, or just over the longest `detach.timeout`.
    #[arg(long, value_name = "TIME")]
    idle_timeout: Option<Span>,
}

/// As long as Istio keeps an idle TCP connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3600);

fn sha256(text: &str) -> Result<String, &'static str> {
    let digest = hex::decode(text.trim_start_matches("sha256:")).ok();
    digest.filter(|digest| digest.len() == 32).map(hex::encode).ok_or("expected 64 hex digits")
}

pub fn render(args: &Args) -> Result<EnvoyFilter> {
    let (config, json) = read_config(&args.file)?;
    if args.before_authn {
        ensure_no_authn_needed(&config)?;
    }
    let is_mqtt = config.protocol == Protocol::Mqtt;
    ensure!(
        !is_mqtt || args.port.is_some(),
        "expected --port, since other TCP ports carry no MQTT"
    );
    ensure!(!is_mqtt || !args.before_authn, "--before-authn: expected a filter JSON for HTTP");
    ensure!(is_mqtt || args.sni.is_none() || args.routes.is_some(), "expected --routes with --sni");
    let suffix = if is_mqtt { "-mqtt" } else { "" };
    let default_name =
        || format!("weir-{}{suffix}", config.namespace.to_lowercase().replace('_', "-"));
    let name = args.name.clone().unwrap_or_else(default_name);
    let service = args.service.istio_cluster();
    let detached = format!("{name}-detached");
    let json = with_clusters(&json, &service, &detached)?;

    let target = if args.gateway { carried::TARGET_LISTENER } else { carried::TARGET_APPLICATION };
    let weir = parts::weir_filter(&name, &config, &json, args.code()?, target);
    // The agent downloads a module only for a filter that is delivered this way.
    let mut patches = vec![args.patch(Operation::Add, weir)];
    if is_mqtt {
        patches.push(args.insert_network_filter(&name));
    } else {
        patches.extend([args.insert_filter(&name), args.end_idle_streams(&config)]);
    }
    if !detach::cluster_names(&config).is_empty() {
        patches.extend(args.detach(&detached));
    }
    if config.grpc_replay {
        let patch = args.patch(Operation::InsertFirst, parts::mirror_route(&service));
        patches.push(patch.in_routes(args.gateway_routes()));
    }

    let mut metadata = Metadata::new(&name, &args.namespace);
    if args.gateway && config.service.is_some() {
        // A gateway may be sent only the clusters that its routes name.
        let host = args.service.host.clone();
        metadata.annotations.insert("envoyfilter.istio.io/referenced-services", host);
    }
    Ok(EnvoyFilter::new(metadata, &args.selector, patches))
}

fn ensure_no_authn_needed(config: &Policy) -> Result<()> {
    ensure!(
        config.idempotency.is_empty() && config.lookups.is_empty(),
        "--before-authn: expected only limits, because idempotency and lookups would answer \
         callers that nobody has authorised"
    );
    match config.tags.iter().find(|(_, tag)| tag.source.is_jwt()) {
        Some((name, _)) => bail!("--before-authn: the tag `{name}` needs a verified JWT"),
        None => Ok(()),
    }
}

fn with_clusters(json: &str, service: &str, detached: &str) -> Result<String> {
    let mut json: Value = serde_json::from_str(json)?;
    if let Some(cluster) = json.pointer_mut("/service/cluster") {
        *cluster = service.into();
    }
    let rules = json.get_mut("idempotency").and_then(Value::as_array_mut).into_iter().flatten();
    for cluster in rules.filter_map(|rule| rule.pointer_mut("/detach/cluster")) {
        *cluster = detached.into();
    }
    Ok(format!("{json:#}\n"))
}

impl Args {
    fn code(&self) -> Result<AsyncDataSource> {
        let module = self.module.clone();
        match (self.module.split_once("://"), &self.sha256) {
            (None, None) => return Ok(AsyncDataSource::Local(DataSource::Filename(module))),
            (None, Some(_)) => bail!("--sha256: Envoy does not check a module that is a file"),
            (Some(("http" | "https", _)), None) => bail!("expected --sha256 with this --module"),
            (Some(("http" | "https" | "oci", _)), _) => {}
            (Some(_), _) => bail!("--module: expected oci://, https://, http:// or a path"),
        }
        // The agent fetches it, not Envoy, so the cluster is never used.
        let http_uri = HttpUri { uri: module, cluster: "_", timeout: Seconds(30.0) };
        Ok(AsyncDataSource::Remote { http_uri, sha256: self.sha256.clone() })
    }

    fn patch(&self, operation: Operation, value: impl PatchValue) -> ConfigPatch {
        let context = if self.gateway { Context::Gateway } else { Context::SidecarInbound };
        ConfigPatch::new(context, operation, value)
    }

    /// Unlike plain Envoy, Istio needs no `weir-route` filter: its `fault` and `cors` filters ask
    /// for the route, after authentication and before Weir.
    fn insert_filter(&self, name: &str) -> ConfigPatch {
        let filter = discovered(name, [type_url::<Wasm>(), type_url::<Rbac>()]);
        // Not relative to `jwt_authn` or `rbac`: with no policy they are absent, and so would Weir be.
        if self.before_authn {
            self.patch(Operation::InsertFirst, filter).in_listeners(self.guarded_listeners())
        } else {
            let at_router = self.guarded_listeners().at_http_filter(ROUTER);
            self.patch(Operation::InsertBefore, filter).in_listeners(at_router)
        }
    }

    fn insert_network_filter(&self, name: &str) -> ConfigPatch {
        let filter = discovered(name, [type_url::<NetworkWasm>(), type_url::<NetworkRbac>()]);
        let at_proxy = ListenerMatch::at_network_filter(TCP_PROXY, self.port, self.sni.clone());
        self.patch(Operation::InsertBefore, NetworkFilter(filter)).in_listeners(at_proxy)
    }

    fn end_idle_streams(&self, config: &Policy) -> ConfigPatch {
        let manager = NetworkFilter::from(ConnectionManager {
            stream_idle_timeout: Some(parts::idle_timeout(config, self.idle_timeout, IDLE_TIMEOUT)),
            ..Default::default()
        });
        self.patch(Operation::Merge, manager).in_listeners(self.guarded_listeners())
    }

    fn guarded_listeners(&self) -> ListenerMatch {
        ListenerMatch::connection_managers(self.port, self.sni.clone())
    }

    fn gateway_routes(&self) -> Option<String> {
        let port = self.port.filter(|_| self.gateway)?;
        Some(self.routes.clone().unwrap_or_else(|| format!("http.{port}")))
    }

    fn detach(&self, name: &str) -> Vec<ConfigPatch> {
        let Some(route_config_name) = self.gateway_routes() else {
            return vec![self.patch(Operation::Add, detach::sidecar_cluster(name))];
        };
        // The same as Istio's own listener has, so that the two share one subscription.
        let config_source = ConfigSource { resource_api_version: Some(ApiVersion::V3), ..ads() };
        let routes = Routes::Discovered(Rds { route_config_name, config_source });
        vec![
            self.patch(Operation::Add, detach::listener(name, routes)),
            self.patch(Operation::Add, detach::listener_cluster(name)),
        ]
    }
}

/// When a download fails, the agent delivers an RBAC filter that denies everything.
fn discovered(name: &str, wasm_and_rbac: [String; 2]) -> HttpFilter {
    let source = ExtensionConfigSource { config_source: ads(), type_urls: wasm_and_rbac.into() };
    HttpFilter { name: name.into(), typed_config: None, config_discovery: Some(source) }
}

/// istiod, waited for with no timeout.
fn ads() -> ConfigSource {
    ConfigSource { initial_fetch_timeout: Some(Seconds::ZERO), ..Default::default() }
}
