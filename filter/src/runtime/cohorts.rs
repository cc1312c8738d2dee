//! Tells when requests should wait for the others that arrive in the same turn of Envoy's event loop.
//!
//! Taken one by one, each request runs through more code than a core's caches hold. A cohort goes
//! through the codec, the filter and the router a stage at a time, which takes far less CPU. A request
//! that comes alone gains nothing and pays for a callback, so a quiet worker only tries now and then.

use std::{cell::Cell, future::poll_fn, mem::DropGuard, task::Poll};

use super::executor::yield_now;

/// This many cohorts of one, in a row, show that the worker is quiet.
const QUIET_AFTER: u32 = 3;
/// A quiet worker tries again with one request in this many.
const TRY_EVERY: u32 = 64;

#[derive(Default)]
pub struct Cohorts {
    /// Of the one that is gathering.
    size: Cell<u32>,
    /// How many requests have come since a cohort had more than one.
    alone: Cell<u32>,
    is_running: Cell<bool>,
}

impl Cohorts {
    /// Says whether a request is to wait for the root context.
    pub fn admit(&self) -> bool {
        if self.is_running.get() {
            return false;
        }
        let (size, alone) = (self.size.get(), self.alone.get());
        let waits = size > 0 || alone < QUIET_AFTER || alone.is_multiple_of(TRY_EVERY);
        self.alone.set(alone.wrapping_add(1));
        self.size.set(size.saturating_add(waits.into()));
        waits
    }

    /// For a request that was admitted. Its stream's own callbacks do not end the wait.
    pub async fn wait(&self) {
        yield_now().await;
        poll_fn(|_| if self.is_running.get() { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    /// Waits for the root context, if that is worth it.
    pub async fn join(&self) {
        if self.admit() {
            self.wait().await;
        }
    }

    /// While the result lives, the root context runs those that have gathered.
    pub(super) fn run(&self) -> impl Drop {
        if self.size.take() > 1 {
            self.alone.set(0);
        }
        self.is_running.set(true);
        DropGuard::new(&self.is_running, |is_running| is_running.set(false))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many requests wait, in so many turns that each bring `size`.
    fn waiting(cohorts: &Cohorts, turns: u32, size: usize) -> usize {
        let turn = |_| {
            let count = (0..size).filter(|_| cohorts.admit()).count();
            drop(cohorts.run());
            count
        };
        (0..turns).map(turn).sum()
    }

    #[test]
    fn requests_wait_only_while_they_come_together() {
        let cohorts = Cohorts::default();
        assert_eq!(waiting(&cohorts, 100, 8), 800);
        assert_eq!(waiting(&cohorts, QUIET_AFTER, 1), QUIET_AFTER as usize);
        assert_eq!(waiting(&cohorts, 10 * TRY_EVERY, 1), 10);
        waiting(&cohorts, TRY_EVERY, 8);
        assert_eq!(waiting(&cohorts, 100, 8), 800);
    }
}
