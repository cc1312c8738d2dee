//! Whether Redis keeps its data through a restart.

use std::collections::HashMap;

use redis::{FromRedisValue, Value};

use crate::{Redis, Result};

impl Redis {
    /// Whether every primary has an append-only file or takes snapshots. Where `CONFIG GET` is not
    /// allowed, only a snapshot that was taken or loaded counts.
    pub async fn persists(&self) -> Result<bool> {
        let nodes = match self.run(redis::cmd("INFO").arg("persistence")).await? {
            Value::Map(nodes) => nodes.into_iter().map(|(_, info)| info).collect(),
            info => vec![info],
        };
        let config =
            self.run::<HashMap<String, String>>(redis::cmd("CONFIG").arg(("GET", "save"))).await;
        let schedule = config.ok().and_then(|mut config| config.remove("save"));
        Ok(nodes.into_iter().flat_map(String::from_redis_value).all(|info| {
            let is_set = |name: &str| {
                info.lines().find_map(|line| line.strip_prefix(name)).is_some_and(|n| n != "0")
            };
            let takes_snapshots = match &schedule {
                Some(schedule) => !schedule.is_empty(),
                None => is_set("rdb_saves:") || is_set("rdb_last_load_keys_loaded:"),
            };
            is_set("aof_enabled:") || takes_snapshots
        }))
    }
}
