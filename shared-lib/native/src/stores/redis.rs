//! One shared connection to Redis, made again whenever it goes bad.

use std::{sync::Arc, time::Duration};

use redis::{Cmd, FromRedisValue, Pipeline, RedisError, RedisResult, ToRedisArgs, Value};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::Mutex;

use super::redis_topology::{Connection, Topology};
use crate::{Error, Result, grouped::in_groups};

const TIMEOUT: Duration = Duration::from_secs(3);

/// Standalone Redis or Valkey, a Sentinel group, or a Cluster. Clones share one connection.
#[derive(Clone)]
pub struct Redis {
    topology: Topology,
    connection: Arc<Mutex<Option<Arc<Connection>>>>,
}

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
        Ok(Self { topology: Topology::parse(url)?, connection: Arc::default() })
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
        matches!(self.topology, Topology::Cluster(_))
    }

    pub(crate) async fn run<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        parse(self.send(|mut connection| async move { connection.command(command).await }).await?)
    }

    /// All of the pipeline's keys must be in one slot.
    pub(crate) async fn run_all<T: FromRedisValue>(&self, pipeline: &Pipeline) -> Result<T> {
        parse(self.send(|mut connection| async move { connection.pipeline(pipeline).await }).await?)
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
        let command = |name: &str, script: &str| {
            let mut command = redis::cmd(name);
            command.arg(script).arg(keys.len()).arg(keys).arg(&arguments);
            command
        };
        let reply = self.send(|mut connection| async move {
            match connection.command(&command("EVALSHA", &script.hash)).await {
                Err(error) if error.code() == Some("NOSCRIPT") => {
                    connection.command(&command("EVAL", script.source)).await
                }
                reply => reply,
            }
        });
        parse(reply.await?)
    }

    /// Calls `run` once for the items of each Cluster slot, or once for all outside a Cluster.
    pub(crate) async fn per_slot<I, O, F>(
        &self,
        items: impl IntoIterator<Item = I>,
        slot_of: impl Fn(&I) -> u8,
        run: impl Fn(Vec<I>) -> F,
    ) -> Vec<Result<O>>
    where
        F: Future<Output = Result<Vec<O>>>,
    {
        let slot = |item: &I| self.is_cluster().then(|| slot_of(item));
        in_groups(items, slot, |_, group| run(group)).await
    }

    /// A command that may have been applied is never sent again here.
    async fn send<F>(&self, call: impl FnOnce(Connection) -> F) -> Result<Value>
    where
        F: Future<Output = RedisResult<Value>>,
    {
        let mut used = None;
        let attempt = async { call((**used.insert(self.connect().await?)).clone()).await };
        let error = match tokio::time::timeout(TIMEOUT, attempt).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) if !calls_for_a_new_connection(&error) => return Err(error.into()),
            Ok(Err(error)) => error.into(),
            Err(_) => Error::Redis(format!("no answer within {TIMEOUT:?}")),
        };
        // A lock that is taken means that a new connection is being made, or soon another failure.
        if let Some((mut current, used)) = self.connection.try_lock().ok().zip(used) {
            current.take_if(|current| Arc::ptr_eq(current, &used));
        }
        Err(error)
    }

    async fn connect(&self) -> RedisResult<Arc<Connection>> {
        let mut current = self.connection.lock().await;
        match &*current {
            Some(connection) => Ok(connection.clone()),
            None => Ok(current.insert(Arc::new(self.topology.connect().await?)).clone()),
        }
    }
}

/// After a failover the socket may stay open, but lead to a replica.
fn calls_for_a_new_connection(error: &RedisError) -> bool {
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
