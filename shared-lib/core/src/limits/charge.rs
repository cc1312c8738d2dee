//! What the filter asks of a request's counters.

use std::num::NonZeroU8;

use serde::{Deserialize, Serialize};

use super::{Algorithm, Quota, Ruling};
use crate::{
    Micros, SECOND,
    config::Name,
    digest::{Digest, Hasher, ShortDigest},
    tags::Label,
    wire::{Lane, Operation},
};

/// A hold that is not renewed within this time belongs to a proxy that has died.
pub const HOLD_TERM: Micros = 12 * SECOND;
/// A lease is much shorter. The rest is time to give back what was not used.
pub const LEASE_HOLD_TERM: Micros = 2 * SECOND;

/// Names the holds that one request places.
pub type HoldId = [u8; 8];

/// What one request takes from one limit. The rule travels with it, so Redis holds no policy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Charge {
    pub limit: Name,
    #[serde(with = "serde_bytes")]
    pub key: ShortDigest,
    pub quota: Quota,
    pub cost: u32,
    /// A charge that is not enforced is counted, but refuses nothing.
    pub enforced: bool,
    pub shard: Option<Shard>,
    /// Whose counter this is, for overrides and `weir top`.
    pub subject: Vec<Label>,
    /// A bit for each of those whose value is counted in lower case.
    pub folded: u32,
    /// Requests that the filter refused by itself since it last asked about this key.
    pub refused_locally: u32,
    /// The tokens are only held, until the request ends.
    pub settles: bool,
    /// How much of a settlement's `cost` was never held. It is owed even if the hold has been lost.
    pub excess: u32,
    pub ban: Micros,
    /// How long the request may wait for its turn.
    pub delay: Micros,
}

impl Charge {
    /// An enforced one, with nothing else to it.
    pub fn plain(limit: Name, key: ShortDigest, quota: Quota, cost: u32) -> Self {
        Self {
            limit,
            key,
            quota,
            cost,
            enforced: true,
            shard: None,
            subject: Vec::new(),
            folded: 0,
            refused_locally: 0,
            settles: quota.algorithm() == Algorithm::Concurrent,
            excess: 0,
            ban: 0,
            delay: 0,
        }
    }

    pub fn is_slot(&self) -> bool {
        self.quota.algorithm() == Algorithm::Concurrent
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// Makes all of the charges or none, and asks for a lease of this many more such requests.
    Take { lease: u32 },
    /// Gives the verdicts that `Take` would, and changes nothing.
    Look,
    /// Ends the holds. Each `cost` is what was truly spent, by this many requests of a lease.
    /// The holds' age tells a store that has lost its data that it never had them.
    Settle { leased: u32, age_ms: u32 },
    /// Keeps the holds for another [`HOLD_TERM`], and puts back slots that the store has lost.
    Renew,
    /// Takes what a proxy gave out during an outage.
    Debt,
    /// Gives the whole quota back. Only operators ask for this.
    Reset,
}

impl Action {
    pub const SETTLE: Self = Self::Settle { leased: 0, age_ms: 0 };
}

/// All the charges of one request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Charges {
    pub charges: Vec<Charge>,
    pub id: HoldId,
    pub action: Action,
}

impl Charges {
    /// For charges that place no holds.
    pub fn new(action: Action, charges: Vec<Charge>) -> Self {
        Self { charges, id: HoldId::default(), action }
    }

    pub fn take(charges: Vec<Charge>) -> Self {
        Self::new(Action::Take { lease: 0 }, charges)
    }
}

impl Operation for Charges {
    type Reply = Ruling;
    const PATH: &'static str = "/v2/batch/limits";

    fn lane(&self) -> Lane {
        let lane = Lane::to(Self::PATH).with_small_replies().without_breaker();
        match self.action {
            Action::Renew | Action::Debt => Lane { number: 1, ..lane.in_background() },
            // A settlement goes before the next request, which may need what it gives back.
            _ => lane,
        }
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
