//! A copy of a body as it passes, within its own limit and within the VM's.

use std::cell::Cell;

use weir_core::http::Headers;

/// All bodies together. A VM that runs out of memory traps, and its paused requests never end.
const BUDGET_BYTES: usize = 256 << 20;

thread_local! {
    static HELD_BYTES: Cell<usize> = const { Cell::new(0) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overflow {
    OwnLimit,
    Budget,
}

#[derive(Debug, Default)]
pub struct Body {
    /// `None` while nobody wants a copy.
    pub(super) limit: Option<usize>,
    bytes: Vec<u8>,
    pub overflow: Option<Overflow>,
    pub trailers: Headers,
    /// Of all that has passed, copied or not.
    pub length: usize,
    /// Whether Envoy has delivered any of it.
    pub started: bool,
    pub ended: bool,
}

impl Body {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn take_bytes(&mut self) -> Vec<u8> {
        HELD_BYTES.with(|held| held.update(|bytes| bytes - self.bytes.len()));
        std::mem::take(&mut self.bytes)
    }

    pub(super) fn add(&mut self, length: usize, read: impl FnOnce() -> Vec<u8>) {
        (self.started, self.length) = (true, self.length.saturating_add(length));
        let Some(limit) = self.limit.filter(|_| self.overflow.is_none()) else { return };
        if self.bytes.len().saturating_add(length) > limit {
            self.overflow = Some(Overflow::OwnLimit);
        } else if HELD_BYTES.get() + length > BUDGET_BYTES {
            self.overflow = Some(Overflow::Budget);
        } else {
            let mut chunk = read();
            HELD_BYTES.with(|held| held.update(|bytes| bytes + chunk.len()));
            if self.bytes.is_empty() { self.bytes = chunk } else { self.bytes.append(&mut chunk) }
        }
    }
}

impl Drop for Body {
    fn drop(&mut self) {
        self.take_bytes();
    }
}
