//! The settings of limits.

use std::num::NonZeroU32;

use serde::Deserialize;

use super::{Match, Name, Percent, Span, scalars::sort_names};
use crate::limits::Quota;

#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(with = "LimitJson"))]
#[serde(try_from = "LimitJson")]
pub struct Limit {
    pub name: Name,
    pub matches: Match,
    /// Sorted, so that their order in the JSON does not change a key.
    pub per: Vec<Name>,
    pub quota: Quota,
    pub cost: Cost,
    pub on_missing: OnMissing,
    pub replaces: Vec<Name>,
    pub enforce: Percent,
}

#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(untagged, deny_unknown_fields)]
#[serde(expecting = "expected a whole number from 0 to 4294967295, or {\"tag\": NAME}")]
pub enum Cost {
    Fixed(u32),
    /// The number in a tag, and at least 1.
    Tag {
        tag: Name,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum OnMissing {
    /// Count by the client's address in the tag's place.
    #[default]
    Address,
    /// Leave the request out of this limit.
    Skip,
    /// Answer 400.
    Refuse,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum OnOutage {
    /// Count in each Envoy process.
    #[default]
    Local,
    /// Let everything through.
    Allow,
    /// Answer 503.
    Deny,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum LimitHeaders {
    /// Only `Retry-After`, on refusals.
    #[default]
    None,
    /// `RateLimit` and `RateLimit-Policy`.
    Ietf,
    /// `X-RateLimit-Limit`, `X-RateLimit-Remaining` and `X-RateLimit-Reset`.
    XRatelimit,
}

/// A limit has exactly one of `cell` and `window`.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct LimitJson {
    /// Counts are kept under this name, so a renamed limit starts afresh.
    name: Name,
    /// Default: every request.
    #[serde(default, rename = "match")]
    matches: Match,
    /// Count separately for each combination of these tags. Default: one count for all.
    #[serde(default)]
    per: Vec<Name>,
    cell: Option<Cell>,
    window: Option<Window>,
    /// How much one request takes. Default: 1.
    cost: Option<Cost>,
    /// What to do when a `per` tag is missing. Default: `address`.
    #[serde(default)]
    on_missing: OnMissing,
    /// Limits that do not apply where this one is enforced.
    #[serde(default)]
    replaces: Vec<Name>,
    /// The share of keys that are refused; the others are only counted. Default: `100%`.
    #[serde(default)]
    enforce: Percent,
}

/// A token bucket (GCRA): `capacity` at once, refilled at `rate` per `period`.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct Cell {
    rate: NonZeroU32,
    period: Span,
    /// Default: `rate`.
    capacity: Option<NonZeroU32>,
}

/// An exact sliding window: at most `max` in any `period`.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct Window {
    /// Up to 10,000.
    max: NonZeroU32,
    period: Span,
}

impl TryFrom<LimitJson> for Limit {
    type Error = String;

    #[inline]
    fn try_from(json: LimitJson) -> Result<Self, String> {
        let quota = match (json.cell, json.window) {
            (Some(Cell { rate, period, capacity }), None) => {
                Quota::cell(rate.get(), period.micros(), capacity.unwrap_or(rate).get())
            }
            (None, Some(Window { max, period })) => Quota::window(max.get(), period.micros()),
            _ => return Err("expected exactly one of `cell` and `window`".to_owned()),
        };
        let mut per = json.per;
        sort_names(&mut per);
        per.dedup();
        Ok(Self {
            name: json.name,
            matches: json.matches,
            per,
            quota: quota.map_err(|error| error.to_string())?,
            cost: json.cost.unwrap_or(Cost::Fixed(1)),
            on_missing: json.on_missing,
            replaces: json.replaces,
            enforce: json.enforce,
        })
    }
}
