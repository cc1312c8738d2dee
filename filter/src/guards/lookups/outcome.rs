//! What the metrics say of a lookup.

use strum::IntoStaticStr;

use crate::runtime::Outcome;

#[derive(Clone, Copy, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum LookupOutcome {
    NoId,
    Absent,
    RememberedMissing,
    WouldRefuse,
    WronglyAbsent,
    Maybe,
    FalsePositive,
    NotReady,
    CacheHit,
    CacheMiss,
    CacheBypass,
    NotPublic,
}

impl Outcome for LookupOutcome {
    const FAMILY: &str = "lookup";
}

#[derive(IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum BloomOutcome {
    Loaded,
}

impl Outcome for BloomOutcome {
    const FAMILY: &str = "bloom";
}
