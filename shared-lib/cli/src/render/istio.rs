//! `weir render istio`.
//!
//! It takes an EnvoyFilter, because a WasmPlugin cannot set `allow_on_headers_stop_iteration`.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use serde_json::json;
use weir_core::{
    config::{Policy, Protocol, Span},
    idempotency::carried,
};

use super::{
    detach,
    envoy_filter::{ConfigPatch, EnvoyFilter, ListenerJson, Metadata, Operation, PatchValue},
    host_port::HostPort,
    parts,
    placement::{Placement, Role},
};
use crate::{
    checks::buffer,
    envoy::{
        any::{to_json, type_url},
        connection_manager::{ConnectionManager, Http2Options},
        discovery::{ApiVersion, ConfigSource, ExtensionConfigSource, Rds},
        duration::Seconds,
        http_filters::{DataSource, HttpFilter, ROUTER, Rbac},
        listener::{Listener, NetworkFilter},
        network_filters::{NetworkRbac, TCP_PROXY},
        wasm::{AsyncDataSource, HttpUri, NetworkWasm, Wasm},
    },
    files::read_config,
};

#[derive(clap::Args)]
pub struct Args {
    /// The filter JSON. Its cluster names are replaced by Istio's.
    file: PathBuf,
    /// Where the proxy gets weir.wasm: an oci://, https:// or http:// URL, or a path in its container.
    #[arg(long, value_name = "URL")]
    module: String,
    /// The SHA-256 of weir.wasm; for an oci:// URL, the digest of its linux/amd64 manifest.
    #[arg(long, value_name = "HEX", value_parser = sha256)]
    sha256: Option<String>,
    /// The Kubernetes namespace of the pods.
    #[arg(long, short, value_name = "NAME")]
    namespace: String,
    #[command(flatten)]
    placement: Placement,
    /// The EnvoyFilter's name. Default: `weir-` and the filter JSON's namespace, with `-mqtt` for MQTT.
    #[arg(long)]
    name: Option<String>,
    /// The Kubernetes service of `weir serve`, by its full name.
    #[arg(long, value_name = "HOST:PORT")]
    #[arg(default_value = parts::ISTIO_SERVICE)]
    service: HostPort,
    /// Run before authentication and authorisation, which suits only limits by address or header.
    #[arg(long)]
    before_authn: bool,
    /// End a stream on which nothing has happened for this long, as one does whose filter has
    /// trapped. Istio ends none. Default: 1h, or just over the longest `detach.timeout`.
    #[arg(long, value_name = "TIME")]
    idle_timeout: Option<Span>,
}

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
    args.placement.check(&config)?;
    args.service.ensure_full_name("--service")?;
    ensure!(!is_mqtt || !args.before_authn, "--before-authn: expected a filter JSON for HTTP");
    let suffix = if is_mqtt { "-mqtt" } else { "" };
    let default_name =
        || format!("weir-{}{suffix}", config.namespace.to_lowercase().replace('_', "-"));
    let name = args.name.clone().unwrap_or_else(default_name);
    let service = args.service.istio_cluster();
    let detached = format!("{name}-detached");
    let json = parts::with_clusters(&json, Some(&service), |_| detached.clone())?;

    let role = args.placement.role();
    let target =
        if role == Role::Gateway { carried::TARGET_LISTENER } else { carried::TARGET_APPLICATION };
    let weir = parts::weir_filter(&name, &name, &config, &json, args.code()?, target);
    // The agent downloads a module only for a filter that is delivered this way.
    let mut patches = vec![args.patch(Operation::Add, weir)];
    if is_mqtt {
        patches.push(args.insert_network_filter(&name));
    } else {
        patches.extend([args.insert_filter(&name), args.prepare_managers(&config)]);
    }
    if !detach::cluster_names(&config).is_empty() {
        patches.extend(args.detach(&detached));
    }
    if config.grpc_replay {
        let patch = args.patch(Operation::InsertFirst, parts::mirror_route(&service));
        patches.push(patch.in_routes(args.placement.gateway_routes()));
    }
    patches.extend(args.raise_buffer(&config));
    let mut detaching = config.idempotency.iter().flat_map(|rule| &rule.detach);
    if args.placement.is_https(&config) && detaching.any(|detach| !detach.tls) {
        eprintln!(
            "warning: requests over TLS are routed, not detached; if no route uses a fact of their connection, set `detach.tls`"
        );
    }

    let mut metadata = Metadata::new(&name, &args.namespace);
    if role != Role::Sidecar && config.service.is_some() {
        // A gateway or a waypoint may be sent only the clusters that its routes name.
        let host = args.service.host.clone();
        metadata.annotations.insert("envoyfilter.istio.io/referenced-services", host);
    }
    Ok(EnvoyFilter::new(metadata, args.placement.proxies.target(), patches))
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
        ConfigPatch::new(self.placement.context(), operation, value)
    }

    /// Unlike plain Envoy, Istio needs no `weir-route` filter: its `fault` and `cors` filters ask
    /// for the route, after authentication and before Weir.
    fn insert_filter(&self, name: &str) -> ConfigPatch {
        let filter = discovered(name, [type_url::<Wasm>(), type_url::<Rbac>()]);
        // Not relative to `jwt_authn` or `rbac`: with no policy they are absent, and so would Weir be.
        let chains = self.placement.chains(Protocol::Http);
        if self.before_authn {
            self.patch(Operation::InsertFirst, filter).in_listeners(chains.at_connection_manager())
        } else {
            self.patch(Operation::InsertBefore, filter).in_listeners(chains.at_http_filter(ROUTER))
        }
    }

    fn insert_network_filter(&self, name: &str) -> ConfigPatch {
        let filter = discovered(name, [type_url::<NetworkWasm>(), type_url::<NetworkRbac>()]);
        let at_proxy = self.placement.chains(Protocol::Mqtt).at_network_filter(TCP_PROXY);
        self.patch(Operation::InsertBefore, NetworkFilter(filter)).in_listeners(at_proxy)
    }

    fn prepare_managers(&self, config: &Policy) -> ConfigPatch {
        let window = self.buffer_bytes(config).filter(|_| self.placement.role() == Role::Gateway);
        let manager = NetworkFilter::from(ConnectionManager {
            stream_idle_timeout: Some(parts::idle_timeout(
                config,
                self.idle_timeout,
                parts::LONG_IDLE_TIMEOUT,
            )),
            http2_protocol_options: window
                .map(|bytes| Http2Options { initial_stream_window_size: Some(bytes) }),
            ..Default::default()
        });
        self.patch(Operation::Merge, manager)
            .in_listeners(self.placement.chains(Protocol::Http).at_connection_manager())
    }

    /// `None` if Istio's own will do. A gateway's may be as small as 32 KB.
    fn buffer_bytes(&self, config: &Policy) -> Option<usize> {
        let is_sure =
            if self.placement.role() == Role::Gateway { 0 } else { buffer::DEFAULT_BYTES };
        Some(buffer::needed_bytes(config))
            .filter(|&needed| needed > is_sure)
            .map(|it| it.max(buffer::DEFAULT_BYTES))
    }

    fn raise_buffer(&self, config: &Policy) -> Option<ConfigPatch> {
        let listener = Listener {
            per_connection_buffer_limit_bytes: Some(self.buffer_bytes(config)?),
            ..Default::default()
        };
        Some(
            self.placement
                .listeners()
                .into_iter()
                .fold(self.patch(Operation::Merge, listener), ConfigPatch::in_listeners),
        )
    }

    fn detach(&self, name: &str) -> Vec<ConfigPatch> {
        let Some(route_config_name) = self.placement.gateway_routes() else {
            return vec![self.patch(Operation::Add, detach::sidecar_cluster(name))];
        };
        // The same as Istio's own listener has, so that the two share one subscription.
        let config_source = ConfigSource { resource_api_version: Some(ApiVersion::V3), ..ads() };
        let routing = json!({ "rds": Rds { route_config_name, config_source } });
        let listener = detach::listener(name, &routing, &to_json(&HttpFilter::router()));
        vec![
            self.patch(Operation::Add, ListenerJson(listener)),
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
