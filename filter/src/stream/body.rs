//! A copy of a body as it passes, within its own limit and within a budget for all bodies.

use weir_core::http::Headers;

use crate::runtime::{Budget, Holder, Need, Reservation};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overflow {
    OwnLimit,
    Budget,
}

#[derive(Debug)]
pub struct Body {
    /// `None` while nobody wants a copy.
    pub(super) limit: Option<usize>,
    bytes: Vec<u8>,
    pub(super) reservation: Reservation,
    pub overflow: Option<Overflow>,
    pub trailers: Headers,
    /// Of all that has passed, copied or not.
    pub length: usize,
    /// Whether Envoy has delivered any of it.
    pub started: bool,
    pub ended: bool,
}

impl Body {
    pub(super) fn new(budget: &Budget) -> Self {
        Self {
            limit: None,
            bytes: Vec::new(),
            reservation: budget.reservation(Holder::default(), Need::New),
            overflow: None,
            trailers: Headers::default(),
            length: 0,
            started: false,
            ended: false,
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn take_bytes(&mut self) -> Vec<u8> {
        self.reservation.clear();
        std::mem::take(&mut self.bytes)
    }

    /// `read` is called only if the chunk is to be copied.
    pub(super) fn add(&mut self, length: usize, read: impl FnOnce() -> Vec<u8>) {
        (self.started, self.length) = (true, self.length.saturating_add(length));
        let Some(limit) = self.limit.filter(|_| self.overflow.is_none()) else { return };
        if self.bytes.len().saturating_add(length) > limit {
            self.overflow = Some(Overflow::OwnLimit);
        } else if !self.reservation.grow(length) {
            self.overflow = Some(Overflow::Budget);
        } else if self.bytes.is_empty() {
            self.bytes = read();
        } else {
            self.bytes.append(&mut read());
        }
    }
}
