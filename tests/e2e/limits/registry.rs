//! The device registry, its events, and routing by tag.

use weir_tests::{App, Setup, Stack, Value, eventually, json};

use super::window;
use crate::{in_turn, passed};

const EVENTS: &str = "weir:{shop.registry}:events";

fn fleet(limits: Value) -> Setup {
    let tags = json!({
        "client": { "header": "x-client" },
        "device": { "registry": "device" },
        "line": { "registry": "line", "forward": "x-line" },
        "presence": { "registry": "presence", "forward": "x-presence" },
    });
    Setup::new(json!({ "tags": tags, "registry": { "client": "client" }, "limits": limits }))
}

/// Waits until the application is told this about a client.
async fn until_told(stack: &Stack, client: &str, header: &str, expected: Option<&str>) {
    eventually(&format!("{header} is {expected:?}"), async || {
        stack.get("/").header("x-client", client).await;
        stack.app.received().last().unwrap().header(header) == expected
    })
    .await;
}

async fn add_event(stack: &Stack, fields: &str) {
    stack
        .redis
        .run::<()>(&[&["XADD", EVENTS, "*"][..], &fields.split(' ').collect::<Vec<_>>()].concat())
        .await;
}

async fn until_consumed(stack: &Stack) {
    eventually("the stream is empty", async || {
        stack.redis.run::<u64>(&["XLEN", EVENTS]).await == 0
    })
    .await;
}

#[tokio::test]
async fn a_registry_tag_picks_the_route_and_a_client_cannot() {
    let assembly = App::start().await;
    let stack = fleet(json!([])).envoy(move |envoy| {
        let mut cluster = envoy.clusters()[0].clone();
        cluster["name"] = "assembly".into();
        cluster["load_assignment"]["endpoints"][0]["lb_endpoints"][0]["endpoint"]["address"]["socket_address"]["port_value"] =
            assembly.address.port().into();
        envoy.clusters().push(cluster);
        let on_line = json!({ "prefix": "/", "headers": [{ "name": "x-line", "string_match": { "exact": "assembly-3" } }] });
        envoy.edit_routes(|routes| routes.insert(0, json!({ "match": on_line, "route": { "cluster": "assembly" } })));
    });
    let stack = stack.start().await;
    stack.weir("device set d1 line=assembly-3 --bind c1").await;

    assert_eq!(stack.get("/").header("x-client", "c1").await.status, 200);
    assert_eq!(stack.app.runs(), 0);
    stack.get("/").header("x-client", "c2").header("x-line", "assembly-3").await;
    assert_eq!(stack.app.received()[0].header("x-line"), None);
}

#[tokio::test]
async fn changes_by_command_api_and_csv_reach_the_filter() {
    let stack = fleet(json!([])).start().await;
    until_told(&stack, "c1", "x-line", None).await;
    stack.weir("device set d1 line=a factory=shanghai --bind c1").await;
    until_told(&stack, "c1", "x-line", Some("a")).await;

    let device = |method| stack.service.client.call(method, "/v1/namespaces/shop/devices/d1");
    assert_eq!(
        device("PATCH").json(json!({ "tags": { "line": "b", "factory": null } })).await.status,
        204
    );
    assert_eq!(
        device("GET").await.json(),
        json!({ "id": "d1", "tags": { "line": "b" }, "online": false, "clients": ["c1"] })
    );
    until_told(&stack, "c1", "x-line", Some("b")).await;

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "device,client,line\nd2,c1,c\n").unwrap();
    assert_eq!(
        stack.weir(&format!("device import {}", file.path().display())).await["imported"],
        1
    );
    until_told(&stack, "c1", "x-line", Some("c")).await;
    assert_eq!(stack.weir("device show d1").await["clients"], json!([]));

    stack.weir("device delete d2").await;
    until_told(&stack, "c1", "x-line", None).await;
}

#[tokio::test]
async fn a_change_that_is_partly_wrong_changes_nothing() {
    let stack = fleet(json!([])).start().await;
    stack.weir("device set d1 line=a").await;
    let too_many: serde_json::Map<_, _> =
        (0..40).map(|group| (format!("g{group}"), json!("x"))).collect();
    for tags in
        [json!({ "line": "b", "presence": "online" }), json!({ "line": "b\nc" }), too_many.into()]
    {
        let change = stack.service.client.call("PATCH", "/v1/namespaces/shop/devices/d1");
        assert_eq!(change.json(json!({ "tags": tags, "bind": ["c1"] })).await.status, 400);
    }
    assert_eq!(
        stack.weir("device show d1").await,
        json!({ "id": "d1", "tags": { "line": "a" }, "online": false, "clients": [] })
    );
}

