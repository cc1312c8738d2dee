//! Lets an operator look at keys, decide those whose outcome is unknown, and drop finished ones.

use weir_core::{
    digest::Digest,
    idempotency::{Outcome, Settle, State, Store},
};

use super::{Entry, Idempotency};
use crate::{Error, ErrorKind, Name, Result};

/// What the operator found out.
#[derive(Debug)]
pub enum Resolution {
    /// The next retry runs.
    DidNotRun,
    /// Retries get this answer, or else a refusal that says that it already ran.
    Ran(Option<Vec<u8>>),
}

impl Idempotency {
    /// The newest keys in the ledger. `state` is `running`, `unknown` or `done`.
    pub async fn list(
        &self,
        namespace: &Name,
        state: Option<&str>,
        max_rows: u32,
    ) -> Result<Vec<Entry>> {
        self.ledger()?.list(namespace, state, max_rows.into()).await
    }

    pub fn has_ledger(&self) -> bool {
        self.0.ledger.is_some()
    }

    /// Looks in both stores.
    pub async fn find(&self, namespace: &Name, key: Digest) -> Result<Option<Entry>> {
        if let Some(ledger) = &self.0.ledger
            && let Some(found) = ledger.find(namespace, key).await?
        {
            return Ok(Some(found));
        }
        self.redis()?.find(namespace, key).await
    }

    /// What the entry's request or message was. `None` if that is sealed and no answer key opens it.
    pub fn note(&self, namespace: &Name, entry: &Entry) -> Option<String> {
        self.0.keys.open_note(namespace, entry.key, &entry.stored_note)
    }

    /// The answer of an entry from [`Self::find`]. `None` if it has none that the answer keys open.
    pub fn answer(&self, namespace: &Name, entry: &Entry) -> Option<Vec<u8>> {
        let State::Done(Some(stored)) = &entry.record.state else { return None };
        self.0.keys.open(namespace, entry.key, stored)
    }

    pub async fn resolve(
        &self,
        namespace: &Name,
        key: Digest,
        resolution: Resolution,
    ) -> Result<()> {
        let found = self.find(namespace, key).await?.ok_or(ErrorKind::NotFound)?;
        if found.record.state != State::Unknown {
            return Err(Error::invalid("only a key whose outcome is unknown can be resolved"));
        }
        let Resolution::Ran(answer) = resolution else {
            return self.delete(namespace, &found).await;
        };
        // The operator acts as the owner, so a recovery that began meanwhile is left alone.
        let ran = vec![Settle { claim: found.as_claim(), outcome: Outcome::Complete(answer) }];
        self.settle_with_stored_notes(namespace, ran, &[0])
            .await
            .into_iter()
            .try_for_each(|it| it.map(drop))
    }

    /// Drops a finished key with its answer, so that the same key runs again.
    pub async fn forget(&self, namespace: &Name, key: Digest) -> Result<()> {
        let found = self.find(namespace, key).await?.ok_or(ErrorKind::NotFound)?;
        if !found.is_done() {
            return Err(Error::invalid(
                "only a finished key can be forgotten; an unknown one can be resolved",
            ));
        }
        // First, so that a failure leaves a key to try again on.
        if let Some(replays) = &self.0.replays {
            replays.forget(namespace, key).await?;
        }
        self.delete(namespace, &found).await
    }

    async fn delete(&self, namespace: &Name, found: &Entry) -> Result<()> {
        let is_deleted = match found.store {
            Store::Postgres => self.ledger()?.forget(namespace, found).await?,
            Store::Redis => self.redis()?.forget(namespace, found).await?,
        };
        is_deleted.ok_or_else(|| {
            Error::new(ErrorKind::Superseded, "the key has changed meanwhile; look at it again")
        })
    }
}
