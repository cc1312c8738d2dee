//! The settings of limits.

use std::{
    num::{NonZeroU32, NonZeroU64},
    ops::RangeInclusive,
};

use serde::Deserialize;

use super::{HeaderName, Match, Name, Percent, Pointer, Span, scalars::sort_names};
use crate::{
    Micros,
    limits::{Every, Quota},
};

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
    pub settle: Option<Settle>,
    /// Zero for none, as is the next.
    pub ban: Micros,
    pub delay: Micros,
}

#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(untagged, deny_unknown_fields)]
#[serde(expecting = "expected a whole number from 0 to 4294967295, {\"tag\": NAME} or \"bytes\"")]
pub enum Cost {
    Fixed(u32),
    /// The number in a tag, and at least 1.
    Tag {
        tag: Name,
    },
    Of(Measure),
}

impl Cost {
    pub fn tag(&self) -> Option<&Name> {
        if let Self::Tag { tag } = self { Some(tag) } else { None }
    }
}

#[derive(Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    /// The length of an MQTT packet.
    Bytes,
}

/// How the response changes a request's charge.
#[derive(Clone, Debug, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(with = "SettleJson"))]
#[serde(try_from = "SettleJson")]
pub struct Settle {
    /// Empty for all.
    pub statuses: Vec<RangeInclusive<u16>>,
    pub cost: Option<CostSource>,
    pub otherwise: Option<u32>,
}

#[derive(Clone, Debug)]
pub enum CostSource {
    Header(HeaderName),
    Json(Pointer),
}

impl Settle {
    pub fn counts(&self, status: u16) -> bool {
        self.statuses.is_empty() || self.statuses.iter().any(|range| range.contains(&status))
    }
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct SettleJson {
    /// Only these count, each a number or a class such as `"2xx"`. Default: all.
    statuses: Option<Vec<serde_json::Value>>,
    /// The true cost is in this response header or trailer.
    header: Option<HeaderName>,
    /// The true cost is at this pointer, in the body or in the last event that has it.
    json: Option<Pointer>,
    /// The cost of a response that lacks the number, or is cut off before it. Default: `cost`.
    otherwise: Option<u32>,
}

impl TryFrom<SettleJson> for Settle {
    type Error = &'static str;

    #[inline]
    fn try_from(json: SettleJson) -> Result<Self, Self::Error> {
        let cost = match (json.header, json.json, &json.statuses) {
            (Some(_), Some(_), _) => return Err("expected only one of `header` and `json`"),
            (None, None, _) if json.otherwise.is_some() => {
                return Err("expected `otherwise` only beside `header` or `json`");
            }
            (None, None, None) => return Err("expected `statuses`, `header` or `json`"),
            (header, json, _) => header.map(CostSource::Header).or(json.map(CostSource::Json)),
        };
        let range = |status: &serde_json::Value| match status.as_str().map(str::as_bytes) {
            Some([class @ b'2'..=b'5', b'x', b'x']) => {
                let first = u16::from(class - b'0') * 100;
                Some(first..=first + 99)
            }
            _ => {
                status.as_u64().filter(|it| (200..600).contains(it)).map(|it| it as u16..=it as u16)
            }
        };
        let statuses: Option<Vec<_>> = json.statuses.iter().flatten().map(range).collect();
        let statuses = statuses.filter(|all| !all.is_empty() || json.statuses.is_none());
        let expected =
            "expected `statuses` to list numbers from 200 to 599, or classes such as \"2xx\"";
        Ok(Self { statuses: statuses.ok_or(expected)?, cost, otherwise: json.otherwise })
    }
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

/// A limit has exactly one of `cell`, `window`, `quota` and `concurrent`.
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
    quota: Option<Calendar>,
    concurrent: Option<Concurrent>,
    settle: Option<Settle>,
    /// A key that this limit refuses stays refused for this long.
    ban: Option<Span>,
    /// Wait up to this long for a turn, before refusing. At most `1m`.
    delay: Option<Span>,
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

/// At most `max` in each calendar period.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct Calendar {
    /// Up to 2^53.
    max: NonZeroU64,
    every: Every,
    /// An IANA time zone. Default: `UTC`.
    zone: Option<String>,
}

/// At most `max` in flight.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct Concurrent {
    /// Up to 10,000.
    max: NonZeroU32,
}

impl TryFrom<LimitJson> for Limit {
    type Error = String;

    #[inline]
    fn try_from(json: LimitJson) -> Result<Self, String> {
        let quota = match (json.cell, json.window, json.quota, json.concurrent) {
            (Some(Cell { rate, period, capacity }), None, None, None) => {
                Quota::cell(rate.get(), period.micros(), capacity.unwrap_or(rate).get())
            }
            (None, Some(Window { max, period }), None, None) => {
                Quota::window(max.get(), period.micros())
            }
            (None, None, Some(Calendar { max, every, zone }), None) => {
                Quota::calendar(max.get(), every, zone.as_deref().unwrap_or("UTC").parse()?)
            }
            (None, None, None, Some(Concurrent { max })) => Quota::concurrent(max.get().into()),
            _ => Err("expected exactly one of `cell`, `window`, `quota` and `concurrent`")?,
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
            settle: json.settle,
            ban: json.ban.map_or(0, Span::micros),
            delay: json.delay.map_or(0, Span::micros),
        })
    }
}
