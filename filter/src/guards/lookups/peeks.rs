//! Looks into the cache while a request still waits for its limits.
//!
//! That request may be refused, so a peek changes nothing, finds only small documents, and is paid
//! for out of credit that hits earn.

use std::{cell::Cell, rc::Rc};

use futures_channel::oneshot;
use weir_core::lookups::{CachePeek, CacheRead, Cached};

use crate::runtime::{Budget, Holder, Need, Reservation, Runtime};

/// Under way, or answered and not yet used.
const MAX_PEEKS: usize = 256;
/// So many hits pay for one peek that is of no use.
const PRICE: usize = 8;

pub struct Peeks {
    runtime: Rc<Runtime>,
    room: Budget,
    credit: Cell<usize>,
}

pub struct Peek {
    question: Rc<CachePeek>,
    reply: oneshot::Receiver<(Option<Cached>, Reservation)>,
}

impl Peeks {
    pub fn new(runtime: Rc<Runtime>) -> Self {
        Self { runtime, room: Budget::for_one_holder(MAX_PEEKS), credit: Cell::new(0) }
    }

    pub fn start(&self, read: impl FnOnce() -> Option<CacheRead>) -> Option<Peek> {
        let credit = self.credit.get().checked_sub(PRICE)?;
        let room = self.room.reserve(Holder::default(), Need::Accepted, 1)?;
        let question = Rc::new(CachePeek(read()?));
        self.credit.set(credit);
        let (runtime, asked, (sender, reply)) =
            (self.runtime.clone(), question.clone(), oneshot::channel());
        self.runtime.executor.spawn(async move {
            drop(sender.send((runtime.ask(&*asked).await.ok(), room)));
        });
        Some(Peek { question, reply })
    }

    /// The hit, if the peek was for this very read and found one.
    pub async fn finish(&self, peek: Peek, read: &CacheRead) -> Option<Cached> {
        let reply = (peek.question.0 == *read).then_some(peek.reply)?;
        let hit = reply.await.ok()?.0.filter(|found| matches!(found, Cached::Hit { .. }))?;
        self.earn(PRICE);
        Some(hit)
    }

    pub fn count_hit(&self, bytes: usize) {
        self.earn((bytes <= CachePeek::MAX_BYTES).into());
    }

    fn earn(&self, amount: usize) {
        self.credit.update(|credit| (credit + amount).min(MAX_PEEKS * PRICE));
    }
}
