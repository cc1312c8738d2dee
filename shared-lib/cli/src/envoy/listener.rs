//! Listeners and their chains of network filters.

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    address::Address,
    any::{Any, Empty},
    connection_manager::{CONNECTION_MANAGER, ConnectionManager},
};

#[skip_serializing_none]
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Listener {
    pub name: String,
    pub address: Option<Address>,
    #[serde(skip_deserializing)]
    pub traffic_direction: Option<TrafficDirection>,
    #[serde(skip_deserializing)]
    pub internal_listener: Option<Empty>,
    pub filter_chains: Vec<FilterChain>,
    pub default_filter_chain: Option<FilterChain>,
    #[serde(skip_deserializing)]
    pub per_connection_buffer_limit_bytes: Option<usize>,
}

#[derive(Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum TrafficDirection {
    Inbound,
}

impl Listener {
    pub fn http(name: &str, manager: ConnectionManager) -> Self {
        let chain = FilterChain { filters: vec![manager.into()] };
        Self { name: name.into(), filter_chains: vec![chain], ..Self::default() }
    }

    pub fn connection_managers(&self) -> impl Iterator<Item = ConnectionManager> {
        let chains = self.filter_chains.iter().chain(&self.default_filter_chain);
        chains.flat_map(|chain| &chain.filters).filter_map(|filter| filter.typed_config.unpack())
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct FilterChain {
    pub filters: Vec<NetworkFilter>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkFilter {
    pub name: String,
    pub typed_config: Any,
}

impl From<ConnectionManager> for NetworkFilter {
    fn from(manager: ConnectionManager) -> Self {
        Self { name: CONNECTION_MANAGER.into(), typed_config: Any::pack(manager) }
    }
}
