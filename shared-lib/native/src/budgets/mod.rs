//! Bounds in bytes: on what a service holds at once, and on what it moves to and keeps in Redis.

mod fetch;
mod room;
mod transfers;

pub(crate) use fetch::{Stored, fetch};
pub use room::{Budget, Room};
pub(crate) use transfers::Transfers;

/// A value up to this size comes with the read that finds it. `budgets.lua` has the same figure.
pub(crate) const INLINE_BYTES: usize = 16 << 10;
/// A value above this size travels apart, so that small ones never wait behind it.
pub(crate) const LARGE_BYTES: usize = 64 << 10;

/// Declares a Lua script that lies beside the calling file, and may call `budgets.lua`.
macro_rules! budgeted_script {
    ($name:ident, $file:literal) => {
        static $name: std::sync::LazyLock<$crate::stores::redis::Script> =
            std::sync::LazyLock::new(|| {
                $crate::stores::redis::Script::new(concat!(
                    include_str!("../budgets/budgets.lua"),
                    include_str!($file)
                ))
            });
    };
}
pub(crate) use budgeted_script;

/// Counts values that were not put in Redis, for want of memory.
pub(crate) fn count_not_kept(kind: &'static str, count: usize) {
    if count > 0 {
        metrics::counter!("weir_values_not_kept_total", "kind" => kind).increment(count as u64);
    }
}
