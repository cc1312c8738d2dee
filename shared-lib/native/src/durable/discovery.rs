//! Finds the collections in Redis. Release 0.1.0 announces none, so the keys are scanned too.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use redis::Value;

use super::{Kind, collection::ANNOUNCED, nodes::ask_nodes};
use crate::{
    Redis, Result,
    stores::{redis::script, redis_cluster::slot_of},
};

script!(SCAN, "scan.lua");

/// After a node's first lap, one page a call is enough.
const FIRST_LAP_PAGES_PER_CALL: usize = 200;

pub struct Discovery {
    redis: Redis,
    kind: &'static Kind,
    /// By a key that leads to the node.
    scans: BTreeMap<String, Scan>,
}

#[derive(Default)]
struct Scan {
    cursor: u64,
    has_lapped: bool,
}

impl Discovery {
    pub fn new(redis: Redis, kind: &'static Kind) -> Self {
        Self { redis, kind, scans: BTreeMap::new() }
    }

    /// Adds the names of some collections. Repeated calls find them all.
    pub async fn step(&mut self, found: &mut BTreeSet<String>) -> Result<()> {
        // While a node is down, the others are still scanned.
        let nodes = key_of_each_node(&self.redis).await;
        if let Ok(nodes) = &nodes {
            self.scans.retain(|key, _| nodes.contains(key));
            nodes.iter().for_each(|key| _ = self.scans.entry(key.clone()).or_default());
        }

        let ending = format!("{}}}:{}", self.kind.tag_suffix, self.kind.keys[1]);
        let pattern = format!("weir:{{*{ending}");
        let scans = self.scans.iter_mut().map(|(key, scan)| scan.step(&self.redis, key, &pattern));
        let pages = join_all(scans).await;
        for key in pages.iter().flatten().flatten() {
            let namespace = key.strip_circumfix("weir:{", &ending);
            found.extend(namespace.map(|namespace| self.kind.collection_name(namespace)));
        }
        found.extend(self.redis.run::<Vec<String>>(redis::cmd("SMEMBERS").arg(ANNOUNCED)).await?);
        nodes.and(pages.into_iter().try_for_each(|page| page.map(drop)))
    }
}

impl Scan {
    async fn step(&mut self, redis: &Redis, node: &str, pattern: &str) -> Result<Vec<String>> {
        let (mut cursor, mut found) = (self.cursor, Vec::new());
        for _ in 0..FIRST_LAP_PAGES_PER_CALL {
            let (next, keys): (u64, Vec<String>) =
                redis.eval(&SCAN, &[node], (cursor, pattern)).await?;
            cursor = next;
            found.extend(keys);
            self.has_lapped |= cursor == 0;
            if self.has_lapped {
                break;
            }
        }
        self.cursor = cursor;
        Ok(found)
    }
}

async fn key_of_each_node(redis: &Redis) -> Result<BTreeSet<String>> {
    let key = |tag: u32| format!("weir:{{{tag}}}:scan");
    if !redis.is_cluster() {
        return Ok([key(0)].into());
    }
    let views: Vec<Vec<Vec<Value>>> = ask_nodes(redis, redis::cmd("CLUSTER").arg("SLOTS")).await?;
    let mut slots_by_primary: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for range in views.first().into_iter().flatten() {
        // A primary is described by its host, port and id.
        if let [Value::Int(first), Value::Int(last), Value::Array(primary), ..] = &range[..]
            && let Some(Value::BulkString(id)) = primary.get(2)
        {
            slots_by_primary.entry(id).or_default().push(*first..=*last);
        }
    }
    let slot = |tag: &u32| i64::from(slot_of(tag.to_string().as_bytes()));
    let tags = slots_by_primary.values().filter_map(|ranges| {
        (0..1 << 20).find(|tag| ranges.iter().any(|range| range.contains(&slot(tag))))
    });
    Ok(tags.map(key).collect())
}
