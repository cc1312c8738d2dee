//! Works out which counters a request is charged to.

use std::num::NonZeroU8;

use serde::{Deserialize, Serialize};

use super::{Quota, Verdict};
use crate::{
    config::{Cost, Limit, OnMissing, Policy},
    digest::{Digest, Hasher, ShortDigest},
    fit::Fit,
    http::Request,
    refusal::{Reason, Refusal},
    tags::{Form, Label, Tag, Tags},
    wire::{Lane, Operation},
};

/// What one request takes from one limit. The rule travels with it, so Redis holds no policy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Charge {
    pub limit: String,
    #[serde(with = "serde_bytes")]
    pub key: ShortDigest,
    pub quota: Quota,
    pub cost: u32,
    /// A charge that is not enforced is counted, but refuses nothing.
    pub enforced: bool,
    pub shard: Option<Shard>,
    /// Whose counter this is, for `weir top`.
    pub subject: Vec<Label>,
    /// Requests that the filter refused by itself since it last asked about this key.
    pub refused_locally: u32,
}

/// All the charges of one request: either all are made, or none.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Charges(pub Vec<Charge>);

/// One for each charge. `None` for a limit that was not asked, because a sharded one had refused.
pub type Verdicts = Vec<Option<Verdict>>;

impl Operation for Charges {
    type Reply = Verdicts;
    const PATH: &'static str = "/v1/batch/limits";

    fn lane(&self) -> Lane {
        Lane::to(Self::PATH).with_small_replies().without_breaker()
    }
}

/// Tokens that a proxy gave out during an outage. The store takes `cost` of them, or all it has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Debt(pub Charge);

impl Operation for Debt {
    type Reply = ();
    const PATH: &'static str = "/v1/batch/debts";

    fn lane(&self) -> Lane {
        Lane::to(Self::PATH).with_small_replies().in_background().without_breaker()
    }
}

/// `subject` is each tag's name and identity, sorted by name.
pub fn counter_key<'a>(
    limit: &str,
    subject: impl IntoIterator<Item = (&'a str, [&'a [u8]; 2])>,
) -> Digest {
    let parts =
        subject.into_iter().flat_map(|(tag, [issuer, value])| [tag.as_bytes(), issuer, value]);
    parts.fold(Hasher::new("limit").part(limit), Hasher::part).finish()
}

/// Where in a Redis Cluster a sharded counter lies.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    /// The tag whose value picks it.
    pub by: String,
    pub count: NonZeroU8,
    /// How far along the Cluster's slots it is, in 256ths. Shards are evenly spaced.
    pub place: u8,
}

impl Shard {
    pub fn of(by: &str, value: &[u8], count: NonZeroU8) -> Self {
        let shards = u64::from(count.get());
        let index = xxhash_rust::xxh3::xxh3_64(value) % shards;
        Self { by: by.to_owned(), count, place: ((index * 256 + 128) / shards) as u8 }
    }
}

/// The limits that apply to a request.
#[derive(Debug, Default)]
pub struct Selection<'c> {
    pub charges: Vec<Charge>,
    /// Limits that cannot count the request, each with whether it is enforced.
    pub refusals: Vec<(&'c Limit, Refusal, bool)>,
}

impl Selection<'_> {
    /// Drops the limits that the request has already been charged to.
    pub fn leave_out(&mut self, limits: &[String]) {
        self.charges.retain(|charge| !limits.contains(&charge.limit));
        self.refusals.retain(|(limit, ..)| !limits.iter().any(|name| **name == *limit.name));
    }
}

pub fn select<'c>(config: &'c Policy, request: &Request, tags: &Tags<'c>) -> Selection<'c> {
    let found = config.limits.iter().filter_map(|limit| Found::new(limit, request, tags));
    let found: Vec<_> = found.collect();
    // Replacing a limit exempts the request from it, so a doubtful match replaces nothing.
    let replacing = found.iter().filter(|found| found.enforced && found.fit == Fit::Surely);
    let replaced: Vec<_> = replacing.flat_map(|found| &found.limit.replaces).collect();

    let mut selection = Selection::default();
    for found in found.iter().filter(|found| !replaced.contains(&&found.limit.name)) {
        match found.charge(config, tags) {
            Ok(charge) => selection.charges.push(charge),
            Err(refusal) => selection.refusals.push((found.limit, refusal, found.enforced)),
        }
    }
    selection
}

