//! A limit is never exceeded, and a refused request is charged to none.

mod arithmetic;
pub mod durable;
mod exactness;
mod local;
mod operator;
mod outages;
mod policy;
mod registry;
mod spellings;

use weir_core::limits::{Charge, Quota};
use weir_tests::{Call, Client, Value, json};

pub fn charge(key: u128, quota: Quota, cost: u32) -> Charge {
    let (limit, key, subject) = ("limit".to_owned(), key.to_le_bytes(), Vec::new());
    Charge { limit, key, quota, cost, enforced: true, shard: None, subject, refused_locally: 0 }
}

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
