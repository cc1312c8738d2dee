//! What a store holds under a key, with its owner.

use std::time::SystemTime;

use weir_core::{
    digest::Digest,
    idempotency::{Claim, Decision, Owner, Record, State, Store},
};

#[derive(Clone, Debug)]
pub struct Entry {
    pub key: Digest,
    pub store: Store,
    pub record: Record,
    pub claimed: SystemTime,
    /// Whether an earlier attempt may have run.
    pub recovery: bool,
    /// It may be sealed; see [`super::Idempotency::note`].
    pub(super) stored_note: String,
    pub(super) owner: Owner,
}

impl Entry {
    pub(super) fn won_by(claim: &Claim) -> Self {
        let Claim { key, fingerprint, credential, owner, store, deadline, ttl, .. } = *claim;
        let expires_in = deadline.saturating_add(ttl);
        let record = Record { fingerprint, credential, state: State::Running, expires_in };
        let (claimed, stored_note) = (SystemTime::now(), claim.note.clone());
        Self { key, store, record, claimed, recovery: false, stored_note, owner }
    }
}

/// Decides a claim from the entry that its key has after the attempt.
pub fn decide(found: Option<&Entry>, claim: &Claim) -> Decision {
    match found {
        Some(own) if own.owner == claim.owner && own.record.state == State::Running => {
            Decision::Won { recovery: own.recovery }
        }
        Some(other) => other.record.clone().judge(claim),
        // Another claim on the key was tried in its place and lost. Asking again settles it.
        None => Decision::Running,
    }
}
