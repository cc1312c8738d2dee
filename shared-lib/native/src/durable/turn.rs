//! One transaction that holds a collection's lock, in which it is restored and saved.

use std::{collections::BTreeSet, time::Duration};

use tokio::sync::SemaphorePermit;
use tokio_postgres::Row;

use super::{
    DurableStore, PAGE,
    copy::{ENTRIES_PER_PAGE, Fence, Held, Position, RedisCopy, Version},
    store::{record, version},
};
use crate::{
    Error, Result,
    stores::{
        now,
        postgres::{Parameter, Session, typed},
    },
};

const TIMEOUT: Duration = Duration::from_secs(5);
/// Long enough to wait out the restore of a large registry.
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// A replica that hangs loses the lock. Pages follow an index even before the table is analysed.
const BEGIN: &str = "\
begin isolation level read committed;
set local idle_in_transaction_session_timeout = '8s';
set local statement_timeout = '30s';
set local enable_sort = off;
set local jit = off;
select set_config('synchronous_commit', 'on', true)
where current_setting('synchronous_commit') = 'off'";

pub struct Turn<'a> {
    name: &'a str,
    copy: &'a RedisCopy,
    session: Session,
    fence: Fence,
    /// What this turn's records are saved as.
    version: Version,
    saved_until: Position,
    /// Whether the database's encoding can hold any text.
    is_unicode: bool,
    _permit: SemaphorePermit<'a>,
}

impl<'a> Turn<'a> {
    /// Takes the lock, and restores Redis if it is behind.
    pub async fn begin(
        store: &'a DurableStore,
        name: &'a str,
        copy: &'a RedisCopy,
    ) -> Result<Self> {
        store.migrate().await?;
        let permit = tokio::time::timeout(LOCK_TIMEOUT, store.0.transactions.acquire()).await;
        let permit = permit.ok().and_then(Result::ok).ok_or_else(|| no_answer(LOCK_TIMEOUT))?;
        let session = store.0.postgres.session().await?;
        within(TIMEOUT, session.batch_execute(BEGIN)).await?;
        let lock = "insert into weir.collections (name) values ($1)
                    on conflict (name) do update set name = excluded.name
                    returning origin, version, saved_until, server,
                        current_setting('server_encoding') in ('UTF8', 'SQL_ASCII') as is_unicode";
        let locked = within(LOCK_TIMEOUT, session.query_typed(lock, &typed(&[&name]))).await?;
        let locked = locked.first().ok_or(Error::postgres("no row was locked"))?;
        let (saved, saved_until) = (version(locked), Position(locked.get("saved_until")));

        let fence = copy.status().await?.fence;
        let copied = fence.version(saved.origin);
        // From the clock, so that a database restored from a backup gives no version twice.
        let number = (saved.number.max(copied.number) + 1).max(now() as i64);
        let version = Version { number, ..saved };
        let is_unicode = locked.get("is_unicode");
        let mut turn =
            Self { name, copy, session, fence, version, saved_until, is_unicode, _permit: permit };
        // A mark above the saved version means that Postgres is the older one, and Redis stands.
        if copied.number < saved.number {
            turn.restore(copied, saved, locked.get("server")).await?;
        }
        Ok(turn)
    }

    /// Saves the records that the journal names, and those in `ids`.
    pub async fn commit(self, ids: &[String]) -> Result<()> {
        self.save(ids).await?;
        let mut position = Position::default();
        loop {
            let entries = self.copy.journal(&self.fence, position).await?;
            position = entries.last().map_or(position, |last| last.position);
            let is_last_page = entries.len() < ENTRIES_PER_PAGE;
            let ids: BTreeSet<_> = entries.into_iter().flat_map(|entry| entry.ids).collect();
            self.save(&Vec::from_iter(ids)).await?;
            if is_last_page {
                break;
            }
        }
        let sql = "update weir.collections set version = $2, saved_until = $3, server = $4
                   where name = $1";
        let (until, server) = (self.saved_until.max(position), self.fence.server());
        self.query(sql, &[&self.name, &self.version.number, &until.0, &server.unwrap_or_default()])
            .await?;

        // Marked while the lock is held. If the commit fails, the journal is saved again.
        self.copy.mark(&self.fence, self.version).await?;
        within(TIMEOUT, self.session.batch_execute("commit")).await?;
        self.session.check_replicated()?;
        self.session.finish();
        self.copy.trim_journal(position).await
    }

