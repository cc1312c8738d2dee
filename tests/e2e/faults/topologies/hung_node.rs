//! A Cluster primary that hangs costs only its own shards.

use std::time::{Duration, Instant};

use weir_core::{
    SECOND,
    limits::{Charge, Charges, Quota, Ruling, Shard},
    outage::Probe,
};
use weir_native::{
    idempotency::{AnswerKeys, Idempotency, Store},
    limits::{Limiter, Prober},
};
use weir_tests::{Redis, eventually, free_address, sleep_ms};

use super::until_reply_has;
use crate::{idempotency::ledger::claim, limits::charge};

/// One shard on each node. The wide limits of the namespace `b` are on the first.
const PLACES: [u8; 3] = [40, 128, 220];
const SIZE: u64 = 10_000;

async fn three_primaries() -> (Vec<Redis>, String) {
    let mut nodes: Vec<Redis> = Vec::new();
    for (first, last) in [("0", "5460"), ("5461", "10922"), ("10923", "16383")] {
        let bus = free_address();
        let (ip, bus) = (bus.ip().to_string(), bus.port().to_string());
        // The Cluster itself must not give up on the node while the test runs.
        let settings = format!(
            "--cluster-enabled yes --cluster-port {bus} --bind-source-addr {ip} \
             --cluster-node-timeout 300000"
        );
        let node = Redis::start_with(&settings.split(' ').collect::<Vec<_>>()).await;
        node.run::<()>(&["CLUSTER", "ADDSLOTSRANGE", first, last]).await;
        for known in &nodes {
            let port = node.address.port().to_string();
            known.run::<()>(&["CLUSTER", "MEET", &ip, &port, &bus]).await;
        }
        nodes.push(node);
    }
    for node in &nodes {
        until_reply_has(node, &["CLUSTER", "INFO"], "cluster_state:ok").await;
    }
    let seeds: Vec<_> = nodes.iter().map(|node| node.address.to_string()).collect();
    (nodes, format!("redis+cluster://{}", seeds.join(",")))
}

/// A request for each shard, which is also charged to a wide limit. Each gives its shard's
/// remaining tokens, or an error.
async fn batch(limiter: &Limiter, timeout: Duration) -> Vec<Result<u64, String>> {
    let quota = Quota::window(SIZE as u32, 3600 * SECOND).unwrap();
    let requests = PLACES.map(|place| {
        let shard = Some(Shard { by: "device".to_owned(), count: 3.try_into().unwrap(), place });
        Charges::take(vec![Charge { shard, ..charge(place.into(), quota, 1) }, charge(0, quota, 1)])
    });
    let (namespace, deadline) = ("b".parse().unwrap(), Instant::now() + timeout);
    let replies = limiter.charge_by(&namespace, requests.into(), deadline).await;
    let remaining = |Ruling { verdicts, .. }| {
        assert!(verdicts[1].is_some());
        verdicts[0].unwrap().remaining
    };
    replies.into_iter().map(|reply| reply.map(remaining).map_err(|e| e.to_string())).collect()
}

fn only_the_last_fails(replies: &[Result<u64, String>], cause: &str) {
    let as_expected = matches!(replies, [Ok(_), Ok(_), Err(error)] if error.contains(cause));
    assert!(as_expected, "{replies:?}");
}

async fn connections_made(node: &Redis) -> u32 {
    let stats: String = node.run(&["INFO", "stats"]).await;
    let count = stats.lines().find_map(|line| line.strip_prefix("total_connections_received:"));
    count.unwrap().parse().unwrap()
}

#[tokio::test]
async fn the_other_nodes_go_on_deciding_over_the_same_connections() {
    let (nodes, url) = three_primaries().await;
    let redis = weir_native::Redis::new(&url).unwrap();
    let (limiter, timeout) = (Limiter::new(redis.clone()), Duration::from_secs(2));
    assert_eq!(batch(&limiter, timeout * 5).await, vec![Ok(SIZE - 1); 3]);
    let connections = connections_made(&nodes[0]).await;

    nodes[2].process.freeze();
    only_the_last_fails(&batch(&limiter, timeout).await, "no answer by the deadline");
    // Long enough for the hung node's connection to be dropped, and for new ones to fail.
    for _ in 0..40 {
        only_the_last_fails(&batch(&limiter, timeout).await, "overdue");
        sleep_ms(100).await;
    }
    // The one more is the test's own.
    assert_eq!(connections_made(&nodes[0]).await, connections + 1);
    redis.ping().await.unwrap();

    let (prober, namespace) = (Prober::new(redis.separate()), "b".parse().unwrap());
    let probes = PLACES.map(|place| Probe::Limits { shard: Some(place), wide: true });
    eventually("only its own probe fails", async || {
        matches!(prober.probe(&limiter, &namespace, &probes).await[..], [Ok(()), Ok(()), Err(_)])
    })
    .await;

    let newcomer = Limiter::new(redis.separate());
    only_the_last_fails(&batch(&newcomer, timeout).await, "");

    nodes[2].process.thaw();
    let mut remaining = Err(String::new());
    eventually("the node is used again", async || {
        remaining = batch(&limiter, timeout).await.remove(2);
        remaining.is_ok()
    })
    .await;
    // The first request, this one, and perhaps the one that found it hung.
    assert!(remaining.unwrap() >= SIZE - 3);
}

#[tokio::test]
async fn work_whose_deadline_has_passed_is_never_sent() {
    let redis = Redis::start().await;
    let limiter = Limiter::new(redis.client());
    // This deadline passes while the connection is being made.
    redis.process.freeze();
    assert!(batch(&limiter, Duration::from_millis(50)).await.iter().all(Result::is_err));
    redis.process.thaw();
    assert!(batch(&limiter, Duration::ZERO).await.iter().all(Result::is_err));

    let mut replies = Vec::new();
    eventually("Redis is used", async || {
        replies = batch(&limiter, Duration::from_secs(10)).await;
        replies[0].is_ok()
    })
    .await;
    assert_eq!(replies, vec![Ok(SIZE - 1); 3]);
}

#[tokio::test]
async fn keys_in_redis_on_the_other_nodes_go_on_being_claimed() {
    let (nodes, url) = three_primaries().await;
    let idempotency =
        Idempotency::new(weir_native::Redis::new(&url).unwrap(), None, AnswerKeys::default());
    let won = async |keys: std::ops::Range<usize>| {
        let claims = keys.map(|key| claim(Store::Redis, key)).collect();
        let decided =
            idempotency.claim(&"b".parse().unwrap(), claims, Duration::from_secs(2)).await;
        decided.iter().filter(|decision| decision.is_ok()).count()
    };
    assert_eq!(won(0..300).await, 300);
    nodes[1].process.freeze();
    let (first, later) = (won(300..600).await, won(600..900).await);
    assert!((120..280).contains(&first) && (120..280).contains(&later), "{first} {later}");
}
