//! The service does its work, but what reaches the filter is damaged, or late.

use bytes::Bytes;
use serde_json::{Value, json};
use weir_core::{
    idempotency::{Claim, Settle},
    wire::{self, Operation},
};
use weir_tests::{
    App, Client, Received, Reply, Response, Setup, Stack, eventually, join_all, sleep_ms,
    traffic::Traffic,
};

use super::{WITHOUT_THE_SERVICE, ends_with_one_run, filter, order};

type Damage = fn(&mut Vec<u8>);

/// A stack whose filter calls the returned relay in the service's place.
pub async fn behind_a_relay(filter: Value) -> (Stack, App) {
    let relay = App::start().await;
    let port = relay.address.port();
    let setup = Setup::new(filter).postgres().envoy(move |envoy| {
        let cluster = envoy.clusters().iter_mut().find(|c| c["name"] == "weir").unwrap();
        let endpoint = &mut cluster["load_assignment"]["endpoints"][0]["lb_endpoints"][0];
        endpoint["endpoint"]["address"]["socket_address"]["port_value"] = port.into();
    });
    (setup.start().await, relay)
}

pub async fn deliver(service: Client, batch: Received) -> Bytes {
    let call = service.post(&batch.path).header("content-type", wire::CONTENT_TYPE);
    let reply = call.body(batch.body).await;
    assert_eq!(reply.status, 200);
    reply.body
}

pub fn relay_with(relay: &App, stack: &Stack, damage: Damage) {
    let service = stack.service.client.keep_alive();
    relay.handle(move |batch| {
        let delivered = deliver(service.clone(), batch);
        async move {
            let mut reply = delivered.await.to_vec();
            damage(&mut reply);
            Reply::new(reply.into())
        }
    });
}

#[tokio::test]
async fn a_garbled_truncated_or_wrong_version_reply_counts_as_no_reply() {
    let (stack, relay) = behind_a_relay(filter()).await;
    relay_with(&relay, &stack, |_| {});
    let traffic = Traffic::start(&stack).await;
    let damages: [Damage; 5] = [
        |reply| reply[0] = wire::VERSION + 1,
        |reply| reply.truncate(reply.len() - 1),
        // From within the first frame, so that a batch of one still splits.
        |reply| reply[3..].fill(0xff),
        |reply| *reply = b"<html>Welcome</html>".to_vec(),
        Vec::clear,
    ];
    for damage in damages {
        relay_with(&relay, &stack, damage);
        traffic.sees(WITHOUT_THE_SERVICE).await;
        relay_with(&relay, &stack, |_| {});
        traffic.until_healthy().await;
    }
    assert!(stack.envoy.process.log().contains("is not spoken here"));
    traffic.judge().await;
}

#[tokio::test]
async fn a_claim_that_lands_after_its_release_lets_the_retry_run() {
    let (stack, relay) = behind_a_relay(filter()).await;
    for store in ["postgres", "redis"] {
        let mut filter = filter();
        filter["idempotency"][0]["store"] = store.into();
        assert!(stack.reload(filter).await);
        relay.handle(|_| std::future::pending());
        let earlier = relay.runs();
        assert_eq!(order(&stack, store).await.outcome(), "503 unavailable");

        let held = |path: &str| {
            let mut batches = relay.received().into_iter().skip(earlier);
            batches.find(|batch| batch.path == path && !batch.body.is_empty())
        };
        eventually("the claim is released", async || held(Settle::PATH).is_some()).await;
        for path in [Settle::PATH, Claim::PATH] {
            let reply = deliver(stack.service.client.clone(), held(path).unwrap()).await;
            assert_eq!(wire::split_reply(&reply, 1).unwrap()[0][0], 0, "{path} failed");
        }

        // Only claims get through now, so that no second release can clear up after the first.
        let service = stack.service.client.clone();
        relay.handle(move |batch| {
            let service = service.clone();
            async move {
                let is_claim = batch.path == Claim::PATH;
                Reply::new(if is_claim { deliver(service, batch).await } else { Bytes::new() })
            }
        });
        ends_with_one_run(&stack, store).await;
        relay_with(&relay, &stack, |_| {});
        eventually("the answer is stored", async || order(&stack, store).await.is_replay()).await;
    }
}

#[tokio::test]
async fn a_flood_that_outruns_a_slow_service_is_refused_and_buys_no_quota() {
    // So many limits make each request large, and few fit in a batch.
    let limit = |n| json!({ "name": format!("{n:0>64}"), "per": ["device"], "window": { "max": 5, "period": "1h" } });
    let service = json!({ "cluster": "weir", "timeout": "5s" });
    let limits = Value::from_iter((0..50).map(limit));
    let (stack, relay) = behind_a_relay(json!({ "service": service, "limits": limits })).await;
    let service = stack.service.client.keep_alive();
    relay.handle(move |batch| {
        let delivered = deliver(service.clone(), batch);
        async { Reply::new(tokio::join!(delivered, sleep_ms(3000)).0) }
    });

    let device = "d".repeat(128);
    let flood = (0..900).map(|_| stack.get("/").header("x-device", &device).into_future());
    let outcomes: Vec<_> = join_all(flood).await.iter().map(Response::outcome).collect();
    let count = |wanted: &str| outcomes.iter().filter(|outcome| *outcome == wanted).count();
    assert_eq!((count("200"), count("429 limit_exceeded") + count("503 overloaded")), (5, 895));
    assert!(count("503 overloaded") > 0);
    assert_eq!(stack.envoy.counter("limit__.*__fallback").await, 0);
}
