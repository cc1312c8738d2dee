//! `weir render istio`.
//!
//! It takes an EnvoyFilter, because a WasmPlugin cannot set `allow_on_headers_stop_iteration`.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use weir_core::{
    config::{Config, Span},
    idempotency::carried,
};

use super::{Address, parts};
use crate::files::{pair, read_config};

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
    /// The EnvoyFilter's name. Default: `weir-` and the filter JSON's namespace.
    #[arg(long)]
    name: Option<String>,
    /// The Kubernetes service of `weir serve`, by its full name.
    #[arg(long, value_name = "HOST:PORT")]
    #[arg(default_value = "weir.weir-system.svc.cluster.local:7070")]
    service: Address,
    /// Guard only this port, as the pod listens on it.
    #[arg(long)]
    port: Option<u16>,
    /// The pods are an ingress gateway, not a workload with sidecars.
    #[arg(long, requires = "port")]
    gateway: bool,
    /// Guard only the gateway's HTTPS server for this host.
    #[arg(long, value_name = "HOST", requires_all = ["gateway", "routes"])]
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

pub fn render(args: &Args) -> Result<Value> {
    let (config, json) = read_config(&args.file)?;
    if args.before_authn {
        check_it_needs_no_authn(&config)?;
    }
    let usual_name = || format!("weir-{}", config.namespace.to_lowercase().replace('_', "-"));
    let name = args.name.clone().unwrap_or_else(usual_name);
    let service = format!("outbound|{}||{}", args.service.port, args.service.host);
    let detached = format!("{name}-detached");
    let json = with_clusters(&json, &service, &detached)?;

    let target = if args.gateway { carried::TARGET_LISTENER } else { carried::TARGET_APPLICATION };
    let wasm = parts::wasm(&name, &config, &json, args.code()?, target);
    let mut patches = vec![
        // The agent downloads a module only for a filter that is delivered this way.
        args.patch("EXTENSION_CONFIG", "ADD", json!({ "name": name, "typed_config": wasm })),
        args.insert_filter(&name),
        args.end_idle_streams(&config),
    ];
    if !parts::detach_clusters(&config).is_empty() {
        patches.extend(args.detach(&detached));
    }
    if config.grpc_replay {
        patches.push(args.insert_mirror_route(&service));
    }

    let mut metadata = json!({ "name": name, "namespace": args.namespace });
    if args.gateway && config.service.is_some() {
        // A gateway may be sent only the clusters that its routes name.
        metadata["annotations"] =
            json!({ "envoyfilter.istio.io/referenced-services": args.service.host });
    }
    Ok(envoy_filter(&metadata, &args.selector, &patches))
}

pub fn envoy_filter(metadata: &Value, selector: &[(String, String)], patches: &[Value]) -> Value {
    let labels: BTreeMap<_, _> = selector.iter().cloned().collect();
    json!({
        "apiVersion": "networking.istio.io/v1alpha3",
        "kind": "EnvoyFilter",
        "metadata": metadata,
        "spec": { "workloadSelector": { "labels": labels }, "configPatches": patches },
    })
}

