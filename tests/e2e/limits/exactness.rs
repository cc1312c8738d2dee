//! Limits hold at any concurrency, over several proxies, and floods stay in the proxy.

use std::time::{Duration, Instant};

use weir_tests::{Client, Stack, join_all, json, sleep_ms};

use super::{from, window, with};
use crate::{at_once, in_turn, passed};

/// Floods over 128 connections. Returns how many requests were sent, and for each that passed,
/// when it was sent and when it was answered.
async fn flood(clients: &[Client], span: Duration) -> (usize, Vec<(Instant, Instant)>) {
    let until = Instant::now() + span;
    let connection = async |client: Client| {
        let (mut sent, mut admitted) = (0, Vec::new());
        while let before = Instant::now()
            && before < until
        {
            sent += 1;
            match from(&client, "noisy").await.status {
                200 => admitted.push((before, Instant::now())),
                status => assert_eq!(status, 429),
            }
        }
        (sent, admitted)
    };
    let all =
        join_all((0..128).map(|index| connection(clients[index % clients.len()].keep_alive())))
            .await;
    (
        all.iter().map(|(sent, _)| sent).sum(),
        all.into_iter().flat_map(|(_, admitted)| admitted).collect(),
    )
}

#[tokio::test]
async fn one_device_through_two_envoys_gets_no_more_than_five_in_any_second() {
    let stack = Stack::start(json!({ "limits": [window("device", 5, "1s")] })).await;
    let (second, _service) = stack.another_proxy().await;
    let began = Instant::now();
    let (_, admitted) =
        flood(&[stack.envoy.client.clone(), second.client.clone()], Duration::from_secs(10)).await;

    // Each was decided between its sending and its answer, so no six may lie wholly within a second.
    for (sent, _) in &admitted {
        let within = |(other, answered): &&(Instant, Instant)| {
            other >= sent && *answered < *sent + Duration::from_secs(1)
        };
        assert!(admitted.iter().filter(within).count() <= 5);
    }
    let most = 5 * (began.elapsed().as_secs() as usize + 1);
    assert!((40..=most).contains(&admitted.len()), "{} passed", admitted.len());
    assert_eq!(stack.app.runs(), admitted.len());
}

#[tokio::test]
async fn a_flood_stays_in_the_proxy_and_its_neighbour_loses_nothing() {
    let tenant = json!({ "name": "tenant", "window": { "max": 50, "period": "1s" } });
    let stack = Stack::start(json!({ "limits": [window("device", 5, "1s"), tenant] })).await;
    let neighbour = async {
        for _ in 0..10 {
            assert_eq!(from(&stack, "quiet").await.status, 200);
            sleep_ms(300).await;
        }
    };
    let clients = [stack.envoy.client.clone()];
    let ((mut sent, _), ()) = tokio::join!(flood(&clients, Duration::from_secs(3)), neighbour);
    // A share means little until there are many requests, however slow the machine.
    while sent < 20_000 {
        sent += flood(&clients, Duration::from_secs(1)).await.0;
    }
    let callouts = stack.envoy.counter("callout__limits__answered").await as usize;
    assert!(callouts * 100 < sent, "{callouts} callouts for {sent} requests");
}

#[tokio::test]
async fn a_refused_request_is_charged_to_no_limit() {
    let tenant = with(window("tenant", 10, "1m"), json!({ "per": [] }));
    let stack = Stack::start(json!({ "limits": [tenant, window("device", 3, "1m")] })).await;
    assert_eq!(passed(&at_once(50, || from(&stack, "noisy")).await), 3);

    let mut others = Vec::new();
    for device in 0..10 {
        others.push(from(&stack, &device.to_string()).await);
    }
    assert_eq!(passed(&others), 7);
}

#[tokio::test]
async fn concurrent_requests_share_their_callouts() {
    let stack = Stack::start(json!({ "limits": [window("device", 10_000, "1m")] })).await;
    let client = stack.http2();
    for response in at_once(500, || from(&client, "d")).await {
        assert_eq!(response.status, 200, "{response:?}");
    }
    stack.envoy.counts("limit__device__allowed", 500).await;
    assert!(stack.envoy.counter("callout__limits__answered").await < 250);
}

#[tokio::test]
async fn a_thousand_refusals_in_one_batch_are_all_delivered() {
    let never = with(window("device", 1, "1m"), json!({ "cost": 2 }));
    let stack = Stack::start(json!({ "limits": [never] })).await;
    let client = stack.http2();
    stack.service.process.freeze();
    let calls = join_all((0..1000).map(|device| from(&client, &device.to_string()).into_future()));
    let thaw = async {
        stack.envoy.counts("tag__device__found", 1000).await;
        stack.service.process.thaw();
    };
    assert!(tokio::join!(calls, thaw).0.iter().all(|response| response.status == 429));
}

#[tokio::test]
async fn a_large_upload_waits_for_its_verdict_and_arrives_whole() {
    let stack = Stack::start(json!({ "limits": [window("device", 5, "1m")] })).await;
    let body: Vec<u8> = (0..8 << 20).map(|index| (index % 251) as u8).collect();
    stack.service.process.freeze();
    let thaw = async {
        sleep_ms(500).await;
        stack.service.process.thaw();
    };
    let (responses, ()) = tokio::join!(in_turn(2, || stack.post("/").body(body.clone())), thaw);
    assert_eq!(passed(&responses), 2);
    assert!(stack.app.received().iter().all(|request| request.body == body));
}
