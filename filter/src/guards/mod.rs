//! The guards. Each owns its state, and none knows another.
//!
//! [`tags`] and [`limits`] need no HTTP stream, so that any protocol can use them.

pub mod idempotency;
pub mod limits;
pub mod lookups;
pub mod presence;
pub mod tags;
