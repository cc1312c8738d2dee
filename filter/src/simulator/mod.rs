//! A deterministic simulator: the real filter, in several simulated Envoys, under faults.
//!
//! One seed chooses the config, the requests, the faults, and every delay, and so the order of all
//! callbacks. The simulated host fails at any misuse, and [`promises`] then judges what the clients
//! and the application saw. `make simulate SEED=7` repeats one run and prints its events.

#![allow(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod application;
mod callouts;
mod clients;
mod filter_chain;
mod history;
mod holds;
mod host;
mod mqtt;
mod promises;
mod proxies;
mod router;
mod scenario;
mod service;
mod tests;
mod world;
