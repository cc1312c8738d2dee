//! The long randomised run: `make chaos`, or `make chaos SEED=7` to repeat one.

use std::time::Duration;

use weir_tests::{chaos, traffic::Pace};

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let seed = std::env::args().nth(1).map_or_else(rand::random, |seed| seed.parse().unwrap());
    let pauses = (Duration::ZERO, Duration::from_millis(40));
    chaos::run(Pace { seed, buyers: 64, pauses, ..Pace::default() }, 100_000).await;
}
