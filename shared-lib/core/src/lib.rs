//! Weir's rules, keys and arithmetic.
//!
//! Everything here is pure: time and randomness are arguments. The filter and the service both
//! link this crate, so they agree on every byte.

#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

pub mod breaker;
pub mod config;
pub mod digest;
pub mod fit;
pub mod http;
pub mod idempotency;
pub mod json_scan;
pub mod limits;
pub mod lookups;
pub mod lru;
pub mod mqtt;
pub mod outage;
pub mod refusal;
pub mod tags;
pub mod time;
pub mod wire;

/// Time as the wire, the stores and the limits' arithmetic have it: a count of microseconds.
pub type Micros = u64;

pub const MILLISECOND: Micros = 1_000;
pub const SECOND: Micros = 1_000_000;
