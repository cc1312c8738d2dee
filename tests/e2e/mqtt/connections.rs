//! Limits on connections, who is charged, and presence.

use weir_tests::{
    Value, eventually, join_all, json,
    mqtt::{Device, PINGREQ, PINGRESP},
};

use super::{Fleet, QUOTA_EXCEEDED, hourly};
use crate::limits::with;

#[tokio::test]
async fn a_connect_over_its_limit_is_closed_and_takes_no_session_over() {
    let connects = json!({ "match": { "mqtt": { "packets": ["connect"] } } });
    let fleet = Fleet::limited(with(hourly(2), connects)).await;
    fleet.connect(4, "d1").await.publish_many(1, "t").await;
    let mut second = fleet.connect(4, "d1").await;
    assert_eq!(second.publish_many(1, "t").await, [0]);
    assert!(Device::try_connect(fleet.stack.address, 4, "d1").await.is_none());
    assert_eq!(second.publish_many(1, "t").await, [0]);
}

#[tokio::test]
async fn a_client_that_the_broker_refuses_spends_nothing_of_the_id_that_it_names() {
    let connects = json!({ "name": "connects", "match": { "mqtt": { "packets": ["connect"] } } });
    let mut fleet = Fleet::start(json!({ "limits": [hourly(2), with(hourly(1), connects)] })).await;
    for _ in 0..3 {
        let mut stranger = Device::open(fleet.stack.address, 4).await;
        let publishes = stranger.publish(0, 0, "forged", b"").repeat(5);
        stranger.send(&[stranger.hello("d1", Some("mallory")), publishes].concat()).await;
        assert_eq!(stranger.next().await.unwrap(), [0x20, 2, 0, 5]);
        assert_eq!(stranger.next().await, None);
    }
    assert_eq!(fleet.connect(5, "d1").await.publish_many(3, "t").await, [0, 0, QUOTA_EXCEEDED]);
    assert_eq!(fleet.watcher.messages().await, ["t 1", "t 2"]);
    fleet.stack.envoy.counts("mqtt__connections__rejected", 3).await;
    assert!(!fleet.stack.envoy.process.log().contains("hunter2"));
}

#[tokio::test]
async fn a_slot_is_held_for_as_long_as_its_connection_lasts() {
    let fleet = Fleet::limited(json!({ "name": "open", "concurrent": { "max": 2 } })).await;
    let another = async || Device::try_connect(fleet.stack.address, 4, "d3").await.is_some();
    let (first, _second) = (fleet.connect(4, "d1").await, fleet.connect(4, "d2").await);
    assert!(!another().await);
    drop(first);
    eventually("the slot is free", another).await;
}

fn with_registry(settings: Value) -> Value {
    let tags = json!({ "client": { "mqtt": "client_id" }, "factory": { "registry": "factory" } });
    with(json!({ "tags": tags, "registry": { "client": "client" } }), settings)
}

#[tokio::test]
async fn the_registry_gives_a_client_its_groups() {
    let fleet = Fleet::start(with_registry(
        json!({ "limits": [with(hourly(3), json!({ "per": ["factory"] }))] }),
    ))
    .await;
    fleet.stack.weir("device set d1 factory=shanghai --bind c1").await;
    fleet.stack.weir("device set d2 factory=shanghai --bind c2").await;
    assert_eq!(fleet.connect(5, "c1").await.publish_many(2, "t").await, [0, 0]);
    assert_eq!(fleet.connect(5, "c2").await.publish_many(2, "t").await, [0, QUOTA_EXCEEDED]);
}

#[tokio::test]
async fn presence_survives_a_takeover_through_another_proxy_and_ends_when_a_proxy_dies() {
    let fleet = Fleet::start(with_registry(json!({ "mqtt": { "presence": true } }))).await;
    let (other, _service) = fleet.stack.another_proxy().await;
    fleet.stack.weir("device set d1 --bind c1").await;
    let is_online = async || fleet.stack.weir("device show d1").await["online"] == true;

    let device = fleet.connect(4, "c1").await;
    eventually("it is online", is_online).await;
    drop(device);
    eventually("it is offline", async || !is_online().await).await;

    let mut old = fleet.connect(4, "c1").await;
    let _new = Device::connect(other.client.address, 4, "c1").await;
    assert_eq!(old.next().await, None);
    weir_tests::sleep_ms(2000).await;
    assert!(is_online().await);

    other.process.kill();
    weir_tests::sleep_ms(15_000).await;
    eventually("its term runs out", async || !is_online().await).await;
}

#[tokio::test]
async fn connects_that_race_from_one_address_stay_within_their_limit() {
    let connects = json!({ "match": { "mqtt": { "packets": ["connect"] } } });
    let fleet = Fleet::limited(with(hourly(2), connects)).await;
    let tries = (0..30).map(|_| Device::try_connect(fleet.stack.address, 4, "d1"));
    assert!((1..=2).contains(&join_all(tries).await.iter().flatten().count()));
}

#[tokio::test]
async fn a_client_whose_publishes_are_dropped_is_kept_alive() {
    let fleet = Fleet::limited(hourly(1)).await;
    let mut device = Device::open(fleet.stack.address, 4).await;
    let mut hello = device.hello("d1", None);
    // A keep-alive of one second.
    hello[11] = 1;
    device.send(&hello).await;
    device.next().await;
    for _ in 0..80 {
        device.send(&device.publish(0, 0, "t", b"")).await;
        weir_tests::sleep_ms(100).await;
    }
    device.send(&PINGREQ).await;
    assert_eq!(device.next().await, Some(PINGRESP.into()));
}
