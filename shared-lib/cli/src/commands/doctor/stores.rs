//! Checks Redis, the databases, and the blooms that the filters name.

use std::{collections::BTreeSet, time::Duration};

use weir_core::config::Policy;
use weir_native::{
    Postgres, Redis,
    idempotency::{Idempotency, Store},
    lookups::{BloomManager, Definition},
};

use crate::checks::{
    Level::{self, Problem},
    Report,
};

const TIMEOUT: Duration = Duration::from_secs(10);

async fn with_timeout<T>(work: impl Future<Output = weir_native::Result<T>>) -> anyhow::Result<T> {
    Ok(tokio::time::timeout(TIMEOUT, work).await??)
}

/// For a deployment with no Postgres. A Redis that does not answer is left to [`check`].
pub async fn check_persistence(redis: &Redis, report: &mut Report) {
    match with_timeout(redis.persists()).await {
        Ok(true) => report.add(Level::Ok, "persistence", "Redis keeps its data on disk"),
        Ok(false) => report.add(
            Level::Warning,
            "persistence",
            "Redis does not persist, so a restart loses the device registry and overrides; give \
             the service `--postgres`, or set `appendonly yes`",
        ),
        Err(_) => {}
    }
}

/// A database that does not answer is left to [`check`].
pub async fn check_schema(postgres: &Postgres, configs: &[Policy], report: &mut Report) {
    if let Ok(false) = with_timeout(Idempotency::is_migrated(postgres)).await {
        let is_needed =
            configs.iter().flat_map(|it| &it.idempotency).any(|rule| rule.store == Store::Postgres);
        let finding = "the ledger's tables are missing or old, so new keys get 503; run `weir migrate` as \
                       the schema's owner";
        report.add(if is_needed { Problem } else { Level::Warning }, "schema", finding);
    }
}

pub async fn check(
    redis: Option<Redis>,
    databases: Vec<(String, Postgres)>,
    configs: &[Policy],
    report: &mut Report,
) {
    if let Some(redis) = &redis {
        let (level, finding) = match with_timeout(redis.eviction_policy()).await {
            Ok(None) => (Level::Ok, "it answers, and evicts nothing".to_owned()),
            Ok(Some(policy)) => (
                Problem,
                format!(
                    "`maxmemory-policy` is {policy}; an evicted key refills its quota or forgets \
                     its claim, so set `noeviction`"
                ),
            ),
            Err(error) => (Problem, error.to_string()),
        };
        report.add(level, "redis", finding);
    }

    // A bloom can be called missing only if every database was read.
    let mut attached = (!databases.is_empty()).then(Vec::new);
    for (name, database) in databases {
        match with_timeout(Definition::all(&database)).await {
            Ok(found) => {
                report.add(Level::Ok, "postgres", format!("the source `{name}` answers"));
                attached = attached.map(|all| all.into_iter().chain(found).collect());
            }
            Err(error) => {
                report.add(Problem, "postgres", format!("the source `{name}`: {error}"));
                attached = None;
            }
        }
    }
    if let Some((redis, attached)) = redis.zip(attached) {
        check_blooms(&redis, &attached, configs, report).await;
    }
}

async fn check_blooms(
    redis: &Redis,
    attached: &[Definition],
    configs: &[Policy],
    report: &mut Report,
) {
    let named = configs.iter().flat_map(|config| {
        config.lookups.iter().filter_map(|rule| Some((&config.namespace, rule.bloom.as_ref()?)))
    });
    for (namespace, name) in named.collect::<BTreeSet<_>>() {
        let Some(found) = attached.iter().find(|it| (&it.namespace, &it.name) == (namespace, name))
        else {
            let finding =
                format!("`{name}` is not attached in {namespace}; see `weir bloom attach`");
            report.add(Problem, "bloom", finding);
            continue;
        };
        let status = with_timeout(BloomManager::new(redis.clone(), found.clone()).status()).await;
        match status.map_or_else(|error| Some(error.to_string()), |status| status.not_ready) {
            None => report.add(Level::Ok, "bloom", format!("`{name}` is ready")),
            Some(why) => report.add(Problem, "bloom", format!("`{name}` refuses nothing: {why}")),
        }
    }
}
