//! One Weir filter in one filter chain.

use serde_json::Value;
use weir_core::config::Config;

use super::{
    Level,
    admin::{Proxy, items},
};

pub struct Placed<'p> {
    pub proxy: &'p Proxy,
    pub manager: &'p Value,
    /// The `typed_config` of the other filters.
    pub before: &'p [&'p Value],
    pub after: &'p [&'p Value],
    pub plugin: &'p Value,
    pub config: &'p Config,
}

pub type Found = Option<(Level, String)>;

impl Placed<'_> {
    pub fn route_config(&self) -> &Value {
        self.proxy.route_config(self.manager)
    }

    pub fn routes(&self) -> impl Iterator<Item = &Value> {
        items(&self.route_config()["virtual_hosts"]).flat_map(|host| items(&host["routes"]))
    }
}
