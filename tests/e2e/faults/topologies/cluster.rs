//! A Redis Cluster of three primaries.

use futures_util::{StreamExt, stream};
use weir_tests::{
    Postgres, Setup, eventually, join_all, json, sleep_ms, suite,
    traffic::{Allowances, Traffic},
};

use super::{
    ADMIN_PASSWORD, Certificates, LOGIN, Node, passes_the_suite, start, until_replicating,
    until_reply_has,
};
use crate::faults::LIMITS_REFUSE;

const SLOTS: usize = 16_384;

struct Cluster {
    certificates: Certificates,
    primaries: Vec<Node>,
}

async fn cluster_command<T: redis::FromRedisValue>(node: &Node, words: &str) -> T {
    node.redis.run(&["CLUSTER"].into_iter().chain(words.split(' ')).collect::<Vec<_>>()).await
}

async fn id(node: &Node) -> String {
    cluster_command(node, "MYID").await
}

impl Cluster {
    async fn start() -> Self {
        let mut cluster = Self { certificates: Certificates::new(), primaries: Vec::new() };
        for third in 0..3 {
            let node = cluster.start_node().await;
            let (first, last) = (SLOTS * third / 3, SLOTS * (third + 1) / 3 - 1);
            cluster_command::<()>(&node, &format!("ADDSLOTSRANGE {first} {last}")).await;
            cluster_command::<()>(&node, &format!("SET-CONFIG-EPOCH {}", third + 1)).await;
            cluster.introduce(&node).await;
            cluster.primaries.push(node);
        }
        for node in &cluster.primaries {
            until_reply_has(&node.redis, &["CLUSTER", "INFO"], "cluster_state:ok").await;
        }
        cluster
    }

    async fn start_node(&self) -> Node {
        Node::start(&self.certificates, "cluster-enabled yes\ntls-cluster yes").await
    }

    async fn introduce(&self, node: &Node) {
        for known in &self.primaries {
            let meet = format!("MEET {} {}", known.tls.ip(), known.tls.port());
            cluster_command::<()>(node, &meet).await;
        }
    }

    async fn add_replica_of(&self, primary: &Node) -> Node {
        let replica = self.start_node().await;
        self.introduce(&replica).await;
        let follow = ["CLUSTER", "REPLICATE", &id(primary).await];
        eventually("it follows", async || replica.redis.try_run::<()>(&follow).await.is_ok()).await;
        until_replicating(&replica).await;
        replica
    }

    async fn stack(&self, setup: Setup) -> weir_tests::Stack {
        let seeds: Vec<_> = self.primaries.iter().map(|node| node.tls.to_string()).collect();
        let url = format!("rediss+cluster://{LOGIN}@{}", seeds.join(","));
        start(setup, url, &self.certificates, Postgres::start().await).await
    }

    /// Moves the slot of this hash tag to the next node, key by key, as `redis-cli` does.
    async fn move_slot_of(&self, tag: &str) {
        let slot: usize = cluster_command(&self.primaries[0], &format!("KEYSLOT {tag}")).await;
        let owner = (slot * 3 + 2) / SLOTS;
        let (from, to) = (&self.primaries[owner], &self.primaries[(owner + 1) % 3]);
        let (from_id, to_id) = (id(from).await, id(to).await);
        cluster_command::<()>(to, &format!("SETSLOT {slot} IMPORTING {from_id}")).await;
        cluster_command::<()>(from, &format!("SETSLOT {slot} MIGRATING {to_id}")).await;

        let (ip, port) = (to.tls.ip().to_string(), to.tls.port().to_string());
        let migrate = ["MIGRATE", &ip, &port, "", "0", "30000", "AUTH", ADMIN_PASSWORD, "KEYS"];
        loop {
            let some: Vec<String> =
                cluster_command(from, &format!("GETKEYSINSLOT {slot} 20")).await;
            if some.is_empty() {
                break;
            }
            let words: Vec<_> = migrate.into_iter().chain(some.iter().map(|key| &**key)).collect();
            from.redis.run::<()>(&words).await;
            // So that requests meet the slot half moved.
            sleep_ms(100).await;
        }
        for node in [to, from] {
            cluster_command::<()>(node, &format!("SETSLOT {slot} NODE {to_id}")).await;
        }
    }
}

#[tokio::test]
async fn the_suite_passes_before_and_after_a_cluster_failover() {
    let cluster = Cluster::start().await;
    let [lost, second, third] = &cluster.primaries[..] else { unreachable!() };
    let replica = cluster.add_replica_of(lost).await;
    let stack = cluster.stack(suite::setup()).await;
    let traffic = Traffic::start(&stack).await;
    passes_the_suite(&stack, &traffic, &[lost, second, third], "before").await;

    // Frozen, as when its machine is lost: no socket closes.
    lost.redis.process.freeze();
    traffic.sees(&[LIMITS_REFUSE]).await;
    cluster_command::<()>(&replica, "FAILOVER TAKEOVER").await;
    eventually("Weir uses the new primary", async || {
        replica.redis.run::<String>(&["CLIENT", "LIST"]).await.contains("cmd=evalsha user=weir")
    })
    .await;
    traffic.until_healthy().await;
    passes_the_suite(&stack, &traffic, &[&replica, second, third], "after").await;
    // Redis replicates after it has answered, so the last charges may be lost.
    traffic.judge_with(Allowances { refills: 1, ..Allowances::default() }).await;
}

