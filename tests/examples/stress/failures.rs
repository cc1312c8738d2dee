//! One of several replicas, or of several Redis primaries, is lost.

use std::time::Duration;

use weir_tests::{Process, Redis, Setup, eventually, free_address};

use crate::{
    fleet::{self, Fleet, order, reading},
    load::{Load, Scale, Verdict, count},
};

const SLOTS: usize = 16_384;

pub async fn lost_replica(scale: Scale, lose: fn(&Process)) -> Verdict {
    let (clients, devices) = (scale.of(16), scale.of(1000));
    let fleet = Fleet::start_on(fleet::filter(), |it| it.replicas(2), Redis::start().await).await;
    let stack = &fleet.stack;
    fleet.exhaust(0..devices).await;
    // So that Envoy has connections to both.
    let warm_up = Load::new(clients, Duration::from_secs(1));
    warm_up.run(stack, |client, key| order(client, "before", "small", key)).await;

    lose(&stack.other_replicas[0].process);
    let load = Load::new(clients, scale.duration());
    let (orders, readings) = tokio::join!(
        load.run(stack, |client, key| order(client, "after", "small", key)),
        load.paced(20).run(stack, move |client, n| reading(client, n % devices)),
    );
    let passed = fleet.total_excess(devices);
    let failed = orders.len() - count(&orders, "201");
    let late = orders.iter().chain(&readings).filter(|it| it.sent > Duration::from_secs(1));
    let late = count(late, "503");
    Verdict {
        input: format!("One of two replicas, under {clients} keyed and {clients} limited clients"),
        result: format!(
            "{passed} of {} over-limit requests passed; {failed} of {} keyed requests failed; \
             {late} requests got 503 after the first second",
            readings.len(),
            orders.len()
        ),
        held: passed == 0 && failed * 100 < orders.len() && late == 0,
    }
}

pub async fn hung_primary(scale: Scale) -> Verdict {
    let devices = scale.of(300).max(30);
    let [first, second, victim] = start_cluster().await;
    let url = format!("redis+cluster://{},{},{}", first.address, second.address, victim.address);
    let mut filter = fleet::filter();
    filter["shard_by"] = "device".into();
    let on_cluster = |setup: Setup| setup.variable("WEIR_REDIS", &url);
    let fleet = Fleet::start_on(filter, on_cluster, first).await;

    let counters = async || victim.run::<Vec<String>>(&["KEYS", "weir:{shard.*"]).await.len();
    let (mut own, mut others) = (Vec::new(), Vec::new());
    for device in 0..devices {
        let before = counters().await;
        fleet.exhaust(device..device + 1).await;
        if counters().await > before { own.push(device) } else { others.push(device) }
    }
    assert!(!own.is_empty() && !others.is_empty(), "the devices are not spread over the nodes");

    victim.process.freeze();
    let load = Load::new(4, scale.duration() / 2).paced(10);
    let send = |devices: Vec<usize>| {
        load.run(&fleet.stack, move |client, n| reading(client, devices[n % devices.len()]))
    };
    // The others start once the outage has been noticed, so the proxy remembers no verdict on them.
    send(own.clone()).await;
    let (_, samples) = tokio::join!(send(own.clone()), send(others.clone()));

    let excess = fleet.excess(devices);
    let [own_passed, passed] =
        [&own, &others].map(|it| it.iter().map(|&d| excess[d]).sum::<usize>());
    let shed = count(&samples, "503");
    Verdict {
        input: format!(
            "One of three Cluster primaries hangs, with {} of {devices} devices",
            own.len()
        ),
        result: format!(
            "Of {} requests from other nodes' exhausted devices, {passed} passed and {shed} got \
             503; {own_passed} from its own passed",
            samples.len()
        ),
        held: passed == 0 && count(&samples, "429") == samples.len(),
    }
}

async fn start_cluster() -> [Redis; 3] {
    let ip = free_address().ip().to_string();
    let arguments = ["--cluster-enabled", "yes", "--cluster-announce-ip", &ip];
    let start = || Redis::start_with(&arguments);
    let nodes = [start().await, start().await, start().await];
    let first_port = nodes[0].address.port().to_string();
    for (third, node) in nodes.iter().enumerate() {
        let [from, to] = [SLOTS * third / 3, SLOTS * (third + 1) / 3 - 1].map(|it| it.to_string());
        node.run::<()>(&["CLUSTER", "ADDSLOTSRANGE", &from, &to]).await;
        node.run::<()>(&["CLUSTER", "SET-CONFIG-EPOCH", &(third + 1).to_string()]).await;
        node.run::<()>(&["CLUSTER", "MEET", &ip, &first_port]).await;
    }
    for node in &nodes {
        eventually("the Cluster has formed", async || {
            node.run::<String>(&["CLUSTER", "INFO"]).await.contains("cluster_state:ok")
        })
        .await;
    }
    nodes
}