#[tokio::test]
async fn a_known_device_keeps_its_tags_while_the_registry_is_down() {
    let stack = fleet(json!([])).envoy(|envoy| envoy.workers = 1).start().await;
    stack.weir("device set d1 line=a --bind c1").await;
    until_told(&stack, "c1", "x-line", Some("a")).await;
    stack.redis.process.kill();
    eventually("the entry is stale", async || {
        stack.get("/").header("x-client", "c1").await;
        stack.envoy.counter("registry__devices__unavailable").await > 0
    })
    .await;
    assert!(stack.app.received().iter().all(|request| request.header("x-line") == Some("a")));
}

#[tokio::test]
async fn events_keep_presence_and_reconnecting_refills_no_quota() {
    let limit = super::with(window("device", 3, "1h"), json!({ "match": { "path": "/readings" } }));
    let stack = fleet(json!([limit])).service(&["--events=shop"]).start().await;
    add_event(&stack, "type online device d1 client c1").await;
    until_consumed(&stack).await;
    until_told(&stack, "c1", "x-presence", Some("online")).await;
    assert_eq!(passed(&in_turn(2, || stack.get("/readings").header("x-client", "c1")).await), 2);

    add_event(&stack, "type offline device d1 client c1").await;
    until_told(&stack, "c1", "x-presence", Some("offline")).await;
    add_event(&stack, "type online device d1 client c2").await;
    until_consumed(&stack).await;
    until_told(&stack, "c2", "x-presence", Some("online")).await;
    assert_eq!(passed(&in_turn(3, || stack.get("/readings").header("x-client", "c2")).await), 1);
    assert_eq!(stack.weir("device show d1").await["clients"], json!(["c2"]));
}

#[tokio::test]
async fn workers_survive_duplicates_late_events_and_bad_entries() {
    let stack = fleet(json!([])).service(&["--events=shop"]).start().await;
    for event in [
        "type online device d1 client c2 at 1700000002000",
        "type online device d1 client c2 at 1700000002000",
        "type offline device d1 client c2 at 1700000001000",
        "type offline device d1 client c1 at 1700000003000",
        "type asleep device d1",
        "type offline device d1 at 99999999999999999",
        "type offline device d1 at 1700000009",
        "nonsense 1",
    ] {
        add_event(&stack, event).await;
    }
    until_consumed(&stack).await;
    assert_eq!(stack.weir("device show d1").await["online"], true);
    assert_eq!(stack.redis.run::<u64>(&["XLEN", "weir:{shop.registry}:bad-events"]).await, 4);
}

#[tokio::test]
async fn a_dead_workers_events_are_taken_over_without_undoing_newer_ones() {
    let stack = fleet(json!([])).service(&["--events=shop"]).start().await;
    stack.service.process.kill();
    _ = stack.redis.try_run::<()>(&["XGROUP", "CREATE", EVENTS, "weir", "0", "MKSTREAM"]).await;
    add_event(&stack, "type online device d1").await;
    add_event(&stack, "type online device d2").await;
    stack.redis.run::<()>(&["XREADGROUP", "GROUP", "weir", "dead", "STREAMS", EVENTS, ">"]).await;
    add_event(&stack, "type offline device d2").await;

    stack.service.restart().await;
    until_consumed(&stack).await;
    assert_eq!(stack.weir("device show d1").await["online"], true);
    assert_eq!(stack.weir("device show d2").await["online"], false);
}

#[tokio::test]
async fn a_known_device_needs_no_trip_until_it_changes() {
    let tags = json!({ "client": { "header": "x-client" }, "line": { "registry": "line", "forward": "x-line" } });
    let filter = json!({ "tags": tags, "registry": { "client": "client" } });
    let stack = Setup::new(filter).envoy(|envoy| envoy.workers = 1).start().await;
    stack.weir("device set d1 line=a --bind c1").await;
    stack.weir("device set d2 line=a --bind c2").await;
    let (mut seen, mut fetched) = (Vec::new(), Vec::new());
    let changes = [
        "top --once",
        "top --once",
        "device set d2 line=b",
        "device set d1 line=c",
        "device set d2 --bind c1",
    ];
    for change in changes {
        stack.weir(change).await;
        weir_tests::sleep_ms(2000).await;
        stack.get("/").header("x-client", "c1").await;
        weir_tests::sleep_ms(100).await;
        seen.push(stack.app.received().pop().unwrap().header("x-line").unwrap().to_owned());
        fetched.push(stack.envoy.counter("registry__devices__fetched").await);
    }
    assert_eq!(seen, ["a", "a", "a", "c", "b"]);
    // The first entry was asked for before the feed had a cursor.
    assert_eq!(fetched, [1, 2, 2, 3, 4]);

    stack.redis.run::<()>(&["FLUSHALL"]).await;
    until_told(&stack, "c1", "x-line", None).await;
}
