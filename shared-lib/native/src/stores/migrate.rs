//! Creates and upgrades Weir's tables, in the schema `weir`.

use super::postgres::{Postgres, literal};
use crate::{Error, Result};

/// A name and its SQL. A released migration never changes; a later one is added after it.
pub type Migration = (&'static str, &'static str);

/// For the database in `--postgres`.
pub const LEDGER: &[Migration] = &[
    ("ledger-1", include_str!("migrations/ledger-1.sql")),
    ("ledger-2", include_str!("migrations/ledger-2.sql")),
];
/// For the registry and overrides, also in `--postgres`.
pub const RECORDS: &[Migration] = &[("records-1", include_str!("migrations/records-1.sql"))];
/// For each database that holds a guarded table.
pub const FEED: &[Migration] = &[
    ("feed-1", include_str!("migrations/feed-1.sql")),
    ("feed-2", include_str!("migrations/feed-2.sql")),
];

/// The lock comes first, because even `if not exists` fails when two replicas race.
const PREPARE: &str = "\
select pg_advisory_xact_lock(hashtext('weir.migrations'));
create schema if not exists weir;
create table if not exists weir.migrations (
    name text primary key,
    applied timestamptz not null default now()
);
";

/// SQL for one transaction, which applies the migrations that the database lacks.
pub fn script(migrations: &[Migration]) -> String {
    let step = |(name, sql): &Migration| {
        let name = literal(name);
        format!(
            "do $migration$ begin\n\
             if exists (select from weir.migrations where name = {name}) then return; end if;\n\n\
             {sql}\n\
             insert into weir.migrations (name) values ({name});\n\
             end $migration$;\n"
        )
    };
    migrations.iter().map(step).fold(PREPARE.to_owned(), |script, step| script + &step)
}

/// How many of these migrations the database has had.
pub async fn applied(postgres: &Postgres, migrations: &[Migration]) -> Result<usize> {
    if postgres
        .query("select where to_regclass('weir.migrations') is not null", &[])
        .await?
        .is_empty()
    {
        return Ok(0);
    }
    let names: Vec<&str> = migrations.iter().map(|(name, _)| *name).collect();
    Ok(postgres.query("select from weir.migrations where name = any($1)", &[&names]).await?.len())
}

/// It checks first, so that a role without CREATE can use a database that is up to date.
pub async fn apply(postgres: &Postgres, migrations: &[Migration]) -> Result<()> {
    if applied(postgres, migrations).await? < migrations.len() {
        run_script(postgres, &script(migrations)).await.map_err(|error| match error {
            Error::Postgres(cause) => {
                Error::Postgres(format!("cannot create or upgrade the schema `weir`: {cause}"))
            }
            other => other,
        })?;
    }
    Ok(())
}

pub async fn run_script(postgres: &Postgres, script: &str) -> Result<()> {
    let session = postgres.session().await?;
    session.batch_execute(&in_transaction(script)).await?;
    session.finish();
    Ok(())
}

pub fn in_transaction(script: &str) -> String {
    format!("begin isolation level read committed;\n{script}commit;\n")
}
