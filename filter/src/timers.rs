//! Deadlines for tasks, driven by Envoy's tick.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    future::poll_fn,
    pin::pin,
    task::{Poll, Waker},
};

use futures_util::future::{Either, select};
use weir_core::Micros;

use crate::host;

/// When it is due, and a number that tells it from others due then.
type Key = (Micros, u64);

#[derive(Default)]
pub struct Timers {
    waiting: RefCell<BTreeMap<Key, Waker>>,
    made: Cell<u64>,
}

struct Registration<'t>(&'t Timers, Key);

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.0.waiting.borrow_mut().remove(&self.1);
    }
}

impl Timers {
    pub async fn sleep(&self, span: Micros) {
        self.made.update(|count| count + 1);
        let timer = Registration(self, (host::now() + span, self.made.get()));
        poll_fn(|task| {
            if host::now() >= timer.1.0 {
                return Poll::Ready(());
            }
            self.waiting.borrow_mut().entry(timer.1).or_insert_with(|| task.waker().clone());
            Poll::Pending
        })
        .await;
    }

    /// `None` if the time ran out first.
    pub async fn within<T>(&self, span: Micros, work: impl Future<Output = T>) -> Option<T> {
        match select(pin!(work), pin!(self.sleep(span))).await {
            Either::Left((output, _)) => Some(output),
            Either::Right(_) => None,
        }
    }

    pub fn wake_due(&self) {
        let mut waiting = self.waiting.borrow_mut();
        while let Some(due) = waiting.first_entry().filter(|timer| timer.key().0 <= host::now()) {
            due.remove().wake();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.borrow().is_empty()
    }
}
