//! One copy of a bloom, and the feed read that moves it forward.

use std::{pin::pin, time::Duration};

use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize};
use tokio::time;
use weir_core::lookups::bloom::{Bloom, Layout};

use super::Definition;
use crate::{Error, Result, stores::postgres::typed};

/// Postgres sends no row until it has read them all, which is slow after millions of changes.
pub const MAX_READ_TIMEOUT: Duration = Duration::from_secs(80);

/// A bloom that holds every id that was committed as of its cursor.
#[derive(Clone)]
pub struct BloomCopy {
    pub bloom: Bloom,
    pub state: CopyState,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CopyState {
    pub layout: Layout,
    /// How many ids the bloom holds.
    pub ids: u64,
    /// A Postgres snapshot.
    pub cursor: String,
    /// The catalog as it was at the build.
    pub signature: String,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Read {
    CaughtUp,
    /// The feed cannot bring this copy up to date, for this reason.
    Stale(String),
}

impl BloomCopy {
    /// Adds what is new since the cursor, and tells `on_change` of every id that was written and
    /// whether it was added. `timeout` is how long it waits for a row.
    pub async fn catch_up(
        &mut self,
        definition: &Definition,
        timeout: Duration,
        mut on_change: impl FnMut(&str, bool),
    ) -> Result<Read> {
        metrics::counter!("weir_feed_reads_total", &definition.labels()).increment(1);
        let timed_out = |_| Error::postgres("the feed does not answer");
        let session = definition.source.session().await?;
        let sql = "select * from weir.read_feed($1, $2::pg_snapshot, $3)";
        let (cursor, signature) = (self.state.cursor.clone(), self.state.signature.clone());
        let (cursor, signature) = (cursor.as_str(), signature.as_str());
        let rows = session.query_typed_raw(sql, typed(&[&definition.id, &cursor, &signature]));
        let mut rows = pin!(time::timeout(timeout, rows).await.map_err(timed_out)??);

        let mut read = Read::Stale("the feed was cut short".to_owned());
        while let Some(row) = time::timeout(timeout, rows.try_next()).await.map_err(timed_out)?? {
            match (row.get(0), row.get::<_, &str>(1)) {
                ("stale", reason) => read = Read::Stale(reason.to_owned()),
                // It comes last, so the cursor moves only after every bit is set.
                ("cursor", next) => (self.state.cursor, read) = (next.to_owned(), Read::CaughtUp),
                (what, id) => {
                    let added = what == "added";
                    self.state.ids += u64::from(added && self.bloom.insert(id.as_bytes()));
                    on_change(id, added);
                }
            }
        }
        session.finish();
        Ok(read)
    }

    pub fn is_outgrown(&self, definition: &Definition) -> bool {
        self.state.ids > self.state.layout.capacity(definition.false_positive_rate)
    }
}

/// The catalog's signature now. It is an error if the feed cannot be trusted.
pub async fn signature(definition: &Definition) -> Result<String> {
    definition.upgrade_schema().await?;
    let rows =
        definition.source.query("select * from weir.signature($1)", &[&definition.id]).await?;
    rows.first().map_or(Err(Error::postgres("no signature")), trusted_signature)
}

/// Reads a row that starts with the columns of `weir.signature`.
pub fn trusted_signature(row: &tokio_postgres::Row) -> Result<String> {
    row.get::<_, Option<String>>(1).map_or_else(|| Ok(row.get(0)), |why| Err(Error::invalid(why)))
}
