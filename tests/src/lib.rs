//! Drives the built filter in real Envoy, with real Redis, Postgres and `weir serve`.
//!
//! Each test starts a [`Stack`] of its own, on a loopback address of its own, so tests run side by
//! side and may break whatever they like. A missing tool is a failure, never a skip.

mod app;
pub mod chaos;
mod client;
mod envoy;
pub mod grpc;
pub mod jwt;
pub mod mqtt;
mod postgres;
mod process;
mod redis;
mod service;
pub mod shop;
mod stack;
pub mod suite;
pub mod tls;
pub mod tools;
pub mod traffic;

use std::time::{Duration, Instant};

pub use app::{App, Received, Reply};
pub use client::{Call, Client, Response};
pub use envoy::{Bootstrap, Envoy, http_filter};
pub use futures_util::future::join_all;
pub use postgres::{Postgres, unprivileged};
pub use process::{HOST_IP, Process, free_address};
pub use redis::Redis;
pub use serde_json::{Value, json};
pub use service::Service;
pub use stack::{NAMESPACE, Setup, Stack};

/// Far beyond any real wait, so that a busy machine fails no test.
pub const TIMEOUT: Duration = Duration::from_secs(30);

pub async fn sleep_ms(milliseconds: u64) {
    tokio::time::sleep(Duration::from_millis(milliseconds)).await;
}

/// Polls until `holds` is true, and fails the test after [`TIMEOUT`].
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let give_up = Instant::now() + TIMEOUT;
    while !holds().await {
        assert!(Instant::now() < give_up, "gave up waiting until {what}");
        sleep_ms(20).await;
    }
}

/// The sum of the samples in a Prometheus page whose name and labels start with `prefix`.
pub fn sum_of_samples(page: &str, prefix: &str) -> f64 {
    let samples = page.lines().filter(|line| line.starts_with(prefix));
    samples.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum()
}
