//! Keeps callers from waiting on a peer that has stopped answering.

use crate::{MILLISECOND, Micros};

const FAILURES_TO_OPEN: u32 = 3;
const TRIAL_EVERY: Micros = 500 * MILLISECOND;

#[derive(Debug, Default)]
pub struct Breaker {
    failures: u32,
    last_trial: Micros,
}

impl Breaker {
    /// Whether to try the peer. While the breaker is open, one call in each interval is let by.
    pub fn admit(&mut self, now: Micros) -> bool {
        if !self.is_open() {
            return true;
        }
        // The absolute difference, because a wall clock can step back.
        let due = now.abs_diff(self.last_trial) >= TRIAL_EVERY;
        if due {
            self.last_trial = now;
        }
        due
    }

    pub fn record(&mut self, answered: bool, now: Micros) {
        self.failures = if answered { 0 } else { self.failures.saturating_add(1) };
        self.last_trial = now;
    }

    pub fn is_open(&self) -> bool {
        self.failures >= FAILURES_TO_OPEN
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
        let mut breaker = Breaker::default();
        for _ in 0..FAILURES_TO_OPEN {
            assert!(breaker.admit(0));
            breaker.record(false, 0);
        }
        assert!(!breaker.admit(TRIAL_EVERY - 1));
        assert!(breaker.admit(TRIAL_EVERY));
        assert!(!breaker.admit(TRIAL_EVERY));
        breaker.record(true, TRIAL_EVERY);
        assert!(breaker.admit(TRIAL_EVERY));
    }
}
