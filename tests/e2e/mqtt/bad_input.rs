//! Each fault closes its own connection, and is counted.

use weir_tests::{
    Setup, json,
    mqtt::{Device, Mosquitto},
};

use super::{Fleet, filter, hourly};

#[tokio::test]
async fn bad_input_closes_only_its_own_connection() {
    let settings = json!({ "limits": [hourly(9)], "mqtt": { "connect_timeout": "1s" } });
    let mut fleet = Fleet::start(settings).await;
    let mut neighbour = fleet.connect(5, "neighbour").await;
    let first_bytes: [&[u8]; 7] = [
        b"GET / HTTP/1.1\r\n\r\n",
        b"GET / HTTP/1.1\r\nupgrade: websocket\r\ncontent-length: 9\r\n\r\n",
        &[b'G'; 16 << 10],
        &[0x30, 3, 0, 1, b't'],
        b"GET / HTTP/1.1\r\n",
        &[0x10, 20, 0],
        &[],
    ];
    for bytes in first_bytes {
        let mut device = Device::open(fleet.stack.address, 4).await;
        device.send(bytes).await;
        assert_eq!(device.next().await, None);
    }
    let later_bytes: [&[u8]; 5] = [
        // A publish inside a PINGREQ, and inside a PUBACK.
        &[0xc0, 5, 0x30, 3, 0, 1, b't'],
        &[0x40, 7, 0, 1, 0x30, 3, 0, 1, b't'],
        &[0x30, 0xff, 0xff, 0xff, 0xff, 1],
        &[0x30, 3, 0, 9, b't'],
        &[0x36, 5, 0, 1, b't', 0, 1],
    ];
    for bytes in later_bytes {
        let mut device = fleet.connect(4, "d1").await;
        device.send(&[&device.publish(0, 0, "before", b"it"), bytes].concat()).await;
        assert_eq!(device.next().await, None);
    }
    assert_eq!(neighbour.publish_many(1, "t").await, [0]);
    assert_eq!(fleet.watcher.messages().await, [["before it"; 5].as_slice(), &["t 1"]].concat());
    for (outcome, count) in [("not_mqtt", 4), ("connect_timeout", 3), ("malformed", 5)] {
        fleet.stack.envoy.counts(&format!("mqtt__connections__{outcome}"), count).await;
    }
    fleet.stack.envoy.process.logs("closing an MQTT connection").await;
}

#[tokio::test]
async fn a_publish_that_a_reset_cuts_off_is_counted() {
    let limit =
        json!({ "name": "device", "per": ["client"], "window": { "max": 1, "period": "50s" } });
    let mut fleet = Fleet::start(json!({ "limits": [limit], "mqtt": { "max_wait": "1m" } })).await;
    let mut device = fleet.connect(4, "d1").await;
    device.send(&[1, 2].map(|id| device.publish(1, id, "t", b"it")).concat()).await;
    assert_eq!(device.next().await.unwrap(), [0x40, 2, 0, 1]);
    device.socket.get_ref().set_zero_linger().unwrap();
    drop(device);
    fleet.stack.envoy.counts("mqtt__connections__cut_short", 1).await;
    assert_eq!(fleet.watcher.messages().await, ["t it"]);
}

#[tokio::test]
async fn a_connection_that_two_filters_would_read_is_closed() {
    let broker = Mosquitto::start().await;
    let setup = Setup::new(filter(json!({ "limits": [hourly(9)] }))).envoy(|envoy| {
        let filters = envoy.listeners()[0]["filter_chains"][0]["filters"].as_array_mut().unwrap();
        filters.insert(0, filters[0].clone());
    });
    let stack = setup.before(broker.address).start().await;
    assert!(Device::try_connect(stack.address, 4, "d1").await.is_none());
    stack.envoy.process.logs("another Weir filter reads it too").await;
}

#[tokio::test]
async fn a_filter_json_of_the_wrong_kind_passes_nothing() {
    let broker = Mosquitto::start().await;
    let [for_http, for_mqtt] =
        [json!({ "namespace": "shop" }), json!({ "namespace": "shop", "protocol": "mqtt" })];
    let network = Setup::new(filter(json!({}))).before(broker.address).envoy(move |envoy| {
        envoy.manager()["config"]["configuration"]["value"] = for_http.to_string().into();
    });
    let network = network.start().await;
    assert!(Device::try_connect(network.address, 4, "d1").await.is_none());
    network.envoy.counts("mqtt__connections__wrong_filter", 1).await;

    let http = Setup::new(json!({})).start().await;
    assert!(http.envoy.reload(&for_mqtt).await);
    assert!(http.get("/").await.status >= 500);
    assert_eq!(http.app.runs(), 0);
}
