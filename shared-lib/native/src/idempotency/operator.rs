//! Lets an operator look at keys, and decide those whose outcome is unknown.

use weir_core::{
    digest::Digest,
    idempotency::{Claim, Outcome, Settle, State, Store},
};

use super::{Entry, Idempotency};
use crate::{Error, Name, Result};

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

    /// Looks in both stores.
    pub async fn find(&self, namespace: &Name, key: Digest) -> Result<Option<Entry>> {
        if let Some(ledger) = &self.0.ledger
            && let Some(found) = ledger.find(namespace, key).await?
        {
            return Ok(Some(found));
        }
        self.0.redis.find(namespace, key).await
    }

    /// What the entry's request or message was. `None` if that is sealed and no answer key opens it.
    pub fn note(&self, namespace: &Name, entry: &Entry) -> Option<String> {
        self.0.keys.open_note(namespace, entry.key, &entry.stored_note)
    }

    pub async fn resolve(
        &self,
        namespace: &Name,
        key: Digest,
        resolution: Resolution,
    ) -> Result<()> {
        let found =
            self.find(namespace, key).await?.ok_or(Error::invalid("there is no such key"))?;
        if found.record.state != State::Unknown {
            return Err(Error::invalid("only a key whose outcome is unknown can be resolved"));
        }
        // The operator acts as the owner, so a recovery that began meanwhile is left alone.
        let claim = Claim {
            key,
            fingerprint: found.record.fingerprint,
            credential: found.record.credential,
            owner: found.owner,
            store: found.store,
            deadline: 0,
            ttl: found.record.expires_in.max(weir_core::SECOND),
            recover: false,
            note: found.stored_note.clone(),
        };
        match (resolution, found.store) {
            (Resolution::DidNotRun, Store::Postgres) => {
                self.ledger()?.forget(namespace, &found).await
            }
            (Resolution::DidNotRun, Store::Redis) => self.0.redis.forget(namespace, &claim).await,
            (Resolution::Ran(answer), _) => {
                let ran = vec![Settle { claim, outcome: Outcome::Complete(answer) }];
                self.settle_with_stored_notes(namespace, ran, &[0]).await.into_iter().collect()
            }
        }
    }
}
