//! The dashboard and the alerts name only what is really exported.

use std::collections::BTreeSet;

use weir_tests::*;

use super::{items, read_yaml};

/// It takes a flood to fill a queue. `faults::replies` makes one.
const NOT_PROVOKED: &str = "overloaded";

fn queries() -> Vec<String> {
    let dashboard = read_yaml("envoy/monitoring/dashboard.json");
    let alerts = read_yaml("envoy/monitoring/alerts.yml");
    let targets = items(&dashboard["panels"]).filter_map(|it| it.get("targets")).flat_map(items);
    let all = targets.chain(items(&alerts["groups"][0]["rules"]));
    all.map(|query| query["expr"].as_str().unwrap().to_owned()).collect()
}

/// Each metric in a query, alone and with each label and outcome that the query asks of it.
fn named_in(query: &str) -> Vec<String> {
    let between =
        |text: &str, start, end| Some(text.split_once(start)?.1.split_once(end)?.0.to_owned());
    let labels = between(query, "by (", ")").unwrap();
    let mut named = Vec::new();
    for (at, _) in query.match_indices("weir_") {
        let is_in_name = |c: char| c.is_ascii_lowercase() || c == '_';
        let metric = query[at..].split(|c| !is_in_name(c)).next().unwrap();
        named.extend(labels.split(", ").map(|label| format!("{metric} {label}")));
        if let Some(selector) = query[at + metric.len()..].strip_prefix("{outcome") {
            let outcomes = between(selector, "\"", "\"").unwrap();
            let outcomes = outcomes.split('|').filter(|outcome| *outcome != NOT_PROVOKED);
            named.extend(outcomes.map(|outcome| format!("{metric} outcome={outcome}")));
        }
    }
    named
}

/// In the same form, with the filter's counters relabelled as prometheus.yml does it.
async fn exported(stack: &Stack) -> BTreeSet<String> {
    let filter = stack.envoy.admin.get("/stats/prometheus?filter=weir_").await.text();
    let service = stack.service.client.get("/metrics").await.text();
    let mut exported = BTreeSet::new();
    for line in filter.lines().chain(service.lines()).filter(|line| line.starts_with("weir_")) {
        let (metric, labels) = line.split_once(['{', ' ']).unwrap();
        if let [family, _rule, outcome] = metric.split("__").collect::<Vec<_>>()[..] {
            let metric = format!("{}_total", family.replace("weir_", "weir_filter_"));
            let labels = ["rule", "outcome", &format!("outcome={outcome}")];
            exported.extend(labels.map(|label| format!("{metric} {label}")));
        } else {
            let labels = labels.split(',').filter_map(|pair| pair.split_once('='));
            exported.extend(labels.map(|(label, _)| format!("{metric} {label}")));
        }
    }
    exported
}

#[tokio::test]
async fn every_metric_label_and_outcome_in_the_dashboard_and_the_alerts_is_exported() {
    let mut filter = read_yaml("envoy/weir.json");
    filter["service"]["timeout"] = "10s".into();
    let trial = json!({ "name": "trial", "match": { "path": "/trial/{id}" }, "id": "integer", "bloom": "items", "enforce": "0%" });
    filter["lookups"].as_array_mut().unwrap().push(trial);
    let publishes =
        json!({ "name": "mqtt", "match": { "mqtt": {} }, "window": { "max": 1, "period": "1s" } });
    filter["limits"].as_array_mut().unwrap().push(publishes);
    filter["mqtt"] = json!({ "connect_timeout": "1ms" });
    let stack = Setup::new(filter).postgres().service(&["--top-metrics=5"]).start().await;
    let upgrade = "connection: upgrade\r\nupgrade: websocket\r\nsec-websocket-protocol: mqtt";
    let _silent = stack.raw(format!("GET / HTTP/1.1\r\nhost: a\r\n{upgrade}\r\n\r\n")).await;
    stack.postgres().run("create table items (id integer primary key); insert into items select generate_series(1, 9)").await;
    stack.weir("bloom attach items --table items").await;
    stack.until_refused("/items/404").await;
    // The bloom still holds this id.
    stack.postgres().run("delete from items where id = 9").await;

    let client = stack.keep_alive();
    let order = |key| client.post("/orders").header("x-user", "ann").key(key);
    order("lost").header("x-reply-reset", "true").await;
    let named: BTreeSet<_> = queries().iter().flat_map(|query| named_in(query)).collect();
    assert!(named.contains("weir_filter_limit_total outcome=fallback"), "{named:?}");
    let lacks = async || {
        let missing = &named - &exported(&stack).await;
        println!("not exported yet: {missing:?}");
        missing
    };

    let in_outage = |name: &String| name.ends_with("=fallback") || name.ends_with("=unavailable");
    eventually("all is exported that needs no outage", async || {
        order("k").await;
        client.get("/items/1").await;
        client.get("/items/9").header("x-reply-status", "404").await;
        client.get("/trial/404").await;
        lacks().await.iter().all(in_outage)
    })
    .await;

    stack.redis.process.kill();
    stack.postgres().process.kill();
    eventually("all is exported", async || {
        order("new").await;
        !lacks().await.iter().any(in_outage)
    })
    .await;
}

#[tokio::test]
async fn an_access_log_shows_the_verdict_and_the_tags() {
    let rule = json!({ "name": "all", "caller": ["user"], "store": "redis", "detach": { "cluster": "detached" } });
    let setup = Setup::new(json!({ "idempotency": [rule] })).envoy(|envoy| {
        let line = "%FILTER_STATE(wasm.weir.verdict:PLAIN)% [%FILTER_STATE(wasm.weir.tags:PLAIN)%]\n";
        let log = json!({
            "@type": "type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog",
            "log_format": { "text_format_source": { "inline_string": line } },
        });
        envoy.manager()["access_log"] = json!([{ "name": "stdout", "typed_config": log }]);
    });
    let stack = setup.start().await;
    let post = || stack.post("/").header("x-user", "ann").header("x-device", "d1");
    for (call, verdict) in
        [(post().key("k"), "detached"), (post().key("k"), "replayed"), (post(), "missing_key")]
    {
        call.await;
        stack.envoy.process.logs(&format!("{verdict} [device=d1 user=ann]")).await;
    }
}
