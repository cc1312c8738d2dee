//! Works out which counters a request or a packet is charged to.

use super::{Charge, Shard, counter_key};
use crate::{
    config::{Cost, Limit, OnMissing, Policy},
    digest::Digest,
    fit::Fit,
    http::Request,
    mqtt::Demand,
    refusal::{Reason, Refusal},
    tags::{Form, Tag, Tags},
};

/// What is to be charged.
#[derive(Clone, Copy)]
pub enum Work<'w> {
    Request(&'w Request),
    /// With the request that opened its WebSocket, if it came on one.
    Packet(Demand<'w>, Option<&'w Request>),
}

/// The limits that apply to a request.
#[derive(Clone, Debug, Default)]
pub struct Selection<'c> {
    /// With no `subject` until [`Self::label`], since most requests of a busy key need none.
    pub charges: Vec<Charge>,
    /// Each charge's limit, and the tag that stands in for those that are missing.
    origins: Vec<(&'c Limit, Option<&'c str>)>,
    /// Limits that cannot count the request, each with whether it is enforced.
    pub refusals: Vec<(&'c Limit, Refusal, bool)>,
}

impl<'c> Selection<'c> {
    /// Of charges that come from no rule.
    pub fn of(charges: Vec<Charge>) -> Self {
        Self { charges, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.charges.is_empty() && self.refusals.is_empty()
    }

    /// Each charge's limit.
    pub fn limits(&self) -> impl Iterator<Item = &'c Limit> {
        self.origins.iter().map(|(limit, _)| *limit)
    }

    /// Drops the limits that are not wanted.
    pub fn retain(&mut self, is_wanted: impl Fn(&Limit) -> bool) {
        let mut limits = self.origins.iter();
        self.charges.retain(|_| limits.next().is_some_and(|(limit, _)| is_wanted(limit)));
        self.origins.retain(|(limit, _)| is_wanted(limit));
        self.refusals.retain(|(limit, ..)| is_wanted(limit));
    }

    /// Adds the charges of another part of the same packet.
    pub fn merge(&mut self, other: Self) {
        self.refusals.extend(other.refusals);
        for (charge, origin) in other.charges.into_iter().zip(other.origins) {
            match self.charges.iter_mut().find(|own| own.key == charge.key) {
                Some(own) => own.cost = own.cost.saturating_add(charge.cost),
                None => {
                    self.charges.push(charge);
                    self.origins.push(origin);
                }
            }
        }
    }

    /// Says whose counter each charge is.
    pub fn label(&mut self, tags: &Tags) {
        for (charge, &(limit, stand_in)) in self.charges.iter_mut().zip(&self.origins) {
            if charge.subject.is_empty() {
                charge.subject = subject(limit, stand_in, tags).map(Tag::label).collect();
                let bits = subject(limit, stand_in, tags).zip(0..u32::BITS);
                charge.folded = bits.map(|(tag, place)| u32::from(tag.is_folded()) << place).sum();
            }
        }
    }
}

pub fn select<'c>(config: &'c Policy, work: Work, tags: &Tags<'c>) -> Selection<'c> {
    let found = config.limits.iter().filter_map(|limit| Found::new(limit, work, tags));
    let found: Vec<_> = found.collect();
    // Replacing a limit exempts the request from it, so a doubtful match replaces nothing.
    let replacing = found.iter().filter(|found| found.enforced && found.fit == Fit::Surely);
    let replaced: Vec<_> = replacing.flat_map(|found| &found.limit.replaces).collect();

    let mut selection = Selection::default();
    for found in found.iter().filter(|found| !replaced.contains(&&found.limit.name)) {
        match found.charge(config, work, tags) {
            Ok(charge) => {
                selection.charges.push(charge);
                selection.origins.push((found.limit, found.stand_in));
            }
            Err(refusal) => selection.refusals.push((found.limit, refusal, found.enforced)),
        }
    }
    selection
}

/// The tags that a key is made of, sorted by name.
fn subject<'t, 'c>(
    limit: &'t Limit,
    stand_in: Option<&'t str>,
    tags: &'t Tags<'c>,
) -> impl Iterator<Item = &'t Tag<'c>> {
    let per = limit.per.iter().map(|name| &**name);
    let before = per.clone().filter(move |name| stand_in.is_none_or(|other| *name < other));
    let after = per.filter(move |name| stand_in.is_some_and(|other| *name > other));
    before.chain(stand_in).chain(after).filter_map(|name| tags.get(name))
}

struct Found<'c> {
    limit: &'c Limit,
    fit: Fit,
    stand_in: Option<&'c str>,
    key: Digest,
    enforced: bool,
    /// The missing tag that makes the limit refuse.
    missing: Option<&'c str>,
}

impl<'c> Found<'c> {
    fn new(limit: &'c Limit, work: Work, tags: &Tags<'c>) -> Option<Self> {
        let fit = match work {
            Work::Request(request) => limit.matches.fit(request, tags),
            Work::Packet(demand, upgrade) => limit.matches.fit_packet(demand, upgrade, tags),
        };
        let fit = Some(fit).filter(|fit| fit.is_possible())?;
        let mut missing =
            limit.per.iter().map(|name| &**name).find(|name| tags.get(name).is_none());
        let mut stand_in = None;
        if missing.is_some() {
            let tag = match (tags.registry_stand_in(&limit.per), limit.on_missing) {
                _ if matches!(work, Work::Request(request) if request.is_preflight()) => {
                    return None;
                }
                (Some(client), _) => Some(client),
                (None, OnMissing::Address) => tags.get("address"),
                (None, OnMissing::Skip) => return None,
                (None, OnMissing::Refuse) => None,
            };
            stand_in = tag.map(|tag| tag.name);
            missing.take_if(|_| stand_in.is_some() || limit.on_missing == OnMissing::Address);
        }
        let parts = subject(limit, stand_in, tags).map(|tag| (tag.name, tag.counted()));
        let key = counter_key(&limit.name, parts);
        Some(Self { limit, fit, stand_in, key, enforced: limit.enforce.includes(|| key), missing })
    }

    fn charge(&self, config: &Policy, work: Work, tags: &Tags) -> Result<Charge, Refusal> {
        let limit = self.limit;
        if let Some(tag) = self.missing {
            let detail =
                format!("The request has no `{tag}`, which the limit `{}` needs.", limit.name);
            return Err(Reason::MissingTag.because(detail));
        }
        subject(limit, self.stand_in, tags).try_for_each(Tag::check)?;
        let shard_tag = (config.shard_by.as_deref())
            .and_then(|by| subject(limit, self.stand_in, tags).find(|tag| tag.name == by));
        let cost = match (&limit.cost, work) {
            (Cost::Fixed(cost), _) => *cost,
            (Cost::Tag { tag }, _) => tags.get(tag).map_or(Ok(1), cost_in)?,
            (Cost::Of(_), Work::Packet(demand, _)) => demand.bytes,
            (Cost::Of(_), Work::Request(_)) => 1,
        };
        let plain = Charge::plain(limit.name.clone(), limit.quota.key(self.key), limit.quota, cost);
        Ok(Charge {
            enforced: self.enforced,
            shard: shard_tag.map(|tag| Shard::of(tag.name, tag.counted()[1], config.shards)),
            settles: plain.settles || limit.settle.is_some(),
            ban: limit.ban,
            delay: limit.delay,
            ..plain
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
