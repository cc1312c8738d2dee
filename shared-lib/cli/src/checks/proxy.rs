//! An Envoy's configuration, as its admin endpoint describes it or as its file does.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::envoy::{
    admin::{Clusters, ConfigDump},
    any::{Any, Extension},
    cluster::Cluster,
    connection_manager::ConnectionManager,
    http_filters::HttpFilter,
    listener::Listener,
    route::RouteConfiguration,
    with_json::WithJson,
};

pub struct Proxy {
    config: ConfigDump,
    /// `None` for an Envoy that is not running.
    clusters: Option<Clusters>,
}

impl Proxy {
    pub fn running(config: ConfigDump, clusters: Clusters) -> Self {
        Self { config, clusters: Some(clusters) }
    }

    /// `discovered` has the filters that its listeners take from files.
    pub fn in_file(bootstrap: &Value, discovered: &[Extension]) -> Result<Self> {
        let each = |list: &str, name: &str| {
            let items = bootstrap["static_resources"][list].as_array().into_iter().flatten();
            Value::from_iter(items.map(|item| json!({ name: item })))
        };
        let section = json!({
            "static_listeners": each("listeners", "listener"),
            "static_clusters": each("clusters", "cluster"),
            "ecds_filters": Value::from_iter(discovered.iter().map(|filter| json!({ "ecds_filter": filter }))),
        });
        let config = ConfigDump::deserialize(json!({ "configs": [section] }));
        Ok(Self {
            config: config.context("cannot read its listeners and clusters")?,
            clusters: None,
        })
    }

    pub fn listeners(&self) -> impl Iterator<Item = &WithJson<Listener>> {
        self.config.listeners()
    }

    /// A filter's `typed_config`, whether it is inline or was delivered separately.
    pub fn typed_config<'p>(&'p self, filter: &'p HttpFilter) -> Option<&'p Any> {
        if filter.config_discovery.is_none() {
            return filter.typed_config.as_ref();
        }
        let discovered = self.config.discovered_filters().find(|found| found.name == filter.name);
        discovered.map(|found| &found.typed_config)
    }

    /// Likewise, a connection manager's routes.
    pub fn route_config<'p>(
        &'p self,
        manager: &'p ConnectionManager,
    ) -> Option<&'p WithJson<RouteConfiguration>> {
        let Some(rds) = &manager.rds else { return manager.route_config.as_ref() };
        let mut discovered = self.config.discovered_routes();
        discovered.find(|found| found.name.as_deref().unwrap_or_default() == rds.route_config_name)
    }

    pub fn cluster(&self, name: &str) -> Option<&WithJson<Cluster>> {
        self.config.clusters().find(|cluster| cluster.name == name)
    }

    /// The internal listener that this cluster leads to, if it leads to one.
    pub fn listener_behind(&self, cluster: &Cluster) -> Option<&WithJson<Listener>> {
        let address = cluster.first_address()?.envoy_internal_address.as_ref()?;
        self.config.listeners().find(|listener| listener.name == address.server_listener_name)
    }

    /// None for an Envoy that is not running.
    pub fn hosts(&self, cluster: &str) -> impl Iterator<Item = SocketAddr> {
        let statuses = self.clusters.iter().flat_map(|all| &all.cluster_statuses);
        let hosts = statuses.filter(move |it| it.name == cluster).flat_map(|it| &it.host_statuses);
        hosts.filter_map(|host| {
            let socket = &host["address"]["socket_address"];
            Some(SocketAddr::new(
                socket["address"].as_str()?.parse().ok()?,
                socket["port_value"].as_u64()?.try_into().ok()?,
            ))
        })
    }

    /// `None` for an Envoy that is not running.
    pub fn host_count(&self, cluster: &str) -> Option<usize> {
        let mut statuses = self.clusters.as_ref()?.cluster_statuses.iter();
        Some(statuses.find(|status| status.name == cluster).map_or(0, |it| it.host_statuses.len()))
    }
}
