//! What the counters of limits count.

use strum::IntoStaticStr;
use weir_core::refusal::Reason;

use crate::runtime::Outcome;

#[derive(Clone, Copy, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum LimitOutcome {
    Allowed,
    Refused,
    WouldRefuse,
    Delayed,
    /// A lease was granted.
    Leased,
    Fallback,
    Overloaded,
    /// The response did not give the true cost.
    Unsettled,
    /// The limit could not count the request.
    #[strum(transparent)]
    Uncountable(Reason),
}

impl Outcome for LimitOutcome {
    const FAMILY: &str = "limit";
}
