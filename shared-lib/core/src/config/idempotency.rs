//! The settings of idempotency.

use serde::Deserialize;

use super::{HeaderName, Match, Name, Percent, Pointer, Size, Span};
use crate::{
    SECOND,
    idempotency::Store,
    refusal::{Reason, Refusal},
};

#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct IdempotencyRule {
    /// For metrics and logs. Keys do not depend on it.
    pub name: Name,
    /// Default: every request. GET, HEAD, OPTIONS and TRACE pass unless `methods` names them.
    #[serde(default, rename = "match")]
    pub matches: Match,
    /// The tags that say who is calling. Callers never share a key.
    pub caller: Vec<Name>,
    /// The tags that a retry must repeat. Default: every credential that the first request had.
    pub credential: Option<Vec<Name>>,
    /// Default: the `Idempotency-Key` or `X-Idempotency-Key` header.
    pub key: Option<KeySource>,
    /// Whether a request with no key is refused, or passes unguarded. Default: `true`.
    #[serde(default = "required")]
    pub required: bool,
    /// Fields of the body that may differ between a request and its retry.
    #[serde(default)]
    pub ignore: Vec<Pointer>,
    /// Further headers that change what a request means.
    #[serde(default)]
    pub headers: Vec<HeaderName>,
    /// How long a key is remembered. Default: `24h`.
    #[serde(default = "Span::of::<{ 24 * 3600 * SECOND }>")]
    pub ttl: Span,
    /// Default: `postgres`.
    #[serde(default)]
    pub store: Store,
    /// Lets a request finish, and its answer be stored, although the client left.
    pub detach: Option<Detach>,
    /// How long a claim counts as running. After that its outcome is unknown. Default: `60s`.
    #[serde(default = "Span::of::<{ 60 * SECOND }>")]
    pub deadline: Span,
    /// How long a duplicate waits for the first answer. Default: `1s`.
    #[serde(default = "Span::of::<SECOND>")]
    pub wait: Span,
    /// Default: `refuse`.
    #[serde(default)]
    pub on_unknown: OnUnknown,
    /// Statuses that mean the application did not run the request. Default: 401, 403 and 429.
    #[serde(default = "release_on")]
    pub release_on: Vec<u16>,
    /// The same for gRPC. Default: 7 (PERMISSION_DENIED) and 16 (UNAUTHENTICATED).
    #[serde(default = "release_on_grpc")]
    pub release_on_grpc: Vec<u16>,
    /// Leave the route's retries on. Only for routes that retry nothing that may have been sent.
    #[serde(default)]
    pub route_retries: bool,
    /// Set when every backend has a sidecar with the filter from `weir render reporter`.
    #[serde(default)]
    pub backend_reports: bool,
    /// A larger request gets 413. Default: `1MB`; at most `16MB`.
    #[serde(default = "Size::megabyte")]
    pub max_body: Size,
    /// A larger answer is delivered but not stored. Default: `1MB`; at most `16MB`.
    #[serde(default = "Size::megabyte")]
    pub max_answer: Size,
    /// How long the request body may take to arrive. Default: `30s`.
    #[serde(default = "Span::of::<{ 30 * SECOND }>")]
    pub body_timeout: Span,
    /// Send the key upstream as W3C baggage, and the fingerprint as `x-weir-fingerprint`.
    #[serde(default)]
    pub trace: bool,
    /// The share of callers that are guarded; the others are only counted. Default: `100%`.
    #[serde(default)]
    pub enforce: Percent,
}

#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum KeySource {
    /// This header.
    Header(HeaderName),
    /// The path and these fields of a JSON, form, multipart or protobuf body.
    Fields(Vec<Pointer>),
    /// The path and the whole body.
    Body,
}

#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Detach {
    /// The Envoy cluster that leads to the application, as `weir render` writes it.
    pub cluster: String,
    /// How long to wait for the application. Default: `5m`.
    #[serde(default = "Span::of::<{ 300 * SECOND }>")]
    pub timeout: Span,
    /// Detach requests that came over TLS, although `weir render` could not check the routes. Only
    /// if no route uses a fact of the TLS connection.
    #[serde(default)]
    pub tls: bool,
}

/// What a retry gets when nobody knows whether the first request ran.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum OnUnknown {
    /// 409, until an operator resolves the key.
    #[default]
    Refuse,
    /// It goes to the application with `x-weir-recovery: true`, and so may run a second time.
    Forward,
}

impl IdempotencyRule {
    pub fn key_is_in_body(&self) -> bool {
        matches!(self.key, Some(KeySource::Fields(_) | KeySource::Body))
    }

    pub fn body_too_large(&self) -> Refusal {
        let Size(max) = self.max_body;
        Reason::BodyTooLarge.because(format!("A keyed request's body is at most {max} bytes."))
    }
}

fn required() -> bool {
    true
}

fn release_on() -> Vec<u16> {
    vec![401, 403, 429]
}

// Not RESOURCE_EXHAUSTED: servers also send it when a finished call's reply is too large.
fn release_on_grpc() -> Vec<u16> {
    vec![7, 16]
}
