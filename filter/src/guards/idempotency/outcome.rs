//! What the metrics say of a keyed request.

use strum::IntoStaticStr;
use weir_core::refusal::Reason;

use crate::runtime::Outcome;

#[derive(Clone, Copy, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum KeyOutcome {
    Unkeyed,
    Ran,
    Recovered,
    Released,
    Lost,
    Replayed,
    ReplayedLocally,
    NotDetached,
    WouldRun,
    WouldReplay,
    WouldRefuse,
    #[strum(transparent)]
    Refused(Reason),
}

impl Outcome for KeyOutcome {
    const FAMILY: &str = "idempotency";
}
