//! The filter JSON, compiled into a [`Policy`] that holds only valid values.
//!
//! On types that are deserialised, the comments are also the descriptions in the JSON Schema.

mod advice;
mod file;
mod idempotency;
mod limit_checks;
mod limits;
mod lookups;
mod matching;
mod mqtt;
mod reader;
mod references;
mod refusals;
mod scalars;
mod tags;

use std::{collections::BTreeMap, num::NonZeroU8};

pub use idempotency::{Detach, IdempotencyRule, KeySource, OnUnknown};
pub use limits::{Cost, CostSource, Limit, LimitHeaders, OnMissing, OnOutage, Settle};
pub use lookups::{CacheRule, IdSource, LookupRule, NotFound};
pub use matching::Match;
pub use mqtt::{Mqtt, Protocol};
pub use refusals::Refusals;
pub use scalars::{HeaderName, Name, Percent, Pointer, Size, Span};
use serde::Deserialize;
pub use tags::{ConnectionFact, Issuer, MqttFact, Registry, RequestFact, TagRule, TagSource};

use crate::{MILLISECOND, http::Request, limits::Charge};

/// A filter JSON that has passed every check. Only [`Policy::compile`] makes one.
///
/// `docs/configuration.md` describes the fields.
#[derive(Debug)]
#[non_exhaustive]
pub struct Policy {
    pub namespace: Name,
    pub protocol: Protocol,
    pub mqtt: Mqtt,
    pub refusals: Refusals,
    pub service: Option<Service>,
    /// Every tag that a rule names, including the built-in ones.
    pub tags: BTreeMap<Name, TagRule>,
    pub jwt_payload: String,
    pub ipv6_prefix: u8,
    pub registry: Option<Registry>,
    pub limits: Vec<Limit>,
    pub shard_by: Option<Name>,
    pub shards: NonZeroU8,
    pub on_outage: OnOutage,
    pub outage_share: Percent,
    pub leases: bool,
    pub limit_headers: LimitHeaders,
    pub idempotency: Vec<IdempotencyRule>,
    pub grpc_replay: bool,
    pub lookups: Vec<LookupRule>,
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
    /// Registry entries, per worker. Default: `32MB`.
    pub registry: Size,
    /// The pages of each bloom, per Envoy process. Default: `128MB`.
    pub bloom: Size,
}

impl Default for Memory {
    fn default() -> Self {
        Self { replays: Size(8 << 20), registry: Size(32 << 20), bloom: Size(128 << 20) }
    }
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

impl Policy {
    // Inline, so that the filter can have it optimised for size: see `filter/cold`.
    #[inline]
    pub fn compile(json: &[u8]) -> Result<Self, ConfigError> {
        references::resolve(reader::read(without_bom(json))?)
    }

    /// The JSON Schema of the filter JSON.
    #[cfg(feature = "schema")]
    pub fn schema() -> schemars::Schema {
        schemars::schema_for!(file::Config)
    }

    /// Whether a tag or a cache depends on the route that Envoy has chosen.
    pub fn goes_by_route(&self) -> bool {
        let is_route =
            |tag: &TagRule| matches!(tag.source, TagSource::Connection(ConnectionFact::Route));
        self.tags.values().any(is_route) || self.lookups.iter().any(LookupRule::caches)
    }

    /// Whether a tag, or a limit that lacks its tag, goes by the client's address.
    pub fn goes_by_address(&self) -> bool {
        let falls_back =
            |limit: &Limit| !limit.per.is_empty() && limit.on_missing == OnMissing::Address;
        self.tags.values().any(|tag| tag.source.is_address()) || self.limits.iter().any(falls_back)
    }

    /// How much of the body its tags may need, if any rule about the request names such a tag.
    pub fn body_for_tags(&self, request: &Request) -> Option<usize> {
        let is_needed = |name: &Name, rule: &TagRule| {
            let names = |matches: &Match, own: Vec<&Name>| {
                let mut all = own.into_iter().chain(matches.tag_names());
                matches.may_apply(request) && all.any(|it| self.origin(it) == name)
            };
            rule.forward.is_some()
                || self
                    .limits
                    .iter()
                    .any(|it| names(&it.matches, it.per.iter().chain(it.cost.tag()).collect()))
                || self.idempotency.iter().any(|it| {
                    names(
                        &it.matches,
                        it.caller.iter().chain(it.credential.iter().flatten()).collect(),
                    )
                })
                || self.lookups.iter().any(|it| names(&it.matches, Vec::new()))
        };
        let max_bytes = |(name, rule): (&Name, &TagRule)| match rule.source {
            TagSource::Body { max_bytes, .. } if is_needed(name, rule) => Some(max_bytes),
            _ => None,
        };
        self.tags.iter().filter_map(max_bytes).max()
    }

    pub fn reads_mqtt(&self) -> bool {
        self.mqtt.presence || self.limits.iter().any(|limit| limit.matches.mqtt.is_some())
    }

    pub fn settle_of(&self, charge: &Charge) -> Option<&Settle> {
        let named = self.limits.iter().filter(|limit| charge.settles && limit.name == charge.limit);
        named.filter_map(|limit| limit.settle.as_ref()).next()
    }

    /// What a limit goes by that an MQTT client says of itself, and only its broker can check.
    pub fn claims_of(&self, limit: &Limit) -> impl Iterator<Item = MqttFact> {
        let claim = |name| match self.tags.get(self.origin(name))?.source {
            TagSource::Mqtt(fact) => Some(fact),
            _ => None,
        };
        limit.per.iter().chain(limit.matches.tag_names()).filter_map(claim)
    }

    pub fn rests_on_claim(&self, limit: &Limit) -> bool {
        self.claims_of(limit).next().is_some()
    }

    pub fn counts_by_topic(&self, limit: &Limit) -> bool {
        limit_checks::counts_by_topic(limit, &self.tags)
    }

    /// The tag itself or, for one from the registry, the tag that finds the device.
    fn origin<'n>(&'n self, name: &'n Name) -> &'n Name {
        match (self.tags.get(name), &self.registry) {
            (Some(TagRule { source: TagSource::Registry(_), .. }), Some(registry)) => {
                registry.tag()
            }
            _ => name,
        }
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
