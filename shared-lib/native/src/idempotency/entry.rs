//! What a store holds under a key, with its owner.

use std::time::SystemTime;

use weir_core::{
    Micros,
    digest::Digest,
    idempotency::{Claim, Decision, Owner, Record, State, Store},
};

use crate::{
    Error, Result,
    budgets::{Room, Stored, fetch},
};

#[derive(Clone, Debug)]
pub struct Entry {
    pub key: Digest,
    pub store: Store,
    pub record: Record,
    pub claimed: SystemTime,
    /// How much longer a running claim counts as running.
    pub deadline_in: Micros,
    /// Whether an earlier attempt may have run.
    pub recovery: bool,
    /// It may be sealed; see [`super::Idempotency::note`].
    pub(super) stored_note: String,
    pub(super) owner: Owner,
    /// The size of an answer that was left in the store. The record then has an empty one.
    pub(super) unfetched: Option<usize>,
}

impl Entry {
    pub(super) fn won_by(claim: &Claim) -> Self {
        let Claim { key, fingerprint, credential, owner, store, deadline, ttl, .. } = *claim;
        let expires_in = deadline.saturating_add(ttl);
        let record = Record { fingerprint, credential, state: State::Running, expires_in };
        let (claimed, stored_note) = (SystemTime::now(), claim.note.clone());
        Self {
            key,
            store,
            record,
            claimed,
            deadline_in: deadline,
            recovery: false,
            stored_note,
            owner,
            unfetched: None,
        }
    }

    pub fn is_done(&self) -> bool {
        matches!(self.record.state, State::Done(_))
    }

    /// The claim that its owner holds.
    pub(super) fn as_claim(&self) -> Claim {
        let Record { fingerprint, credential, expires_in, .. } = self.record;
        Claim {
            key: self.key,
            fingerprint,
            credential,
            owner: self.owner,
            store: self.store,
            deadline: 0,
            ttl: expires_in.max(weir_core::SECOND),
            recover: false,
            note: self.stored_note.clone(),
        }
    }
}

/// A decision that may still lack its answer.
pub struct Decided {
    decision: Decision,
    /// Whose entry was found.
    owner: Owner,
    unfetched: Option<usize>,
}

/// Decides a claim from the entry that its key has after the attempt.
pub fn decide(found: Option<&Entry>, claim: &Claim) -> Decided {
    let decision = match found {
        Some(own)
            if (own.owner, own.record.fingerprint) == (claim.owner, claim.fingerprint)
                && own.record.state == State::Running =>
        {
            Decision::Won { recovery: own.recovery }
        }
        Some(other) => other.record.clone().judge(claim),
        // Another claim on the key was tried in its place and lost. Asking again settles it.
        None => Decision::Running,
    };
    let (owner, unfetched) = found.map_or((claim.owner, None), |it| (it.owner, it.unfetched));
    Decided { decision, owner, unfetched }
}

/// Gives each replay its answer, if there is room. `get` reads the one that an owner left.
pub async fn with_answers<F>(
    room: &Room,
    claims: &[Claim],
    mut all: Vec<Result<Decided>>,
    get: impl Fn((Digest, Owner), usize) -> F,
) -> Vec<Result<Decision>>
where
    F: Future<Output = Result<Option<Vec<u8>>>>,
{
    let mut wanted = Vec::new();
    for (claim, decided) in claims.iter().zip(&mut all) {
        if let Ok(Decided { decision: Decision::Replay { answer, .. }, owner, unfetched }) = decided
        {
            let stored = unfetched.map_or(Stored::Inline(std::mem::take(answer)), Stored::Size);
            wanted.push(((claim.key, *owner), stored));
        }
    }
    let mut answers = fetch(room, wanted, get).await.into_iter();
    let complete = |decided: Result<Decided>| match decided?.decision {
        Decision::Replay { expires_in, .. } => {
            // If the key has just expired, asking again settles it.
            let answer = answers.next().transpose()?.flatten().ok_or_else(Error::no_room)?;
            Ok(Decision::Replay { answer, expires_in })
        }
        other => Ok(other),
    };
    all.into_iter().map(complete).collect()
}
