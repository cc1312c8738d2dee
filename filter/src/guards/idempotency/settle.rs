//! Tells the store how a claim ended, and keeps trying through an outage.

use std::{rc::Rc, time::Duration};

use weir_core::idempotency::{Claim, Outcome, Settle};

use crate::runtime::{Budget, Runtime};

const RETRY_FOR: Duration = Duration::from_secs(300);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const MAX_PAUSE: Duration = Duration::from_millis(500);
/// Beyond half of this, answers are dropped. Beyond all of it, outcomes become unknown.
const BUDGET_BYTES: usize = 128 << 20;
const TASK_BYTES: usize = 2048;

#[derive(Clone)]
pub struct Settler {
    runtime: Rc<Runtime>,
    budget: Budget,
}

impl Settler {
    pub fn new(runtime: Rc<Runtime>) -> Self {
        Self { runtime, budget: Budget::new(BUDGET_BYTES) }
    }

    /// Returns at once. With no room left, the claim becomes unknown at its deadline.
    pub fn settle(&self, claim: Claim, mut outcome: Outcome) {
        let (used, mut bytes, mut max_pause) = (self.budget.used(), TASK_BYTES, MAX_PAUSE);
        match &mut outcome {
            Outcome::Complete(answer) => {
                answer.take_if(|_| used > BUDGET_BYTES / 2);
                bytes += answer.as_ref().map_or(0, Vec::len);
            }
            // An outage adds a release for each refused request. The later ones try less often, so
            // that together they are no flood.
            Outcome::Release => {
                max_pause = max_pause.max(Duration::from_millis(4) * (used / TASK_BYTES) as u32);
            }
            Outcome::Unknown => {}
        }
        let Some(reservation) = self.budget.reserve(bytes) else { return };

        let (settle, runtime) = (Settle { claim, outcome }, self.runtime.clone());
        self.runtime.executor.spawn(async move {
            let mut backoff = runtime.backoff(FIRST_PAUSE..=max_pause, RETRY_FOR);
            // The owner's token makes it safe to send again.
            while runtime.ask(&settle).await.is_err() && backoff.wait().await {}
            drop(reservation);
        });
    }
}
