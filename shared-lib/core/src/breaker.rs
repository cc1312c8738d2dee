//! Keeps callers from waiting on a peer that has stopped answering.

use std::time::Duration;

use crate::time::Instant;

/// Both must be reached, because one dead replica among several can fail a few calls in a row.
const FAILURES_TO_OPEN: u32 = 3;
const FAILING_TO_OPEN: Duration = Duration::from_secs(1);
const TRIAL_EVERY: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub struct Breaker {
    failures: u32,
    first_failure: Instant,
    last_trial: Instant,
    is_open: bool,
}

impl Breaker {
    /// Whether to try the peer. While the breaker is open, one call in each interval is allowed.
    pub fn admit(&mut self, now: Instant) -> bool {
        if !self.is_open() {
            return true;
        }
        let due = now >= self.last_trial + TRIAL_EVERY;
        if due {
            self.last_trial = now;
        }
        due
    }

    pub fn record(&mut self, answered: bool, now: Instant) {
        self.failures = if answered { 0 } else { self.failures.saturating_add(1) };
        if self.failures == 1 {
            self.first_failure = now;
        }
        self.is_open =
            self.failures >= FAILURES_TO_OPEN && now >= self.first_failure + FAILING_TO_OPEN;
        self.last_trial = now;
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }

    /// Whether the latest call went unanswered.
    pub fn is_failing(&self) -> bool {
        self.failures > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_open_breaker_admits_one_trial_and_closes_on_an_answer() {
        let (mut breaker, start) = (Breaker::default(), Instant::default());
        for _ in 0..10 {
            assert!(breaker.admit(start));
            breaker.record(false, start);
        }
        let start = start + FAILING_TO_OPEN;
        breaker.record(false, start);
        let due = start + TRIAL_EVERY;
        assert!(!breaker.admit(start + (TRIAL_EVERY - Duration::from_micros(1))));
        assert!(breaker.admit(due));
        assert!(!breaker.admit(due));
        breaker.record(true, due);
        assert!(breaker.admit(due));
    }
}
