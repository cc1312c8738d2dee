//! The replies of Envoy's admin endpoint.

use serde::Deserialize;
use serde_json::Value;

use super::{
    any::Extension, cluster::Cluster, listener::Listener, route::RouteConfiguration,
    with_json::WithJson,
};

/// `/server_info`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ServerInfo {
    /// Such as `COMMIT/1.40.2/Clean/RELEASE/BoringSSL`.
    pub version: String,
}

/// `/config_dump`. Resources that are still warming, or are draining, are left out.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ConfigDump {
    configs: Vec<Section>,
}

impl ConfigDump {
    pub fn listeners(&self) -> impl Iterator<Item = &WithJson<Listener>> {
        let entries = self.configs.iter().flat_map(|section| {
            let dynamic = section.dynamic_listeners.iter().flat_map(|it| &it.active_state);
            section.static_listeners.iter().chain(dynamic)
        });
        entries.flat_map(|entry| &entry.listener)
    }

    pub fn clusters(&self) -> impl Iterator<Item = &WithJson<Cluster>> {
        (self.configs.iter())
            .flat_map(|it| it.static_clusters.iter().chain(&it.dynamic_active_clusters))
            .flat_map(|entry| &entry.cluster)
    }

    pub fn discovered_routes(&self) -> impl Iterator<Item = &WithJson<RouteConfiguration>> {
        self.configs.iter().flat_map(|it| &it.dynamic_route_configs).flat_map(|it| &it.route_config)
    }

    pub fn discovered_filters(&self) -> impl Iterator<Item = &Extension> {
        self.configs.iter().flat_map(|it| &it.ecds_filters).flat_map(|it| &it.ecds_filter)
    }
}

/// Each kind of section has some of these lists, and no two kinds share a list's name.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Section {
    static_listeners: Vec<ListenerEntry>,
    dynamic_listeners: Vec<DynamicListener>,
    static_clusters: Vec<ClusterEntry>,
    dynamic_active_clusters: Vec<ClusterEntry>,
    dynamic_route_configs: Vec<RoutesEntry>,
    ecds_filters: Vec<FilterEntry>,
}

#[derive(Deserialize)]
struct DynamicListener {
    active_state: Option<ListenerEntry>,
}

#[derive(Deserialize)]
struct ListenerEntry {
    listener: Option<WithJson<Listener>>,
}

#[derive(Deserialize)]
struct ClusterEntry {
    cluster: Option<WithJson<Cluster>>,
}

#[derive(Deserialize)]
struct RoutesEntry {
    route_config: Option<WithJson<RouteConfiguration>>,
}

#[derive(Deserialize)]
struct FilterEntry {
    ecds_filter: Option<Extension>,
}

/// `/clusters?format=json`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Clusters {
    pub cluster_statuses: Vec<ClusterStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ClusterStatus {
    pub name: String,
    pub host_statuses: Vec<Value>,
}

/// `/stats?format=json`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Stats {
    pub stats: Vec<Stat>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Stat {
    pub name: String,
    /// A number for a counter or a gauge, and a string for a text readout.
    pub value: Value,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::envoy::{
        any::type_url,
        connection_manager::ConnectionManager,
        duration::Seconds,
        wasm::{FailurePolicy, Wasm},
    };

    #[test]
    fn a_dump_is_read_whatever_else_it_holds() {
        let plugin = json!({
            "failure_policy": 7,
            "vm_config": { "code": { "local": { "inline_bytes": "AGFzbQ==" } } },
            "configuration": { "@type": "x/google.protobuf.Struct", "value": { "a": 1 } },
        });
        let manager = json!({
            "@type": type_url::<ConnectionManager>(),
            "stream_idle_timeout": "0.250s",
            "forward_client_cert_details": "APPEND_FORWARD",
            "route_config": { "virtual_hosts": [{ "routes": [{ "redirect": {} }] }] },
            "http_filters": [
                { "typed_config": { "@type": type_url::<Wasm>(), "config": plugin } },
                { "typed_config": { "@type": "x/example.Unknown", "config": 1 } },
                { "typed_config": {} },
                { "config_discovery": { "config_source": { "path": "/f" } } },
            ],
        });
        let listener = json!({
            "address": { "pipe": { "path": "/s" } },
            "default_filter_chain": { "filters": [{ "name": "bare" }, { "typed_config": manager }] },
        });
        let cluster = json!({
            "type": "EDS",
            "lb_policy": "LEAST_REQUEST",
            "load_assignment": { "endpoints": [{ "lb_endpoints": [{ "endpoint_name": "e" }] }] },
        });
        let dump = ConfigDump::deserialize(json!({ "configs": [
            { "bootstrap": {} },
            { "dynamic_active_clusters": [{ "cluster": cluster }] },
            { "dynamic_listeners": [{ "error_state": {} }, { "active_state": { "listener": listener } }] },
        ] }))
        .unwrap();

        assert_eq!(dump.clusters().next().unwrap().json(), &cluster);
        let manager = dump.listeners().flat_map(|it| it.connection_managers()).next().unwrap();
        assert!(manager.stream_idle_timeout == Some(Seconds(0.25)));
        let configs = manager.http_filters.iter().flat_map(|filter| &filter.typed_config);
        let policies = configs.filter_map(|config| config.unpack::<Wasm>()?.config.failure_policy);
        assert!(policies.eq([FailurePolicy::Other(7.into())]));
    }
}
