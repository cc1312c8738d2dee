//! Commands and scripts, for a Redis of any topology.

use std::{sync::Arc, time::Instant};

use futures_util::future::select_ok;
use redis::{Arg, Cmd, FromRedisValue, Pipeline, RedisResult, ToRedisArgs, Value};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    redis_cluster::Cluster,
    redis_link::{Link, Request},
    redis_topology::Topology,
};
use crate::{Error, Result, grouped::in_groups};

/// Standalone Redis or Valkey, a Sentinel group, or a Cluster. Clones share one connection to each
/// server.
#[derive(Clone)]
pub struct Redis {
    topology: Arc<Topology>,
    connection: Connection,
    send_by: Option<Instant>,
}

#[derive(Clone)]
enum Connection {
    Single(Arc<Link>),
    Cluster(Arc<Cluster>),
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
        Ok(Self::to(Topology::parse(url)?.into()))
    }

    fn to(topology: Arc<Topology>) -> Self {
        let connection = match &*topology {
            Topology::Single(server) => Connection::Single(Link::new(server.clone()).into()),
            Topology::Cluster(seeds) => Connection::Cluster(Cluster::new(seeds).into()),
        };
        Self { topology, connection, send_by: None }
    }

    /// The same Redis over a connection of its own, so that large values delay nobody else.
    #[must_use]
    pub fn separate(&self) -> Self {
        Self::to(self.topology.clone())
    }

    /// The same connection, for work that is useless once `deadline` has passed.
    pub(crate) fn sending_by(&self, deadline: Option<Instant>) -> Self {
        Self { send_by: deadline, ..self.clone() }
    }

    /// A Cluster answers while any third of its slots does, so one lost node takes no service down.
    pub async fn ping(&self) -> Result<()> {
        let thirds = ["weir:{b}:ping", "weir:{c}:ping", "weir:{a}:ping"];
        let pings = thirds.into_iter().take(if self.is_cluster() { 3 } else { 1 });
        let pings: Vec<_> = pings.map(|key| Box::pin(self.exists(key))).collect();
        select_ok(pings).await.map(drop)
    }

    async fn exists(&self, key: &str) -> Result<bool> {
        self.run(redis::cmd("EXISTS").arg(key)).await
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
        self.spawn(Request::Command(command.clone()), None).await
    }

    /// All of the pipeline's keys must be in one slot.
    pub(crate) async fn run_all<T: FromRedisValue>(&self, pipeline: &Pipeline) -> Result<T> {
        self.spawn(Request::Pipeline(pipeline.clone()), None).await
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
        let mut by_hash = redis::cmd("EVALSHA");
        by_hash.arg(&script.hash).arg(keys.len()).arg(keys).arg(&arguments);
        self.spawn(Request::Command(by_hash), Some(script.source)).await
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

    /// The call runs as a task of its own. A filter gives up long before a link does, and if that
    /// cancelled the wait, a connection that has fallen silent would never be detected.
    ///
    /// `source` is the script that the request names, in case Redis does not have it.
    async fn spawn<T: FromRedisValue>(
        &self,
        request: Request,
        source: Option<&'static str>,
    ) -> Result<T> {
        let redis = self.clone();
        let task = tokio::spawn(async move {
            match (redis.send(&request).await, &request, source) {
                (Err(error), Request::Command(by_hash), Some(source))
                    if error.code() == Some("NOSCRIPT") =>
                {
                    redis.send(&Request::Command(with_source(by_hash, source))).await
                }
                (reply, ..) => reply,
            }
        });
        parse(task.await.map_err(|error| Error::redis(error.to_string()))??)
    }

    async fn send(&self, request: &Request) -> RedisResult<Value> {
        match &self.connection {
            Connection::Single(link) => link.send(request, self.send_by).await,
            Connection::Cluster(cluster) => cluster.send(request, self.send_by).await,
        }
    }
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

fn parse<T: FromRedisValue>(value: Value) -> Result<T> {
    // The parser's own message quotes the value, which may be a stored answer.
    T::from_redis_value(value).map_err(|_| Error::redis("a reply of the wrong shape").lasting())
}

pub(crate) fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("Weir's own types have only text for keys")
}
