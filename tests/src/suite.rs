//! The one suite that runs on every topology: whatever touches a store, beside the traffic.

use serde_json::{Value, json};

use crate::{Response, Setup, Stack, eventually, traffic};

/// Enough to land on every node of a Cluster.
const KEYS: usize = 16;

/// The traffic's rules, with the registry, shards, and keys that are kept in Redis.
pub fn setup() -> Setup {
    let mut filter = traffic::filter("1h");
    let mut add = |list: &str, rule: Value| filter[list].as_array_mut().unwrap().push(rule);
    add(
        "limits",
        json!({
            "name": "factory", "match": { "path": "/factory" }, "per": ["factory"],
            "on_missing": "refuse", "window": { "max": 1, "period": "1h" },
        }),
    );
    add(
        "idempotency",
        json!({ "name": "carts", "match": { "path": "/carts" }, "caller": ["user"], "store": "redis" }),
    );
    filter["tags"] = json!({
        "user": { "header": "x-user" },
        "device": { "header": "x-device" },
        "client": { "header": "x-client" },
        "factory": { "registry": "factory" },
    });
    filter["registry"] = json!({ "client": "client" });
    filter["shard_by"] = "device".into();
    Setup::new(filter).postgres().service(&["--events", crate::NAMESPACE])
}

/// The traffic must be running. `name` keeps one call's devices and keys apart from another's.
pub async fn run(stack: &Stack, name: &str) {
    registry_and_overrides(stack, name).await;
    keys_in_redis(stack, name).await;
    cached_documents(stack).await;
    stack.weir("bloom rebuild items").await;
    assert!(!stack.weir("key list").await.as_array().unwrap().is_empty());
    eventually("`weir top` shows the traffic", async || {
        stack.weir("top").await.to_string().contains("device")
    })
    .await;
}

async fn until(outcome: &str, mut send: impl AsyncFnMut() -> Response) {
    eventually(&format!("the outcome is {outcome}"), async || send().await.outcome() == outcome)
        .await;
}

async fn registry_and_overrides(stack: &Stack, name: &str) {
    stack.weir(&format!("device set {name} factory={name} --bind {name}")).await;
    let call = async || stack.get("/factory").header("x-client", name).await;
    until("429 limit_exceeded", call).await;
    eventually("the limit is listed", async || {
        stack.weir("limit list").await.to_string().contains("factory")
    })
    .await;
    stack.weir(&format!("limit set factory factory={name} --max 1000")).await;
    until("200", call).await;
    assert!(stack.weir("limit list").await.to_string().contains(name));
    stack.weir(&format!("limit reset factory factory={name}")).await;
    until("429 limit_exceeded", call).await;
    stack.weir(&format!("device delete {name}")).await;
    until("400 missing_tag", call).await;
}

async fn keys_in_redis(stack: &Stack, name: &str) {
    for key in (0..KEYS).map(|number| format!("{name}-{number}")) {
        until("201 replayed", async || stack.post("/carts").header("x-user", "u").key(&key).await)
            .await;
        let received = stack.app.received();
        let runs = received.iter().filter(|run| run.header("idempotency-key") == Some(&key));
        assert_eq!(runs.count(), 1, "{key}");
    }
}

async fn cached_documents(stack: &Stack) {
    let document = async || stack.get("/items/1").await.text();
    eventually("the document is cached", async || document().await == document().await).await;
    let cached = document().await;
    stack.postgres().run("update items set id = 1 where id = 1").await;
    eventually("the update drops it", async || document().await != cached).await;
}
