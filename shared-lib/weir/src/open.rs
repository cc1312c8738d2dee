//! The one way in.

use std::{fmt, sync::Arc};

use weir_native::{
    Name, Postgres, Redis,
    idempotency::{AnswerKeys, Idempotency},
};

use crate::{Bloom, Consumer, Error, ErrorKind, Result};

/// One namespace, on its stores. Clones share their connections.
///
/// Expired ids are deleted for as long as this, a clone or one of its consumers lives.
#[derive(Clone)]
pub struct Weir(Arc<Stores>);

struct Stores {
    namespace: Name,
    postgres: Option<Postgres>,
    redis: Option<Redis>,
    idempotency: Idempotency,
}

/// Says where the stores are. [`Weir::builder`] makes one.
#[derive(Clone)]
#[must_use]
pub struct Builder {
    namespace: String,
    postgres: Option<String>,
    redis: Option<String>,
    answer_keys: Vec<String>,
}

impl Weir {
    /// A namespace keeps one application's keys and blooms apart from another's. It is the
    /// `namespace` of a filter JSON, and the `--namespace` of the commands.
    pub fn builder(namespace: impl Into<String>) -> Builder {
        Builder {
            namespace: namespace.into(),
            postgres: None,
            redis: None,
            answer_keys: Vec::new(),
        }
    }

    /// Consumers with different names each handle a message once.
    pub fn consumer(&self, name: &str) -> Consumer {
        self.0.idempotency.consumer(&self.0.namespace, name)
    }

    /// The bloom of this name, whether or not it is attached yet.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NotConfigured`] unless both stores were given.
    pub fn bloom(&self, name: &str) -> Result<Bloom> {
        let Stores { namespace, postgres: Some(postgres), redis: Some(redis), .. } = &*self.0
        else {
            return Err(Error::new(
                ErrorKind::NotConfigured,
                "a bloom needs both Postgres and Redis",
            ));
        };
        Ok(Bloom::new(namespace.clone(), crate::name(name)?, postgres.clone(), redis.clone()))
    }
}

impl Builder {
    /// The database for claims and blooms: `postgres://USER[:PASSWORD]@HOST/DATABASE`, with
    /// libpq's `sslmode` and `sslrootcert`. Weir opens up to 12 connections.
    pub fn postgres(self, url: impl Into<String>) -> Self {
        Self { postgres: Some(url.into()), ..self }
    }

    /// `redis://HOST`, `redis+cluster://HOST,…` or `redis+sentinel://HOST,…/MASTER`; `rediss` for
    /// TLS. Blooms and [`Store::Redis`](crate::Store::Redis) need it, and with it most duplicates
    /// spare Postgres.
    ///
    /// The Redis client takes its cryptography from the process. So when it first connects by TLS,
    /// ring becomes rustls's default provider, unless the program has installed another.
    pub fn redis(self, url: impl Into<String>) -> Self {
        Self { redis: Some(url.into()), ..self }
    }

    /// Encrypts stored results with this key of 64 hexadecimal digits. Further keys only decrypt.
    pub fn answer_key(mut self, key: impl Into<String>) -> Self {
        self.answer_keys.push(key.into());
        self
    }

    /// Connects to the stores, and makes or upgrades Weir's tables if they need it.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unavailable`] if Postgres, or without it Redis, does not answer, and [`ErrorKind::Refused`] for a wrong
    /// password or a role that may not make the tables.
    pub async fn open(self) -> Result<Weir> {
        let (namespace, keys) =
            (crate::name(&self.namespace)?, AnswerKeys::parse(self.answer_keys)?);
        let postgres = self.postgres.as_deref().map(Postgres::new).transpose()?;
        let redis = self.redis.as_deref().map(Redis::new).transpose()?;
        let idempotency = Idempotency::new(redis.clone(), postgres.clone(), keys);
        match (&postgres, &redis) {
            (Some(_), _) => idempotency.migrate().await?,
            (None, Some(redis)) => redis.ping().await?,
            (None, None) => {
                return Err(Error::new(ErrorKind::NotConfigured, "expected Postgres or Redis"));
            }
        }
        idempotency.start_pruning();
        Ok(Weir(Stores { namespace, postgres, redis, idempotency }.into()))
    }
}

/// It shows no URL, since those hold passwords.
impl fmt::Debug for Weir {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Weir").field("namespace", &&*self.0.namespace).finish_non_exhaustive()
    }
}
