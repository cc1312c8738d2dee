//! A cluster's active health check, and what it does when hosts fail it.

use serde::Serialize;

use super::duration::Seconds;

#[derive(Serialize)]
pub struct HealthCheck {
    pub interval: Seconds,
    pub no_traffic_interval: Seconds,
    pub timeout: Seconds,
    pub unhealthy_threshold: u32,
    pub healthy_threshold: u32,
    pub http_health_check: HttpHealthCheck,
}

#[derive(Serialize)]
pub struct HttpHealthCheck {
    pub host: &'static str,
    pub path: &'static str,
    pub codec_client_type: Codec,
}

#[derive(Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Codec {
    Http1,
    Http2,
}

#[derive(Serialize)]
pub struct CommonLbConfig {
    /// With a smaller share of its hosts healthy, a cluster uses them all.
    pub healthy_panic_threshold: Percent,
}

#[derive(Serialize)]
pub struct Percent {
    pub value: u8,
}
