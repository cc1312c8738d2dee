//! Weir is a polite guest in the application's database.

mod connections;
mod feed;
mod publications;
mod roles;

use std::{process::Output, time::Duration};

use weir_core::idempotency::{Claim, Decision};
use weir_native::idempotency::{AnswerKeys, Idempotency, Store};
use weir_tests::{NAMESPACE, Redis, tools::tool};

use crate::idempotency::ledger;

fn new_claim() -> Claim {
    ledger::claim(Store::Postgres, rand::random::<u32>() as usize)
}

fn replica(redis: &Redis, url: &str) -> Idempotency {
    Idempotency::new(
        redis.client(),
        Some(weir_native::Postgres::new(url).unwrap()),
        AnswerKeys::default(),
    )
}

async fn try_claim(replica: &Idempotency, claim: &Claim) -> weir_native::Result<Decision> {
    let (namespace, max_wait) = (NAMESPACE.parse().unwrap(), Duration::from_secs(20));
    replica.claim(&namespace, vec![claim.clone()], max_wait).await.remove(0)
}

async fn wins(replica: &Idempotency, claim: &Claim) -> bool {
    matches!(try_claim(replica, claim).await, Ok(Decision::Won { .. }))
}

/// Runs one of Postgres's own programs, which must succeed.
async fn run_tool(name: &str, arguments: &[&str]) {
    let Output { status, stderr, .. } =
        tokio::process::Command::new(tool(name)).args(arguments).output().await.unwrap();
    assert!(status.success(), "{name}: {}", String::from_utf8_lossy(&stderr));
}
