//! A keyed request runs at most once, and a retry gets the first answer.

mod credentials;
mod detached;
mod endings;
mod floods;
mod grpc;
mod keys;
pub mod ledger;
mod meaning;
mod notes;
mod outcomes;
mod replays;
pub mod settlements;

use weir_tests::{Call, Client, Setup, Stack, Value, json};

use crate::limits::with;

/// One rule for everything, with these further settings.
fn rule(settings: Value) -> Value {
    json!({ "idempotency": [with(json!({ "name": "orders", "caller": ["user"], "wait": "10s" }), settings)] })
}

/// A stack whose one rule is in Redis, for tests that are not about the store.
fn in_redis(settings: Value) -> Setup {
    Setup::new(rule(with(json!({ "store": "redis" }), settings)))
}

fn detached() -> Value {
    json!({ "detach": { "cluster": "weir-detached" } })
}

fn order(client: &Client, key: &str) -> Call {
    client.post("/orders").header("x-user", "ann").key(key).json(r#"{"item":7}"#)
}

/// Runs a scenario on each store, with the request routed and with it detached.
async fn on_every_path(settings: Value, scenario: impl AsyncFn(&Stack)) {
    on_both_stores(settings.clone(), &scenario).await;
    on_both_stores(with(settings, detached()), &scenario).await;
}

async fn on_both_stores(settings: Value, scenario: &impl AsyncFn(&Stack)) {
    scenario(&in_redis(settings.clone()).start().await).await;
    scenario(&Stack::with_postgres(rule(settings)).await).await;
}
