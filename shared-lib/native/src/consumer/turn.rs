//! What a claim says to do with a message.

use std::{collections::HashSet, time::Duration};

use super::Ticket;

/// What to do with a message.
#[derive(Debug, PartialEq, Eq)]
#[must_use]
pub enum Turn {
    /// Handle it, and then complete or release the ticket.
    First(Ticket),
    /// It was handled before, so acknowledge it. This is its result, if that was kept.
    Duplicate(Option<Vec<u8>>),
    /// Another attempt is handling it now, so have it delivered again later.
    Running {
        /// How long that attempt has left. By then it has ended, been extended, or is unknown.
        retry_after: Duration,
    },
    /// An attempt took it and never reported back, so it may have been handled. Send it to a
    /// dead-letter queue.
    Unknown {
        /// Names it to `weir key show` and `weir key resolve`.
        key: String,
    },
    /// Its id was used before for a different payload. Send it to a dead-letter queue.
    OtherPayload,
}

impl Turn {
    /// Its name in the service's API and in metrics, such as `other_payload`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::First(_) => "first",
            Self::Duplicate(_) => "duplicate",
            Self::Running { .. } => "running",
            Self::Unknown { .. } => "unknown",
            Self::OtherPayload => "other_payload",
        }
    }
}

/// A message that is twice in a batch, under one attempt, is given its ticket twice. This makes the
/// second turn [`Turn::Running`].
pub fn one_ticket_each<E>(mut turns: Vec<Result<Turn, E>>) -> Vec<Result<Turn, E>> {
    let mut seen = HashSet::new();
    for turn in turns.iter_mut().flatten() {
        if let Turn::First(Ticket { claim, .. }) = turn
            && !seen.insert(claim.key)
        {
            *turn = Turn::Running { retry_after: Duration::from_micros(claim.deadline) };
        }
    }
    turns
}

/// What to do with a message that was claimed inside a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum InTransaction {
    /// Handle it in the same transaction.
    First,
    /// It was handled before, so acknowledge it.
    Duplicate,
    /// Its id was used before for a different payload. Send it to a dead-letter queue.
    OtherPayload,
}
