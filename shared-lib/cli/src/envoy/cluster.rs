//! Clusters, their endpoints, and the HTTP that they speak.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    address::{Address, BindConfig},
    any::{Any, Empty, Message},
    connection_manager::CommonHttpOptions,
    duration::Seconds,
    health_check::{CommonLbConfig, HealthCheck},
    http_filters::HttpFilter,
};

#[skip_serializing_none]
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Cluster {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// `None` for fixed IP addresses.
    #[serde(flatten, skip_deserializing)]
    pub discovery: Option<Discovery>,
    pub connect_timeout: Option<Seconds>,
    #[serde(skip_deserializing)]
    pub circuit_breakers: Option<CircuitBreakers>,
    pub load_assignment: Option<LoadAssignment>,
    #[serde(skip_deserializing)]
    pub health_checks: Option<[HealthCheck; 1]>,
    #[serde(skip_deserializing)]
    pub common_lb_config: Option<CommonLbConfig>,
    pub ignore_health_on_host_removal: Option<bool>,
    #[serde(skip_deserializing)]
    pub upstream_bind_config: Option<BindConfig>,
    #[serde(skip_deserializing)]
    pub typed_extension_protocol_options: Option<BTreeMap<&'static str, Any>>,
}

impl Cluster {
    pub fn with_http_options(self, options: HttpProtocolOptions) -> Self {
        let by_name = [(HttpProtocolOptions::NAME, Any::pack(options))];
        Self { typed_extension_protocol_options: Some(by_name.into()), ..self }
    }

    pub fn first_address(&self) -> Option<&Address> {
        let locality = self.load_assignment.as_ref()?.endpoints.first()?;
        Some(&locality.lb_endpoints.first()?.endpoint.address)
    }
}

/// A cluster's `type`, with the settings that go with it.
#[derive(Serialize)]
#[serde(tag = "type", rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Discovery {
    StrictDns { dns_lookup_family: DnsLookupFamily },
    OriginalDst { lb_policy: LbPolicy, original_dst_lb_config: OriginalDstLbConfig },
}

#[derive(Serialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum DnsLookupFamily {
    V4Preferred,
}

#[derive(Serialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum LbPolicy {
    ClusterProvided,
}

#[derive(Serialize)]
pub struct OriginalDstLbConfig {
    pub use_http_header: bool,
}

#[derive(Serialize)]
pub struct CircuitBreakers {
    pub thresholds: Vec<Thresholds>,
}

#[derive(Serialize)]
pub struct Thresholds {
    pub max_connections: u32,
    pub max_pending_requests: u32,
    pub max_requests: u32,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LoadAssignment {
    cluster_name: String,
    endpoints: Vec<LocalityEndpoints>,
}

impl LoadAssignment {
    pub fn new(cluster: &str, hosts: Vec<Address>) -> Self {
        let endpoint = |address| LbEndpoint { endpoint: Endpoint { address } };
        let lb_endpoints = hosts.into_iter().map(endpoint).collect();
        Self { cluster_name: cluster.into(), endpoints: vec![LocalityEndpoints { lb_endpoints }] }
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct LocalityEndpoints {
    lb_endpoints: Vec<LbEndpoint>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct LbEndpoint {
    endpoint: Endpoint,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Endpoint {
    address: Address,
}

#[skip_serializing_none]
#[derive(Default, Serialize)]
pub struct HttpProtocolOptions {
    pub explicit_http_config: Option<HttpVersions>,
    pub use_downstream_protocol_config: Option<HttpVersions>,
    pub common_http_protocol_options: Option<CommonHttpOptions>,
    pub http_filters: Option<Vec<HttpFilter>>,
}

impl Message for HttpProtocolOptions {
    const NAME: &str = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";
}

#[skip_serializing_none]
#[derive(Serialize)]
pub struct HttpVersions {
    http_protocol_options: Http1Options,
    http2_protocol_options: Option<Empty>,
}

#[skip_serializing_none]
#[derive(Serialize)]
struct Http1Options {
    enable_trailers: Option<bool>,
}

impl HttpVersions {
    pub const HTTP1: Self = Self {
        http_protocol_options: Http1Options { enable_trailers: None },
        http2_protocol_options: None,
    };
    /// Envoy would otherwise drop those of an HTTP/2 client.
    pub const HTTP1_WITH_TRAILERS: Self =
        Self { http_protocol_options: Http1Options { enable_trailers: Some(true) }, ..Self::HTTP1 };
    pub const BOTH: Self = Self { http2_protocol_options: Some(Empty {}), ..Self::HTTP1 };
}
