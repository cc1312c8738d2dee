//! Sessions that take more than a CONNECT: AUTH exchanges, resumption and mutual TLS.

use tokio::net::TcpListener;
use weir_tests::{
    Setup, free_address, json,
    mqtt::{Device, Mosquitto, packet},
    tls,
};

use super::{Fleet, filter, hourly};
use crate::limits::with;

/// mosquitto has no AUTH without a plugin, so the test plays the broker.
#[tokio::test]
async fn an_auth_exchange_passes_while_publishes_wait_for_the_connack() {
    let listener = TcpListener::bind(free_address()).await.unwrap();
    let setup = Setup::new(filter(json!({ "limits": [hourly(1)] })));
    let stack = setup.before(listener.local_addr().unwrap()).start().await;
    let mut device = Device::open(stack.address, 5).await;
    let mut broker = Device::on(listener.accept().await.unwrap().0, 5);
    let (hello, auth) = (device.hello("d1", None), packet(0xf0, &[&[0x18, 4, 0x15, 0, 1, b'm']]));

    device.send(&hello).await;
    assert_eq!(broker.next().await.unwrap(), hello);
    for _round in 0..2 {
        broker.send(&auth).await;
        assert_eq!(device.next().await.unwrap(), auth);
        device.send(&auth).await;
        assert_eq!(broker.next().await.unwrap(), auth);
    }
    let publishes = [b"1", b"2"].map(|payload| device.publish(0, 0, "t", payload));
    device.send(&publishes.concat()).await;
    assert_eq!(stack.envoy.counter("limit__device__allowed").await, 0);
    broker.send(&[0x20, 3, 0, 0, 0]).await;
    assert_eq!(device.next().await.unwrap()[0], 0x20);

    // Once accepted, a client may authenticate again.
    device.send(&auth).await;
    assert_eq!(broker.next().await.unwrap(), publishes[0]);
    while let Some(next) = broker.next().await.filter(|next| *next != auth) {
        assert_eq!(next, weir_tests::mqtt::PINGREQ);
    }
    stack.envoy.counts("limit__device__refused", 1).await;
}

#[tokio::test]
async fn a_resumed_session_finishes_a_resent_publish_once() {
    let mut fleet = Fleet::limited(hourly(2)).await;
    let resume = async || {
        let mut device = Device::open(fleet.stack.address, 4).await;
        let mut hello = device.hello("d1", None);
        // No clean session.
        hello[9] = 0;
        device.send(&hello).await;
        (device.next().await.unwrap()[2] == 1, device)
    };
    let (had_session, mut device) = resume().await;
    let mut publish = device.publish(2, 7, "t", b"x");
    device.send(&publish).await;
    assert_eq!((had_session, device.next().await.unwrap()), (false, vec![0x50, 2, 0, 7]));
    drop(device);

    let (had_session, mut device) = resume().await;
    publish[0] |= 0x08;
    device.send(&publish).await;
    assert_eq!((had_session, device.next().await.unwrap()), (true, vec![0x50, 2, 0, 7]));
    device.send(&[0x62, 2, 0, 7]).await;
    assert_eq!(device.next().await.unwrap(), [0x70, 2, 0, 7]);

    // The flag buys nothing: the copy was charged too.
    device.send(&publish).await;
    assert_eq!(device.next().await, None);
    assert_eq!(fleet.watcher.messages().await, ["t x"]);
}

#[tokio::test]
async fn the_mtls_peer_has_one_quota_under_any_client_id() {
    let (broker, certificates) =
        (Mosquitto::start().await, tls::Certificates::new(&["a", "b"]).await);
    let (mut watcher, socket) = (broker.watch().await, certificates.socket());
    let limit = with(hourly(2), json!({ "per": ["peer"] }));
    let setup = Setup::new(filter(json!({ "limits": [limit] }))).before(broker.address);
    let secure = move |envoy: &mut weir_tests::Bootstrap| {
        envoy.listeners()[0]["filter_chains"][0]["transport_socket"] = socket.clone();
    };
    let stack = setup.envoy(secure).start().await;
    for (peer, id) in [("a", "1"), ("a", "2"), ("a", "3"), ("b", "4")] {
        let packets =
            [watcher.hello(id, None), watcher.publish(0, 0, peer, id.as_bytes()), vec![0xe0, 0]];
        certificates.send(stack.address, peer, &packets.concat()).await;
    }
    assert_eq!(watcher.messages().await, ["a 1", "a 2", "b 4"]);
    let doctor = format!("--envoy {}", stack.envoy.admin.address);
    assert_eq!(crate::deploy::doctor::faults(&doctor).await, [""; 0]);
}

#[tokio::test]
async fn failed_logins_cost_nothing_to_other_clients_of_that_username() {
    let listener = TcpListener::bind(free_address()).await.unwrap();
    let setup = Setup::new(filter(json!({ "limits": [hourly(5)] })));
    let stack = setup.before(listener.local_addr().unwrap()).start().await;
    for (id, code) in [("bad", 5); 6].into_iter().chain([("good", 0)]) {
        let mut device = Device::open(stack.address, 4).await;
        let mut broker = Device::on(listener.accept().await.unwrap().0, 4);
        let publish = device.publish(0, 0, "t", b"x");
        device.send(&[device.hello(id, Some("fleet")), publish.clone()].concat()).await;
        tokio::io::AsyncWriteExt::shutdown(&mut device.socket).await.unwrap();
        broker.next().await;
        broker.send(&[0x20, 2, 0, code]).await;
        let next = broker.next().await;
        assert!(id == "bad" || next == Some(publish));
    }
}

#[tokio::test]
async fn connects_that_are_never_answered_are_limited_too() {
    let listener = TcpListener::bind(free_address()).await.unwrap();
    let limit = with(hourly(2), json!({ "match": { "mqtt": { "packets": ["connect"] } } }));
    let setup =
        Setup::new(filter(json!({ "limits": [limit], "mqtt": { "connect_timeout": "2s" } })));
    let stack = setup.before(listener.local_addr().unwrap()).start().await;
    for is_sent_on in [true, true, false] {
        let mut device = Device::open(stack.address, 4).await;
        let mut broker = Device::on(listener.accept().await.unwrap().0, 4);
        device.send(&device.hello("d1", None)).await;
        assert_eq!(broker.next().await.is_some(), is_sent_on);
        assert_eq!(device.next().await, None);
    }
}
