//! The blooms that a database defines: attaching, listing and detaching them.
//!
//! Definitions live beside the guarded table, so they outlast Redis.

use std::time::Duration;

use serde::Serialize;
use weir_core::lookups::IdKind;

use crate::{
    Error, ErrorKind, Name, Postgres, Result,
    stores::{migrate, postgres::literal},
};

pub const DEFAULT_FALSE_POSITIVE_RATE: f64 = 1e-7;
const PRUNE_BATCH_SIZE: i32 = 5000;
const INSERT_BATCH_SIZE: usize = 20_000;

/// A table and one of its columns.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Column {
    /// As it is written in SQL, such as `shop.items`.
    pub table: String,
    /// Its exact name, with no quotes.
    pub column: String,
}

#[derive(Clone, Debug)]
pub enum Ids {
    /// The ids are the values of this column.
    Table(Column),
    /// The ids are given by [`Definition::add`], and kept in a table of Weir's own.
    Set(IdKind),
}

#[derive(Clone, Debug)]
pub struct Attach {
    pub namespace: Name,
    pub name: Name,
    pub ids: Ids,
    /// Further columns of ids, whose rows are part of the cached documents.
    pub watch: Vec<Column>,
    pub false_positive_rate: f64,
}

/// A bloom that is attached.
#[derive(Clone)]
pub struct Definition {
    pub namespace: Name,
    pub name: Name,
    pub kind: IdKind,
    pub false_positive_rate: f64,
    pub ids: Column,
    pub is_set: bool,
    pub(super) id: i32,
    pub(super) source: Postgres,
}

impl Attach {
    /// What [`Self::run`] does for a table, for a DBA to read and run.
    pub fn sql(&self) -> Result<String> {
        Ok(migrate::in_transaction(
            &(migrate::script(migrate::FEED) + &self.attach_statement(&self.watch)?),
        ))
    }

    /// Installs the triggers, replacing any bloom of this name. A set keeps the ids that it has. It is
    /// incomplete until `ids` are in it too, so they are added in the same transaction.
    pub async fn run(&self, source: &Postgres, ids: &[String]) -> Result<Definition> {
        migrate::apply(source, migrate::FEED).await?;
        let old = Definition::find(source, &self.namespace, &self.name).await?;
        if matches!(self.ids, Ids::Set(_)) {
            migrate::check_new_table(source).await?;
        }
        let session = source.session().await?;
        session.batch_execute("begin").await?;
        // The ids go in first, because adding a trigger locks its table until the commit.
        match (&self.ids, old.filter(|old| old.is_set)) {
            (Ids::Table(_), _) => {}
            (Ids::Set(kind), Some(old)) => insert(&session, &old.ids.table, *kind, ids).await?,
            (Ids::Set(kind), None) => {
                let id: i32 =
                    session.query_typed_one(&self.attach_statement(&[])?, &[]).await?.get(0);
                let table = format!("weir.ids_{id}");
                // Nobody follows this feed yet, so the first ids need not pass through it.
                session.batch_execute(&format!("alter table {table} disable trigger user")).await?;
                insert(&session, &table, *kind, ids).await?;
            }
        }
        session.batch_execute(&(self.attach_statement(&self.watch)? + "commit")).await?;
        session.finish();
        let attached = Definition::find(source, &self.namespace, &self.name).await?;
        attached.ok_or_else(|| not_attached(&self.namespace, &self.name))
    }

    fn attach_statement(&self, watch: &[Column]) -> Result<String> {
        if !(1e-12..=0.1).contains(&self.false_positive_rate) {
            return Err(Error::invalid("expected a false-positive rate from 1e-12 to 0.1"));
        }
        let (own, kind) = match &self.ids {
            Ids::Table(column) => (Some(column), "null".to_owned()),
            Ids::Set(kind) => (None, literal(kind.name())),
        };
        let list = |part: fn(&Column) -> &str| {
            let all: Vec<_> = own.into_iter().chain(watch).map(|c| literal(part(c))).collect();
            format!("array[{}]::text[]", all.join(", "))
        };
        Ok(format!(
            "select weir.attach({}, {}, {}, {}, {:e}, {kind});\n",
            literal(&self.namespace),
            literal(&self.name),
            list(|column| &column.table),
            list(|column| &column.column),
            self.false_positive_rate,
        ))
    }
}

