//! Tells an outage from an overload.
//!
//! Falling back gives each proxy a quota of its own, so it needs evidence that the store is down
//! for everyone. A failed operation only starts an inquiry: probes, which the load balancer spreads
//! over the replicas. One answer ends it. A second of none, at a worker that had time to read one,
//! is an outage. Meanwhile the operations that need that part of the store wait.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use futures_channel::oneshot;
use rustc_hash::FxHashMap;
use weir_core::{outage::Probe, time::Instant, wire::Operation};

use super::{event_loop::Runtime, queue::Unanswered};
use crate::host::{clock, shared::TimedLock};

const PROBE_EVERY: Duration = Duration::from_millis(40);
/// Or `service.timeout`, if the service is expected to be slower than this.
const SILENCE_FOR_OUTAGE: Duration = Duration::from_millis(880);
const PROBE_IN_OUTAGE_EVERY: Duration = Duration::from_millis(100);
/// A worker whose timer is this late may have let an answer time out unread.
const MAX_LAG: Duration = Duration::from_millis(250);
const LATENCY_COUNTS_FOR: Duration = Duration::from_secs(10);
const FORGET_UNUSED_AFTER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoAnswer {
    Outage,
    /// Others may be getting answers.
    Unproven(Unanswered),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Finding {
    Up,
    Down,
    Undecided,
}

struct Inquiry {
    /// Tells it from an earlier one about the same part.
    token: [u8; 16],
    began: Instant,
    last_needed: Instant,
    /// The pauses between its probes, added up. A worker that is late adds no more than one on time.
    silence: Duration,
    is_outage: bool,
    waiters: Vec<oneshot::Sender<Finding>>,
}

impl Inquiry {
    fn announce(&mut self, finding: Finding) {
        self.waiters.drain(..).for_each(|waiter| waiter.send(finding).unwrap_or(()));
    }
}

pub struct Outages {
    runtime: Rc<Runtime>,
    /// Parts that one request needs in turn. They are probed together, so that it waits only once.
    needed_together: Vec<Probe>,
    silence_for_outage: Duration,
    /// Held while any worker of this Envoy has an inquiry.
    doubt: TimedLock,
    /// The longest that a probe has lately taken to be answered, and when that was.
    slowest: Cell<(Duration, Instant)>,
    /// Only the parts that are in doubt, or down.
    inquiries: RefCell<FxHashMap<Probe, Inquiry>>,
}

impl Outages {
    pub fn new(runtime: Rc<Runtime>, namespace: &str, needed_together: Vec<Probe>) -> Self {
        let timeout = runtime.service.as_ref().map_or_default(|service| service.timeout);
        Self {
            runtime,
            needed_together,
            silence_for_outage: timeout.max(SILENCE_FOR_OUTAGE),
            doubt: TimedLock(["weir/1/doubt/", namespace].concat()),
            slowest: Cell::default(),
            inquiries: RefCell::default(),
        }
    }

    /// Sends an operation that needs `part`, unless that is down.
    pub async fn ask<O: Operation>(
        self: &Rc<Self>,
        operation: &O,
        part: &Probe,
    ) -> Result<O::Reply, NoAnswer> {
        let (mut attempts, mut cause) = (0, Unanswered::NotSent);
        loop {
            let may_send =
                attempts == 0 || attempts == 1 && (cause == Unanswered::NotSent || O::IS_READ);
            // Boxed, so that a request's task has no room to keep for this rare wait.
            let is_in_doubt = !self.inquiries.borrow().is_empty();
            match if is_in_doubt { Box::pin(self.finding(part)).await } else { Finding::Up } {
                Finding::Down => return Err(NoAnswer::Outage),
                Finding::Up if may_send => attempts += 1,
                Finding::Up | Finding::Undecided => return Err(NoAnswer::Unproven(cause)),
            }
            match self.runtime.ask(operation).await {
                Ok(reply) => {
                    self.end_inquiry(part);
                    return Ok(reply);
                }
                Err(Unanswered::Overloaded) => {
                    return Err(NoAnswer::Unproven(Unanswered::Overloaded));
                }
                Err(unanswered) => cause = unanswered,
            }
            self.inquire(part);
            self.needed_together.iter().for_each(|other| self.inquire(other));
        }
    }

    /// An outage in which the service has answered nothing at all is one of every part.
    pub fn is_down(&self, part: &Probe) -> bool {
        let last_answered =
            self.runtime.service.as_ref().map(|service| service.last_answered.get());
        let mut inquiries = self.inquiries.borrow_mut();
        let outage = inquiries.iter_mut().find(|(about, inquiry)| {
            inquiry.is_outage && (*about == part || last_answered <= Some(inquiry.began))
        });
        outage.map(|(_, inquiry)| inquiry.last_needed = clock::now()).is_some()
    }

    /// Whether any worker of this Envoy may be about to find an outage, or has.
    pub fn is_in_doubt(&self) -> bool {
        self.doubt.is_held()
    }

    async fn finding(&self, part: &Probe) -> Finding {
        if self.is_down(part) {
            return Finding::Down;
        }
        let (waiter, found) = oneshot::channel();
        match self.inquiries.borrow_mut().get_mut(part) {
            Some(inquiry) => {
                inquiry.last_needed = clock::now();
                inquiry.waiters.push(waiter);
            }
            None => return Finding::Up,
        }
        match self.runtime.timers.timeout(self.silence_for_outage * 5 / 2, found).await {
            Ok(Ok(finding)) => finding,
            _ => Finding::Undecided,
        }
    }

    fn inquire(self: &Rc<Self>, part: &Probe) {
        if self.is_down(part) || self.inquiries.borrow().contains_key(part) {
            return;
        }
        let (token, now) = (self.runtime.unique_token(), clock::now());
        let inquiry = Inquiry {
            token,
            began: now,
            last_needed: now,
            silence: Duration::ZERO,
            is_outage: false,
            waiters: Vec::new(),
        };
        self.inquiries.borrow_mut().insert(part.clone(), inquiry);
        self.runtime.executor.spawn(self.clone().keep_probing(part.clone(), token));
    }

    async fn keep_probing(self: Rc<Self>, part: Probe, token: [u8; 16]) {
        let mut pause = PROBE_EVERY;
        loop {
            self.doubt.hold_for(SILENCE_FOR_OUTAGE);
            self.runtime.executor.spawn(self.clone().probe(part.clone()));
            let due = clock::now() + pause;
            self.runtime.timers.sleep(pause).await;

            let mut inquiries = self.inquiries.borrow_mut();
            let Some(inquiry) = inquiries.get_mut(&part).filter(|it| it.token == token) else {
                return;
            };
            if clock::now().since(inquiry.last_needed) > FORGET_UNUSED_AFTER {
                return drop(inquiries.remove(&part));
            }
            let was_busy = clock::now().since(due) > MAX_LAG;
            inquiry.silence = if was_busy { Duration::ZERO } else { inquiry.silence + pause };
            inquiry.is_outage |=
                inquiry.silence >= self.silence_for_outage.max(2 * self.recent_latency());
            inquiry.waiters.retain(|waiter| !waiter.is_canceled());
            if inquiry.is_outage {
                inquiry.announce(Finding::Down);
                pause = PROBE_IN_OUTAGE_EVERY;
            }
        }
    }

    /// A service that sheds the probe is at work, so that is an answer too.
    async fn probe(self: Rc<Self>, part: Probe) {
        let sent = clock::now();
        let is_answered =
            matches!(self.runtime.ask(&part).await, Ok(()) | Err(Unanswered::Overloaded));
        let (latency, (_, seen)) = (clock::now().since(sent), self.slowest.get());
        // A later probe that ends sooner, however it ends, shows that the service has caught up.
        let is_slower = latency >= self.recent_latency();
        if is_slower && is_answered || !is_slower && sent >= seen {
            self.slowest.set((latency, clock::now()));
        }
        if is_answered {
            self.end_inquiry(&part);
        }
    }

    /// A service that has just shown itself to be slow is given longer.
    fn recent_latency(&self) -> Duration {
        let (latency, seen) = self.slowest.get();
        if clock::now().since(seen) < LATENCY_COUNTS_FOR { latency } else { Duration::ZERO }
    }

    fn end_inquiry(&self, part: &Probe) {
        let ended = self.inquiries.borrow_mut().remove(part);
        ended.into_iter().for_each(|mut inquiry| inquiry.announce(Finding::Up));
    }
}
