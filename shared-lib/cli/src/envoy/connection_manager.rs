//! The HTTP connection manager: the network filter that holds the routes and the HTTP filters.

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    address::CidrRange,
    any::{Extension, Message},
    discovery::Rds,
    duration::Seconds,
    http_filters::HttpFilter,
    route::RouteConfiguration,
    with_json::WithJson,
};

pub const CONNECTION_MANAGER: &str = "envoy.filters.network.http_connection_manager";

#[skip_serializing_none]
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ConnectionManager {
    pub stat_prefix: Option<String>,
    pub use_remote_address: Option<bool>,
    #[serde(flatten, skip_deserializing)]
    pub headers: HeaderHandling,
    pub stream_idle_timeout: Option<Seconds>,
    pub http2_protocol_options: Option<Http2Options>,
    pub upgrade_configs: Option<Vec<UpgradeConfig>>,
    pub route_config: Option<WithJson<RouteConfiguration>>,
    pub rds: Option<Rds>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub http_filters: Vec<HttpFilter>,
}

impl Message for ConnectionManager {
    const NAME: &str =
        "envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager";
}

/// The manager's settings for trusting, rewriting and limiting headers.
#[skip_serializing_none]
#[derive(Default, Serialize)]
pub struct HeaderHandling {
    pub original_ip_detection_extensions: Option<Vec<Extension>>,
    pub internal_address_config: Option<InternalAddressConfig>,
    pub generate_request_id: Option<bool>,
    pub forward_client_cert_details: Option<ForwardClientCertDetails>,
    pub server_header_transformation: Option<ServerHeaderTransformation>,
    pub common_http_protocol_options: Option<CommonHttpOptions>,
    pub max_request_headers_kb: Option<u32>,
}

/// Takes the client's address from a header.
#[derive(Serialize)]
pub struct CustomHeaderConfig {
    pub header_name: &'static str,
    pub allow_extension_to_set_address_as_trusted: bool,
}

impl Message for CustomHeaderConfig {
    const NAME: &str =
        "envoy.extensions.http.original_ip_detection.custom_header.v3.CustomHeaderConfig";
}

#[derive(Serialize)]
pub struct InternalAddressConfig {
    pub cidr_ranges: Vec<CidrRange>,
}

#[derive(Serialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum ForwardClientCertDetails {
    AlwaysForwardOnly,
}

#[derive(Serialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum ServerHeaderTransformation {
    PassThrough,
}

#[skip_serializing_none]
#[derive(Default, Serialize)]
pub struct CommonHttpOptions {
    pub idle_timeout: Option<Seconds>,
    pub max_headers_count: Option<u32>,
}

#[skip_serializing_none]
#[derive(Serialize, Deserialize)]
pub struct Http2Options {
    /// It is also how much of a stream's body Envoy buffers.
    pub initial_stream_window_size: Option<usize>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct UpgradeConfig {
    pub upgrade_type: String,
    /// If there are any, they take the place of the manager's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub filters: Vec<HttpFilter>,
}
