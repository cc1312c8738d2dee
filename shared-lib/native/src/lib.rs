//! Weir's three guards, on Redis and Postgres.
//!
//! `weir serve`, the commands and the `weir` library are thin layers over this crate. It has no
//! stable interface: programs link `weir`.

mod background;
mod batcher;
pub mod budgets;
pub mod consumer;
mod durable;
mod error;
mod grouped;
pub mod idempotency;
pub mod limits;
pub mod lookups;
pub mod registry;
pub mod spreadsheet;
mod stores;
mod syncer;

pub use background::Background;
pub use durable::DurableStore;
pub use error::{Error, ErrorKind, Result};
pub use stores::{Postgres, Redis, migrate::migrate_all};
pub use syncer::Syncer;
pub use tokio_postgres;
pub use weir_core::config::Name;

/// No code panics while it holds a lock, so a poisoned one still guards sound data.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
