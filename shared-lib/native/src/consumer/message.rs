//! One delivery of a message, and what identifies it.

use std::{borrow::Cow, fmt, str::FromStr};

use weir_core::{
    config::Pointer,
    digest::{Digest, Hasher},
    idempotency::{Owner, json},
};

use crate::{Error, Result};

/// One delivery of a message.
///
/// A JSON payload is compared by its meaning, and any other by its bytes.
#[derive(Clone, Copy, Debug)]
pub struct Message<'m> {
    id: Option<&'m str>,
    payload: &'m [u8],
    pub(super) attempt: Option<Attempt>,
}

/// Names one try at handling a delivery, so that its claim can be sent again.
///
/// A claim that times out may have been committed. Sent again under the same attempt, it gets the
/// same ticket. Make a new attempt for each delivery, and never use one again once you have had its
/// ticket: the message would be handled twice.
///
/// As text it is 32 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attempt([u8; 16]);

impl<'m> Message<'m> {
    /// A message with the id that its producer gave it. An empty id is refused when it is claimed.
    pub fn new(id: &'m str, payload: &'m [u8]) -> Self {
        Self { id: Some(id), payload, attempt: None }
    }

    /// A message that is known by the consumer's [key fields](super::Consumer::with_key_fields)
    /// or, if it has none, by its whole payload.
    pub fn without_id(payload: &'m [u8]) -> Self {
        Self { id: None, payload, attempt: None }
    }

    /// The same message, claimed under this attempt.
    #[must_use]
    pub fn with_attempt(self, attempt: Attempt) -> Self {
        Self { attempt: Some(attempt), ..self }
    }

    /// Its id and its fingerprint.
    pub(super) fn identify(
        &self,
        key_fields: &[Pointer],
        ignore: &[Pointer],
    ) -> Result<(Cow<'m, str>, Digest)> {
        let (hasher, values) = match json::canonical(self.payload, ignore, key_fields) {
            Some((canonical, values)) => (Hasher::new("json payload").part(canonical), values),
            None => (Hasher::new("payload").part(self.payload), vec![Vec::new(); key_fields.len()]),
        };
        let fingerprint = hasher.finish();
        let missing = key_fields.iter().zip(&values).find(|(_, value)| json::is_blank(value));
        let id = match (self.id, missing) {
            (Some(""), _) => {
                return Err(Error::invalid("expected a message id, found an empty one"));
            }
            (Some(id), _) => id.into(),
            (None, Some((field, _))) => {
                return Err(Error::invalid(format!(
                    "expected a JSON payload with a value at `{field}`"
                )));
            }
            (None, None) if key_fields.is_empty() => fingerprint.to_string().into(),
            (None, None) => Hasher::new("message fields").list(values).finish().to_string().into(),
        };
        Ok((id, fingerprint))
    }
}

/// The key of one consumer's message. `weir.claim_message` makes the same digest in SQL.
pub fn message_key(namespace: &str, consumer: &str, id: &str) -> Digest {
    Hasher::new("message").part(namespace).part(consumer).part(id).finish()
}

impl Attempt {
    /// A new attempt.
    pub fn random() -> Self {
        Self(rand::random())
    }

    /// It differs for each key, so one attempt may serve a whole batch.
    pub(super) fn owner_of(self, key: Digest) -> Owner {
        Hasher::new("attempt").part(self.0).part(key.0).finish().short()
    }
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for Attempt {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = hex::FromHex::from_hex(text);
        bytes.map(Self).map_err(|_| Error::invalid("expected an attempt of 32 hexadecimal digits"))
    }
}
