//! HTTP calls out of the filter.
//!
//! They are sent from the root context, because the SDK drops the reply to a stream that has gone.

use std::{cell::RefCell, rc::Rc};

use futures_channel::oneshot;
use rustc_hash::FxHashMap;
use weir_core::http::Answer;

use crate::host::{
    abi::{Callout, CalloutId},
    callout,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CalloutError {
    /// The cluster is unknown, has no healthy host, or is at its circuit breaker.
    NotSent,
    Reset,
}

type Waiter = oneshot::Sender<Result<Answer, CalloutError>>;

#[derive(Default)]
pub struct Callouts {
    unsent: RefCell<Vec<(Rc<Callout>, Waiter)>>,
    in_flight: RefCell<FxHashMap<CalloutId, Waiter>>,
}

impl Callouts {
    pub async fn call(&self, callout: Rc<Callout>) -> Result<Answer, CalloutError> {
        let (waiter, reply) = oneshot::channel();
        self.unsent.borrow_mut().push((callout, waiter));
        reply.await.unwrap_or(Err(CalloutError::Reset))
    }

    /// Hands a reply to whoever waits for it. `None` is a reset.
    pub fn finish(&self, id: CalloutId, answer: Option<Answer>) {
        if let Some(waiter) = self.in_flight.borrow_mut().remove(&id) {
            drop(waiter.send(answer.ok_or(CalloutError::Reset)));
        }
    }

    pub(super) fn has_unsent(&self) -> bool {
        !self.unsent.borrow().is_empty()
    }

    pub(super) fn send_unsent(&self) {
        for (unsent, waiter) in self.unsent.take() {
            match callout::start(&unsent) {
                Some(id) => drop(self.in_flight.borrow_mut().insert(id, waiter)),
                None => drop(waiter.send(Err(CalloutError::NotSent))),
            }
        }
    }
}
