//! A limit is never exceeded, and a refused request is charged to none.

mod arithmetic;
pub mod durable;
mod exactness;
mod holds;
mod leases;
mod local;
mod operator;
mod outages;
mod overrides;
mod policy;
mod quotas;
mod refusals;
mod registry;
mod request_tags;
mod spellings;
mod twins;

use weir_core::limits::{Charge, Quota};
use weir_tests::{Call, Client, Value, json};

pub fn charge(key: u128, quota: Quota, cost: u32) -> Charge {
    Charge::plain("limit".parse().unwrap(), key.to_le_bytes(), quota, cost)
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
