//! Bounds what many holders keep between them.

use std::{cell::Cell, rc::Rc};

/// Clones share one amount.
#[derive(Clone, Debug)]
pub struct Budget {
    used: Rc<Cell<usize>>,
    max: usize,
}

impl Budget {
    pub fn new(max: usize) -> Self {
        Self { used: Rc::default(), max }
    }

    pub fn used(&self) -> usize {
        self.used.get()
    }

    /// A reservation of nothing yet.
    pub fn reservation(&self) -> Reservation {
        Reservation { budget: self.clone(), amount: 0 }
    }

    pub fn reserve(&self, amount: usize) -> Option<Reservation> {
        let mut reservation = self.reservation();
        reservation.grow(amount).then_some(reservation)
    }
}

/// A part of a budget, which goes back to it when this is dropped.
#[derive(Debug)]
pub struct Reservation {
    budget: Budget,
    amount: usize,
}

impl Reservation {
    /// Says whether the budget had room.
    #[must_use]
    pub fn grow(&mut self, amount: usize) -> bool {
        let Budget { used, max } = &self.budget;
        let has_room = amount <= max - used.get();
        if has_room {
            used.update(|used| used + amount);
            self.amount += amount;
        }
        has_room
    }

    pub fn clear(&mut self) {
        let amount = std::mem::take(&mut self.amount);
        self.budget.used.update(|used| used - amount);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.clear();
    }
}
