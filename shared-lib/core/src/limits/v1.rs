//! Charges as a filter of 0.1.0 sends them, during a rolling upgrade.

use serde::{Deserialize, Serialize};

use super::{Quota, Ruling, Shard, Verdict, Verdicts, Wait};
use crate::{config::Name, digest::ShortDigest, tags::Label, wire::Operation};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Charge {
    pub limit: Name,
    #[serde(with = "serde_bytes")]
    pub key: ShortDigest,
    pub quota: Quota,
    pub cost: u32,
    pub enforced: bool,
    pub shard: Option<Shard>,
    pub subject: Vec<Label>,
    pub refused_locally: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Charges(pub Vec<Charge>);

impl Operation for Charges {
    type Reply = Verdicts;
    const PATH: &'static str = "/v1/batch/limits";
}

impl From<Charges> for super::Charges {
    fn from(Charges(charges): Charges) -> Self {
        let current = |old: Charge| super::Charge {
            enforced: old.enforced,
            shard: old.shard,
            subject: old.subject,
            refused_locally: old.refused_locally,
            ..super::Charge::plain(old.limit, old.key, old.quota, old.cost)
        };
        Self::take(charges.into_iter().map(current).collect())
    }
}

pub fn reply(ruling: Ruling) -> Verdicts {
    let old = |verdict: Verdict| match verdict.wait {
        Wait::Held(wait) => Verdict { wait: Wait::For(wait), ..verdict },
        _ => verdict,
    };
    ruling.verdicts.into_iter().map(|verdict| verdict.map(old)).collect()
}