impl Definition {
    pub async fn all(source: &Postgres) -> Result<Vec<Self>> {
        // A database gets Weir's tables only when a bloom is attached in it.
        if migrate::applied(source, migrate::FEED).await? == 0 {
            return Ok(Vec::new());
        }
        let sql = "select id, namespace, name, kind, false_positive_rate, is_set, table_name, \
            column_name from weir.blooms join weir.bloom_tables on bloom = id and place = 1 order by 2, 3";
        let definition = |row: &tokio_postgres::Row| {
            Some(Self {
                id: row.get(0),
                namespace: row.get::<_, &str>(1).parse().ok()?,
                name: row.get::<_, &str>(2).parse().ok()?,
                kind: row.get::<_, &str>(3).parse().ok()?,
                false_positive_rate: row.get(4),
                is_set: row.get(5),
                ids: Column { table: row.get(6), column: row.get(7) },
                source: source.clone(),
            })
        };
        Ok(source.query(sql, &[]).await?.iter().filter_map(definition).collect())
    }

    pub async fn find(source: &Postgres, namespace: &Name, name: &Name) -> Result<Option<Self>> {
        let mut all = Self::all(source).await?.into_iter();
        Ok(all.find(|bloom| bloom.namespace == *namespace && bloom.name == *name))
    }

    /// Once this returns, none of these ids is refused.
    pub async fn add(&self, ids: &[impl AsRef<str>]) -> Result<()> {
        if !self.is_set {
            let Self { name, ids: Column { table, .. }, .. } = self;
            return Err(Error::invalid(format!("`{name}` follows {table}; insert the rows there")));
        }
        let session = self.source.session().await?;
        insert(&session, &self.ids.table, self.kind, ids).await?;
        session.finish();
        Ok(())
    }

    /// An older schema may not notice that its feed misses writes, so no bloom is loaded or built on one.
    pub(super) async fn upgrade_schema(&self) -> Result<()> {
        if migrate::applied(&self.source, migrate::FEED).await? == migrate::FEED.len() {
            return Ok(());
        }
        migrate::apply(&self.source, migrate::FEED).await.map_err(|error| {
            Error::invalid(format!("{error}; the schema's owner must run `weir migrate`"))
        })
    }

    /// Removes the triggers, the feed, and a set's ids.
    pub(super) async fn drop_from_source(&self) -> Result<()> {
        let (namespace, name) = (literal(&self.namespace), literal(&self.name));
        let script =
            format!("set local lock_timeout = '3s'; select weir.detach({namespace}, {name});");
        migrate::run_script(&self.source, &script).await
    }

    pub(super) async fn prune_feed(&self, retention: Duration) -> Result<()> {
        let sql = "select where weir.prune_feed($1, $2 * interval '1 microsecond', $3) = $3";
        let retention = retention.as_micros() as i64;
        while !self.source.query(sql, &[&self.id, &retention, &PRUNE_BATCH_SIZE]).await?.is_empty()
        {
        }
        Ok(())
    }

    /// Comparing `id` is not enough, because a restored database can reuse it.
    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        (self.id, &self.namespace, &self.name, self.kind, &self.ids)
            == (other.id, &other.namespace, &other.name, other.kind, &other.ids)
    }

    pub(super) fn labels(&self) -> [(&'static str, String); 2] {
        [("namespace", self.namespace.to_string()), ("bloom", self.name.to_string())]
    }
}

pub fn not_attached(namespace: &str, name: &str) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format!("no bloom `{name}` is attached in the namespace `{namespace}`"),
    )
}

/// Inserts the ids in canonical form, as requests look them up. If one is invalid, it inserts none.
async fn insert(
    client: &tokio_postgres::Client,
    table: &str,
    kind: IdKind,
    ids: &[impl AsRef<str>],
) -> Result<()> {
    let parse = |id: &str| {
        let wrong = || Error::invalid(format!("expected an id of type {kind}, found {id:?}"));
        kind.parse(id.as_bytes()).ok_or_else(wrong)
    };
    let ids: Vec<String> = ids.iter().map(|id| parse(id.as_ref())).collect::<Result<_>>()?;
    let sql = format!("insert into {table} select unnest($1) order by 1 on conflict do nothing");
    for chunk in ids.chunks(INSERT_BATCH_SIZE) {
        client.query_typed(&sql, &[(&chunk, tokio_postgres::types::Type::TEXT_ARRAY)]).await?;
    }
    Ok(())
}
