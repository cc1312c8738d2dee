//! The host's clocks.

use std::cell::Cell;

use weir_core::time::{Instant, WallTime};

use super::{abi::checked, seam::host};

thread_local! {
    static NOW: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// A clock that never steps back, and that all workers share. It is read once in each callback.
pub fn now() -> Instant {
    NOW.get().unwrap_or_else(fresh_now)
}

/// As [`now`], but read again, because another worker may have acted since this callback began.
#[inline(never)]
pub fn fresh_now() -> Instant {
    let now = checked("read the clock", host().monotonic_time()).unwrap_or_default();
    NOW.set(Some(now));
    now
}

pub fn wall_time() -> WallTime {
    checked("read the date", host().wall_time()).unwrap_or_default()
}

pub(super) fn forget_reading() {
    NOW.set(None);
}
