//! Listeners and their chains of network filters.

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    address::Address,
    any::Empty,
    connection_manager::{CONNECTION_MANAGER, ConnectionManager},
    http_filters::HttpFilter,
};

#[skip_serializing_none]
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Listener {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    pub address: Option<Address>,
    #[serde(skip_deserializing)]
    pub traffic_direction: Option<TrafficDirection>,
    #[serde(skip_deserializing)]
    pub internal_listener: Option<Empty>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub filter_chains: Vec<FilterChain>,
    pub default_filter_chain: Option<FilterChain>,
    pub per_connection_buffer_limit_bytes: Option<usize>,
}

#[derive(Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum TrafficDirection {
    Inbound,
}

impl Listener {
    pub fn new(name: &str, filters: Vec<NetworkFilter>) -> Self {
        Self { name: name.into(), filter_chains: vec![FilterChain { filters }], ..Self::default() }
    }

    pub fn http(name: &str, manager: ConnectionManager) -> Self {
        Self::new(name, vec![manager.into()])
    }

    pub fn chains(&self) -> impl Iterator<Item = &FilterChain> {
        self.filter_chains.iter().chain(&self.default_filter_chain)
    }

    pub fn connection_managers(&self) -> impl Iterator<Item = ConnectionManager> {
        let filters = self.chains().flat_map(|chain| &chain.filters);
        filters.filter_map(|filter| filter.0.typed_config.as_ref()?.unpack())
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct FilterChain {
    pub filters: Vec<NetworkFilter>,
}

/// It has the same fields as an HTTP filter.
#[derive(Serialize, Deserialize)]
pub struct NetworkFilter(pub HttpFilter);

impl From<ConnectionManager> for NetworkFilter {
    fn from(manager: ConnectionManager) -> Self {
        Self(HttpFilter::new(CONNECTION_MANAGER, manager))
    }
}
