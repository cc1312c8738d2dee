//! Weir's proxy-wasm filter.
//!
//! Start at [`request`], which follows one request from its headers to its verdict. Each request
//! is an `async` task; [`stream`] turns Envoy's callbacks into things that a task can await, and
//! only [`host`] touches Envoy.

#![deny(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::unwrap_used)]

mod callouts;
mod exchange;
mod executor;
mod host;
mod idempotency;
mod limits;
mod lookups;
mod metrics;
mod redirect;
mod request;
mod service;
mod stream;
mod tags;
mod timers;
mod worker;

/// A request makes dozens of small allocations, which the standard allocator is slow at.
#[cfg(target_arch = "wasm32")]
#[global_allocator]
static ALLOCATOR: talc::wasm::WasmDynamicTalc = talc::wasm::new_wasm_dynamic_allocator();
