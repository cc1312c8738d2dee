//! The tables that hold collections, and the reads that need no lock.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use tokio::sync::Semaphore;
use tokio_postgres::Row;

use super::{PAGE, Record, copy::Version};
use crate::{
    Postgres, Result,
    stores::{migrate, postgres::Parameter},
};

/// Writers wait for one another, and must not take the whole pool to do so.
const MAX_TRANSACTIONS: usize = 3;

/// The database that keeps the device registry, overrides and the usage of quotas. Clones share it.
#[derive(Clone)]
pub struct DurableStore(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub postgres: Postgres,
    pub transactions: Semaphore,
    is_migrated: AtomicBool,
    /// Collections that this process has had to read from Postgres.
    wanted: Mutex<BTreeSet<String>>,
}

impl DurableStore {
    /// It makes its tables on first use.
    pub fn new(postgres: Postgres) -> Self {
        Self(Arc::new(Shared {
            postgres,
            transactions: Semaphore::new(MAX_TRANSACTIONS),
            is_migrated: AtomicBool::new(false),
            wanted: Mutex::default(),
        }))
    }

    pub(crate) async fn migrate(&self) -> Result<()> {
        if !self.0.is_migrated.load(Relaxed) {
            migrate::apply(&self.0.postgres, migrate::RECORDS).await?;
            self.0.is_migrated.store(true, Relaxed);
        }
        Ok(())
    }

    /// The names of the collections that are saved here, or were asked for since the last call.
    pub(crate) async fn collections(&self) -> Result<BTreeSet<String>> {
        let rows = self.query("select name from weir.collections", &[]).await?;
        let mut wanted = self.0.wanted.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(rows.iter().map(|row| row.get(0)).chain(std::mem::take(&mut *wanted)).collect())
    }

    pub(super) fn want(&self, collection: &str) {
        self.0.wanted.lock().unwrap_or_else(PoisonError::into_inner).insert(collection.to_owned());
    }

    pub(super) async fn version(&self, collection: &str) -> Result<Version> {
        let sql = "select origin, version from weir.collections where name = $1";
        Ok(self.query(sql, &[&collection]).await?.first().map_or_default(version))
    }

    /// The records with these ids, removed ones too, and the devices that have these clients.
    pub(super) async fn find(
        &self,
        collection: &str,
        ids: Vec<&str>,
        clients: Vec<&str>,
    ) -> Result<Vec<Record>> {
        // `offset 0` has each client looked up alone, so that the index of clients is used.
        // `(select $3)` hides their number, which would raise the estimate enough to start the JIT.
        let sql = "select id, value from weir.records where collection = $1 and id = any($2)
                   union all
                   select id, value from unnest((select $3)) as client, lateral (
                       select collection, id, value from weir.records
                       where collection like '%/devices' and value::jsonb -> 'clients' ? client
                       offset 0
                   ) as bound where collection = $1";
        Ok(self.query(sql, &[&collection, &ids, &clients]).await?.iter().map(record).collect())
    }

    pub(super) async fn page_after(&self, collection: &str, id: &str) -> Result<Vec<Record>> {
        let sql = "select id, value from weir.records
                   where collection = $1 and id > $2 order by id limit $3";
        let rows = self.query(sql, &[&collection, &id, &(PAGE as i64)]).await?;
        Ok(rows.iter().map(record).collect())
    }

    /// Finds nothing while there are no tables, as when the service's role may not make them.
    pub(crate) async fn query(&self, sql: &str, parameters: &[&dyn Parameter]) -> Result<Vec<Row>> {
        let Shared { postgres, is_migrated, .. } = &*self.0;
        if !is_migrated.load(Relaxed) && migrate::applied(postgres, migrate::RECORDS).await? == 0 {
            return Ok(Vec::new());
        }
        // The database may come back empty.
        postgres.query(sql, parameters).await.inspect_err(|_| is_migrated.store(false, Relaxed))
    }
}

pub(super) fn version(row: &Row) -> Version {
    Version { origin: row.get("origin"), number: row.get("version") }
}

pub(super) fn record(row: &Row) -> Record {
    (row.get("id"), row.get("value"))
}
