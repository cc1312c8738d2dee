//! What the owner of one claim can do with it, and is told the result of.

use std::time::Duration;

use tokio::{runtime::Handle, time::Instant};
use weir_core::{
    digest::Digest,
    idempotency::{Claim, Outcome, Settle, Store},
};

use super::{Entry, Idempotency};
use crate::{ErrorKind, Name, Result};

const RELEASE_AGAIN_AFTER: Duration = Duration::from_millis(500);
/// An outage may outlast a claim's deadline, and a late release still spares a message.
const KEEP_RELEASING_FOR: Duration = Duration::from_secs(600);

impl Idempotency {
    pub(crate) async fn find_in(
        &self,
        store: Store,
        namespace: &Name,
        key: Digest,
    ) -> Result<Option<Entry>> {
        match store {
            Store::Postgres => self.ledger()?.find(namespace, key).await,
            Store::Redis => self.redis()?.find(namespace, key).await,
        }
    }

    /// Makes the claim run for its `deadline` from now. Says whether it is a recovery.
    pub(crate) async fn extend(&self, namespace: &Name, claim: &Claim) -> Result<bool> {
        let extended = match claim.store {
            Store::Postgres => self.ledger()?.extend(namespace, claim).await,
            Store::Redis => self.redis()?.extend(namespace, claim).await,
        };
        extended?.ok_or_else(|| ErrorKind::Superseded.into())
    }

    /// Completing a claim again is harmless, and keeps the first answer.
    pub(crate) async fn complete(
        &self,
        namespace: &Name,
        claim: &Claim,
        answer: Option<Vec<u8>>,
    ) -> Result<()> {
        let is_own = |found: Entry| found.is_done() && found.owner == claim.owner;
        let is_done = self.settle_one(namespace, claim, Outcome::Complete(answer)).await?
            || self.find_in(claim.store, namespace, claim.key).await?.is_some_and(is_own);
        is_done.ok_or_else(|| ErrorKind::Superseded.into())
    }

    pub(crate) async fn release(&self, namespace: &Name, claim: &Claim) -> Result<()> {
        self.settle_one(namespace, claim, Outcome::Release).await.map(drop)
    }

    /// If this never succeeds, the claim becomes unknown, which is safe.
    pub(crate) fn release_in_background(&self, namespace: &Name, claim: Claim) {
        let (Ok(runtime), Ok(permit)) =
            (Handle::try_current(), self.0.releases.clone().try_acquire_owned())
        else {
            return;
        };
        let (stores, namespace) = (Self(self.0.clone(), None), namespace.clone());
        let give_up = Instant::now() + KEEP_RELEASING_FOR;
        runtime.spawn(async move {
            while stores.release(&namespace, &claim).await.is_err_and(|error| error.is_transient())
                && Instant::now() < give_up
            {
                tokio::time::sleep(RELEASE_AGAIN_AFTER).await;
            }
            drop(permit);
        });
    }

    async fn settle_one(&self, namespace: &Name, claim: &Claim, outcome: Outcome) -> Result<bool> {
        let settlement = Settle { claim: claim.clone(), outcome };
        self.settle_each(namespace, vec![settlement]).await.pop().unwrap_or(Ok(false))
    }
}
