//! Routes.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_with::skip_serializing_none;

use super::duration::Seconds;

#[skip_serializing_none]
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RouteConfiguration {
    pub name: Option<String>,
    pub virtual_hosts: Vec<VirtualHost>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct VirtualHost {
    pub name: String,
    pub domains: Vec<String>,
    pub routes: Vec<Route>,
}

#[skip_serializing_none]
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Route {
    pub name: Option<String>,
    pub r#match: RouteMatch,
    /// `None` if the route does not forward, as with a redirect.
    pub route: Option<RouteAction>,
}

#[skip_serializing_none]
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RouteMatch {
    pub prefix: Option<String>,
    pub path: Option<String>,
    #[serde(skip_deserializing)]
    pub headers: Option<Value>,
}

#[skip_serializing_none]
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RouteAction {
    pub cluster: String,
    pub timeout: Option<Seconds>,
}

/// A header that a route or a filter adds.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct HeaderValueOption {
    pub header: HeaderValue,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub append_action: Option<AppendAction>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct HeaderValue {
    pub key: String,
    pub value: String,
}

#[derive(Serialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum AppendAction {
    OverwriteIfExistsOrAdd,
}
