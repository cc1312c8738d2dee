//! Deduplication for message consumers, with no Envoy.

use std::{fmt, str::FromStr, time::Duration};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use tokio_postgres::Transaction;
use weir_core::{
    Micros,
    config::{Size, Span},
    digest::{Digest, Hasher},
    idempotency::{Claim, Decision, Outcome, Store, json},
    wire,
};

use super::Idempotency;
use crate::{Error, Name, Result, stores::postgres::typed};

const CLAIM_TIMEOUT: Duration = Duration::from_secs(10);
const TICKET_FORMAT: u8 = 1;

/// One consumer's view of its messages.
///
/// ```no_run
/// # async fn example(messages: weir::idempotency::Messages) -> weir::Result<()> {
/// use weir::idempotency::Turn;
///
/// match messages.claim("order-17", br#"{"total": 30}"#).await? {
///     Turn::First(ticket) => messages.complete(ticket, b"charged").await?,
///     Turn::Duplicate(_result) => { /* acknowledge it */ }
///     Turn::Running => { /* have it delivered again later */ }
///     Turn::Unknown | Turn::OtherPayload => { /* send it to a dead-letter queue */ }
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Messages {
    idempotency: Idempotency,
    namespace: Name,
    consumer: String,
    store: Store,
    ttl: Micros,
    deadline: Micros,
    recover: bool,
}

/// What to do with a message.
#[derive(Debug, PartialEq, Eq)]
pub enum Turn {
    /// Handle it, and then complete or release the ticket.
    First(Ticket),
    /// It was handled before, with this result if that was kept.
    Duplicate(Option<Vec<u8>>),
    /// Another consumer is handling it now.
    Running,
    /// A consumer took it and never reported back. It may have been handled.
    Unknown,
    /// Its id was used before for a different payload.
    OtherPayload,
}

/// What to do with a message that was claimed inside a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InTransaction {
    /// Handle it in the same transaction.
    First,
    Duplicate,
    OtherPayload,
}

/// The right to handle one message. If it is dropped, the outcome becomes unknown at the deadline.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "complete or release the ticket"]
pub struct Ticket {
    claim: Box<Claim>,
    recovery: bool,
}

impl Ticket {
    /// Whether an earlier attempt may have run. Only after [`Messages::recovering`].
    pub fn is_recovery(&self) -> bool {
        self.recovery
    }
}

impl Messages {
    /// Consumers with different names each handle a message once. By default ids are kept for 24
    /// hours, in Postgres, and handling may take 60 seconds.
    pub fn new(idempotency: Idempotency, namespace: Name, consumer: impl Into<String>) -> Self {
        let (ttl, deadline) = (24 * 3600 * weir_core::SECOND, 60 * weir_core::SECOND);
        let (consumer, store) = (consumer.into(), Store::Postgres);
        Self { idempotency, namespace, consumer, store, ttl, deadline, recover: false }
    }

    #[must_use]
    pub fn with_ttl(self, ttl: Duration) -> Self {
        Self { ttl: clamped_micros(ttl), ..self }
    }

    #[must_use]
    pub fn with_deadline(self, deadline: Duration) -> Self {
        Self { deadline: clamped_micros(deadline), ..self }
    }

    #[must_use]
    pub fn with_store(self, store: Store) -> Self {
        Self { store, ..self }
    }

    /// Hands out a message whose outcome is unknown again, so it may be handled twice.
    #[must_use]
    pub fn recovering(self) -> Self {
        Self { recover: true, ..self }
    }

