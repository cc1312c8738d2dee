//! `weir render reporter`.

use serde_json::{Value, json};

use super::{istio::envoy_filter, parts};
use crate::files::pair;

#[derive(clap::Args)]
pub struct Args {
    /// The Kubernetes namespace of the backend's pods. With it, the output is an EnvoyFilter.
    #[arg(long, short, value_name = "NAME", requires = "selector")]
    namespace: Option<String>,
    /// A label of those pods. May be repeated.
    #[arg(long, short = 'l', value_name = "LABEL=VALUE", value_parser = pair, requires = "namespace")]
    selector: Vec<(String, String)>,
    /// The EnvoyFilter's name.
    #[arg(long, default_value = "weir-reporter")]
    name: String,
}

pub fn render(args: &Args) -> Value {
    let Some(namespace) = &args.namespace else { return parts::reporter() };
    let listener = json!({ "filterChain": { "filter": { "name": parts::CONNECTION_MANAGER } } });
    let patch = json!({
        "applyTo": "HTTP_FILTER",
        "match": { "context": "SIDECAR_INBOUND", "listener": listener },
        "patch": { "operation": "INSERT_FIRST", "value": parts::reporter() },
    });
    envoy_filter(&json!({ "name": args.name, "namespace": namespace }), &args.selector, &[patch])
}
