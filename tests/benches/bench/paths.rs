//! The paths through Envoy that are measured, with their targets.

use crate::{
    contestant::{DEVICES, GENEROUS, ITEMS, ONE, Proxy, THREE},
    limitador,
    load::{Layout, Load, Requests},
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
    /// Of all processes, less bare Envoy's.
    AddedCpu,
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
            other.peer_storage().is_none() || limitador::binary().is_some()
        };
        Row { name, title, load, proxy, targets: targets.iter().copied().filter(can_run).collect() }
    };
    let (fleet, orders) = (Devices(DEVICES).over(128), Orders(1).over(128));
    let of_bare = |ratio| Target(Throughput, ratio, Bare);
    let of_empty = |ratio| Target(Throughput, ratio, EmptyFilter);
    let of_cell = |ratio| [Target(Throughput, ratio, Cells(ONE))];
    let one_limit = [Target(Throughput, 2.0, Limitador(ONE)), of_empty(0.85), Target(AddedCpu, 0.2, Limitador(ONE)), Target(P99, 0.5, Limitador(ONE))];
    let no_trip = [Target(AddedLatency, 0.1, Limitador(GENEROUS)), Target(AddedLatency, 0.2, LimitadorCached(GENEROUS))];
    vec![
        row("busy", "20 busy keys", Devices(20).over(128), Cells(GENEROUS), &[of_empty(0.92), Target(Throughput, 2.3, Limitador(GENEROUS))]),
        row("busy-one-connection", "20 busy keys, one connection", Devices(20).over(1), Cells(GENEROUS), &no_trip),
        row("busy-distant", "20 busy keys, one connection, 1 ms a hop", Devices(20).over(1).with(Layout::Distant), Cells(GENEROUS), &no_trip),
        row("jwt", "A tenant's limit, behind `jwt_authn`", Signed.over(128), Tenant, &[of_empty(0.85)]),
        row("cell", "100,000 devices, a `cell`", fleet, Cells(ONE), &one_limit),
        row("window", "100,000 devices, a `window`", fleet, Variant(r#"{"cell": null, "window": {"max": 100, "period": "1m"}}"#), &one_limit),
        row("three-limits", "Device, product and tenant limits", fleet, Cells(THREE), &[Target(Throughput, 2.0, Limitador(THREE))]),
        row("registry", "A limit on a registry tag", fleet, Registry, &of_cell(0.9)),
        row("registry-one-connection", "A limit on a registry tag, one connection", Devices(DEVICES).over(1), Registry, &[Target(AddedLatency, 1.1, Cells(ONE))]),
        row("no-service", "No service", fleet, NoService, &[of_empty(0.88), Target(Throughput, 0.8, LocalRateLimit)]),
        row("workers-cell", "100,000 devices, two workers", fleet.with(Layout::TwoWorkers), Cells(ONE), &[of_empty(0.85)]),
        row("workers-no-service", "No service, two workers", fleet.with(Layout::TwoWorkers), NoService, &[of_empty(0.88)]),
        row("kind-quota", "`quota`, saved to Postgres", fleet, Variant(r#"{"cell": null, "quota": {"max": 100000, "every": "month"}}"#), &of_cell(0.85)),
        row("kind-concurrent", "`concurrent`", fleet, Variant(r#"{"cell": null, "concurrent": {"max": 10}}"#), &of_cell(0.7)),
        row("kind-statuses", "`settle` by status", fleet, Variant(r#"{"settle": {"statuses": [401]}}"#), &of_cell(0.7)),
        row("kind-json", "`settle` by JSON", fleet, Variant(r#"{"settle": {"json": "/id"}}"#), &of_cell(0.7)),
        row("kind-ban-delay", "`ban` and `delay`", fleet, Variant(r#"{"ban": "1h", "delay": "1s"}"#), &of_cell(0.85)),
        row("kind-path", "Per `method` and `path` too", fleet, Variant(r#"{"per": ["device", "method", "path"]}"#), &of_cell(0.85)),
        row("refused", "Flood from a refused device", Devices(1).over(128), Cells(ONE), &[Target(Throughput, 3.5, Limitador(ONE))]),
        row("one-connection", "100,000 devices, one connection", Devices(DEVICES).over(1), Cells(ONE), &[Target(AddedLatency, 0.6, Limitador(ONE))]),
        row("unmatched", "No rule matches", fleet, Unmatched, &[Target(Throughput, 0.95, EmptyFilter)]),
        row("post-redis", "First POST, on Redis", orders, KeysInRedis, &[of_bare(0.5)]),
        row("post-postgres", "First POST, on Postgres", orders, KeysInPostgres, &[of_bare(0.4)]),
        row("post-detach", "First POST, on Postgres with `detach`", orders, Detached, &[of_bare(0.3)]),
        row("replay", "Replay", Retries.over(128), Detached, &[of_bare(1.0)]),
        row("lookup-real", "Lookup of a real id", Items(ITEMS).over(128), Bloom, &[of_bare(0.8)]),
        row("lookup-absent", "Lookup of an absent id", AbsentItems.over(1000), Bloom, &[of_bare(1.2)]),

        row("wide-connections", "One limit, 1,000 connections", Devices(DEVICES).over(1000), Cells(ONE), &[]),
        row("wide-rules-50", "50 limits, of which one matches", fleet, Rules(50), &[]),
        row("wide-rules-500", "500 limits, of which one matches", fleet, Rules(500), &[]),
        row("wide-body-26", "First POST of 26 KB, on Redis", Orders(26).over(128), KeysInRedis, &[of_bare(0.33)]),
        row("wide-body-256", "First POST of 256 KB, on Redis", Orders(256).over(16), KeysInRedis, &[]),
        row("wide-nested", "First POST of 26 KB, 100 levels deep", NestedOrders.over(128), KeysInRedis, &[]),
        row("wide-grpc", "First gRPC call of 1 KB, on Redis", GrpcOrders.over(128), KeysInRedis, &[]),
        row("wide-stored", "Replay from Redis", Retries.over(128), DetachedUncached, &[]),
        row("wide-cache", "Cache hit", Items(1000).over(128), Cache, &[]),
        row("wide-cache-limited", "A limit and a cache hit", Items(1000).over(128), LimitedCache, &[]),
        row("wide-cache-distant", "The same at one connection, 1 ms a hop", Items(1000).over(1).with(Layout::Distant), LimitedCache, &[Target(AddedLatency, 1.1, Cache)]),
        row("wide-cache-miss", "Cache miss", Items(ITEMS).over(128), Cache, &[]),
        row("wide-body-tag", "A limit on a field of the body", Readings.over(128), BodyTag, &[]),
        row("shards-1", "`shard_by` on 1 Redis node", fleet, Sharded(1), &[]),
        row("shards-3", "`shard_by` on 3 Redis nodes", fleet, Sharded(3), &[]),
        row("shards-6", "`shard_by` on 6 Redis nodes", fleet, Sharded(6), &[]),
    ]
}
