//! One Weir filter in one filter chain.

use serde_json::Value;
use weir_core::config::Policy;

use super::proxy::Proxy;
use crate::envoy::{
    any::Any, connection_manager::ConnectionManager, route::Route, wasm::PluginConfig,
};

pub struct InstalledFilter<'p> {
    pub proxy: &'p Proxy,
    /// Empty for a network filter.
    pub manager: &'p ConnectionManager,
    /// The `typed_config` of the other filters.
    pub before: &'p [&'p Any],
    pub after: &'p [&'p Any],
    pub plugin: &'p PluginConfig,
    pub config: &'p Policy,
}

impl InstalledFilter<'_> {
    pub fn routes(&self) -> impl Iterator<Item = &Route> {
        let config = self.proxy.route_config(self.manager).into_iter();
        config.flat_map(|config| &config.virtual_hosts).flat_map(|host| &host.routes)
    }

    /// The whole route configuration, for searching.
    pub fn routes_json(&self) -> &Value {
        self.proxy.route_config(self.manager).map_or(&Value::Null, |config| config.json())
    }
}
