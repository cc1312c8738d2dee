//! Charges a request to its limits.

mod limiter;
mod local;

pub use limiter::Limiter;
