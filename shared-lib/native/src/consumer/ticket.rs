//! The right to handle one message.

use std::{fmt, str::FromStr};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use weir_core::{idempotency::Claim, wire};

use crate::{Error, Result};

const FORMAT: u8 = 1;

/// The right to handle one message. If it is dropped, the outcome becomes unknown at the deadline.
///
/// It prints as text and parses from it, so another process can complete it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "complete or release the ticket"]
pub struct Ticket {
    pub(super) claim: Box<Claim>,
    pub(super) recovery: bool,
    /// Empty in a ticket that 0.1.0 handed out.
    pub(super) namespace: String,
}

impl Ticket {
    /// Whether an earlier attempt may have handled the message, which only a
    /// [recovering](super::Consumer::recovering) consumer is given.
    pub fn is_recovery(&self) -> bool {
        self.recovery
    }

    /// In another namespace it would end a claim that nobody made, and leave its own running.
    pub(super) fn claim_in(&self, namespace: &str) -> Result<&Claim> {
        let own = &self.namespace;
        (own.is_empty() || own == namespace).then_some(&*self.claim).ok_or_else(|| {
            Error::invalid(format!(
                "expected a ticket of the namespace `{namespace}`, found one of {own:?}"
            ))
        })
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = wire::encode_versioned(FORMAT, &(&self.claim, self.recovery));
        write!(f, "{}.{}", BASE64_URL_SAFE_NO_PAD.encode(bytes), self.namespace)
    }
}

impl FromStr for Ticket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (encoded, namespace) = text.split_once('.').unwrap_or((text, ""));
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(encoded).unwrap_or_default();
        let (claim, recovery) = wire::decode_versioned(FORMAT, &bytes)
            .map_err(|_| Error::invalid("expected a ticket as a claim returned it"))?;
        Ok(Self { claim, recovery, namespace: namespace.into() })
    }
}
