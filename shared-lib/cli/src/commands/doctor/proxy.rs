//! A running Envoy, as its admin endpoint describes it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use serde::de::DeserializeOwned;

use crate::envoy::{
    admin::{Clusters, ConfigDump, ServerInfo, Stats},
    any::Any,
    cluster::Cluster,
    connection_manager::ConnectionManager,
    http_filters::HttpFilter,
    listener::{FilterChain, Listener},
    route::RouteConfiguration,
    with_json::WithJson,
};

const TIMEOUT: Duration = Duration::from_secs(20);

pub struct Proxy {
    pub version: String,
    config: ConfigDump,
    clusters: Clusters,
    callouts: Stats,
}

async fn get<T: DeserializeOwned>(address: &str, path: &str) -> Result<T> {
    let url =
        format!("http://{}{path}", address.trim_start_matches("http://").trim_end_matches('/'));
    let read = async {
        let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
        let response = client.get(url.parse()?).await?;
        ensure!(response.status().is_success(), "it answered {}", response.status());
        Ok(serde_json::from_slice(&response.into_body().collect().await?.to_bytes())?)
    };
    let read = tokio::time::timeout(TIMEOUT, read).await.unwrap_or_else(|late| Err(late.into()));
    read.with_context(|| format!("cannot read Envoy's admin endpoint at {url}"))
}

impl Proxy {
    pub async fn read(address: &str) -> Result<Self> {
        Ok(Self {
            version: get::<ServerInfo>(address, "/server_info").await?.version,
            config: get(address, "/config_dump").await?,
            clusters: get(address, "/clusters?format=json").await?,
            callouts: get(address, "/stats?format=json&filter=weir_callout__").await?,
        })
    }

    pub fn connection_managers(&self) -> impl Iterator<Item = ConnectionManager> {
        self.config.listeners().flat_map(|listener| listener.connection_managers())
    }

    pub fn filter_chains(&self) -> impl Iterator<Item = &FilterChain> {
        self.config.listeners().flat_map(|listener| listener.chains())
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

    pub fn host_count(&self, cluster: &str) -> usize {
        let mut statuses = self.clusters.cluster_statuses.iter();
        statuses.find(|status| status.name == cluster).map_or(0, |it| it.host_statuses.len())
    }

    /// How many batches were `answered`, or `failed`, since Envoy started.
    pub fn callouts(&self, outcome: &str) -> u64 {
        let stats = self.callouts.stats.iter().filter(|stat| stat.name.ends_with(outcome));
        stats.filter_map(|stat| stat.value.as_u64()).sum()
    }
}
