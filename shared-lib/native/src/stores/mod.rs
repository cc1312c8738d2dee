//! Connections to the two stores.

pub(crate) mod migrate;
pub(crate) mod postgres;
mod postgres_connection;
mod postgres_tls;
pub(crate) mod redis;
pub(crate) mod redis_cluster;
mod redis_link;
mod redis_topology;
pub(crate) mod slots;

use std::{
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

pub use postgres::Postgres;
pub use redis::Redis;
use rustls::crypto::{CryptoProvider, ring};
use weir_core::Micros;

/// This machine's clock. Limits and claims use their store's clock instead.
pub(crate) fn now() -> Micros {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as Micros)
}

/// A clock that never steps back.
pub(crate) fn uptime() -> weir_core::time::Instant {
    static START: std::sync::LazyLock<std::time::Instant> =
        std::sync::LazyLock::new(std::time::Instant::now);
    weir_core::time::Instant::default() + START.elapsed()
}

/// The TLS cryptography that the program has chosen, or else ring.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
fn tls_provider() -> Arc<CryptoProvider> {
    CryptoProvider::get_default().cloned().unwrap_or_else(|| ring::default_provider().into())
}

/// The Redis client takes no provider of its own. So the process needs one, once it connects by TLS.
fn ensure_default_tls_provider() {
    // This fails if the program has already chosen, and that choice stands.
    _ = CryptoProvider::clone(&tls_provider()).install_default();
}
