//! `weir render envoy`.

use std::{net::IpAddr, path::PathBuf, time::Duration};

use anyhow::Result;
use serde_json::{Value, json};
use weir_core::{config::Span, idempotency::carried};

use super::{
    Address,
    parts::{self, typed},
};
use crate::files::read_config;

const APPLICATION: &str = "application";
const DEFAULT_BUFFER_BYTES: usize = 1 << 20;
const FILTER: &str = "weir";
/// Envoy's own default.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct Args {
    /// The filter JSON.
    file: PathBuf,
    /// Where Envoy finds weir.wasm.
    #[arg(long, value_name = "PATH", default_value = "dist/weir.wasm")]
    module: String,
    /// Where Envoy takes requests.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8080")]
    listen: Address,
    /// Where Envoy serves its admin endpoint.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:9901")]
    admin: Address,
    /// Where the application is.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8000")]
    application: Address,
    /// Where `weir serve` is.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7070")]
    service: Address,
    /// End a stream on which nothing has happened for this long, as one does whose filter has
    /// trapped. Default: 5m, or just over the longest `detach.timeout`.
    #[arg(long, value_name = "TIME")]
    idle_timeout: Option<Span>,
}

impl Address {
    fn socket(&self) -> Value {
        json!({ "socket_address": { "address": self.host, "port_value": self.port } })
    }

    /// It speaks as the client did. So gRPC gets HTTP/2, and callouts get HTTP/1.1, which costs less.
    fn cluster(&self, name: &str) -> Value {
        let either = json!({ "http_protocol_options": {}, "http2_protocol_options": {} });
        let protocol = json!({ "use_downstream_protocol_config": either });
        let mut cluster = parts::cluster(name, self.socket());
        if self.host.parse::<IpAddr>().is_err() {
            cluster["type"] = "STRICT_DNS".into();
            cluster["dns_lookup_family"] = "V4_PREFERRED".into();
        }
        cluster["typed_extension_protocol_options"] = parts::http_options(protocol);
        cluster
    }
}

pub fn render(args: &Args) -> Result<Value> {
    let (config, json) = read_config(&args.file)?;
    let mut clusters = vec![args.application.cluster(APPLICATION)];
    let mut routes = vec![
        json!({ "name": APPLICATION, "match": { "prefix": "/" }, "route": { "cluster": APPLICATION } }),
    ];
    if let Some(timeout) = parts::longest_detach(&config) {
        // A route's default of 15 s would cut a detached request short.
        routes[0]["route"]["timeout"] = parts::seconds(timeout).into();
    }
    if let Some(service) = &config.service {
        clusters.push(args.service.cluster(&service.cluster));
        if config.grpc_replay {
            routes.insert(0, parts::mirror_route(&service.cluster));
        }
    }
    let routes =
        json!({ "virtual_hosts": [{ "name": "all", "domains": ["*"], "routes": routes }] });

    let code = json!({ "local": { "filename": args.module } });
    let wasm = parts::wasm(FILTER, &config, &json, code, carried::TARGET_LISTENER);
    let mut filters = vec![json!({ "name": FILTER, "typed_config": wasm }), parts::router()];
    if config.goes_by_route() {
        filters.insert(0, parts::route_refresher());
    }
    let manager = json!({
        "stat_prefix": "ingress",
        // Otherwise Envoy takes the client's address from a header that the client wrote.
        "use_remote_address": true,
        "stream_idle_timeout": parts::idle_timeout(&config, args.idle_timeout, IDLE_TIMEOUT),
        "upgrade_configs": [{ "upgrade_type": "websocket" }],
        "route_config": routes,
        "http_filters": filters,
    });
    let mut listeners = vec![
        json!({ "name": "ingress", "address": args.listen.socket(), "filter_chains": parts::filter_chains(manager) }),
    ];
    // Envoy itself holds a keyed body while it is claimed, and answers 413 to one over this limit.
    let largest_body = config.idempotency.iter().map(|rule| rule.max_body.0).max();
    if let Some(bytes) = largest_body.filter(|&bytes| bytes > DEFAULT_BUFFER_BYTES) {
        listeners[0]["per_connection_buffer_limit_bytes"] = bytes.into();
    }
    for name in parts::detach_clusters(&config) {
        listeners.push(parts::detach_listener(name, ("route_config", routes.clone())));
        clusters.push(parts::detach_cluster(name));
    }

    Ok(json!({
        "admin": { "address": args.admin.socket() },
        "bootstrap_extensions": [{
            "name": "envoy.bootstrap.internal_listener",
            "typed_config": typed("bootstrap.internal_listener.v3.InternalListener", json!({})),
        }],
        "static_resources": { "listeners": listeners, "clusters": clusters },
    }))
}