fn check_it_needs_no_authn(config: &Config) -> Result<()> {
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
    fn code(&self) -> Result<Value> {
        match (self.module.split_once("://"), &self.sha256) {
            (None, None) => return Ok(json!({ "local": { "filename": self.module } })),
            (None, Some(_)) => bail!("--sha256: Envoy does not check a module that is a file"),
            (Some(("http" | "https", _)), None) => bail!("expected --sha256 with this --module"),
            (Some(("http" | "https" | "oci", _)), _) => {}
            (Some(_), _) => bail!("--module: expected oci://, https://, http:// or a path"),
        }
        // The agent fetches it, not Envoy, so the cluster is never used.
        let mut remote =
            json!({ "http_uri": { "uri": self.module, "cluster": "_", "timeout": "30s" } });
        if let Some(digest) = &self.sha256 {
            remote["sha256"] = digest.as_str().into();
        }
        Ok(json!({ "remote": remote }))
    }

    fn patch(&self, apply_to: &str, operation: &str, value: Value) -> Value {
        json!({
            "applyTo": apply_to,
            "match": { "context": if self.gateway { "GATEWAY" } else { "SIDECAR_INBOUND" } },
            "patch": { "operation": operation, "value": value },
        })
    }

    fn insert_filter(&self, name: &str) -> Value {
        // When a download fails, the agent delivers an RBAC filter that denies everything.
        let types = ["wasm.v3.Wasm", "rbac.v3.RBAC"]
            .map(|name| parts::type_url(&format!("filters.http.{name}")));
        let source = json!({ "ads": {}, "initial_fetch_timeout": "0s" });
        let filter = json!({
            "name": name,
            "config_discovery": { "config_source": source, "type_urls": types },
        });

        let mut listener = self.connection_managers();
        // Not relative to `jwt_authn` or `rbac`: with no policy they are absent, and so would Weir be.
        let mut patch = if self.before_authn {
            self.patch("HTTP_FILTER", "INSERT_FIRST", filter)
        } else {
            listener["filterChain"]["filter"]["subFilter"]["name"] = parts::ROUTER.into();
            self.patch("HTTP_FILTER", "INSERT_BEFORE", filter)
        };
        patch["match"]["listener"] = listener;
        patch
    }

    fn end_idle_streams(&self, config: &Config) -> Value {
        let timeout = parts::idle_timeout(config, self.idle_timeout, IDLE_TIMEOUT);
        let manager = parts::connection_manager(json!({ "stream_idle_timeout": timeout }));
        let mut patch = self.patch("NETWORK_FILTER", "MERGE", manager);
        patch["match"]["listener"] = self.connection_managers();
        patch
    }

    /// The listener match for those that get the filter.
    fn connection_managers(&self) -> Value {
        let mut listener = json!({});
        if let Some(port) = self.port {
            listener["portNumber"] = port.into();
        }
        if let Some(host) = &self.sni {
            listener["filterChain"]["sni"] = host.as_str().into();
        }
        listener["filterChain"]["filter"]["name"] = parts::CONNECTION_MANAGER.into();
        listener
    }

    fn insert_mirror_route(&self, service: &str) -> Value {
        let mut patch = self.patch("HTTP_ROUTE", "INSERT_FIRST", parts::mirror_route(service));
        if let Some(routes) = self.gateway_routes() {
            patch["match"]["routeConfiguration"]["name"] = routes.into();
        }
        patch
    }

    fn gateway_routes(&self) -> Option<String> {
        let port = self.port.filter(|_| self.gateway)?;
        Some(self.routes.clone().unwrap_or_else(|| format!("http.{port}")))
    }

    fn detach(&self, name: &str) -> Vec<Value> {
        let Some(routes) = self.gateway_routes() else {
            return vec![self.patch("CLUSTER", "ADD", sidecar_detach_cluster(name))];
        };
        let rds = json!({
            "route_config_name": routes,
            // The same as Istio's own listener has, so that the two share one subscription.
            "config_source": { "ads": {}, "initial_fetch_timeout": "0s", "resource_api_version": "V3" },
        });
        vec![
            self.patch("LISTENER", "ADD", parts::detach_listener(name, ("rds", rds))),
            self.patch("CLUSTER", "ADD", parts::detach_cluster(name)),
        ]
    }
}

/// Istio's inbound cluster connects to where the client's connection was headed. A callout has no
/// such connection, so this twin reads the address from a header, which the filter always writes.
fn sidecar_detach_cluster(name: &str) -> Value {
    let upstream_codec = json!({
        "name": "envoy.filters.http.upstream_codec",
        "typed_config": parts::typed("filters.http.upstream_codec.v3.UpstreamCodec", json!({})),
    });
    // Only the application's own answers pass an upstream filter, and a callout is tried once.
    let options = json!({
        "explicit_http_config": { "http_protocol_options": {} },
        // Node.js and others close an idle connection after 5 s. A request that meets the close
        // would have an unknown outcome.
        "common_http_protocol_options": { "idle_timeout": "1s" },
        "http_filters": [parts::detach_mutation(&[], "1 via_upstream"), upstream_codec],
    });
    json!({
        "name": name,
        "type": "ORIGINAL_DST",
        "lb_policy": "CLUSTER_PROVIDED",
        "original_dst_lb_config": { "use_http_header": true },
        "connect_timeout": "1s",
        "circuit_breakers": parts::no_circuit_breaker(),
        // From any other address, Istio's iptables rules would send the request back to Envoy.
        "upstream_bind_config": {
            "source_address": { "address": "127.0.0.6", "port_value": 0 },
            "extra_source_addresses": [{ "address": { "address": "::6", "port_value": 0 } }],
        },
        "typed_extension_protocol_options": parts::http_options(options),
    })
}
