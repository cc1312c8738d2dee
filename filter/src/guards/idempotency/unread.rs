//! Bounds the large detached answers that may lie unread in Envoy's buffers.
//!
//! A detached answer goes to the client in one piece, with no flow control, and nothing tells the
//! filter when it has been read. So a large one counts until Envoy would close an idle connection.

use std::{cell::RefCell, collections::VecDeque, time::Duration};

use weir_core::time::Instant;

use crate::{
    host::clock,
    runtime::{Budget, Holder, Need, Reservation},
};

const BUDGET_BYTES: usize = 256 << 20;
const COUNTS_FOR: Duration = Duration::from_secs(3600);

pub struct UnreadAnswers {
    budget: Budget,
    /// Each with when it stops counting, oldest first.
    answers: RefCell<VecDeque<(Instant, Reservation)>>,
}

impl Default for UnreadAnswers {
    fn default() -> Self {
        Self { budget: Budget::new(BUDGET_BYTES), answers: RefCell::default() }
    }
}

impl UnreadAnswers {
    /// Whether another of this caller's requests may be detached.
    pub fn has_room_for(&self, caller: Holder) -> bool {
        let mut answers = self.answers.borrow_mut();
        while answers.pop_front_if(|(until, _)| *until <= clock::now()).is_some() {}
        self.budget.has_room(caller, Need::New, 1)
    }

    /// Says whether there was room.
    pub fn add(&self, caller: Holder, bytes: usize) -> bool {
        let Some(room) = self.budget.reserve(caller, Need::Accepted, bytes) else { return false };
        self.answers.borrow_mut().push_back((clock::now() + COUNTS_FOR, room));
        true
    }
}
