//! One shared connection to Redis, made again whenever it goes bad.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use redis::{Arg, Cmd, FromRedisValue, Pipeline, RedisError, RedisResult, ToRedisArgs, Value};
use serde::{Serialize, de::DeserializeOwned};

use super::redis_topology::{Connection, Topology};
use crate::{Error, Result, grouped::in_groups};

const TIMEOUT: Duration = Duration::from_secs(3);

/// Standalone Redis or Valkey, a Sentinel group, or a Cluster. Clones share one connection.
#[derive(Clone)]
pub struct Redis {
    topology: Arc<Topology>,
    connection: Arc<Mutex<Option<Connecting>>>,
}

/// Everyone waits on the same attempt, so a slow one finishes however many are queued behind it.
type Connecting = Shared<BoxFuture<'static, Result<Connection>>>;

pub(crate) struct Script {
    source: &'static str,
    hash: String,
}

impl Script {
    pub fn new(source: &'static str) -> Self {
        Self { source, hash: redis::Script::new(source).get_hash().to_owned() }
    }
}

/// Declares a Lua script that lies beside the calling file.
macro_rules! script {
    ($name:ident, $file:literal) => {
        static $name: std::sync::LazyLock<$crate::stores::redis::Script> =
            std::sync::LazyLock::new(|| $crate::stores::redis::Script::new(include_str!($file)));
    };
}
pub(crate) use script;

impl Redis {
    /// Takes `redis://HOST`, `redis+cluster://HOST,…` or `redis+sentinel://HOST,…/MASTER`, each
    /// also as `rediss`. It connects on first use.
    pub fn new(url: &str) -> Result<Self> {
        super::tls_provider();
        Ok(Self { topology: Topology::parse(url)?.into(), connection: Arc::default() })
    }

    /// The same Redis over a connection of its own, so that large values delay nobody else.
    #[must_use]
    pub fn separate(&self) -> Self {
        Self { topology: self.topology.clone(), connection: Arc::default() }
    }

    pub async fn ping(&self) -> Result<()> {
        self.run(redis::cmd("EXISTS").arg("weir:ping")).await
    }

    /// The `maxmemory-policy` of any node that may evict keys, which would refill quotas.
    pub async fn eviction_policy(&self) -> Result<Option<String>> {
        let nodes: Vec<String> = match self.run(redis::cmd("INFO").arg("memory")).await? {
            Value::Map(nodes) => nodes.into_iter().flat_map(|(_, info)| parse(info)).collect(),
            info => vec![parse(info)?],
        };
        Ok(nodes.iter().find_map(|info| {
            let field = |name: &str| info.lines().find_map(|line| line.strip_prefix(name));
            let policy = field("maxmemory_policy:")?;
            (policy != "noeviction" && field("maxmemory:")? != "0").then(|| policy.to_owned())
        }))
    }

    pub(crate) fn is_cluster(&self) -> bool {
        matches!(*self.topology, Topology::Cluster(_))
    }

    pub(crate) async fn run<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        let command = command.clone();
        parse(self.send(|mut connection| async move { connection.command(&command).await }).await?)
    }

    /// All of the pipeline's keys must be in one slot.
    pub(crate) async fn run_all<T: FromRedisValue>(&self, pipeline: &Pipeline) -> Result<T> {
        let pipeline = pipeline.clone();
        parse(
            self.send(|mut connection| async move { connection.pipeline(&pipeline).await }).await?,
        )
    }

    /// The values of a hash. One that this release cannot read is left out.
    pub(crate) async fn json_values<T: DeserializeOwned>(&self, key: &str) -> Result<Vec<T>> {
        let values: Vec<String> = self.run(redis::cmd("HVALS").arg(key)).await?;
        Ok(values.iter().flat_map(|value| serde_json::from_str(value)).collect())
    }

    pub(crate) async fn eval<T: FromRedisValue>(
        &self,
        script: &Script,
        keys: &[impl ToRedisArgs + Sync],
        arguments: impl ToRedisArgs + Sync,
    ) -> Result<T> {
        let (source, mut by_hash) = (script.source, redis::cmd("EVALSHA"));
        by_hash.arg(&script.hash).arg(keys.len()).arg(keys).arg(&arguments);
        let reply = self.send(move |mut connection| async move {
            match connection.command(&by_hash).await {
                Err(error) if error.code() == Some("NOSCRIPT") => {
                    connection.command(&with_source(&by_hash, source)).await
                }
                reply => reply,
            }
        });
        parse(reply.await?)
    }

    /// Calls `run` once for the items of each Cluster slot, or once for all outside a Cluster.
    pub(crate) async fn per_slot<I, S: Ord, O, F>(
        &self,
        items: impl IntoIterator<Item = I>,
        slot_of: impl Fn(&I) -> S,
        run: impl Fn(Vec<I>) -> F,
    ) -> Vec<Result<O>>
    where
        F: Future<Output = Result<Vec<O>>>,
    {
        let slot = |item: &I| self.is_cluster().then(|| slot_of(item));
        in_groups(items, slot, |_, group| run(group)).await
    }

    /// The call runs as a task of its own. A filter gives up long before [`TIMEOUT`], and if that
    /// cancelled the wait, a connection that has fallen silent would never be detected.
    ///
    /// A command that may have been applied is never sent again here.
    async fn send<F>(&self, call: impl FnOnce(Connection) -> F + Send + 'static) -> Result<Value>
    where
        F: Future<Output = RedisResult<Value>> + Send,
    {
        let redis = self.clone();
        let task = tokio::spawn(async move {
            let used = redis.connect();
            let attempt = async {
                match with_timeout(call(used.clone().await?)).await? {
                    Err(error) if needs_reconnect(&error) => Err(Error::from(error)),
                    reply => Ok(reply),
                }
            };
            let discard =
                |_: &Error| drop(redis.current().take_if(|current| current.ptr_eq(&used)));
            Ok(attempt.await.inspect_err(discard)??)
        });
        task.await.map_err(|error| Error::Redis(error.to_string()))?
    }

    fn connect(&self) -> Connecting {
        let begin = || {
            let topology = self.topology.clone();
            async move { Ok(with_timeout(topology.connect()).await??) }.boxed().shared()
        };
        self.current().get_or_insert_with(begin).clone()
    }

    fn current(&self) -> MutexGuard<'_, Option<Connecting>> {
        self.connection.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn with_timeout<T>(reply: impl Future<Output = T>) -> Result<T> {
    let reply = tokio::time::timeout(TIMEOUT, reply).await;
    reply.map_err(|_| Error::Redis(format!("no answer within {TIMEOUT:?}")))
}

/// The `EVAL` that does what this `EVALSHA` would have.
fn with_source(by_hash: &Cmd, source: &str) -> Cmd {
    let mut command = redis::cmd("EVAL");
    command.arg(source);
    for argument in by_hash.args_iter().skip(2) {
        if let Arg::Simple(bytes) = argument {
            command.arg(bytes);
        }
    }
    command
}

/// After a failover the socket may stay open, but lead to a replica.
fn needs_reconnect(error: &RedisError) -> bool {
    error.is_io_error()
        || error.is_unrecoverable_error()
        || matches!(error.code(), Some("READONLY" | "MASTERDOWN" | "NOAUTH"))
}

fn parse<T: FromRedisValue>(value: Value) -> Result<T> {
    // The parser's own message quotes the value, which may be a stored answer.
    T::from_redis_value(value).map_err(|_| Error::Redis("a reply of the wrong shape".to_owned()))
}

pub(crate) fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("Weir's own types have only text for keys")
}
