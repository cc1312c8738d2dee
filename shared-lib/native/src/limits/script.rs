//! Speaks to `charge.lua`: names its keys, packs its arguments and unpacks its verdicts.

use std::{collections::HashMap, ops::Range, sync::LazyLock};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use weir_core::{
    Micros,
    limits::{Action, Algorithm, Charge, Charges, Terms, Verdict, Wait},
};

use crate::{
    Error, Name, Redis, Result,
    stores::{
        redis::Script,
        redis_cluster::{SLOTS, slot_of},
        slots::Access,
    },
};

static CHARGE: LazyLock<Script> = LazyLock::new(|| {
    Script::new(concat!(
        include_str!("tallies.lua"),
        include_str!("holds.lua"),
        include_str!("charge.lua")
    ))
});

/// For each 256th of the Cluster's slots, the first hash tag of the form `shard.N` that falls in it.
/// Tags taken at random would load a few nodes unevenly.
static SHARD_TAGS: LazyLock<[String; 256]> = LazyLock::new(|| {
    let place = |tag: &str| slot_of(tag.as_bytes()) / (SLOTS / 256);
    let mut tags = [const { String::new() }; 256];
    for tag in (0..10_000).rev().map(|number| format!("shard.{number}")) {
        let place = usize::from(place(&tag));
        tags[place] = tag;
    }
    tags
});

pub fn shard(charge: &Charge) -> Option<u8> {
    charge.shard.as_ref().map(|shard| shard.place)
}

/// The braces put a namespace's keys, or one shard's, in one Cluster slot.
fn prefix(namespace: &Name, shard: Option<u8>) -> String {
    match shard {
        None => format!("weir:{{{namespace}}}:"),
        Some(place) => format!("weir:{{{}}}:{namespace}:", SHARD_TAGS[usize::from(place)]),
    }
}

pub fn counter_key(namespace: &Name, charge: &Charge) -> String {
    let mut key = prefix(namespace, shard(charge));
    BASE64_URL_SAFE_NO_PAD.encode_string(charge.key, &mut key);
    key
}

/// Outside a Cluster one script call serves every shard, so they share what is not a counter.
pub fn slot_prefix(redis: &Redis, namespace: &Name, shard: Option<u8>) -> String {
    prefix(namespace, shard.filter(|_| redis.is_cluster()))
}

/// Of the overrides that release 0.1.0 set.
pub fn overrides_key(redis: &Redis, namespace: &Name, shard: Option<u8>) -> String {
    slot_prefix(redis, namespace, shard) + "overrides"
}

/// One request's charges in one slot.
#[derive(Clone)]
pub struct Part<'r> {
    pub request: &'r Charges,
    pub charges: Vec<&'r Charge>,
}

/// What Postgres has of a calendar quota's count in this period.
#[derive(Clone, Copy)]
pub enum Saved {
    Used(u64),
    /// The script applies nothing if it needs to know.
    NotLookedUp,
    Unavailable,
}

/// What the script says of one charge.
#[derive(Clone, Copy)]
pub struct Outcome {
    /// `None` if nothing was applied, for want of what Postgres has.
    pub verdict: Option<Verdict>,
    pub turn: Micros,
    pub lease: u32,
    pub count: Option<Count>,
}

/// What a key has used of a calendar quota.
#[derive(Clone, Copy, Default)]
pub struct Count {
    pub used: u64,
    /// How much of that this replica has added.
    pub spent: u64,
}

/// `None` for a limit that does not go by the calendar.
pub fn period(charge: &Charge, at: Micros) -> Option<Result<Range<Micros>>> {
    let Algorithm::Calendar(every, zone) = charge.quota.algorithm() else { return None };
    let unknown = || Error::invalid("the service does not know a quota's time zone; upgrade it");
    Some(zone.period(every, at).ok_or_else(unknown))
}

/// One run of the script. It borrows nothing, so it can outlive the batch that made it.
pub struct Call {
    redis: Redis,
    keys: Vec<String>,
    packed: Vec<u8>,
    /// How many charges each request has.
    lengths: Vec<usize>,
}