struct Found<'c, 't> {
    limit: &'c Limit,
    fit: Fit,
    subject: Vec<&'t Tag<'c>>,
    key: Digest,
    enforced: bool,
    /// The missing tag that makes the limit refuse.
    missing: Option<&'c str>,
}

impl<'c, 't> Found<'c, 't> {
    fn new(limit: &'c Limit, request: &Request, tags: &'t Tags<'c>) -> Option<Self> {
        let fit = Some(limit.matches.fit(request, tags)).filter(|fit| fit.is_possible())?;
        let mut subject: Vec<_> = limit.per.iter().filter_map(|name| tags.get(name)).collect();
        let mut missing =
            limit.per.iter().map(|name| &**name).find(|name| tags.get(name).is_none());
        if missing.is_some() {
            let stand_in = match (tags.registry_stand_in(&limit.per), limit.on_missing) {
                _ if request.is_preflight() => return None,
                (Some(client), _) => Some(client),
                (None, OnMissing::Address) => tags.get("address"),
                (None, OnMissing::Skip) => return None,
                (None, OnMissing::Refuse) => None,
            };
            missing.take_if(|_| stand_in.is_some() || limit.on_missing == OnMissing::Address);
            // `per` is sorted, and may name the stand-in itself.
            if let Some(tag) = stand_in
                && let Err(place) = subject.binary_search_by_key(&tag.name, |tag| tag.name)
            {
                subject.insert(place, tag);
            }
        }
        let key = counter_key(&limit.name, subject.iter().map(|tag| (tag.name, tag.counted())));
        Some(Self { limit, fit, subject, key, enforced: limit.enforce.includes(|| key), missing })
    }

    fn charge(&self, config: &Policy, tags: &Tags) -> Result<Charge, Refusal> {
        let limit = self.limit;
        if let Some(tag) = self.missing {
            let detail =
                format!("The request has no `{tag}`, which the limit `{}` needs.", limit.name);
            return Err(Reason::MissingTag.because(detail));
        }
        self.subject.iter().try_for_each(|tag| tag.check())?;
        let shard_by = config.shard_by.as_deref();
        let shard_tag = self.subject.iter().find(|tag| Some(tag.name) == shard_by);
        Ok(Charge {
            limit: limit.name.to_string(),
            key: self.key.short(),
            quota: limit.quota,
            cost: match &limit.cost {
                Cost::Fixed(cost) => *cost,
                Cost::Tag { tag } => tags.get(tag).map_or(Ok(1), cost_in)?,
            },
            enforced: self.enforced,
            shard: shard_tag.map(|tag| Shard::of(tag.name, tag.counted()[1], config.shards)),
            subject: self.subject.iter().map(|tag| tag.label()).collect(),
            refused_locally: 0,
        })
    }
}

/// A client may write this number. Languages differ on `1_000`, `1e3` and `0x10`, so only digits
/// and a fraction are taken, and of several copies the largest.
fn cost_in(tag: &Tag) -> Result<u32, Refusal> {
    let number = |text: &[u8]| {
        let text = str::from_utf8(text).ok()?;
        let is_decimal = text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        text.parse::<f64>().ok().filter(|_| is_decimal).map(|cost| (cost.ceil() as u32).max(1))
    };
    let cost = match tag.form() {
        Form::List(copies) | Form::Conflicting(copies) if !copies.is_empty() => {
            copies.iter().try_fold(1, |max, copy| Some(number(copy)?.max(max)))
        }
        _ => tag.text().and_then(|text| number(&text)),
    };
    let detail = || format!("The cost in `{}` is not a plain decimal number.", tag.name);
    cost.ok_or_else(|| Reason::MalformedTag.because(detail()))
}
