//! One Weir filter in one filter chain.

use serde_json::Value;
use weir_core::config::Policy;

use super::proxy::Proxy;
use crate::envoy::{
    any::{Any, StringValue},
    connection_manager::ConnectionManager,
    listener::Listener,
    route::Route,
    wasm::{NetworkWasm, PluginConfig, Wasm},
    with_json::WithJson,
};

pub struct InstalledFilter<'p> {
    pub name: &'p str,
    pub proxy: &'p Proxy,
    pub listener: &'p WithJson<Listener>,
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

/// A Wasm filter is taken for Weir if its configuration is a valid filter JSON.
pub fn as_weir(filter: &Any) -> Option<(PluginConfig, Policy)> {
    let plugin = filter.unpack::<Wasm>().map(|it| it.config);
    let plugin = plugin.or_else(|| Some(filter.unpack::<NetworkWasm>()?.config))?;
    let json = plugin.configuration.unpack::<StringValue>()?.value;
    Some((plugin, Policy::compile(json.as_bytes()).ok()?))
}
