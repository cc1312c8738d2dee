//! Limits: which ones a request is charged to, and the arithmetic that decides.

mod charge;
mod counter;
mod quota;
mod refusals;
mod report;
mod window;

pub use charge::{Charge, Charges, Debt, Selection, Shard, Verdicts, counter_key, select};
pub use counter::{Counter, Verdict, Wait, admits};
pub use quota::{Algorithm, Quota, QuotaError, Terms};
pub use refusals::Refusals;
pub use report::{headers, refusal, taken};
