//! References to resources that a control plane delivers separately.

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{any::Empty, duration::Seconds};

#[skip_serializing_none]
#[derive(Default, Serialize)]
pub struct ConfigSource {
    pub ads: Empty,
    pub initial_fetch_timeout: Option<Seconds>,
    pub resource_api_version: Option<ApiVersion>,
}

#[derive(Serialize)]
pub enum ApiVersion {
    V3,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Rds {
    pub route_config_name: String,
    #[serde(skip_deserializing)]
    pub config_source: ConfigSource,
}

#[derive(Serialize, Deserialize)]
pub struct ExtensionConfigSource {
    #[serde(skip_deserializing)]
    pub config_source: ConfigSource,
    #[serde(skip_deserializing)]
    pub type_urls: Vec<String>,
}