impl Call {
    /// All of the charges must share one slot. `at` picks the calendar periods.
    pub fn new(
        redis: Redis,
        namespace: &Name,
        parts: &[Part],
        at: Micros,
        saved: impl Fn(&Charge) -> Saved,
    ) -> Result<Self> {
        let slot = parts.iter().flat_map(|part| &part.charges).next().and_then(|it| shard(it));
        let mut keys = vec![overrides_key(&redis, namespace, slot)];
        let mut key_indexes = HashMap::with_capacity(parts.len());
        let mut packed = Vec::with_capacity(parts.len() * 64);
        for Part { request, charges } in parts {
            pack_request(request, charges.len(), &mut packed)?;
            for charge in charges {
                let key_index = key_indexes.entry(charge.key).or_insert_with(|| {
                    keys.push(counter_key(namespace, charge));
                    keys.len() as u32
                });
                packed.extend(key_index.to_be_bytes());
                pack_charge(charge, at, &saved, &mut packed)?;
            }
        }
        let lengths = parts.iter().map(|part| part.charges.len()).collect();
        Ok(Self { redis, keys, packed, lengths })
    }

    pub async fn run(self, at: Option<Micros>) -> Result<(Vec<Vec<Outcome>>, Access)> {
        let reply: Vec<u8> = self.redis.eval(&CHARGE, &self.keys, (self.packed, at)).await?;
        let (numbers, mark) = reply.as_chunks();
        let access = if mark.is_empty() { Access::Read } else { Access::Write };

        let mut outcomes =
            numbers.as_chunks().0.iter().map(|it| unpack(it.map(f64::from_be_bytes)));
        let of_request = |length| outcomes.by_ref().take(length).collect();
        Ok((self.lengths.into_iter().map(of_request).collect(), access))
    }
}

fn pack_request(request: &Charges, charges: usize, packed: &mut Vec<u8>) -> Result<()> {
    let (action, lease) = match request.action {
        Action::Take { lease } => (0, lease),
        Action::Look => (1, 0),
        Action::Settle { age_ms, .. } => (2, age_ms),
        Action::Renew => (3, 0),
        Action::Debt => (4, 0),
        Action::Reset => (5, 0),
    };
    let charges = u16::try_from(charges).map_err(|_| Error::invalid("too many charges"))?;
    packed.push(action);
    packed.extend(charges.to_be_bytes().into_iter().chain(request.id).chain(lease.to_be_bytes()));
    Ok(())
}

fn pack_charge(
    charge: &Charge,
    at: Micros,
    saved: impl Fn(&Charge) -> Saved,
    packed: &mut Vec<u8>,
) -> Result<()> {
    let Terms { algorithm, size, step, unit } = charge.quota.terms(at);
    let period = period(charge, at).transpose()?;
    let (step, unit) = period.as_ref().map_or((step, unit), |period| (period.start, period.end));
    let has_options = charge.settles || charge.ban > 0 || charge.delay > 0 || period.is_some();
    let algorithm = match algorithm {
        Algorithm::Window => 0,
        Algorithm::Cell => 1,
        Algorithm::Concurrent => 2,
        Algorithm::Calendar(..) => 3,
    };
    let doubles = |number: u64| (number as f64).to_be_bytes();
    packed.extend([charge.enforced.into(), has_options.into(), algorithm]);
    packed.extend_from_slice([size, step, unit, charge.cost.into()].map(doubles).as_flattened());
    if has_options {
        let saved = match period.map(|_| saved(charge)) {
            Some(Saved::Used(used)) => used as f64,
            Some(Saved::Unavailable) | None => -1.0,
            Some(Saved::NotLookedUp) => -2.0,
        };
        packed.push(charge.settles.into());
        packed.extend(
            [
                doubles(charge.excess.into()),
                doubles(charge.ban),
                doubles(charge.delay),
                saved.to_be_bytes(),
            ]
            .as_flattened(),
        );
    }
    Ok(())
}

fn unpack(numbers: [f64; 10]) -> Outcome {
    let [status, wait, remaining, reset, size, span, turn, lease, used, spent] =
        numbers.map(|it| it as u64);
    let wait = [Wait::None, Wait::For(wait), Wait::Forever, Wait::Held(wait)]
        .get(status as usize)
        .copied();
    let verdict = wait.map(|wait| Verdict { wait, remaining, reset, size, span });
    Outcome {
        verdict,
        turn,
        lease: lease as u32,
        count: (numbers[8] >= 0.0).then_some(Count { used, spent }),
    }
}

#[cfg(test)]
mod tests {
    use super::SHARD_TAGS;

    #[test]
    fn every_place_has_a_tag_and_it_never_changes() {
        assert!(SHARD_TAGS.iter().all(|tag| !tag.is_empty()));
        assert_eq!([&SHARD_TAGS[0], &SHARD_TAGS[255]], ["shard.20", "shard.70"]);
    }
}
