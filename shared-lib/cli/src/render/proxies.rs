//! The arguments that say which of a mesh's proxies an EnvoyFilter is for.

use super::envoy_filter::Target;
use crate::files::pair;

#[derive(clap::Args)]
#[group(id = "proxies", multiple = false)]
pub struct Proxies {
    /// A label of the pods. May be repeated.
    #[arg(long, short = 'l', value_name = "LABEL=VALUE", value_delimiter = ',', value_parser = pair)]
    selector: Vec<(String, String)>,
    /// The name of a Gateway API gateway.
    #[arg(long, value_name = "NAME")]
    pub gateway_name: Option<String>,
    /// The name of an ambient waypoint.
    #[arg(long, value_name = "NAME")]
    pub waypoint: Option<String>,
}

impl Proxies {
    pub fn target(&self) -> Target<'_> {
        self.gateway_name
            .as_deref()
            .or(self.waypoint.as_deref())
            .map_or(Target::Labels(&self.selector), Target::Gateway)
    }
}
