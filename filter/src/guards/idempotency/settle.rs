//! Tells the store how a claim ended, and keeps trying through an outage.

use std::{rc::Rc, time::Duration};

use weir_core::idempotency::{Claim, Outcome, Settle};

use crate::runtime::{Budget, Holder, Need, Runtime};

const RETRY_FOR: Duration = Duration::from_secs(300);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const MAX_PAUSE: Duration = Duration::from_millis(500);
const TASK_BYTES: usize = 2048;

#[derive(Clone)]
pub struct Settler {
    runtime: Rc<Runtime>,
    budget: Budget,
}

impl Settler {
    pub fn new(runtime: Rc<Runtime>, budget: Budget) -> Self {
        Self { runtime, budget }
    }

    /// Whether this caller may start another request, whose answer will have to wait here too.
    pub fn has_room_for(&self, caller: Holder) -> bool {
        self.budget.has_room(caller, Need::New, TASK_BYTES)
    }

    /// Returns at once. With no room left the answer is dropped, or else the claim becomes unknown
    /// at its deadline.
    pub fn settle(&self, caller: Holder, claim: Claim, mut outcome: Outcome) {
        let Some(mut reservation) = self.budget.reserve(caller, Need::Accepted, TASK_BYTES) else {
            return;
        };
        let mut max_pause = MAX_PAUSE;
        match &mut outcome {
            Outcome::Complete(answer) => {
                drop(answer.take_if(|answer| !reservation.grow(answer.len())));
            }
            // An outage adds a release for each refused request. The later ones try less often, so
            // that together they are no flood.
            Outcome::Release => {
                let tasks = self.runtime.executor.task_count() as u32;
                max_pause = max_pause.max(Duration::from_millis(4) * tasks);
            }
            Outcome::Unknown => {}
        }

        let (settle, runtime) = (Settle { claim, outcome }, self.runtime.clone());
        self.runtime.executor.spawn(async move {
            let mut backoff = runtime.backoff(FIRST_PAUSE..=max_pause, RETRY_FOR);
            // The owner's token makes it safe to send again.
            while runtime.ask(&settle).await.is_err() && backoff.wait().await {}
            drop(reservation);
        });
    }
}
