//! Deadlines for tasks, driven by Envoy's tick.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    future::poll_fn,
    mem::DropGuard,
    pin::pin,
    task::{Poll, Waker},
    time::Duration,
};

use futures_util::future::{Either, select};
use weir_core::time::Instant;

use crate::host::clock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimedOut;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Timer {
    due: Instant,
    /// Tells it from others that are due at the same time.
    number: u64,
}

#[derive(Default)]
pub struct Timers {
    waiting: RefCell<BTreeMap<Timer, Waker>>,
    created: Cell<u64>,
}

impl Timers {
    pub async fn sleep(&self, duration: Duration) {
        self.created.update(|count| count + 1);
        let timer = Timer { due: clock::now() + duration, number: self.created.get() };
        let _cancel = DropGuard::new(timer, |timer| drop(self.waiting.borrow_mut().remove(&timer)));
        poll_fn(|task| {
            if clock::now() >= timer.due {
                return Poll::Ready(());
            }
            self.waiting.borrow_mut().entry(timer).or_insert_with(|| task.waker().clone());
            Poll::Pending
        })
        .await;
    }

    pub async fn timeout<T>(
        &self,
        duration: Duration,
        work: impl Future<Output = T>,
    ) -> Result<T, TimedOut> {
        match select(pin!(work), pin!(self.sleep(duration))).await {
            Either::Left((output, _)) => Ok(output),
            Either::Right(_) => Err(TimedOut),
        }
    }

    pub(super) fn wake_due(&self) {
        let mut waiting = self.waiting.borrow_mut();
        while let Some(timer) = waiting.first_entry().filter(|it| it.key().due <= clock::now()) {
            timer.remove().wake();
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.borrow().is_empty()
    }
}
