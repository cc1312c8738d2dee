//! Asks Redis about its nodes.

use redis::{Cmd, FromRedisValue, Value};

use crate::{Redis, Result};

/// The replies to a command that has no key. In a Cluster, several nodes may answer it.
pub async fn ask_nodes<T: FromRedisValue>(redis: &Redis, command: &Cmd) -> Result<Vec<T>> {
    let replies = match redis.run(command).await? {
        Value::Map(nodes) if redis.is_cluster() => nodes.into_iter().map(|(_, one)| one).collect(),
        reply => vec![reply],
    };
    Ok(replies.into_iter().flat_map(T::from_redis_value).collect())
}
