//! The jobs that keep one bloom.

use weir_native::{
    Name, Postgres, Redis,
    lookups::{Attach, BloomManager, DEFAULT_FALSE_POSITIVE_RATE, Definition, Ids, not_attached},
};

use crate::{BloomStatus, Column, IdKind, Result};

/// One bloom: the set of ids that exist. [`Weir::bloom`](crate::Weir::bloom) makes this handle.
///
/// `weir serve` follows an attached bloom by itself, and builds it again when it must.
///
/// A call on a bloom that is not attached fails with [`NotFound`](crate::ErrorKind::NotFound).
#[derive(Clone)]
pub struct Bloom {
    namespace: Name,
    name: Name,
    watch: Vec<Column>,
    false_positive_rate: f64,
    postgres: Postgres,
    redis: Redis,
}

impl Bloom {
    pub(crate) fn new(namespace: Name, name: Name, postgres: Postgres, redis: Redis) -> Self {
        let false_positive_rate = DEFAULT_FALSE_POSITIVE_RATE;
        Self { namespace, name, watch: Vec::new(), false_positive_rate, postgres, redis }
    }

    /// For attaching: the share of absent ids that may pass, from 1e-12 to 0.1. It is 1e-7 by default.
    #[must_use]
    pub fn with_false_positive_rate(self, false_positive_rate: f64) -> Self {
        Self { false_positive_rate, ..self }
    }

    /// For attaching: a further column of these ids, whose rows are part of the cached documents.
    #[must_use]
    pub fn watching(mut self, table: &str, column: &str) -> Self {
        self.watch.push(Column { table: table.into(), column: column.into() });
        self
    }

    /// Installs a trigger on the table, and loads the ids in this column: integers, UUIDs or text.
    /// From then on, a row is in the bloom as soon as it is committed. It replaces any bloom of this
    /// name. `table` is written as in SQL, and the role must own it.
    pub async fn attach_table(&self, table: &str, column: &str) -> Result<BloomStatus> {
        self.attach(Ids::Table(Column { table: table.into(), column: column.into() }), &[]).await
    }

    /// Makes a bloom of ids that are in no table, and loads these. It must be given every id that
    /// exists, now or through [`Self::add`], because any other gets 404. A set of this name keeps the
    /// ids that it has.
    pub async fn attach_set(&self, kind: IdKind, ids: &[impl AsRef<str>]) -> Result<BloomStatus> {
        self.attach(Ids::Set(kind), &Vec::from_iter(ids.iter().map(|id| id.as_ref().to_owned())))
            .await
    }

    /// Adds ids to a set. Once this returns, none of them is refused. If one is of the wrong type,
    /// none is added.
    pub async fn add(&self, ids: &[impl AsRef<str>]) -> Result<()> {
        self.definition().await?.add(ids).await
    }

    /// Loads all of the ids again, which drops the deleted ones. The service swaps the new bloom in
    /// within seconds, and uses the old one meanwhile.
    pub async fn rebuild(&self) -> Result<BloomStatus> {
        self.manager().await?.rebuild(&|_, _| {}).await
    }

    /// Its size, and whether it is ready.
    pub async fn status(&self) -> Result<BloomStatus> {
        self.manager().await?.status().await
    }

    /// Removes it, with its triggers and a set's ids. Every id then passes.
    pub async fn detach(&self) -> Result<()> {
        self.manager().await?.detach().await
    }

    async fn attach(&self, ids: Ids, first_ids: &[String]) -> Result<BloomStatus> {
        let Self { namespace, name, watch, false_positive_rate, .. } = self.clone();
        Attach { namespace, name, ids, watch, false_positive_rate }
            .run(&self.postgres, first_ids)
            .await?;
        self.rebuild().await
    }

    async fn definition(&self) -> Result<Definition> {
        let found = Definition::find(&self.postgres, &self.namespace, &self.name).await?;
        found.ok_or_else(|| not_attached(&self.namespace, &self.name))
    }

    async fn manager(&self) -> Result<BloomManager> {
        Ok(BloomManager::new(self.redis.clone(), self.definition().await?))
    }
}
