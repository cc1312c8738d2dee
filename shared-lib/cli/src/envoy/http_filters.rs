//! HTTP filters, other than Wasm.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::Value;
use serde_with::skip_serializing_none;

use super::{
    any::{Any, Extension, Message},
    discovery::ExtensionConfigSource,
    route::{AppendAction, HeaderValue, HeaderValueOption},
};

pub const ROUTER: &str = "envoy.filters.http.router";

#[skip_serializing_none]
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct HttpFilter {
    pub name: String,
    pub typed_config: Option<Any>,
    pub config_discovery: Option<ExtensionConfigSource>,
}

impl HttpFilter {
    pub fn new(name: &str, config: impl Message + Serialize) -> Self {
        Extension::new(name, config).into()
    }

    pub fn router() -> Self {
        Self::new(ROUTER, Router::default())
    }
}

impl From<Extension> for HttpFilter {
    fn from(Extension { name, typed_config }: Extension) -> Self {
        Self { name, typed_config: Some(typed_config), config_discovery: None }
    }
}

#[skip_serializing_none]
#[derive(Default, Serialize, Deserialize)]
pub struct Router {
    /// Only ever compared whole.
    pub upstream_http_filters: Option<Value>,
    pub suppress_envoy_headers: Option<bool>,
}

impl Message for Router {
    const NAME: &str = "envoy.extensions.filters.http.router.v3.Router";
}

#[derive(Serialize)]
pub struct UpstreamCodec {}

impl Message for UpstreamCodec {
    const NAME: &str = "envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec";
}

#[skip_serializing_none]
#[derive(Default, Serialize)]
pub struct HeaderMutation {
    pub mutations: Option<Mutations>,
}

impl Message for HeaderMutation {
    const NAME: &str = "envoy.extensions.filters.http.header_mutation.v3.HeaderMutation";
}

#[derive(Serialize)]
pub struct Mutations {
    pub request_mutations: Vec<Mutation>,
    pub response_mutations: Vec<Mutation>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mutation {
    Append(HeaderValueOption),
    Remove(&'static str),
}

impl Mutation {
    pub fn set(name: &str, value: &str) -> Self {
        Self::Append(HeaderValueOption {
            header: HeaderValue { key: name.into(), value: value.into() },
            append_action: Some(AppendAction::OverwriteIfExistsOrAdd),
        })
    }
}

#[derive(Serialize)]
pub struct Lua {
    pub default_source_code: DataSource,
}

impl Message for Lua {
    const NAME: &str = "envoy.extensions.filters.http.lua.v3.Lua";
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DataSource {
    Filename(String),
    InlineString(&'static str),
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Rbac {
    pub rules_stat_prefix: String,
}

impl Message for Rbac {
    const NAME: &str = "envoy.extensions.filters.http.rbac.v3.RBAC";
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct JwtAuthentication {
    pub providers: BTreeMap<String, JwtProvider>,
    rules: Vec<IgnoredAny>,
    requirement_map: BTreeMap<String, IgnoredAny>,
    filter_state_rules: Option<IgnoredAny>,
}

impl JwtAuthentication {
    /// With none, it verifies no token.
    pub fn has_requirements(&self) -> bool {
        !self.rules.is_empty()
            || !self.requirement_map.is_empty()
            || self.filter_state_rules.is_some()
    }
}

impl Message for JwtAuthentication {
    const NAME: &str = "envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication";
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct JwtProvider {
    pub forward: bool,
    pub payload_in_metadata: Option<String>,
    pub forward_payload_header: Option<String>,
    pub claim_to_headers: Vec<IgnoredAny>,
}

impl JwtProvider {
    /// Whether anything after the filter can tell whose token it was.
    pub fn leaves_a_trace(&self) -> bool {
        self.forward
            || self.payload_in_metadata.is_some()
            || self.forward_payload_header.is_some()
            || !self.claim_to_headers.is_empty()
    }
}
