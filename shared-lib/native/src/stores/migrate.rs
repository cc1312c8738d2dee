//! Creates and upgrades Weir's tables, in the schema `weir`.

use super::postgres::{Postgres, literal};
use crate::Result;

/// A name and its SQL. A released migration never changes; a later one is added after it.
pub type Migration = (&'static str, &'static str);

/// For the database in `--postgres`.
pub const LEDGER: &[Migration] = &[
    ("ledger-1", include_str!("migrations/ledger-1.sql")),
    ("ledger-2", include_str!("migrations/ledger-2.sql")),
    ("ledger-3", include_str!("migrations/ledger-3.sql")),
];
/// For the registry, overrides and calendar quotas, also in `--postgres`.
pub const RECORDS: &[Migration] = &[
    ("records-1", include_str!("migrations/records-1.sql")),
    ("usage-1", include_str!("migrations/usage-1.sql")),
];
/// For each database that holds a guarded table.
pub const FEED: &[Migration] = &[
    ("feed-1", include_str!("migrations/feed-1.sql")),
    ("feed-2", include_str!("migrations/feed-2.sql")),
];

/// PL/pgSQL that fails if a new table would be published, unless the user has allowed that.
const REFUSE_PUBLISHED: &str = include_str!("refuse_published.sql");

/// The lock comes first, because even `if not exists` fails when two replicas race. The schema is
/// looked for, because `if not exists` would need CREATE on the database; and in the table, because
/// the session's cache of names may be older than the lock.
const PREPARE: &str = "\
select pg_advisory_xact_lock(hashtext('weir.migrations'));
do $prepare$ begin
if not exists (select from pg_namespace where nspname = 'weir') then create schema weir; end if;
end $prepare$;
create table if not exists weir.migrations (
    name text primary key,
    applied timestamptz not null default now()
);
";

/// SQL for one transaction, which applies the migrations that the database lacks.
pub fn script(migrations: &[Migration]) -> String {
    let step = |(name, sql): &Migration| {
        let name = literal(name);
        let check = if changes_tables(sql) { REFUSE_PUBLISHED } else { "" };
        format!(
            "do $migration$ begin\n\
             if exists (select from weir.migrations where name = {name}) then return; end if;\n\
             {check}\n\
             {sql}\n\
             insert into weir.migrations (name) values ({name});\n\
             end $migration$;\n"
        )
    };
    // Refusing before anything is made leaves no dead rows in the catalog, however often it is tried.
    let first_use = format!(
        "do $check$ begin\n\
         if to_regclass('weir.migrations') is not null then return; end if;\n\
         {REFUSE_PUBLISHED}end $check$;\n"
    );
    migrations.iter().map(step).fold(first_use + PREPARE, |script, step| script + &step)
}

/// A migration that only replaces functions cannot halt a subscriber.
fn changes_tables(sql: &str) -> bool {
    let mut lines = sql.lines().map(|line| line.trim_start().to_lowercase());
    lines.any(|line| line.starts_with("create table") || line.starts_with("alter table"))
}

/// For a table that is made outside a migration.
pub async fn check_new_table(postgres: &Postgres) -> Result<()> {
    run_script(postgres, &format!("do $check$ begin\n{REFUSE_PUBLISHED}end $check$;\n")).await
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
        let applied = run_script(postgres, &script(migrations)).await;
        applied.map_err(|error| error.during("cannot create or upgrade the schema `weir`"))?;
    }
    Ok(())
}

/// Makes or upgrades all that `weir serve` keeps in a database. The feed is only upgraded, since a
/// database gets it with its first bloom.
pub async fn migrate_all(postgres: &Postgres) -> Result<()> {
    apply(postgres, &[LEDGER, RECORDS].concat()).await?;
    if applied(postgres, FEED).await? > 0 { apply(postgres, FEED).await } else { Ok(()) }
}

pub async fn run_script(postgres: &Postgres, script: &str) -> Result<()> {
    let session = postgres.session().await?;
    let allow = if postgres.allow_published { "set local weir.allow_published = on;" } else { "" };
    session.batch_execute(&in_transaction(&[allow, script].concat())).await?;
    session.finish();
    Ok(())
}

pub fn in_transaction(script: &str) -> String {
    format!("begin isolation level read committed;\n{script}commit;\n")
}
