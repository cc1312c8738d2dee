//! Weir's proxy-wasm filter.
//!
//! Each folder is a layer, and imports only from those below it:
//!
//! | Layer | Job |
//! |---|---|
//! | [`entry`] | Receives Envoy's callbacks. |
//! | [`flow`] | Takes one HTTP request from its headers to its verdict. Start reading here. |
//! | [`guards`] | Tags, limits, idempotency and lookups, each with its own state. |
//! | [`stream`] | Turns one HTTP stream's callbacks into things that a task can await. |
//! | [`runtime`] | Tasks, timers, metrics, and batches to the service. It knows no guard. |
//! | [`host`] | Every call to Envoy. |
//!
//! Built for wasm32, the host is Envoy. Built natively for tests, it is the simulator.

#![cfg(any(target_arch = "wasm32", test))]
#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod entry;
mod flow;
mod guards;
mod host;
#[cfg(not(target_arch = "wasm32"))]
mod layers;
mod runtime;
#[cfg(not(target_arch = "wasm32"))]
mod simulator;
mod stream;
