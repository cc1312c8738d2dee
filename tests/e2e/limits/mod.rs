//! A limit is never exceeded, and a refused request is charged to none.

mod arithmetic;
pub mod durable;
mod exactness;
mod local;
mod operator;
mod policy;
mod registry;
mod spellings;

use weir_tests::{Call, Client, Value, json};

fn window(name: &str, max: u32, period: &str) -> Value {
    json!({ "name": name, "per": ["device"], "window": { "max": max, "period": period } })
}

/// The rule with these further settings.
pub fn with(mut rule: Value, settings: Value) -> Value {
    rule.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    rule
}

fn from(client: &Client, device: &str) -> Call {
    client.get("/").header("x-device", device)
}
