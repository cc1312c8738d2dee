//! The network filters around an MQTT filter.

use serde::Serialize;

use super::{any::Message, duration::Seconds};

pub const TCP_PROXY: &str = "envoy.filters.network.tcp_proxy";

#[derive(Serialize)]
pub struct TcpProxy {
    pub stat_prefix: &'static str,
    pub cluster: &'static str,
    pub idle_timeout: Seconds,
}

impl Message for TcpProxy {
    const NAME: &str = "envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy";
}

#[derive(Default, serde::Deserialize)]
#[serde(default)]
pub struct NetworkRbac {
    pub stat_prefix: String,
}

impl Message for NetworkRbac {
    const NAME: &str = "envoy.extensions.filters.network.rbac.v3.RBAC";
}
