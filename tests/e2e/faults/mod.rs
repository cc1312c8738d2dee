//! The four promises under faults. Each fault strikes under load, and `judge` then requires that
//! Weir has recovered with no restart and that the application's record shows no broken promise.

mod clients;
mod endpoint;
mod postgres;
mod proxy;
mod redis;
pub mod replies;
mod service;
mod topologies;

pub use replies::{behind_a_relay, deliver, relay_with};
use weir_tests::{
    Call, Client, Stack, chaos, eventually,
    traffic::{self, Kind, Pace, Traffic},
};

const BODY: &str = "twenty bytes of body";

const LIMITS_REFUSE: (Kind, &str) = (Kind::Reading, "503 unavailable");
const ORDERS_ARE_REFUSED: (Kind, &str) = (Kind::Order, "503 unavailable");
const LOOKUPS_PASS: (Kind, &str) = (Kind::NoItem, "200");
const ITEMS_ARE_SERVED: (Kind, &str) = (Kind::Item, "200");

const WITHOUT_THE_SERVICE: &[(Kind, &str)] =
    &[LIMITS_REFUSE, ORDERS_ARE_REFUSED, LOOKUPS_PASS, ITEMS_ARE_SERVED];

fn filter() -> weir_tests::Value {
    traffic::filter("1h")
}

async fn under_load() -> (Stack, Traffic) {
    let stack = Stack::with_postgres(filter()).await;
    let traffic = Traffic::start(&stack).await;
    (stack, traffic)
}

/// An order of a test's own, beside the traffic.
fn order(client: &Client, key: &str) -> Call {
    client.post("/orders").header("x-user", "tester").key(key).body(BODY)
}

fn runs_of(stack: &Stack, key: &str) -> usize {
    let received = stack.app.received();
    received.iter().filter(|request| request.header("idempotency-key") == Some(key)).count()
}

/// Apart from the admin request that asks.
async fn requests_in_envoy(stack: &Stack) -> u64 {
    stack.envoy.stat("^http\\..*\\.downstream_rq_active$").await - 1
}

/// Retries as a client would, and requires that the application ran the key once in all.
async fn ends_with_one_run(stack: &Stack, key: &str) {
    eventually(&format!("{key} is answered"), async || order(stack, key).await.status == 201).await;
    assert_eq!(runs_of(stack, key), 1, "{key}");
}

/// Sends an order that the application holds until it is released, and returns once it has arrived.
async fn held_order(stack: &Stack, key: &str) -> tokio::task::JoinHandle<u16> {
    let (client, written) = (stack.envoy.client.clone(), key.to_owned());
    let answered = tokio::spawn(async move {
        loop {
            let response = order(&client, &written).header("x-reply-when", "released").await;
            // On a busy machine a claim may time out, and its release may take a moment.
            if response.header("content-type") != Some("application/problem+json") {
                return response.status;
            }
        }
    });
    eventually("the order is running", async || runs_of(stack, key) == 1).await;
    answered
}

#[tokio::test]
async fn no_key_runs_twice_while_every_part_is_killed_at_random() {
    chaos::run(Pace { seed: 7, buyers: 8, ..Pace::default() }, 500).await;
}
