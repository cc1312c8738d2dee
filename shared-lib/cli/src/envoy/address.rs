//! Addresses, of sockets and of internal listeners.

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

#[skip_serializing_none]
#[derive(Default, Serialize, Deserialize)]
pub struct Address {
    #[serde(skip_deserializing)]
    pub socket_address: Option<SocketAddress>,
    pub envoy_internal_address: Option<InternalAddress>,
}

impl Address {
    pub fn socket(host: &str, port: u16) -> Self {
        Self { socket_address: Some(SocketAddress::new(host, port)), ..Self::default() }
    }

    pub fn internal(listener: &str) -> Self {
        let address = InternalAddress { server_listener_name: listener.into() };
        Self { envoy_internal_address: Some(address), ..Self::default() }
    }
}

#[derive(Serialize)]
pub struct SocketAddress {
    address: String,
    port_value: u16,
}

impl SocketAddress {
    pub fn new(host: &str, port: u16) -> Self {
        Self { address: host.into(), port_value: port }
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct InternalAddress {
    pub server_listener_name: String,
}

#[derive(Serialize)]
pub struct CidrRange {
    pub address_prefix: &'static str,
    pub prefix_len: u8,
}

#[derive(Serialize)]
pub struct BindConfig {
    pub source_address: SocketAddress,
    pub extra_source_addresses: Vec<ExtraSourceAddress>,
}

#[derive(Serialize)]
pub struct ExtraSourceAddress {
    pub address: SocketAddress,
}
