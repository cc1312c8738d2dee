//! Stores overrides, as one list of JSON for each namespace. Postgres keeps it too.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};
use serde_json::json;
use weir_core::{
    Micros,
    limits::{Algorithm, Quota, QuotaError},
    tags::{is_masked, mask},
};

use crate::{
    Name, Redis, Result,
    durable::{Collection, Kind, collection_script},
    stores::redis::to_json,
};

collection_script!(CHANGE, "override_change.lua");
collection_script!(PRUNE, "override_prune.lua");
collection_script!(VERSION, "override_version.lua");

pub(crate) static OVERRIDES: Kind = Kind {
    name: "overrides",
    tag_suffix: "",
    keys: &["override-journal", "override-list"],
    change: &CHANGE,
};

/// Another quota for the keys of one limit that have these tags.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Override {
    pub limit: String,
    /// Some of the limit's `per` tags, with secret values masked.
    pub subject: BTreeMap<String, String>,
    /// Of its JWT tags. `None` is any.
    #[serde(default)]
    pub issuer: Option<String>,
    pub quota: Allowance,
    pub expires: Micros,
    /// Its name in the list. Release 0.1.0 used the counter's key.
    pub(super) key: String,
}

/// A quota that takes what it does not say from the limit's own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allowance {
    pub algorithm: Option<Algorithm>,
    /// Zero blocks.
    pub size: u64,
    pub rate: Option<u32>,
    pub period: Option<Micros>,
}

impl Override {
    /// The latest time that Lua can count to.
    pub const NEVER: Micros = 1 << 53;

    pub(super) fn is_by_counter(&self) -> bool {
        self.key.starts_with("weir:")
    }

    pub(super) fn digests(&self) -> impl Iterator<Item = String> {
        self.subject.values().map(|value| digest(value))
    }
}

/// The same for a value and for its mask.
pub(super) fn digest(shown: &str) -> String {
    if is_masked(shown) { shown.to_owned() } else { mask(shown.as_bytes()) }
}

impl Allowance {
    pub fn applied_to(self, own: Quota) -> Result<Quota, QuotaError> {
        let period = self.period.unwrap_or(own.period());
        let size = || u32::try_from(self.size).map_err(|_| QuotaError::TooLarge(u32::MAX.into()));
        match (own.algorithm(), self.algorithm.unwrap_or(own.algorithm())) {
            _ if self.size == 0 => Ok(own.blocked()),
            (Algorithm::Concurrent, _) => Quota::concurrent(self.size),
            (Algorithm::Calendar(every, zone), _) => Quota::calendar(self.size, every, zone),
            (_, Algorithm::Window) => Quota::window(size()?, period),
            _ => Quota::cell(self.rate.unwrap_or(size()?), period, size()?),
        }
    }
}

impl From<Quota> for Allowance {
    fn from(quota: Quota) -> Self {
        let (algorithm, size) = (quota.algorithm(), quota.size());
        match algorithm {
            Algorithm::Cell | Algorithm::Window if size > 0 => Self {
                algorithm: Some(algorithm),
                size,
                rate: Some(quota.rate()),
                period: Some(quota.period()),
            },
            _ => Self { size, ..Self::default() },
        }
    }
}

impl fmt::Display for Allowance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whole = self.period.zip(self.algorithm).map(|(period, _)| Quota::window(1, period));
        match (whole.map(|any| self.applied_to(any?)), self.rate) {
            _ if self.size == 0 => f.write_str("blocked"),
            (Some(Ok(quota)), _) => quota.fmt(f),
            (_, Some(rate)) => write!(f, "rate {rate}, capacity {}", self.size),
            (_, None) => write!(f, "max {}", self.size),
        }
    }
}

/// The list, as it was at one moment.
pub(super) struct Listing {
    pub version: String,
    /// Not while Redis may have lost some.
    pub is_verified: bool,
    /// On Redis's clock, by which overrides expire.
    pub time: Micros,
    /// `None` if the caller had this version. An entry that this release cannot read is left out.
    pub entries: Option<Vec<Override>>,
}

#[derive(Clone)]
pub(crate) struct Overrides {
    pub list: Collection,
}

impl Overrides {
    pub fn new(redis: Redis, namespace: &Name) -> Self {
        Self { list: Collection::new(&OVERRIDES, redis, namespace) }
    }

    pub(super) async fn read(&self, known_version: &str) -> Result<Listing> {
        let (version, is_verified, time, entries): (_, _, _, Option<Vec<Vec<u8>>>) =
            self.list.read(&VERSION, known_version).await?;
        let parse =
            |all: Vec<Vec<u8>>| all.iter().flat_map(|json| serde_json::from_slice(json)).collect();
        let listing = Listing { version, is_verified, time, entries: entries.map(parse) };
        if listing.entries.iter().flatten().any(|entry| entry.expires <= listing.time) {
            self.list.read::<()>(&PRUNE, None::<u8>).await?;
        }
        Ok(listing)
    }

    /// `None` removes the entry.
    pub async fn put(&self, key: &str, value: Option<&Override>) -> Result<()> {
        let change = json!({ "key": key, "value": value.map(to_json) });
        self.list.change(&change.to_string()).await
    }
}