#[tokio::test]
async fn resharding_under_load_refills_no_quota() {
    let cluster = Cluster::start().await;
    // With no `shard_by`, every device's counter is in the one slot that moves.
    let stack = cluster.stack(Setup::new(crate::faults::filter())).await;
    let traffic = Traffic::start(&stack).await;
    let keys = (0..8).map(|slot| format!("shop.keys.{slot}"));
    for tag in
        ["shop", "shop.cache.items", "shop.bloom.items"].map(String::from).into_iter().chain(keys)
    {
        cluster.move_slot_of(&tag).await;
    }
    traffic.judge().await;
    let stats =
        join_all(cluster.primaries.iter().map(|n| n.redis.run::<String>(&["INFO", "errorstats"])));
    let stats = stats.await.concat();
    assert!(stats.contains("errorstat_ASK") && stats.contains("errorstat_MOVED"), "{stats}");
}

#[tokio::test]
async fn shard_by_spreads_a_fleet_over_the_cluster_and_limits_stay_exact() {
    const DEVICES: usize = 60;
    let cluster = Cluster::start().await;
    let limit = |name: &str, per: &str, max: usize| json!({ "name": name, "per": [per], "window": { "max": max, "period": "1h" } });
    let limits = [limit("device", "device", 3), limit("tenant", "user", 3 * DEVICES + 10)];
    let stack = cluster.stack(Setup::new(json!({ "shard_by": "device", "limits": limits }))).await;
    let client = stack.keep_alive();
    let flood = |devices: std::ops::Range<usize>| {
        let calls = devices.flat_map(|device| [device; 6]).map(|device| {
            client.get("/").header("x-user", "acme").header("x-device", device.to_string())
        });
        stream::iter(calls).for_each_concurrent(32, async |call| drop(call.await))
    };

    flood(0..DEVICES).await;
    let received = stack.app.received();
    for device in (0..DEVICES).map(|device| device.to_string()) {
        let passed = received.iter().filter(|request| request.header("x-device") == Some(&device));
        assert_eq!(passed.count(), 3, "device {device}");
    }
    for node in &cluster.primaries {
        let counters: Vec<String> = node.redis.run(&["KEYS", "weir:{shard.*"]).await;
        assert!(counters.len() >= DEVICES / 6, "{counters:?}");
    }

    // What the devices' own limits refused was not charged to the tenant.
    flood(DEVICES..2 * DEVICES).await;
    assert_eq!(stack.app.runs(), 3 * DEVICES + 10);
}

#[tokio::test]
async fn devices_and_sharded_overrides_come_back_to_each_emptied_node() {
    use crate::limits::durable::{show_the_limit, until_quota_is};

    let cluster = Cluster::start().await;
    let limit =
        json!({ "name": "device", "per": ["device"], "window": { "max": 5000, "period": "1h" } });
    let filter = json!({ "shard_by": "device", "limits": [limit], "limit_headers": "ietf" });
    let stack = cluster.stack(Setup::new(filter)).await;
    show_the_limit(&stack).await;
    let devices = ["d1", "d2", "d3", "d4", "d5", "d6"];
    for device in devices {
        stack.weir(&format!("limit set device device={device} --max 6000")).await;
    }
    // As release 0.1.0 stores a device, in namespaces that only a scan of every node finds.
    let keys =
        ["a", "b", "c", "d", "e", "f"].map(|name| format!("weir:{{{name}.registry}}:devices"));
    let nodes_that_take = async |command: &[&str]| {
        let replies = join_all(cluster.primaries.iter().map(|node| node.redis.try_run(command)));
        replies.await.into_iter().filter(|reply| matches!(reply, Ok(1_u8))).count()
    };
    for key in &keys {
        assert_eq!(nodes_that_take(&["HSET", key, "d1", r#"{"tags":{},"clients":{}}"#]).await, 1);
    }
    let saved = "select count(*) from weir.records where id = 'd1'";
    eventually("they are saved", async || stack.postgres().number(saved).await == 6).await;

    for node in &cluster.primaries {
        node.redis.run::<()>(&["FLUSHALL"]).await;
        for device in devices {
            until_quota_is(&stack, device, 6000).await;
        }
        for key in &keys {
            eventually("it is back", async || nodes_that_take(&["HEXISTS", key, "d1"]).await == 1)
                .await;
        }
        assert_eq!(node.redis.run::<Vec<redis::Value>>(&["ACL", "LOG"]).await, []);
    }
}
