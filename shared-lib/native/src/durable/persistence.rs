//! Whether Redis keeps its data through a restart.

use std::collections::HashMap;

use super::nodes::ask_nodes;
use crate::{Redis, Result};

impl Redis {
    /// Whether every primary has an append-only file or takes snapshots. Where `CONFIG GET` is not
    /// allowed, only a snapshot that was taken or loaded counts.
    pub async fn persists(&self) -> Result<bool> {
        let nodes: Vec<String> = ask_nodes(self, redis::cmd("INFO").arg("persistence")).await?;
        let configs: Vec<HashMap<String, String>> =
            ask_nodes(self, redis::cmd("CONFIG").arg(("GET", "save"))).await.unwrap_or_default();
        let schedules = configs.iter().filter_map(|config| config.get("save"));
        let is_scheduled = schedules.map(|schedule| !schedule.is_empty()).min();
        Ok(nodes.iter().all(|info| {
            let is_set = |name: &str| {
                info.lines().find_map(|line| line.strip_prefix(name)).is_some_and(|n| n != "0")
            };
            let has_snapshot = is_set("rdb_saves:") || is_set("rdb_last_load_keys_loaded:");
            is_set("aof_enabled:") || is_scheduled.unwrap_or(has_snapshot)
        }))
    }
}
