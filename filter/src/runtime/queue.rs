//! One lane's operations, as they wait to be batched.
//!
//! A lane keeps a couple of batches in flight: an idle proxy sends at once, and a busy one batches
//! by itself. No timer is involved.

use std::{collections::VecDeque, time::Duration};

use futures_channel::oneshot;
use weir_core::{
    breaker::Breaker,
    refusal::{Reason, Refusal},
    time::Instant,
    wire::Lane,
};

use crate::host::clock;

const MAX_QUEUED_OPERATIONS: usize = 16_384;
const MAX_QUEUED_BYTES: usize = 32 << 20;
const BATCH_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unanswered {
    /// The service answers, but this proxy has more to ask than it can send.
    Overloaded,
    /// The service is down, or there is none. Nothing was sent.
    NotSent,
    /// The operation may have been applied.
    Failed,
}

impl From<Unanswered> for Refusal {
    fn from(cause: Unanswered) -> Self {
        match cause {
            Unanswered::Overloaded => Reason::Overloaded.because("The proxy has too much to do."),
            _ => Reason::Unavailable.because("A store that this request needs is not answering."),
        }
    }
}

/// Takes one operation's frame of the reply.
pub type Waiter = oneshot::Sender<Result<Vec<u8>, Unanswered>>;

struct Queued {
    operation: Vec<u8>,
    since: Instant,
    waiter: Waiter,
}

pub struct Queue {
    pub lane: Lane,
    waiting: VecDeque<Queued>,
    bytes: usize,
    in_flight: usize,
    last_batch_size: usize,
    breaker: Breaker,
}

impl Queue {
    pub fn new(lane: Lane) -> Self {
        let (waiting, breaker) = Default::default();
        Self { lane, waiting, bytes: 0, in_flight: 0, last_batch_size: 0, breaker }
    }

    pub fn push(&mut self, operation: Vec<u8>, waiter: Waiter) -> Result<(), Unanswered> {
        if self.lane.has_breaker && !self.breaker.admit(clock::now()) {
            return Err(Unanswered::NotSent);
        }
        if self.waiting.len() >= MAX_QUEUED_OPERATIONS || self.bytes >= MAX_QUEUED_BYTES {
            return Err(self.reason_to_shed());
        }
        self.bytes += operation.len();
        self.waiting.push_back(Queued { operation, since: clock::now(), waiter });
        Ok(())
    }

    /// Beside others, a batch takes the last place in flight only once it is as large as the one
    /// before. Otherwise a busy lane would spend every second callout on the few that came first.
    pub fn can_send(&self) -> bool {
        let is_last_place = self.in_flight > 0 && self.in_flight + 1 == self.lane.max_in_flight;
        let enough = if is_last_place { self.last_batch_size.max(1) } else { 1 };
        self.waiting.len() >= enough && self.in_flight < self.lane.max_in_flight
    }

    /// Appends a batch to `body`, and sheds what has already waited a whole timeout. Unless the
    /// batch is empty, it is in flight until [`Self::finish_batch`].
    pub fn take_batch(&mut self, body: &mut Vec<u8>, timeout: Duration) -> Vec<Waiter> {
        let mut waiters = Vec::new();
        while waiters.len() < self.lane.max_operations
            && body.len() < BATCH_BYTES
            && let Some(Queued { operation, since, waiter }) = self.waiting.pop_front()
        {
            self.bytes -= operation.len();
            if clock::now() >= since + timeout {
                drop(waiter.send(Err(self.reason_to_shed())));
            } else {
                body.extend(operation);
                waiters.push(waiter);
            }
        }
        if !waiters.is_empty() {
            (self.in_flight, self.last_batch_size) = (self.in_flight + 1, waiters.len());
        }
        waiters
    }

    pub fn finish_batch(&mut self, answered: bool) {
        self.in_flight -= 1;
        self.breaker.record(answered, clock::now());
        if self.lane.has_breaker && self.breaker.is_open() {
            self.bytes = 0;
            for Queued { waiter, .. } in self.waiting.drain(..) {
                drop(waiter.send(Err(Unanswered::NotSent)));
            }
        }
    }

    fn reason_to_shed(&self) -> Unanswered {
        if self.breaker.is_failing() { Unanswered::NotSent } else { Unanswered::Overloaded }
    }
}
