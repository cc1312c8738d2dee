//! A primary and its replica, watched by a Sentinel.

use weir_tests::{
    Postgres, eventually, free_address, suite,
    traffic::{Allowances, Traffic},
};

use super::{
    ADMIN_PASSWORD, Certificates, LOGIN, Node, passes_the_suite, start, until_replicating,
    until_reply_has,
};
use crate::faults::LIMITS_REFUSE;

#[tokio::test]
async fn the_suite_passes_before_and_after_a_sentinel_failover() {
    let certificates = Certificates::new();
    let primary = Node::start(&certificates, "").await;
    let place = format!("{} {}", primary.tls.ip(), primary.tls.port());
    let replica = Node::start(&certificates, &format!("replicaof {place}")).await;
    until_replicating(&replica).await;
    // Patient until the test is ready, so that a busy machine causes no failover of its own.
    let config = format!(
        "user finder on >finder +@connection -@dangerous +role +sentinel|masters
         sentinel monitor main {place} 1
         sentinel auth-pass main {ADMIN_PASSWORD}
         sentinel failover-timeout main 3000"
    );
    let sentinel = Node::start_bare(&certificates, &config, &["--sentinel"]).await;
    until_reply_has(&sentinel.redis, &["INFO", "sentinel"], "slaves=1").await;

    // The first Sentinel in the URL is down.
    let sentinels = format!("{},{}", free_address(), sentinel.tls);
    let url = format!("rediss+sentinel://{LOGIN}@{sentinels}/main?sentinel_login=finder:finder");
    let stack = start(suite::setup(), url, &certificates, Postgres::start().await).await;
    let traffic = Traffic::start(&stack).await;
    passes_the_suite(&stack, &traffic, &[&primary], "before").await;

    // Frozen, as when its machine is lost: no socket closes.
    primary.redis.process.freeze();
    traffic.sees(&[LIMITS_REFUSE]).await;
    let hurry = ["SENTINEL", "SET", "main", "down-after-milliseconds", "1500"];
    sentinel.redis.run::<()>(&hurry).await;
    eventually("the replica is promoted", async || {
        sentinel.redis.process.log().contains("+switch-master")
    })
    .await;
    sentinel
        .redis
        .run::<()>(&["SENTINEL", "SET", "main", "down-after-milliseconds", "30000"])
        .await;
    passes_the_suite(&stack, &traffic, &[&replica], "after").await;
    // Redis replicates after it has answered, so the last charges may be lost.
    traffic.judge_with(Allowances { refills: 1, ..Allowances::default() }).await;
}
