//! What becomes of publishes and subscriptions.

use tokio::io::AsyncWriteExt;
use weir_tests::{
    Setup, json,
    mqtt::{DISCONNECT, Device, PINGREQ, PINGRESP, packet, text},
    sleep_ms,
};

use super::{Fleet, QUOTA_EXCEEDED, hourly};
use crate::{in_turn, limits::with, statuses};

#[tokio::test]
async fn one_limit_holds_across_connections_proxies_and_protocols() {
    let mut fleet = Fleet::limited(hourly(7)).await;
    let (other, _service) = fleet.stack.another_proxy().await;
    let http = json!({ "tags": { "client": { "header": "x-device" } }, "limits": [hourly(7)] });
    let http = Setup::new(http).start_envoy(&fleet.stack.app, &fleet.stack.service).await;
    let request = || http.client.get("/").header("x-device", "d1");

    assert_eq!(fleet.connect(5, "d1").await.publish_many(2, "a").await, [0, 0]);
    assert_eq!(statuses(&in_turn(2, request).await), [200, 200]);
    let codes = Device::connect(other.client.address, 5, "d1").await.publish_many(200, "b").await;
    assert_eq!(codes, [[0; 3].as_slice(), &[QUOTA_EXCEEDED; 197]].concat());
    assert_eq!(request().await.status, 429);
    assert_eq!(fleet.connect(5, "d2").await.publish_many(1, "c").await, [0]);
    assert_eq!(fleet.watcher.messages().await, ["a 1", "a 2", "b 1", "b 2", "b 3", "c 1"]);
    other.counts("limit__device__refused", 197).await;
}

#[tokio::test]
async fn qos_0_is_dropped_in_every_version_however_the_bytes_are_cut() {
    let mut fleet = Fleet::limited(hourly(2)).await;
    for (level, piece) in [(3, 1), (4, 7), (5, 3), (5, 1000)] {
        let mut device = fleet.connect(level, &format!("d{level}-{piece}")).await;
        let publishes = ["1", "2", "3", "4"].map(|it| device.publish(0, 0, "t", it.as_bytes()));
        for bytes in [publishes.concat(), PINGREQ.into()].concat().chunks(piece) {
            device.send(bytes).await;
            sleep_ms(1).await;
        }
        assert_eq!(device.next().await.unwrap(), PINGRESP);
        assert_eq!(fleet.watcher.messages().await, ["t 1", "t 2"]);
    }
}

#[tokio::test]
async fn qos_2_is_charged_once_and_refused_with_pubrec() {
    let mut fleet = Fleet::limited(hourly(1)).await;
    let mut device = fleet.connect(5, "d1").await;
    device.send(&[1, 2].map(|id| device.publish(2, id, "t", b"x")).concat()).await;
    assert_eq!(device.next().await.unwrap()[..4], [0x50, 2, 0, 1]);
    assert_eq!(device.next().await.unwrap()[..5], [0x50, 3, 0, 2, QUOTA_EXCEEDED]);
    device.send(&[0x62, 2, 0, 1]).await;
    assert_eq!(device.next().await.unwrap()[0], 0x70);
    assert_eq!(fleet.watcher.messages().await, ["t x"]);
}

#[tokio::test]
async fn mqtt_3_waits_for_its_turn_and_is_closed_if_that_is_far_off() {
    let paced =
        json!({ "name": "paced", "per": ["client"], "window": { "max": 2, "period": "200ms" } });
    let mut fleet = Fleet::start(json!({ "limits": [paced, hourly(6)] })).await;
    let mut device = fleet.connect(4, "d1").await;
    assert_eq!(device.publish_many(9, "t").await, [0; 6]);
    assert_eq!(device.next().await, None);
    assert_eq!(fleet.watcher.messages().await.len(), 6);
    fleet.stack.envoy.counts("mqtt__connections__limit_exceeded", 1).await;
}

#[tokio::test]
async fn an_alias_counts_under_its_topic_even_if_a_refused_publish_set_it() {
    let site =
        json!({ "match": { "mqtt": { "topic": "sites/+/#" } }, "per": ["site"], "cost": "bytes" });
    let mut fleet = Fleet::limited(with(hourly(100), site)).await;
    let mut device = fleet.connect(5, "d1").await;
    let large = "x".repeat(100);
    let mut codes = Vec::new();
    for (topic, payload) in [("other", "1"), ("sites/a", &large), ("", "2"), ("", &large[..70])] {
        device
            .send(&packet(0x32, &[&text(topic), &[0, 1, 3, 0x23, 0, 1], payload.as_bytes()]))
            .await;
        codes.push(device.next().await.unwrap().get(4).copied().unwrap_or(0));
    }
    assert_eq!(codes, [0, QUOTA_EXCEEDED, 0, 0]);
    assert_eq!(fleet.watcher.messages().await[..2], ["other 1", "sites/a 2"]);
}

