//! Limits: which ones a request is charged to, and the arithmetic that decides.

mod calendar;
mod charge;
mod counter;
mod decide;
pub mod meter;
mod quota;
mod refusals;
mod report;
mod select;
mod tally;
mod verdict;
mod window;

pub use calendar::{Every, Zone};
pub use charge::{Action, Charge, Charges, HOLD_TERM, HoldId, LEASE_HOLD_TERM, Shard, counter_key};
pub use counter::{Counter, OpenCounter};
pub use decide::decide;
pub use quota::{Algorithm, Quota, QuotaError, Terms};
pub use refusals::Refusals;
pub use report::{admits, headers, refusal, taken};
pub use select::{Selection, Work, select};
use tally::Tally;
pub use verdict::{Ruling, Verdict, Verdicts, Wait};
