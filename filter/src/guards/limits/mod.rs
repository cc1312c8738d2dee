//! Charges a request to its limits.

mod debts;
mod limiter;
mod local;

pub use limiter::Limiter;
