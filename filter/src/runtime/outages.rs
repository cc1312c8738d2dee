//! Tells an outage from an overload.
//!
//! Falling back gives each proxy a quota of its own, so it needs evidence that the store is down
//! for everyone. A failed operation only starts an inquiry: probes, which the load balancer spreads
//! over the replicas. One answer ends it. A second of none, at a worker that had time to read one,
//! is an outage. Meanwhile the operations that need that part of the store wait.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc, time::Duration};

use futures_channel::oneshot;
use weir_core::{outage::Probe, time::Instant, wire::Operation};

use super::{event_loop::Runtime, queue::Unanswered};
use crate::host::clock;

const PROBE_EVERY: Duration = Duration::from_millis(40);
const PROBES_FOR_EVIDENCE: u32 = 22;
const PROBE_IN_OUTAGE_EVERY: Duration = Duration::from_millis(100);
/// A worker whose timer is this late may have let an answer time out unread.
const MAX_LAG: Duration = Duration::from_millis(250);
/// How long an operation waits for an inquiry.
const MAX_WAIT: Duration = Duration::from_secs(2);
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
    unanswered_probes: u32,
    waiters: Vec<oneshot::Sender<Finding>>,
}

impl Inquiry {
    fn is_outage(&self) -> bool {
        self.unanswered_probes >= PROBES_FOR_EVIDENCE
    }

    fn announce(&mut self, finding: Finding) {
        self.waiters.drain(..).for_each(|waiter| waiter.send(finding).unwrap_or(()));
    }
}

pub struct Outages {
    runtime: Rc<Runtime>,
    /// Only the parts that are in doubt, or down.
    inquiries: RefCell<BTreeMap<Probe, Inquiry>>,
}

impl Outages {
    pub fn new(runtime: Rc<Runtime>) -> Self {
        Self { runtime, inquiries: RefCell::default() }
    }

    /// Sends an operation that needs `part`, unless that is down.
    pub async fn ask<O: Operation>(
        self: &Rc<Self>,
        operation: &O,
        part: Probe,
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
                Ok(reply) => return Ok(reply),
                Err(unanswered) => cause = unanswered,
            }
            self.inquire(part);
        }
    }

    /// An outage in which the service has answered nothing at all is one of every part.
    pub fn is_down(&self, part: Probe) -> bool {
        let last_answered =
            self.runtime.service.as_ref().map(|service| service.last_answered.get());
        let mut inquiries = self.inquiries.borrow_mut();
        let outage = inquiries.iter_mut().find(|(about, inquiry)| {
            inquiry.is_outage() && (**about == part || last_answered <= Some(inquiry.began))
        });
        outage.map(|(_, inquiry)| inquiry.last_needed = clock::now()).is_some()
    }

    async fn finding(&self, part: Probe) -> Finding {
        if self.is_down(part) {
            return Finding::Down;
        }
        let (waiter, found) = oneshot::channel();
        match self.inquiries.borrow_mut().get_mut(&part) {
            Some(inquiry) => {
                inquiry.last_needed = clock::now();
                inquiry.waiters.push(waiter);
            }
            None => return Finding::Up,
        }
        match self.runtime.timers.timeout(MAX_WAIT, found).await {
            Ok(Ok(finding)) => finding,
            _ => Finding::Undecided,
        }
    }

    fn inquire(self: &Rc<Self>, part: Probe) {
        if self.is_down(part) || self.inquiries.borrow().contains_key(&part) {
            return;
        }
        let (token, now) = (self.runtime.unique_token(), clock::now());
        let inquiry = Inquiry {
            token,
            began: now,
            last_needed: now,
            unanswered_probes: 0,
            waiters: Vec::new(),
        };
        self.inquiries.borrow_mut().insert(part, inquiry);
        self.runtime.executor.spawn(self.clone().keep_probing(part, token));
    }

    async fn keep_probing(self: Rc<Self>, part: Probe, token: [u8; 16]) {
        let mut pause = PROBE_EVERY;
        loop {
            self.runtime.executor.spawn(self.clone().probe(part));
            let due = clock::now() + pause;
            self.runtime.timers.sleep(pause).await;

            let mut inquiries = self.inquiries.borrow_mut();
            let Some(inquiry) = inquiries.get_mut(&part).filter(|it| it.token == token) else {
                return;
            };
            if clock::now().since(inquiry.last_needed) > FORGET_UNUSED_AFTER {
                return drop(inquiries.remove(&part));
            }
            let was_busy = clock::now().since(due) > MAX_LAG && !inquiry.is_outage();
            inquiry.unanswered_probes =
                if was_busy { 0 } else { inquiry.unanswered_probes.saturating_add(1) };
            inquiry.waiters.retain(|waiter| !waiter.is_canceled());
            if inquiry.is_outage() {
                inquiry.announce(Finding::Down);
                pause = PROBE_IN_OUTAGE_EVERY;
            }
        }
    }

    /// A service that sheds the probe is at work, so that is an answer too.
    async fn probe(self: Rc<Self>, part: Probe) {
        if let Ok(()) | Err(Unanswered::Overloaded) = self.runtime.ask(&part).await {
            let ended = self.inquiries.borrow_mut().remove(&part);
            ended.into_iter().for_each(|mut inquiry| inquiry.announce(Finding::Up));
        }
    }
}
