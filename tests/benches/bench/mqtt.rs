//! The network filter beside plain `tcp_proxy`, before the same mosquitto.

use std::fs;

use weir_tests::{
    Envoy, Process, Value, json,
    mqtt::{Device, Mosquitto},
};

use crate::{
    contestant::{Stores, envoy_before, filter, with},
    load::Sender,
    machine::{self, Cores},
    race::{ROUND_SECONDS, ROUNDS, assert_no_fallback, median},
    report::{heading, whole},
};

/// Envoy needs two descriptors for each, and 20,000 is a common limit.
const IDLE_CONNECTIONS: usize = 9900;
const NO_SUBSCRIBERS: u8 = 0x10;

fn limited(settings: Value) -> Value {
    let limit = json!({ "name": "device", "per": ["device"], "cell": { "rate": 6_000_000, "period": "1m" } });
    let tags = json!({ "device": { "mqtt": "client_id" } });
    filter(with(json!({ "protocol": "mqtt", "tags": tags, "limits": [limit] }), settings))
}

pub async fn publishes() {
    machine::run_on(Cores::Rest);
    let (broker, stores) = (Mosquitto::start().await, Stores::redis_only().await);
    let service = stores.serve().await;
    let start = async |settings, has_filter: bool| {
        envoy_before(broker.address, &limited(settings), service.address, |bootstrap| {
            let filters = &mut bootstrap.listeners()[0]["filter_chains"][0]["filters"];
            filters.as_array_mut().unwrap().drain(..usize::from(!has_filter));
        })
        .await
    };
    let proxies = [
        ("↳ `tcp_proxy`", start(json!({}), false).await),
        ("Weir", start(json!({}), true).await),
        ("Weir, with a trip for each publish", start(json!({ "leases": false }), true).await),
    ];
    heading(
        "QoS 1, 128 devices | In flight on each | Messages/s | Of `tcp_proxy` (range) | p50 ms",
    );
    for in_flight in [1, 16] {
        let (mut sender, mut rounds) = (Sender::new(), Vec::new());
        for _ in 0..=ROUNDS {
            let mut round = Vec::new();
            for (_, envoy) in &proxies {
                let arguments = ["mqtt", &envoy.client.address.to_string(), &in_flight.to_string()];
                round.push(sender.native(&arguments, 128, ROUND_SECONDS).await);
            }
            assert!(round.iter().all(|sample| sample.refused == 0.0));
            rounds.push(round);
        }
        // The first was the warm-up.
        let rounds = &rounds[1..];
        for (place, (title, _)) in proxies.iter().enumerate() {
            let mut ratios =
                Vec::from_iter(rounds.iter().map(|it| it[place].per_second / it[0].per_second));
            ratios.sort_by(f64::total_cmp);
            let (least, ratio, most) = (ratios[0], ratios[ROUNDS / 2], ratios[ROUNDS - 1]);
            let rate =
                whole(median(rounds.iter().map(|it| it[place].per_second)) * f64::from(in_flight));
            let p50 = median(rounds.iter().map(|it| it[place].p50)) / 1000.0;
            println!(
                "| {title} | {in_flight} | {rate} | {ratio:.2} ({least:.2}–{most:.2}) | {p50:.2} |"
            );
        }
    }
    for (_, envoy) in &proxies[1..] {
        assert!(envoy.counter("limit__device__allowed").await > 0);
        assert_no_fallback(envoy).await;
    }
}

/// Of all its VMs. V8 puts gigabytes that cannot be accessed directly after each one's memory.
fn module_memory_bytes(envoy: &Process) -> u64 {
    let maps = fs::read_to_string(format!("/proc/{}/maps", envoy.id())).unwrap();
    let regions = Vec::from_iter(maps.lines().map(|line| {
        let words: Vec<_> = line.split(['-', ' ']).collect();
        let [start, end] = [0, 1].map(|place| u64::from_str_radix(words[place], 16).unwrap());
        (end - start, line.contains(" rw-p "))
    }));
    let memories = regions.windows(2).filter_map(|pair| match *pair {
        [(size, true), (guard, false)] if guard > 3 << 30 => Some(size),
        _ => None,
    });
    memories.sum()
}

/// Each has published once.
pub async fn idle_connections() {
    let (broker, stores) = (Mosquitto::start().await, Stores::redis_only().await);
    let service = stores.serve().await;
    let envoy: Envoy =
        envoy_before(broker.address, &limited(json!({})), service.address, |_| ()).await;
    let (before, mut devices) = (module_memory_bytes(&envoy.process), Vec::new());
    for number in 0..IDLE_CONNECTIONS {
        let mut device =
            Device::connect(envoy.client.address, 5, &format!("device-{number:08}")).await;
        assert_eq!(device.publish_many(1, "readings").await, [NO_SUBSCRIBERS]);
        devices.push(device);
    }
    let each = (module_memory_bytes(&envoy.process) - before) / IDLE_CONNECTIONS as u64;
    assert!(each > 0, "the module's memory was not found");
    println!(
        "\nEach of {IDLE_CONNECTIONS} idle MQTT connections takes {each} bytes of the module's memory."
    );
}
