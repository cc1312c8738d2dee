//! Tells the store how a claim ended, and keeps trying through an outage.

use std::{cell::Cell, rc::Rc};

use weir_core::{
    MILLISECOND, Micros, SECOND,
    idempotency::{Claim, Outcome, Settle, Store},
};

use crate::{host, service::Lane, worker::Worker};

const KEEP_TRYING_FOR: Micros = 300 * SECOND;
/// Beyond half of this, answers are dropped. Beyond all of it, outcomes become unknown.
const BUDGET_BYTES: usize = 128 << 20;
const TASK_BYTES: usize = 2048;

/// How many bytes wait to be settled.
#[derive(Default)]
pub struct Settling(Cell<usize>);

/// With no room left, the claim is left to become unknown at its deadline.
pub fn later(worker: &Rc<Worker>, claim: Claim, mut outcome: Outcome) {
    if worker.settling.0.get() >= BUDGET_BYTES {
        return;
    }
    let mut bytes = TASK_BYTES;
    if let Outcome::Complete(answer) = &mut outcome {
        answer.take_if(|_| worker.settling.0.get() > BUDGET_BYTES / 2);
        bytes += answer.as_ref().map_or(0, Vec::len);
    }
    // An outage adds a release for each refused request. The later ones try less often, so that
    // together they are no flood.
    let waiting = (worker.settling.0.get() / TASK_BYTES) as Micros;
    let crowding = if outcome == Outcome::Release { waiting * 4 * MILLISECOND } else { 0 };
    let longest_pause = crowding.max(SECOND / 2);
    worker.settling.0.update(|held| held + bytes);

    let lane = match claim.store {
        Store::Postgres => Lane::PostgresSettlements,
        Store::Redis => Lane::RedisSettlements,
    };
    let (settle, own) = (Settle { claim, outcome }, worker.clone());
    worker.executor.spawn(async move {
        let (give_up, mut pause) = (host::now() + KEEP_TRYING_FOR, 20 * MILLISECOND);
        // The owner token makes it safe to send again.
        while own.ask(lane, &settle).await.is_err() && host::now() < give_up {
            own.timers.sleep(pause).await;
            pause = (pause * 2).min(longest_pause);
        }
        own.settling.0.update(|held| held - bytes);
    });
}
