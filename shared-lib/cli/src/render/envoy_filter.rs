//! Istio's `EnvoyFilter` resource.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;
use serde_with::skip_serializing_none;

use crate::envoy::{
    any::{Extension, to_json},
    cluster::Cluster,
    connection_manager::CONNECTION_MANAGER,
    http_filters::HttpFilter,
    listener::{Listener, NetworkFilter},
    route::Route,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct EnvoyFilter {
    api_version: &'static str,
    kind: &'static str,
    metadata: Metadata,
    spec: Spec,
}

pub enum Target<'t> {
    /// With none, every pod of the namespace but its waypoints.
    Labels(&'t [(String, String)]),
    /// A waypoint is a Gateway API gateway too, and takes no selector.
    Gateway(&'t str),
}

impl EnvoyFilter {
    pub fn new(metadata: Metadata, target: Target, config_patches: Vec<ConfigPatch>) -> Self {
        let mut spec = Spec { workload_selector: None, target_refs: None, config_patches };
        match target {
            Target::Labels([]) => {}
            Target::Labels(labels) => {
                spec.workload_selector =
                    Some(WorkloadSelector { labels: labels.iter().cloned().collect() });
            }
            Target::Gateway(name) => {
                spec.target_refs = Some([TargetRef {
                    group: "gateway.networking.k8s.io",
                    kind: "Gateway",
                    name: name.into(),
                }]);
            }
        }
        Self { api_version: "networking.istio.io/v1alpha3", kind: "EnvoyFilter", metadata, spec }
    }
}

#[derive(Serialize)]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<&'static str, String>,
}

impl Metadata {
    pub fn new(name: &str, namespace: &str) -> Self {
        Self { name: name.into(), namespace: namespace.into(), annotations: BTreeMap::new() }
    }
}

#[skip_serializing_none]
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    workload_selector: Option<WorkloadSelector>,
    target_refs: Option<[TargetRef; 1]>,
    config_patches: Vec<ConfigPatch>,
}

#[derive(Serialize)]
struct TargetRef {
    group: &'static str,
    kind: &'static str,
    name: String,
}

#[derive(Serialize)]
struct WorkloadSelector {
    labels: BTreeMap<String, String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ConfigPatch {
    apply_to: &'static str,
    r#match: Match,
    patch: Patch,
}

impl ConfigPatch {
    pub fn new<V: PatchValue>(context: Context, operation: Operation, value: V) -> Self {
        Self {
            apply_to: V::APPLY_TO,
            r#match: Match {
                context,
                proxy: None,
                listener: None,
                route_configuration: None,
                cluster: None,
            },
            patch: Patch { operation, value: to_json(&value) },
        }
    }

    pub fn in_listeners(mut self, listener: ListenerMatch) -> Self {
        self.r#match.listener = Some(listener);
        self
    }

    pub fn in_cluster(mut self, name: String) -> Self {
        self.r#match.cluster = Some(NameMatch { name });
        self
    }

    pub fn in_namespace(mut self, namespace: &str) -> Self {
        self.r#match.proxy =
            Some(ProxyMatch { metadata: [("NAMESPACE", namespace.into())].into() });
        self
    }

    /// `None` matches every route configuration.
    pub fn in_routes(mut self, name: Option<String>) -> Self {
        self.r#match.route_configuration = name.map(|name| NameMatch { name });
        self
    }
}

/// What a patch can carry. The type decides `applyTo`, so the two cannot disagree.
pub trait PatchValue: Serialize {
    const APPLY_TO: &str;
}

/// A listener with parts that have no type here.
#[derive(Serialize)]
pub struct ListenerJson(pub Value);

macro_rules! patch_values {
    ($($value:ty => $apply_to:literal),* $(,)?) => {$(
        impl PatchValue for $value {
            const APPLY_TO: &str = $apply_to;
        }
    )*};
}

patch_values! {
    Cluster => "CLUSTER",
    Extension => "EXTENSION_CONFIG",
    HttpFilter => "HTTP_FILTER",
    Listener => "LISTENER",
    ListenerJson => "LISTENER",
    NetworkFilter => "NETWORK_FILTER",
    Route => "HTTP_ROUTE",
}

#[derive(Serialize)]
struct Patch {
    operation: Operation,
    value: Value,
}

#[derive(Serialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Operation {
    Add,
    Merge,
    InsertFirst,
    InsertBefore,
}

#[skip_serializing_none]
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Match {
    context: Context,
    proxy: Option<ProxyMatch>,
    listener: Option<ListenerMatch>,
    route_configuration: Option<NameMatch>,
    cluster: Option<NameMatch>,
}

#[derive(Serialize)]
struct ProxyMatch {
    metadata: BTreeMap<&'static str, String>,
}

#[derive(Serialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Context {
    Any,
    SidecarInbound,
    Gateway,
}

#[skip_serializing_none]
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ListenerMatch {
    pub name: Option<&'static str>,
    pub port_number: Option<u16>,
    pub filter_chain: Option<FilterChainMatch>,
}

impl ListenerMatch {
    pub fn at_network_filter(mut self, name: &'static str) -> Self {
        self.filter_chain.get_or_insert_default().filter =
            Some(FilterMatch { name, sub_filter: None });
        self
    }

    pub fn at_connection_manager(self) -> Self {
        self.at_network_filter(CONNECTION_MANAGER)
    }

    pub fn at_http_filter(mut self, name: &str) -> Self {
        let sub_filter = Some(NameMatch { name: name.into() });
        self.filter_chain.get_or_insert_default().filter =
            Some(FilterMatch { name: CONNECTION_MANAGER, sub_filter });
        self
    }
}

#[skip_serializing_none]
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FilterChainMatch {
    pub name: Option<String>,
    pub sni: Option<String>,
    pub destination_port: Option<u16>,
    pub filter: Option<FilterMatch>,
}

#[skip_serializing_none]
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FilterMatch {
    name: &'static str,
    sub_filter: Option<NameMatch>,
}

#[derive(Serialize)]
struct NameMatch {
    name: String,
}