#[tokio::test]
async fn a_large_payload_streams_through_and_a_refused_one_is_skipped() {
    let mut fleet = Fleet::limited(hourly(1)).await;
    let (mut device, payload) =
        (fleet.connect(5, "d1").await, Vec::from_iter((0..40 << 20).map(|it| (it % 251) as u8)));
    for (id, code) in [(1, None), (2, Some(&QUOTA_EXCEEDED))] {
        device.send(&device.publish(1, id, "t", &payload)).await;
        assert_eq!(device.next().await.unwrap().get(4), code);
    }
    assert!(fleet.watcher.message().await == ("t".to_owned(), payload));
    assert_eq!(fleet.watcher.messages().await, [""; 0]);
}

#[tokio::test]
async fn a_client_that_hangs_up_at_once_loses_no_admitted_publish() {
    let mut fleet = Fleet::limited(hourly(3)).await;
    for waits_for_connack in [true, false] {
        let (id, mut device) =
            (format!("d-{waits_for_connack}"), Device::open(fleet.stack.address, 4).await);
        let mut bytes = device.hello(&id, None);
        if waits_for_connack {
            device.send(&std::mem::take(&mut bytes)).await;
            device.next().await;
        }
        bytes.extend(
            (b'1'..=b'5').flat_map(|it| device.publish(0, 0, "t", &[it])).chain(DISCONNECT),
        );
        device.send(&bytes).await;
        device.socket.shutdown().await.unwrap();
        while device.next().await.is_some() {}
        assert_eq!(fleet.watcher.messages().await, ["t 1", "t 2", "t 3"]);
    }
}

#[tokio::test]
async fn each_filter_of_a_subscribe_is_charged() {
    let subscribes = json!({ "match": { "mqtt": { "packets": ["subscribe"] } } });
    let fleet = Fleet::limited(with(hourly(3), subscribes)).await;
    let mut device = fleet.connect(5, "d1").await;
    for (id, code) in [(1, 0), (2, QUOTA_EXCEEDED)] {
        device.send(&device.subscribe(id.into(), &["a", "b/#"])).await;
        assert_eq!(device.next().await.unwrap(), [0x90, 5, 0, id, 0, code, code]);
    }
    assert_eq!(device.publish_many(5, "t").await, [0; 5]);
}

#[tokio::test]
async fn a_flood_is_refused_in_the_proxy_and_its_neighbour_loses_nothing() {
    let mut fleet = Fleet::limited(hourly(5)).await;
    let (mut flooder, mut neighbour) =
        (fleet.connect(4, "flooder").await, fleet.connect(5, "d2").await);
    let flood = [flooder.publish(0, 0, "f", &[0; 100]).repeat(200_000), PINGREQ.into()].concat();
    let ((), codes) = tokio::join!(flooder.send(&flood), neighbour.publish_many(5, "n"));
    assert_eq!((codes, flooder.next().await.unwrap()), (vec![0; 5], PINGRESP.into()));
    assert_eq!(fleet.watcher.messages().await.len(), 10);
    assert!(fleet.stack.envoy.stat("^cluster.weir.upstream_rq_total$").await < 100);
}

#[tokio::test]
async fn an_override_a_dry_run_and_an_outage_work_as_for_http() {
    let trial = with(hourly(1), json!({ "name": "trial", "enforce": "0%" }));
    let service = json!({ "cluster": "weir" });
    let fleet = Fleet::start(json!({ "limits": [hourly(2), trial], "service": service })).await;
    fleet.stack.weir("limit set device client=d1 --max 3").await;
    assert_eq!(fleet.connect(5, "d1").await.publish_many(4, "t").await, [0, 0, 0, QUOTA_EXCEEDED]);
    fleet.stack.envoy.counts("limit__trial__would_refuse", 3).await;

    fleet.stack.redis.process.kill();
    // Until then, the last success still answers probes.
    sleep_ms(1100).await;
    assert_eq!(fleet.connect(5, "d2").await.publish_many(3, "t").await, [0, 0, QUOTA_EXCEEDED]);
}

#[tokio::test]
async fn replies_overtake_a_publish_that_waits_and_outlast_one_that_closes() {
    let paced =
        json!({ "name": "paced", "per": ["client"], "window": { "max": 1, "period": "4s" } });
    let mut fleet = Fleet::start(json!({ "limits": [paced, hourly(2)] })).await;
    let mut device = fleet.connect(4, "d1").await;
    device.send(&[1, 2, 3].map(|id| device.publish(2, id, "t", b"x")).concat()).await;
    for id in [1, 2] {
        assert_eq!(device.next().await.unwrap(), [0x50, 2, 0, id]);
        device.send(&[0x62, 2, 0, id]).await;
        assert_eq!(device.next().await.unwrap(), [0x70, 2, 0, id]);
    }
    assert_eq!(device.next().await, None);
    assert_eq!(fleet.watcher.messages().await, ["t x", "t x"]);
}
