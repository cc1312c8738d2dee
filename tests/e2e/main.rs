//! End-to-end tests, named by scenario.

mod access;
mod bad_input;
mod budgets;
mod commands;
mod deploy;
mod faults;
mod guest;
mod idempotency;
mod library;
mod limits;
mod lookups;
mod mqtt;
mod operator;
mod programs;
mod stored;
mod streamed;
mod tags;
mod tutorial;

use weir_tests::{Call, Response, join_all};

/// Sends the calls one after another.
async fn in_turn(count: usize, call: impl Fn() -> Call) -> Vec<Response> {
    let mut responses = Vec::new();
    for _ in 0..count {
        responses.push(call().await);
    }
    responses
}

/// Sends the calls all at once.
async fn at_once(count: usize, call: impl Fn() -> Call) -> Vec<Response> {
    join_all((0..count).map(|_| call().into_future())).await
}

fn passed(responses: &[Response]) -> usize {
    responses.iter().filter(|response| response.status < 300).count()
}

fn statuses(responses: &[Response]) -> Vec<u16> {
    responses.iter().map(|response| response.status).collect()
}
