//! Weir's three guards, on Redis and Postgres.
//!
//! `weir serve` is a thin layer over this library. A message consumer links it directly to get the
//! same deduplication with no Envoy: start at [`idempotency::Messages`].

mod background;
mod batcher;
pub mod budgets;
mod durable;
mod error;
mod grouped;
pub mod idempotency;
pub mod limits;
pub mod lookups;
pub mod registry;
mod stores;
mod syncer;

pub use background::Background;
pub use durable::DurableStore;
pub use error::{Error, Result};
pub use stores::{Postgres, Redis};
pub use syncer::Syncer;
pub use tokio_postgres;
pub use weir_core::config::Name;

/// No code panics while it holds a lock, so a poisoned one still guards sound data.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
