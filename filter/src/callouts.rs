//! HTTP calls out of the filter.
//!
//! They are sent from the root context, because the SDK drops the reply to a stream that has gone.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

use futures_channel::oneshot;
use weir_core::{
    Micros,
    http::{Answer, Headers},
};

use crate::host;

pub struct Call {
    pub cluster: String,
    /// Envoy ends the call by then, with a 504 of its own.
    pub timeout: Micros,
    pub headers: Headers,
    pub body: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The cluster is unknown, has no healthy host, or is at its circuit breaker.
    NotSent,
    Reset,
}

type Reply = oneshot::Sender<Result<Answer, Failure>>;

#[derive(Default)]
pub struct Callouts {
    unsent: RefCell<Vec<(Rc<Call>, Reply)>>,
    in_flight: RefCell<BTreeMap<u32, Reply>>,
}

impl Callouts {
    pub async fn call(&self, call: Rc<Call>) -> Result<Answer, Failure> {
        let (reply, replied) = oneshot::channel();
        self.unsent.borrow_mut().push((call, reply));
        replied.await.unwrap_or(Err(Failure::Reset))
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.borrow().is_empty()
    }

    pub fn send(&self) {
        for (call, reply) in self.unsent.take() {
            match host::http::call(&call) {
                Some(token) => drop(self.in_flight.borrow_mut().insert(token, reply)),
                None => drop(reply.send(Err(Failure::NotSent))),
            }
        }
    }

    pub fn finish(&self, token: u32, answer: Option<Answer>) {
        if let Some(reply) = self.in_flight.borrow_mut().remove(&token) {
            drop(reply.send(answer.ok_or(Failure::Reset)));
        }
    }
}
