//! The arguments that say where the stores are.

use anyhow::{Context, Result};
use weir_native::{
    DurableStore, Name, Postgres, Redis,
    idempotency::{AnswerKeys, Idempotency},
    registry::Registry,
};

use crate::files::secret;

#[derive(clap::Args)]
pub struct RedisArgs {
    /// redis://HOST, redis+cluster://HOST,… or redis+sentinel://HOST,…/MASTER; rediss for TLS.
    #[arg(long, env = "WEIR_REDIS", value_name = "URL", hide_env_values = true)]
    redis: String,
}

#[derive(clap::Args)]
pub struct PostgresArgs {
    /// The database for the ledger, the device registry, overrides and guarded tables.
    #[arg(long, env = "WEIR_POSTGRES", value_name = "URL", hide_env_values = true)]
    postgres: Option<String>,
}

#[derive(clap::Args)]
pub struct SourceArgs {
    /// A further database that holds guarded tables. May be repeated.
    #[arg(long = "source", env = "WEIR_SOURCE", value_name = "NAME=URL")]
    #[arg(value_delimiter = ' ', hide_env_values = true)]
    sources: Vec<String>,
}

#[derive(clap::Args)]
pub struct LedgerArgs {
    #[command(flatten)]
    pub postgres: PostgresArgs,
    /// Encrypt stored answers and notes with this key of 64 hex digits. Further keys only decrypt.
    #[arg(long = "answer-key", env = "WEIR_ANSWER_KEY", value_name = "KEY")]
    #[arg(value_delimiter = ',', hide_env_values = true)]
    answer_keys: Vec<String>,
}

/// A namespace in Redis.
#[derive(clap::Args)]
pub struct Scope {
    /// The `namespace` of the filter JSON.
    #[arg(long, short, env = "WEIR_NAMESPACE")]
    pub namespace: Name,
    #[command(flatten)]
    pub redis: RedisArgs,
}

/// A namespace in Redis, and the database that keeps its devices and overrides.
#[derive(clap::Args)]
pub struct DurableScope {
    #[command(flatten)]
    pub scope: Scope,
    #[command(flatten)]
    postgres: PostgresArgs,
}

impl DurableScope {
    pub fn store(&self) -> Result<Option<DurableStore>> {
        Ok(self.postgres.open()?.map(DurableStore::new))
    }

    pub fn registry(&self) -> Result<Registry> {
        Ok(Registry::new(self.scope.redis.open()?, self.scope.namespace.clone())
            .with_store(self.store()?))
    }
}

impl RedisArgs {
    pub fn open(&self) -> Result<Redis> {
        Redis::new(&secret(&self.redis)?).context("--redis")
    }
}

impl PostgresArgs {
    pub fn open(&self) -> Result<Option<Postgres>> {
        self.url()?.map(|url| Postgres::new(&url).context("--postgres")).transpose()
    }

    fn url(&self) -> Result<Option<String>> {
        self.postgres.as_deref().filter(|url| !url.is_empty()).map(secret).transpose()
    }
}

impl SourceArgs {
    /// Every database that may hold guarded tables, by name: the sources, and then `--postgres`.
    pub fn open(&self, postgres: &PostgresArgs) -> Result<Vec<(String, Postgres)>> {
        let mut urls = Vec::new();
        for source in self.sources.iter().filter(|source| !source.is_empty()) {
            // Parsed here because clap's error would quote the password.
            let named = source.split_once('=').filter(|(name, _)| name.parse::<Name>().is_ok());
            let (name, url) = named.context("--source: expected NAME=URL")?;
            urls.push((name.to_owned(), secret(url)?));
        }
        let main = postgres.url()?.filter(|main| urls.iter().all(|(_, url)| url != main));
        urls.extend(main.map(|url| ("postgres".to_owned(), url)));
        let open = |(name, url): (String, String)| {
            let source = Postgres::new(&url).with_context(|| format!("the source {name}"))?;
            Ok((name, source))
        };
        urls.into_iter().map(open).collect()
    }
}

impl LedgerArgs {
    pub fn open(&self, redis: Redis) -> Result<Idempotency> {
        let keys: Vec<String> =
            self.answer_keys.iter().map(|key| secret(key)).collect::<Result<_>>()?;
        let keys = AnswerKeys::parse(keys.iter().flat_map(|keys| keys.split_whitespace()))?;
        Ok(Idempotency::new(redis, self.postgres.open()?, keys))
    }
}
