//! The filter JSON, parsed into types that hold only valid values.
//!
//! The comments on fields are also the descriptions in the JSON Schema.

mod advice;
mod idempotency;
mod limits;
mod lookups;
mod matching;
mod references;
mod scalars;
mod tags;

use std::{collections::BTreeMap, num::NonZeroU8};

pub use idempotency::{Detach, IdempotencyRule, KeySource, OnUnknown};
pub use limits::{Cost, Limit, LimitHeaders, OnMissing, OnOutage};
pub use lookups::{CacheRule, IdSource, LookupRule, NotFound};
pub use matching::Match;
pub use scalars::{HeaderName, Name, Percent, Pointer, Size, Span};
use serde::Deserialize;
pub use tags::{ConnectionFact, Issuer, Registry, TagRule, TagSource};

use crate::MILLISECOND;

/// The configuration of the Weir filter.
#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// For editors. Weir ignores it.
    #[serde(rename = "$schema")]
    pub schema: Option<String>,
    /// Filters with the same namespace share their limits, keys and blooms.
    pub namespace: Name,
    /// Where `weir serve` is. Without it, limits are counted in each Envoy process.
    pub service: Option<Service>,
    /// Named facts about a request. `address`, `peer` and `route` need no declaration.
    #[serde(default)]
    pub tags: BTreeMap<Name, TagRule>,
    /// The `payload_in_metadata` of Envoy's `jwt_authn` filter. Default: `payload`.
    #[serde(default = "default_jwt_payload")]
    pub jwt_payload: String,
    /// Limits count IPv6 addresses that share this many first bits as one. Default: 64.
    #[serde(default = "default_ipv6_prefix")]
    pub ipv6_prefix: u8,
    /// The tag by which requests are found in the device registry.
    pub registry: Option<Registry>,
    /// Every matching limit applies.
    #[serde(default)]
    pub limits: Vec<Limit>,
    /// Spreads the limits that are counted per this tag over a Redis Cluster.
    pub shard_by: Option<Name>,
    /// How many slots they are spread over. Default: 12.
    #[serde(default = "default_shards")]
    pub shards: NonZeroU8,
    /// What limits do while the service or Redis does not answer. Default: `local`.
    #[serde(default)]
    pub on_outage: OnOutage,
    /// How much of each limit one Envoy process may admit in an outage. Default: `100%`.
    #[serde(default)]
    pub outage_share: Percent,
    /// Which headers tell clients their quota. Default: `none`.
    #[serde(default)]
    pub limit_headers: LimitHeaders,
    /// The first matching rule applies.
    #[serde(default)]
    pub idempotency: Vec<IdempotencyRule>,
    /// Set when Envoy routes `/weir.v1.Replay/Mirror` to the service, so that gRPC can be replayed.
    #[serde(default)]
    pub grpc_replay: bool,
    /// The first matching rule applies.
    #[serde(default)]
    pub lookups: Vec<LookupRule>,
    /// Budgets for the filter's caches.
    #[serde(default)]
    pub memory: Memory,
}

#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Service {
    /// The Envoy cluster that leads to `weir serve`.
    pub cluster: String,
    /// How long to wait for one reply. Default: `250ms`.
    #[serde(default = "Span::of::<{ 250 * MILLISECOND }>")]
    pub timeout: Span,
    /// The VM's environment variable that holds this namespace's token. Default: `WEIR_TOKEN`.
    #[serde(default = "default_token_env")]
    pub token_env: String,
}

#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Memory {
    /// Recently replayed answers, per worker. Default: `8MB`.
    pub replays: Size,
    /// Registry entries, per worker. Default: `8MB`.
    pub registry: Size,
    /// The pages of each bloom, per Envoy process. Default: `128MB`.
    pub bloom: Size,
}

impl Default for Memory {
    fn default() -> Self {
        Self { replays: Size(8 << 20), registry: Size(8 << 20), bloom: Size(128 << 20) }
    }
}

/// Even over 2, 3, 4, 6 or 12 nodes, and few enough that requests still share script calls.
fn default_shards() -> NonZeroU8 {
    NonZeroU8::MIN.saturating_add(11)
}

/// One subscriber gets at least a whole /64.
fn default_ipv6_prefix() -> u8 {
    64
}

fn default_jwt_payload() -> String {
    "payload".to_owned()
}

fn default_token_env() -> String {
    "WEIR_TOKEN".to_owned()
}

/// What is wrong with a filter JSON, and where.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{path}: {message}")]
pub struct ConfigError {
    /// Such as `limits[0].cell.rate`.
    pub path: String,
    pub message: String,
}

impl Config {
    pub fn parse(json: &[u8]) -> Result<Self, ConfigError> {
        let error = |path: String, cause: &serde_json::Error| ConfigError {
            path: if matches!(path.as_str(), "." | "?") { "top level".to_owned() } else { path },
            message: cause.to_string(),
        };
        let mut reader = serde_json::Deserializer::from_slice(without_bom(json));
        let mut config: Self = serde_path_to_error::deserialize(&mut reader)
            .map_err(|found| error(found.path().to_string(), found.inner()))?;
        reader.end().map_err(|cause| error(".".to_owned(), &cause))?;
        references::resolve(&mut config)?;
        Ok(config)
    }

    /// Whether a tag or a cache depends on the route that Envoy has chosen.
    pub fn goes_by_route(&self) -> bool {
        let is_route =
            |tag: &TagRule| matches!(tag.source, TagSource::Connection(ConnectionFact::Route));
        self.tags.values().any(is_route) || self.lookups.iter().any(LookupRule::caches)
    }

    /// Every rule's `match`, over all three guards.
    pub fn matches(&self) -> impl Iterator<Item = &Match> {
        let limits = self.limits.iter().map(|rule| &rule.matches);
        let idempotency = self.idempotency.iter().map(|rule| &rule.matches);
        limits.chain(idempotency).chain(self.lookups.iter().map(|rule| &rule.matches))
    }
}

/// Windows editors start a UTF-8 file with a byte-order mark.
fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}