    /// An unchanged record gets the new version too: a snapshot may hold a value from in between.
    async fn save(&self, ids: &[String]) -> Result<()> {
        let sql = "insert into weir.records (collection, version, id, value)
                   select $1, $2, id, nullif(value, '') from unnest($3, $4) as given (id, value)
                   on conflict (collection, id)
                   do update set value = excluded.value, version = excluded.version";
        for page in ids.chunks(PAGE) {
            let records = self.copy.read(&self.fence, page).await?;
            let (ids, values): (Vec<&str>, Vec<&str>) = records
                .iter()
                .map(|(id, value)| (id.as_str(), value.as_deref().unwrap_or_default()))
                .filter(|(id, value)| self.can_save(id, value))
                .unzip();
            self.query(sql, &[&self.name, &self.version.number, &ids, &values]).await?;
        }
        Ok(())
    }

    /// One record that Postgres refused would keep all that follow it from being saved.
    fn can_save(&self, id: &str, value: &str) -> bool {
        let fits = self.is_unicode || id.is_ascii() && value.is_ascii();
        if !fits {
            tracing::warn!(
                collection = self.name,
                id,
                "kept only in Redis: the database is not UTF8"
            );
        }
        fits
    }

    async fn restore(&mut self, copied: Version, saved: Version, last_server: &str) -> Result<()> {
        // Records with no mark are from a snapshot of before the first save, unless Redis has loaded
        // none. Then release 0.1.0 may have written them, with no journal, after it was emptied.
        let was_emptied = copied.number == 0
            && (self.fence.server() == Some(last_server)
                || self.copy.started_empty(&self.fence).await?);
        let held = if was_emptied { Held::Newer } else { Held::Older };
        self.fence = self.copy.begin_restore(&self.fence, copied).await?;
        let sql = "select id, value, version from weir.records
                   where collection = $1 and (version, id) > ($2, $3)
                   order by version, id limit $4";
        let (mut version, mut id, mut count) = (copied.number + 1, String::new(), 0);
        loop {
            let rows = self.query(sql, &[&self.name, &version, &&*id, &(PAGE as i64)]).await?;
            let Some(last) = rows.last() else { break };
            (version, id) = (last.get("version"), last.get("id"));
            self.copy.write(&self.fence, &Vec::from_iter(rows.iter().map(record)), held).await?;
            count += rows.len();
        }
        self.replay(saved).await?;
        tracing::info!(collection = self.name, records = count, "restored Redis from Postgres");
        metrics::counter!("weir_restores_total", "collection" => self.name.to_owned()).increment(1);
        Ok(())
    }

    /// Unsaved changes were made to records that were old or missing, so they are made again.
    async fn replay(&mut self, saved: Version) -> Result<()> {
        let mut position = self.saved_until;
        loop {
            if let Some(fence) = self.copy.end_restore(&self.fence, saved, position).await? {
                self.fence = fence;
                return Ok(());
            }
            for entry in self.copy.journal(&self.fence, position).await? {
                if !entry.change.is_empty() {
                    self.copy.replay(&self.fence, &entry.change).await?;
                }
                position = entry.position;
            }
            // Keeps the transaction from counting as idle.
            self.query("select", &[]).await?;
        }
    }

    async fn query(&self, sql: &str, parameters: &[&dyn Parameter]) -> Result<Vec<Row>> {
        within(TIMEOUT, self.session.query_typed(sql, &typed(parameters))).await
    }
}

async fn within<T>(
    timeout: Duration,
    statement: impl Future<Output = Result<T, tokio_postgres::Error>>,
) -> Result<T> {
    Ok(tokio::time::timeout(timeout, statement).await.map_err(|_| no_answer(timeout))??)
}

fn no_answer(timeout: Duration) -> Error {
    Error::postgres(format!("no answer within {timeout:?}"))
}
