//! The filter JSON as it is written, for the parts that compile into something else.
//!
//! The names of these types appear in error messages and in the JSON Schema.

use std::{collections::BTreeMap, num::NonZeroU8};

use serde::Deserialize;

use super::{
    CacheRule, HeaderName, IdempotencyRule, Limit, LimitHeaders, Match, Memory, Mqtt, Name,
    NotFound, OnOutage, Percent, Pointer, Protocol, Refusals, Registry, Service, Span, TagRule,
};
use crate::lookups::IdKind;

/// The configuration of the Weir filter.
#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct Config {
    /// For editors. Weir ignores it.
    #[serde(rename = "$schema")]
    pub _schema: Option<String>,
    /// Filters with the same namespace share their limits, keys and blooms.
    pub namespace: Name,
    /// Which kind of filter this is. Default: `http`.
    #[serde(default)]
    pub protocol: Protocol,
    /// Settings of MQTT connections.
    #[serde(default)]
    pub mqtt: Mqtt,
    #[serde(default)]
    pub refusals: Refusals,
    /// Where `weir serve` is. Without it, limits are counted in each Envoy process.
    pub service: Option<Service>,
    /// Named facts about a request. `address`, `peer`, `route`, `method` and `path` need no declaration.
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
    /// Whether a busy key may be admitted from tokens that were paid for in advance. Default: `true`.
    #[serde(default = "default_leases")]
    pub leases: bool,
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
pub(super) struct LookupRule {
    pub name: Name,
    /// Without `methods`, only GET, HEAD and gRPC calls are looked up.
    #[serde(default, rename = "match")]
    pub matches: Match,
    /// The type of the id. It must be the type of the bloom's column.
    pub id: IdKind,
    /// Where the id is. Default: the path parameter `{id}`.
    #[serde(default)]
    pub from: IdSource,
    /// The bloom to ask, as named in `weir bloom attach`.
    pub bloom: Option<Name>,
    /// How long to remember an id that the application did not find.
    pub cache_missing: Option<Span>,
    /// Needed for `cache_missing` without `bloom`: a new row may get 404 until that time is up.
    #[serde(default)]
    pub accept_stale_404: bool,
    /// As `cache.public`, for a rule that remembers only 404s.
    #[serde(default)]
    pub public: bool,
    /// Cache the application's JSON answers.
    pub cache: Option<CacheRule>,
    /// Weir's own 404, to match the application's. Default: a problem document.
    pub not_found: Option<NotFound>,
    /// The share of ids that are guarded; the others are only counted. Default: `100%`.
    #[serde(default)]
    pub enforce: Percent,
}

#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub(super) enum IdSource {
    /// A parameter of `match.path`.
    Path(String),
    Query(String),
    Header(HeaderName),
    /// A field of a gRPC request, by number, such as `/1`.
    Protobuf(Pointer),
}

impl Default for IdSource {
    fn default() -> Self {
        Self::Path("id".to_owned())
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

fn default_leases() -> bool {
    true
}
