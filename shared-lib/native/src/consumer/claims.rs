//! Claims, extends, completes and releases one consumer's messages.

use std::{fmt, mem::DropGuard, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio_postgres::Transaction;
use weir_core::{
    MILLISECOND, Micros, SECOND,
    config::{Pointer, Size, Span},
    idempotency::{Claim, Decision, Store},
};

use super::{InTransaction, Message, Ticket, Turn, message_key, one_ticket_each};
use crate::{Error, ErrorKind, Name, Result, idempotency::Idempotency, stores::postgres::typed};

const CLAIM_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_NOTE_CHARS: usize = 512;

/// Hands each message to one consumer once, however many instances of it run.
///
/// Clones are cheap, and share their connections. Calls that are made at the same time share a
/// commit, so throughput comes from handling messages concurrently.
#[derive(Clone)]
pub struct Consumer {
    stores: Idempotency,
    namespace: Name,
    name: Arc<str>,
    store: Store,
    ttl: Micros,
    deadline: Micros,
    recover: bool,
    key_fields: Arc<[Pointer]>,
    ignore: Arc<[Pointer]>,
}

impl Idempotency {
    /// Consumers with different names each handle a message once.
    pub fn consumer(&self, namespace: &Name, name: &str) -> Consumer {
        Consumer {
            stores: self.clone(),
            namespace: namespace.clone(),
            name: name.into(),
            store: Store::Postgres,
            ttl: 24 * 3600 * SECOND,
            deadline: 60 * SECOND,
            recover: false,
            key_fields: Arc::default(),
            ignore: Arc::default(),
        }
    }
}

impl Consumer {
    /// How long a message is remembered after it was handled: 24 hours by default. It must be longer
    /// than the broker may take to deliver a message again.
    #[must_use]
    pub fn with_ttl(self, ttl: Duration) -> Self {
        Self { ttl: clamped_micros(ttl), ..self }
    }

    /// How long handling may take before the outcome is unknown: 60 seconds by default.
    #[must_use]
    pub fn with_deadline(self, deadline: Duration) -> Self {
        Self { deadline: clamped_micros(deadline), ..self }
    }

    /// Where claims are kept: in Postgres by default. The stores do not see each other's.
    #[must_use]
    pub fn with_store(self, store: Store) -> Self {
        Self { store, ..self }
    }

    /// Hands out a message whose outcome is unknown again. Its ticket
    /// [says so](Ticket::is_recovery), and the handler must find out whether the work was done.
    #[must_use]
    pub fn recovering(self) -> Self {
        Self { recover: true, ..self }
    }

    /// The JSON pointers, such as `/order_id`, whose values name a message that has
    /// [no id](Message::without_id).
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Invalid`] if one is no JSON pointer.
    pub fn with_key_fields(self, fields: &[impl AsRef<str>]) -> Result<Self> {
        Ok(Self { key_fields: pointers(fields)?, ..self })
    }

    /// The JSON pointers, such as `/sent_at`, whose values may differ between two deliveries.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Invalid`] if one is no JSON pointer.
    pub fn ignoring(self, fields: &[impl AsRef<str>]) -> Result<Self> {
        Ok(Self { ignore: pointers(fields)?, ..self })
    }

    /// Claims a message, and says what to do with it. It waits for the store for up to 10 seconds.
    ///
    /// # Errors
    ///
    /// After a [transient](Error::is_transient) error, or if the call is cancelled, the claim may
    /// stand. With an [attempt](Message::with_attempt), claim the same message again. With none, Weir
    /// releases the claim in the background, for as long as this process lives.
    pub async fn claim(&self, message: Message<'_>) -> Result<Turn> {
        let (id, fingerprint) = message.identify(&self.key_fields, &self.ignore)?;
        let key = message_key(&self.namespace, &self.name, &id);
        let Self { store, deadline, ttl, recover, .. } = *self;
        let claim = Claim {
            key,
            fingerprint,
            credential: None,
            owner: message.attempt.map_or_else(rand::random, |attempt| attempt.owner_of(key)),
            store,
            deadline,
            ttl,
            recover,
            // ASCII, since a text that the database cannot encode would fail the whole batch.
            note: format!(
                "message \"{}\" for \"{}\"",
                id.escape_default(),
                self.name.escape_default()
            )
            .chars()
            .take(MAX_NOTE_CHARS)
            .collect(),
        };
        // If this call fails or is dropped, the claim may stand, and nobody could get its ticket.
        let mut unreported = DropGuard::new(message.attempt.is_none(), |is_unreported| {
            if is_unreported {
                self.stores.release_in_background(&self.namespace, claim.clone());
            }
        });
        let decision =
            self.stores.claim(&self.namespace, vec![claim.clone()], CLAIM_TIMEOUT).await.pop();
        *unreported &= matches!(&decision, Some(Err(it)) if it.kind() == ErrorKind::Unavailable);

        let turn = match decision.unwrap_or(Ok(Decision::Running)) {
            Ok(decision) => self.turn(&claim, decision, message.attempt.is_some()).await,
            Err(error) => Err(error),
        };
        self.count(turn.as_ref().map_or("failed", Turn::name));
        turn
    }

    /// Claims many messages together, and gives their turns in order. Of two with one id, one is
    /// [`Turn::Running`]. An error concerns only its own message.
    pub async fn claim_all<'m>(
        &self,
        messages: impl IntoIterator<Item = Message<'m>>,
    ) -> Vec<Result<Turn>> {
        one_ticket_each(join_all(messages.into_iter().map(|message| self.claim(message))).await)
    }

    async fn turn(&self, claim: &Claim, decision: Decision, may_be_own: bool) -> Result<Turn> {
        let first = |recovery| {
            Turn::First(Ticket {
                claim: claim.clone().into(),
                recovery,
                namespace: self.namespace.to_string(),
            })
        };
        let unknown = || Turn::Unknown { key: claim.key.to_string() };
        Ok(match decision {
            Decision::Won { recovery } => first(recovery),
            Decision::Replay { answer, .. } => Turn::Duplicate(Some(answer)),
            Decision::NotStored => Turn::Duplicate(None),
            Decision::OtherPayload | Decision::OtherCredential => Turn::OtherPayload,
            Decision::Running => {
                let other = self.stores.find_in(claim.store, &self.namespace, claim.key).await;
                let left = other.map_or(claim.deadline, |it| it.map_or(0, |it| it.deadline_in));
                Turn::Running { retry_after: Duration::from_micros(left) }
            }
            // The attempt's first claim may have been committed so long ago that it is overdue.
            Decision::Unknown if may_be_own => {
                match self.stores.extend(&self.namespace, claim).await {
                    Err(error) if error.kind() == ErrorKind::Superseded => unknown(),
                    extended => first(extended?),
                }
            }
            Decision::Unknown => unknown(),
        })
    }

    /// Moves the deadline to this long from now, for work that takes longer than was thought.
    ///
    /// # Errors
    ///
    /// After [`ErrorKind::Superseded`], stop: somebody else may be handling the message.
    pub async fn extend(&self, ticket: &Ticket, deadline: Duration) -> Result<()> {
        let claim = Claim {
            deadline: clamped_micros(deadline),
            ..ticket.claim_in(&self.namespace)?.clone()
        };
        self.counted("extended", self.stores.extend(&self.namespace, &claim).await.map(drop))
    }

    /// Records that the message was handled, even after its deadline. Duplicates get `result`, unless
    /// it is over 16 MB.
    ///
    /// # Errors
    ///
    /// After a [transient](Error::is_transient) error, call this again. After
    /// [`ErrorKind::Superseded`], the result is not kept, and the message may have been handled twice.
    pub async fn complete(&self, ticket: &Ticket, result: &[u8]) -> Result<()> {
        let answer = (result.len() <= Size::MAX_BODY.0).then(|| result.to_vec());
        let claim = ticket.claim_in(&self.namespace)?;
        self.counted("completed", self.stores.complete(&self.namespace, claim, answer).await)
    }

    /// Records that the message was certainly not handled, so that its next delivery is. That needs
    /// a new attempt.
    ///
    /// # Errors
    ///
    /// After a [transient](Error::is_transient) error, call this again.
    pub async fn release(&self, ticket: &Ticket) -> Result<()> {
        let claim = ticket.claim_in(&self.namespace)?;
        self.counted("released", self.stores.release(&self.namespace, claim).await)
    }

    /// Claims inside the caller's transaction, so that the claim and the work commit together:
    /// exactly once. It calls the SQL function `weir.claim_message`, and waits for any other
    /// transaction that has claimed the same message.
    ///
    /// The transaction must be on the database that Weir was opened with. These claims are apart from
    /// those of [`Self::claim`], so a consumer keeps to one of the two.
    ///
    /// # Errors
    ///
    /// Roll the transaction back after any.
    pub async fn claim_in(
        &self,
        transaction: &Transaction<'_>,
        message: Message<'_>,
    ) -> Result<InTransaction> {
        let (id, fingerprint) = message.identify(&self.key_fields, &self.ignore)?;
        let sql = "select weir.claim_message($1, $2, $3, null, $4 * interval '1 microsecond', $5)";
        let (namespace, name, id, ttl) = (&*self.namespace, &*self.name, &*id, self.ttl as i64);
        let row = transaction
            .query_typed_one(sql, &typed(&[&namespace, &name, &id, &ttl, &&fingerprint.0[..]]))
            .await?;
        let (turn, outcome) = match row.get(0) {
            "first" => (InTransaction::First, "first"),
            "duplicate" => (InTransaction::Duplicate, "duplicate"),
            _ => (InTransaction::OtherPayload, "other_payload"),
        };
        self.count(outcome);
        Ok(turn)
    }

    fn counted(&self, success: &'static str, result: Result<()>) -> Result<()> {
        self.count(match result.as_ref().map_err(Error::kind) {
            Ok(()) => success,
            Err(ErrorKind::Superseded) => "superseded",
            Err(_) => "failed",
        });
        result
    }

    fn count(&self, outcome: &'static str) {
        let namespace = self.namespace.to_string();
        metrics::counter!("weir_messages_total", "namespace" => namespace, "outcome" => outcome)
            .increment(1);
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Consumer");
        fields
            .field("namespace", &&*self.namespace)
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}

fn clamped_micros(span: Duration) -> Micros {
    span.as_micros().clamp(MILLISECOND.into(), Span::MAX.into()) as Micros
}

fn pointers(texts: &[impl AsRef<str>]) -> Result<Arc<[Pointer]>> {
    texts.iter().map(|text| text.as_ref().parse().map_err(Error::invalid)).collect()
}
