//! Idempotency: a request's key and fingerprint, and what a claim on them means.

mod body;
pub mod carried;
mod claim;
mod credential;
mod identity;
pub mod json;
mod outcome;
pub mod trace;

pub use body::Canonical;
pub use claim::{Claim, Decision, Outcome, Owner, Record, Settle, State, Store};
pub use identity::{Caller, Identity, header_key, rule_for, written_key};
pub use outcome::{
    Delivery, OUTCOME_HEADER, REPORT_HEADER, REPORT_REQUEST_HEADER, VIA_UPSTREAM, asks_to_resend,
};

/// Marks an answer that came from the store.
pub const REPLAYED_HEADER: &str = "idempotent-replayed";
/// Marks a request whose first attempt may have run.
pub const RECOVERY_HEADER: &str = "x-weir-recovery";
/// The router's retries run below the claim, where nothing could stop a second run.
pub const MAX_RETRIES_HEADER: &str = "x-envoy-max-retries";
