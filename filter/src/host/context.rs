//! Tracks which context hostcalls act on, so that it is changed only when it must be.

use std::{cell::Cell, time::Duration};

use super::{
    abi::{ContextId, checked},
    clock,
    seam::host,
};

thread_local! {
    static EFFECTIVE: Cell<ContextId> = const { Cell::new(0) };
    static CALLBACKS: Cell<u64> = const { Cell::new(0) };
}

/// Must be called at the start of every callback.
pub fn begin_callback(context: ContextId) {
    EFFECTIVE.set(context);
    CALLBACKS.set(CALLBACKS.get().wrapping_add(1));
    clock::forget_reading();
}

/// Tells this callback from every other.
pub fn callback_number() -> u64 {
    CALLBACKS.get()
}

/// Points hostcalls at a context. Gives `false` if Envoy no longer has it.
pub(super) fn enter(context: ContextId) -> bool {
    let entered = EFFECTIVE.get() == context || host().set_effective_context(context).is_ok();
    if entered {
        EFFECTIVE.set(context);
    }
    entered
}

/// Sets how often the effective context's root is ticked. `None` stops the ticks.
pub fn set_tick_period(period: Option<Duration>) {
    checked("set the tick", host().set_tick_period(period.unwrap_or_default()));
}

/// Lets Envoy delete a root context that had asked to stay.
pub fn release(root: ContextId) {
    if enter(root) {
        set_tick_period(None);
        checked("release a root context", host().done());
    }
}
