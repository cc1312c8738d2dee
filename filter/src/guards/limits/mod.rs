//! Charges a request or a packet to its limits.

mod debts;
mod holds;
mod leases;
mod limiter;
mod local;
mod outcome;
mod shadow;
mod store;

pub use holds::Held;
pub use limiter::{Decision, Limiter};
pub use outcome::LimitOutcome;
