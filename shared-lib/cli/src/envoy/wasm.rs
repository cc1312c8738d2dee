//! The Wasm filters and their plugin.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_with::skip_serializing_none;

use super::{
    any::{Any, Message},
    duration::Seconds,
    http_filters::DataSource,
};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Wasm {
    pub config: PluginConfig,
}

impl Message for Wasm {
    const NAME: &str = "envoy.extensions.filters.http.wasm.v3.Wasm";
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkWasm {
    pub config: PluginConfig,
}

impl Message for NetworkWasm {
    const NAME: &str = "envoy.extensions.filters.network.wasm.v3.Wasm";
}

#[skip_serializing_none]
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PluginConfig {
    pub name: String,
    pub allow_on_headers_stop_iteration: bool,
    pub failure_policy: Option<FailurePolicy>,
    pub vm_config: VmConfig,
    pub configuration: Any,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum FailurePolicy {
    FailReload,
    /// A name, or the number of a value that has none.
    #[serde(untagged)]
    Other(Value),
}

#[skip_serializing_none]
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct VmConfig {
    pub vm_id: String,
    pub runtime: String,
    #[serde(skip_deserializing)]
    pub code: Option<AsyncDataSource>,
    pub environment_variables: EnvironmentVariables,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct EnvironmentVariables {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub host_env_keys: Vec<String>,
    pub key_values: BTreeMap<String, String>,
}

#[skip_serializing_none]
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum AsyncDataSource {
    Local(DataSource),
    Remote { http_uri: HttpUri, sha256: Option<String> },
}

#[derive(Serialize)]
pub struct HttpUri {
    pub uri: String,
    pub cluster: &'static str,
    pub timeout: Seconds,
}
