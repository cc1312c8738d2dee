//! Idempotency: a request's key and fingerprint, and what a claim on them means.

mod body;
mod claim;
mod identity;
pub mod json;
pub mod multipart;
mod outcome;
pub mod trace;

pub use body::Canonical;
pub use claim::{Claim, Decision, Outcome, Owner, Record, Settle, State, Store};
pub use identity::{Caller, Identity, header_key};
pub use outcome::{Delivery, OUTCOME_HEADER, VIA_UPSTREAM};

/// Marks an answer that came from the store.
pub const REPLAYED_HEADER: &str = "idempotent-replayed";
/// Marks a request whose first attempt may have run.
pub const RECOVERY_HEADER: &str = "x-weir-recovery";
