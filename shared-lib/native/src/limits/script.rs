//! Speaks to `charge.lua`: names its keys, packs its arguments and unpacks its verdicts.

use std::{collections::HashMap, sync::LazyLock};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use weir_core::{
    Micros,
    limits::{Algorithm, Charge, Quota, Verdict, Wait},
};

use crate::{
    Name, Redis, Result,
    stores::{
        redis::script,
        redis_cluster::{SLOTS, slot_of},
        slots::Access,
    },
};

script!(CHARGE, "charge.lua");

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

pub fn overrides_key(redis: &Redis, namespace: &Name, shard: Option<u8>) -> String {
    slot_prefix(redis, namespace, shard) + "overrides"
}

pub fn pack_quota(quota: &Quota, packed: &mut Vec<u8>) {
    let terms = quota.terms();
    packed.push((terms.algorithm == Algorithm::Cell).into());
    for number in [terms.size, terms.step, terms.unit] {
        packed.extend((number as f64).to_be_bytes());
    }
}

/// What the script does with a charge that does not fit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Refuses it.
    Decide,
    /// Takes what is left.
    CollectDebt,
}

/// Decides requests whose charges all share one slot.
pub async fn charge(
    redis: &Redis,
    namespace: &Name,
    requests: Vec<Vec<&Charge>>,
    at: Option<Micros>,
) -> Result<Vec<Vec<Verdict>>> {
    let call = Call::new(redis.clone(), namespace, &requests, Purpose::Decide);
    Ok(call.run(at).await?.0)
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
    /// All of the charges must share one slot.
    pub fn new(
        redis: Redis,
        namespace: &Name,
        requests: &[Vec<&Charge>],
        purpose: Purpose,
    ) -> Self {
        const DEBT: u8 = 2;
        let slot = requests.iter().flatten().next().and_then(|charge| shard(charge));
        let mut keys = vec![overrides_key(&redis, namespace, slot)];
        let mut key_indexes = HashMap::with_capacity(requests.len());
        let mut packed = Vec::with_capacity(requests.len() * 64);
        for request in requests {
            for (index, charge) in request.iter().enumerate() {
                let key_index = key_indexes.entry(charge.key).or_insert_with(|| {
                    keys.push(counter_key(namespace, charge));
                    keys.len() as u32
                });
                let mode = match purpose {
                    Purpose::Decide => charge.enforced.into(),
                    Purpose::CollectDebt => DEBT,
                };
                packed.extend(key_index.to_be_bytes());
                packed.extend([u8::from(index + 1 == request.len()), mode]);
                pack_quota(&charge.quota, &mut packed);
                packed.extend(f64::from(charge.cost).to_be_bytes());
            }
        }
        Self { redis, keys, packed, lengths: requests.iter().map(Vec::len).collect() }
    }

    pub async fn run(self, at: Option<Micros>) -> Result<(Vec<Vec<Verdict>>, Access)> {
        let reply: Vec<u8> = self.redis.eval(&CHARGE, &self.keys, (self.packed, at)).await?;
        let (numbers, mark) = reply.as_chunks();
        let access = if mark.is_empty() { Access::Read } else { Access::Write };

        let numbers: Vec<f64> = numbers.iter().map(|&n| f64::from_be_bytes(n)).collect();
        let mut verdicts = numbers.as_chunks().0.iter().map(unpack_verdict);
        let of_request = |length| verdicts.by_ref().take(length).collect();
        Ok((self.lengths.into_iter().map(of_request).collect(), access))
    }
}

fn unpack_verdict(&[wait, remaining, reset, size, span]: &[f64; 5]) -> Verdict {
    let wait = match wait {
        0.0 => Wait::None,
        ..0.0 => Wait::Forever,
        wait => Wait::For(wait as Micros),
    };
    let (reset, span) = (reset as Micros, span as Micros);
    Verdict { wait, remaining: remaining as u32, reset, size: size as u32, span }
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
