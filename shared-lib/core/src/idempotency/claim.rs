//! A claim's life, whichever store keeps it.
//!
//! ```text
//! absent -claim-> running -complete-> done
//!                    |-release-> absent
//!                    '-deadline, or no final answer-> unknown    (its owner may still complete it)
//! ```

use serde::{Deserialize, Serialize};

use crate::{
    Micros,
    digest::Digest,
    refusal::{Reason, Refusal},
    wire::{Lane, Operation},
};

/// A token that is new for each attempt. Only its holder can complete or release a claim.
pub type Owner = [u8; 16];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Store {
    /// A claim is committed in Postgres before the request is forwarded.
    #[default]
    Postgres,
    /// Faster, but a key can run again if Redis loses its data.
    Redis,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub key: Digest,
    pub fingerprint: Digest,
    pub credential: Option<Digest>,
    #[serde(with = "serde_bytes")]
    pub owner: Owner,
    pub store: Store,
    /// How long the claim counts as running.
    pub deadline: Micros,
    pub ttl: Micros,
    /// Take over the key if its outcome is unknown.
    pub recover: bool,
    pub note: String,
}

impl Operation for Claim {
    type Reply = Decision;
    const PATH: &'static str = "/v1/batch/claims";

    /// Each store has its own lane, so that Postgres never delays a claim in Redis.
    fn lane(&self) -> Lane {
        Lane { number: self.store as u8, ..Lane::to(Self::PATH) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Decision {
    /// The key is this owner's. With `recovery`, an earlier attempt may have run.
    Won {
        recovery: bool,
    },
    Replay {
        #[serde(with = "serde_bytes")]
        answer: Vec<u8>,
        expires_in: Micros,
    },
    /// It ran, but its answer was not kept.
    NotStored,
    Running,
    Unknown,
    OtherPayload,
    OtherCredential,
}

/// The end of a claim. Sending it twice is harmless.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settle {
    pub claim: Claim,
    pub outcome: Outcome,
}

impl Operation for Settle {
    type Reply = ();
    const PATH: &'static str = "/v1/batch/settlements";

    fn lane(&self) -> Lane {
        let bytes =
            if let Outcome::Complete(Some(answer)) = &self.outcome { answer.len() } else { 0 };
        Lane { path: Self::PATH, ..self.claim.lane() }.carrying(bytes).in_background()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// It ran. The answer is missing if it was too large or cut short.
    Complete(#[serde(with = "serde_bytes")] Option<Vec<u8>>),
    /// It certainly did not run.
    Release,
    /// It may have run, and no final answer will come.
    Unknown,
}

/// What a store holds under a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub fingerprint: Digest,
    pub credential: Option<Digest>,
    pub state: State,
    pub expires_in: Micros,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    Running,
    Unknown,
    Done(Option<Vec<u8>>),
}

impl Record {
    /// The decision for a claim whose key already holds this record.
    pub fn judge(self, claim: &Claim) -> Decision {
        match self.state {
            _ if self.credential != claim.credential => Decision::OtherCredential,
            _ if self.fingerprint != claim.fingerprint => Decision::OtherPayload,
            State::Running => Decision::Running,
            State::Unknown => Decision::Unknown,
            State::Done(None) => Decision::NotStored,
            State::Done(Some(answer)) => Decision::Replay { answer, expires_in: self.expires_in },
        }
    }
}

impl Decision {
    /// What the client is told when this decision brings it no answer.
    pub fn refusal(&self, key: Digest) -> Refusal {
        let refusal = match self {
            Self::Won { .. } | Self::Running => {
                Reason::StillRunning.because("A request with this key is still running.")
            }
            Self::Replay { .. } | Self::NotStored => Reason::AnswerNotStored
                .because("A request with this key already ran, and its answer cannot be replayed."),
            Self::Unknown => Reason::OutcomeUnknown.because(
                "A request with this key was forwarded and got no final answer. It may have run, \
                 so it is not sent again.",
            ),
            Self::OtherPayload => {
                Reason::OtherPayload.because("This key was already used for a different request.")
            }
            Self::OtherCredential => {
                Reason::OtherCredential.because("This key was first used with another credential.")
            }
        };
        Refusal { key: Some(key), ..refusal }
    }
}
