//! Paces the attempts of anything that is tried again.

use std::{ops::RangeInclusive, time::Duration};

use weir_core::time::Instant;

use super::timers::Timers;
use crate::host::clock;

/// Pauses that double up to a maximum, until a deadline.
pub struct Backoff<'t> {
    timers: &'t Timers,
    pause: Duration,
    max_pause: Duration,
    deadline: Instant,
}

impl<'t> Backoff<'t> {
    pub fn new(timers: &'t Timers, pauses: RangeInclusive<Duration>, timeout: Duration) -> Self {
        let (pause, max_pause) = pauses.into_inner();
        Self { timers, pause, max_pause, deadline: clock::now() + timeout }
    }

    /// Waits until the next attempt is due. Gives `false`, at once, if the deadline has passed.
    pub async fn wait(&mut self) -> bool {
        let left = self.deadline.since(clock::now());
        if left.is_zero() {
            return false;
        }
        self.timers.sleep(self.pause.min(left)).await;
        self.pause = self.pause.saturating_mul(2).min(self.max_pause);
        true
    }
}
