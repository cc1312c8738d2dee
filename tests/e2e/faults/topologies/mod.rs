//! Stores as they are run in earnest: with TLS, least rights, replicas and shards.

mod certificates;
mod cluster;
mod hung_node;
mod sentinel;
mod sslmode;
mod standalone;

use std::net::SocketAddr;

use certificates::Certificates;
use weir_tests::{
    Postgres, Redis, Setup, Stack, eventually, free_address, suite, traffic::Traffic,
};

const ADMIN_PASSWORD: &str = "admin";
/// The user `weir`, with a password that a URL must escape.
const USER: &str = "user weir on >p@ss/word";
const LOGIN: &str = "weir:p%40ss%2Fword";
const RIGHTS: &str = "~weir:* +@read +@write +@scripting +@transaction +@connection -@dangerous \
                      +time +info +role +cluster|slots";

/// A Redis that Weir reaches over TLS, and the test over its plain port.
struct Node {
    redis: Redis,
    tls: SocketAddr,
}

impl Node {
    async fn start(certificates: &Certificates, config: &str) -> Self {
        let config = format!(
            "{USER} {RIGHTS}\nmasterauth {ADMIN_PASSWORD}\nrepl-diskless-sync-delay 0\n{config}"
        );
        Self::start_bare(certificates, &config, &[]).await
    }

    async fn start_bare(certificates: &Certificates, config: &str, arguments: &[&str]) -> Self {
        let tls = free_address();
        let [ca, certificate, key] =
            ["ca.crt", "server.crt", "server.key"].map(|file| certificates.path(file));
        let config = format!(
            "tls-port {}\ntls-ca-cert-file {ca}\ntls-cert-file {certificate}\ntls-key-file {key}\n\
             tls-auth-clients no\ntls-replication yes\nbind-source-addr {}\n{config}",
            tls.port(),
            tls.ip(),
        );
        Self { redis: Redis::start_locked(&config, ADMIN_PASSWORD, arguments).await, tls }
    }
}

/// The stack's own Redis is a bystander: Weir uses the one in `url`.
async fn start(setup: Setup, url: String, trusted: &Certificates, postgres: Postgres) -> Stack {
    let setup = setup.variable("WEIR_REDIS", url).variable("SSL_CERT_FILE", trusted.path("ca.crt"));
    setup.start_on(Redis::start().await, Some(postgres)).await
}

async fn until_reply_has(redis: &Redis, command: &[&str], text: &str) {
    eventually(&format!("{command:?} gives {text}"), async || {
        redis.run::<String>(command).await.contains(text)
    })
    .await;
}

async fn until_replicating(replica: &Node) {
    until_reply_has(&replica.redis, &["INFO", "replication"], "master_link_status:up").await;
}

/// Runs the suite, with a device event and a loss of scripts, and within Weir's rights.
async fn passes_the_suite(stack: &Stack, traffic: &Traffic, primaries: &[&Node], name: &str) {
    for node in primaries {
        node.redis.run::<()>(&["SCRIPT", "FLUSH"]).await;
        node.redis.run::<()>(&["CONFIG", "RESETSTAT"]).await;
    }
    traffic.until_healthy().await;
    suite::run(stack, name).await;

    let device = format!("{name}-by-event");
    let event = ["XADD", "weir:{shop.registry}:events", "*", "type", "online", "device", &device];
    for node in primaries {
        // In a Cluster, only one of them takes it.
        _ = node.redis.try_run::<()>(&event).await;
    }
    eventually("the event is applied", async || {
        stack.try_weir(&["device", "show", &device]).await.status.success()
    })
    .await;

    for node in primaries {
        until_reply_has(&node.redis, &["INFO", "errorstats"], "NOSCRIPT").await;
        let denied: Vec<redis::Value> = node.redis.run(&["ACL", "LOG"]).await;
        assert_eq!(denied, []);
    }
}

#[test]
fn the_manual_gives_the_rights_that_are_tested() {
    assert!(include_str!("../../../../docs/stores.md").contains(RIGHTS));
}
