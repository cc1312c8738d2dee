//! Everything that touches Envoy: its callbacks, and our calls to it.

mod contexts;
pub mod http;
mod pairs;
pub mod shared;
mod wasi;

use std::{
    cell::Cell,
    time::{Duration, UNIX_EPOCH},
};

use proxy_wasm::{hostcalls, types::MetricType};
pub use wasi::{environment_variable, random};
use weir_core::Micros;

pub type ContextId = u32;

thread_local! {
    /// The context that hostcalls act on.
    static EFFECTIVE: Cell<ContextId> = const { Cell::new(0) };
    static NOW: Cell<Option<Micros>> = const { Cell::new(None) };
}

/// Called at the start of every callback.
fn begin(context: ContextId) {
    EFFECTIVE.set(context);
    NOW.set(None);
}

/// Points hostcalls at a context. `false` if Envoy no longer has it.
fn enter(context: ContextId) -> bool {
    let entered = EFFECTIVE.get() == context || hostcalls::set_effective_context(context).is_ok();
    if entered {
        EFFECTIVE.set(context);
    }
    entered
}

/// A clock that never steps back, and that all workers share. It stands still within a callback.
pub fn now() -> Micros {
    let now = NOW.get().unwrap_or_else(wasi::monotonic_time);
    NOW.set(Some(now));
    now
}

/// As [`now`], read again: another worker may have acted since this callback began.
pub fn fresh_now() -> Micros {
    NOW.set(None);
    now()
}

pub fn wall_time() -> Micros {
    let since =
        hostcalls::get_current_time().ok().and_then(|now| now.duration_since(UNIX_EPOCH).ok());
    since.map_or(0, |since| since.as_micros() as Micros)
}

/// A period of zero stops the ticks.
pub fn tick_every(period: Micros) {
    let _ = hostcalls::set_tick_period(Duration::from_micros(period));
}

pub fn define_counter(name: &str) -> Option<u32> {
    hostcalls::define_metric(MetricType::Counter, name).ok()
}

pub fn add_to_counter(counter: u32, amount: u64) {
    let _ = hostcalls::increment_metric(counter, amount as i64);
}