    /// A JSON payload is compared by meaning, and any other by its bytes.
    pub async fn claim(&self, id: &str, payload: &[u8]) -> Result<Turn> {
        let (key, fingerprint) = self.identify(id, payload)?;
        let note = format!("message {id:?} for {:?}", self.consumer).chars().take(512).collect();
        let Self { store, deadline, ttl, recover, .. } = *self;
        let owner = rand::random();
        let claim = Claim {
            key,
            fingerprint,
            credential: None,
            owner,
            store,
            deadline,
            ttl,
            recover,
            note,
        };
        let decided =
            self.idempotency.claim(&self.namespace, vec![claim.clone()], CLAIM_TIMEOUT).await;
        match decided.into_iter().next().unwrap_or(Ok(Decision::Running)) {
            Ok(Decision::Won { recovery }) => {
                Ok(Turn::First(Ticket { claim: claim.into(), recovery }))
            }
            Ok(Decision::Replay { answer, .. }) => Ok(Turn::Duplicate(Some(answer))),
            Ok(Decision::NotStored) => Ok(Turn::Duplicate(None)),
            Ok(Decision::Running) => Ok(Turn::Running),
            Ok(Decision::Unknown) => Ok(Turn::Unknown),
            Ok(Decision::OtherPayload | Decision::OtherCredential) => Ok(Turn::OtherPayload),
            Err(Error::NoRoom) => Err(Error::NoRoom),
            Err(error) => {
                // The claim may have landed. If this fails too, it becomes unknown, which is safe.
                let _ = self.idempotency.settle_one(&self.namespace, claim, Outcome::Release).await;
                Err(error)
            }
        }
    }

    /// Records that the message was handled. A result above 16 MB is not kept. After an error, it
    /// is safe to call this again with a clone of the ticket.
    pub async fn complete(&self, ticket: Ticket, result: &[u8]) -> Result<()> {
        let outcome =
            Outcome::Complete((result.len() <= Size::MAX_BODY.0).then(|| result.to_vec()));
        self.idempotency.settle_one(&self.namespace, *ticket.claim, outcome).await
    }

    /// Records that the message was certainly not handled, so that its next delivery is.
    pub async fn release(&self, ticket: Ticket) -> Result<()> {
        self.idempotency.settle_one(&self.namespace, *ticket.claim, Outcome::Release).await
    }

    /// Claims inside the caller's transaction, so the claim and the work commit together: exactly
    /// once. The database must be the ledger's, after [`Idempotency::migrate`].
    pub async fn claim_in(
        &self,
        transaction: &Transaction<'_>,
        id: &str,
        payload: &[u8],
    ) -> Result<InTransaction> {
        let (key, fingerprint) = self.identify(id, payload)?;
        let (key, fingerprint, ttl) = (&key.0[..], &fingerprint.0[..], self.ttl as i64);
        let claim = include_str!("claim_in_transaction.sql");
        if !transaction.query_typed(claim, &typed(&[&key, &fingerprint, &ttl])).await?.is_empty() {
            return Ok(InTransaction::First);
        }
        let same = "select from weir.transaction_claims where key = $1 and fingerprint = $2";
        let same = !transaction.query_typed(same, &typed(&[&key, &fingerprint])).await?.is_empty();
        Ok(if same { InTransaction::Duplicate } else { InTransaction::OtherPayload })
    }

    fn identify(&self, id: &str, payload: &[u8]) -> Result<(Digest, Digest)> {
        if id.is_empty() {
            return Err(Error::invalid("expected a message id, found an empty one"));
        }
        let key = Hasher::new("message").part(&*self.namespace).part(&self.consumer).part(id);
        let fingerprint = match json::canonical(payload, &[], &[]) {
            Some((canonical, _)) => Hasher::new("json payload").part(canonical),
            None => Hasher::new("payload").part(payload),
        };
        Ok((key.finish(), fingerprint.finish()))
    }
}

fn clamped_micros(span: Duration) -> Micros {
    span.as_micros().clamp(weir_core::MILLISECOND.into(), Span::MAX.into()) as Micros
}

/// A ticket as text, so that it can be completed by another process.
impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = wire::encode_versioned(TICKET_FORMAT, &(&self.claim, self.recovery));
        f.write_str(&BASE64_URL_SAFE_NO_PAD.encode(bytes))
    }
}

impl FromStr for Ticket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(text).unwrap_or_default();
        let (claim, recovery) = wire::decode_versioned(TICKET_FORMAT, &bytes)
            .map_err(|_| Error::invalid("expected a ticket as a claim returned it"))?;
        Ok(Self { claim, recovery })
    }
}
