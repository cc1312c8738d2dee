//! The paths through Envoy that are measured, with their targets.

use crate::{
    contestant::{ITEMS, Proxy},
    limitador,
    load::{Load, Requests},
};

pub struct Row {
    pub name: &'static str,
    pub title: &'static str,
    pub load: Load,
    pub proxy: Proxy,
    pub targets: Vec<Target>,
}

/// A bound on the ratio of Weir's figure to another proxy's.
#[derive(Clone, Copy)]
pub struct Target(pub Measure, pub f64, pub Proxy);

#[derive(Clone, Copy, PartialEq)]
pub enum Measure {
    Throughput,
    P99,
    /// The median latency, less bare Envoy's.
    AddedLatency,
}

impl Row {
    /// All that must be measured under this row's load.
    pub fn proxies(&self) -> impl Iterator<Item = Proxy> {
        let others = self.targets.iter().map(|Target(_, _, other)| *other);
        [Proxy::Bare, self.proxy].into_iter().chain(others)
    }
}

#[rustfmt::skip]
pub fn all() -> Vec<Row> {
    use {Measure::*, Proxy::*, Requests::*};
    let row = |name, title, load, proxy, targets: &[Target]| {
        let can_run = |Target(_, _, other): &Target| {
            !matches!(other, Limitador(_)) || limitador::binary().is_some()
        };
        Row { name, title, load, proxy, targets: targets.iter().copied().filter(can_run).collect() }
    };
    let (fleet, orders) = (Devices(100_000).over(128), Orders(1).over(128));
    let of_bare = |ratio| Target(Throughput, ratio, Bare);
    let one_limit = [Target(Throughput, 2.5, Limitador(1)), of_bare(0.7), Target(P99, 0.5, Limitador(1))];
    vec![
        row("cell", "One `cell` limit", fleet, Cells(1), &one_limit),
        row("window", "One `window` limit", fleet, Window, &one_limit),
        row("three-limits", "Device, product and tenant limits", fleet, Cells(3), &[Target(Throughput, 2.5, Limitador(3))]),
        row("refused", "Flood from a refused device", Devices(1).over(128), Cells(1), &[Target(Throughput, 4.0, Limitador(1))]),
        row("one-connection", "One connection", Devices(100_000).over(1), Cells(1), &[Target(AddedLatency, 0.6, Limitador(1))]),
        row("unmatched", "No rule matches", fleet, Unmatched, &[Target(Throughput, 0.95, EmptyFilter)]),
        row("post-redis", "First POST, on Redis", orders, KeysInRedis, &[of_bare(0.5)]),
        row("post-postgres", "First POST, on Postgres", orders, KeysInPostgres, &[of_bare(0.4)]),
        row("post-detach", "First POST, on Postgres with `detach`", orders, Detached, &[of_bare(0.3)]),
        row("replay", "Replay", Retries.over(128), Detached, &[of_bare(1.0)]),
        row("lookup-real", "Lookup of a real id", Items(ITEMS).over(128), Bloom, &[of_bare(0.8)]),
        row("lookup-absent", "Lookup of an absent id", AbsentItems.over(1000), Bloom, &[of_bare(1.2)]),

        row("wide-connections", "One limit, 1,000 connections", Devices(100_000).over(1000), Cells(1), &[]),
        row("wide-rules-50", "50 limits, of which one matches", fleet, Rules(50), &[]),
        row("wide-rules-500", "500 limits, of which one matches", fleet, Rules(500), &[]),
        row("wide-body-26", "First POST of 26 KB, on Redis", Orders(26).over(128), KeysInRedis, &[]),
        row("wide-body-256", "First POST of 256 KB, on Redis", Orders(256).over(16), KeysInRedis, &[]),
        row("wide-nested", "First POST of 26 KB, 100 levels deep", NestedOrders.over(128), KeysInRedis, &[]),
        row("wide-grpc", "First gRPC call of 1 KB, on Redis", GrpcOrders.over(128), KeysInRedis, &[]),
        row("wide-stored", "Replay from Redis", Retries.over(128), DetachedUncached, &[]),
        row("wide-cache", "Cache hit", Items(1000).over(128), Cache, &[]),
        row("shards-1", "`shard_by` on 1 Redis node", fleet, Sharded(1), &[]),
        row("shards-3", "`shard_by` on 3 Redis nodes", fleet, Sharded(3), &[]),
        row("shards-6", "`shard_by` on 6 Redis nodes", fleet, Sharded(6), &[]),
    ]
}
