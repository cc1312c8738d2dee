//! Bounds what many callers hold between them, and shares it fairly.
//!
//! A caller may take more only while it would hold no more than is free. So whoever holds most is
//! refused first, and there is room for one who holds nothing. For new work, the last quarter does
//! not count as free: that is kept for work that was already accepted.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use rustc_hash::FxHashMap;

/// Stands for one caller. The default is everybody who is not yet known.
pub type Holder = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Refusing it loses nothing.
    New,
    Accepted,
}

/// Clones share one amount.
#[derive(Clone, Debug)]
pub struct Budget(Rc<Ledger>);

#[derive(Debug)]
struct Ledger {
    max: usize,
    used: Cell<usize>,
    /// Only those who hold something.
    by_holder: RefCell<FxHashMap<Holder, usize>>,
}

impl Budget {
    pub fn new(max: usize) -> Self {
        Self(Ledger { max, used: Cell::new(0), by_holder: RefCell::default() }.into())
    }

    /// One from which a single holder can take `max` for accepted work.
    pub fn for_one_holder(max: usize) -> Self {
        Self::new(2 * max)
    }

    pub fn used(&self) -> usize {
        self.0.used.get()
    }

    pub fn has_room(&self, holder: Holder, need: Need, amount: usize) -> bool {
        let size = if need == Need::New { self.0.max / 4 * 3 } else { self.0.max };
        let held = self.0.by_holder.borrow().get(&holder).copied().unwrap_or(0);
        held.saturating_add(amount) <= size.saturating_sub(self.used())
    }

    /// A reservation of nothing yet.
    pub fn reservation(&self, holder: Holder, need: Need) -> Reservation {
        Reservation { budget: self.clone(), holder, need, amount: 0 }
    }

    pub fn reserve(&self, holder: Holder, need: Need, amount: usize) -> Option<Reservation> {
        let mut reservation = self.reservation(holder, need);
        reservation.grow(amount).then_some(reservation)
    }
}

/// A part of a budget, which goes back to it when this is dropped.
#[derive(Debug)]
pub struct Reservation {
    budget: Budget,
    holder: Holder,
    need: Need,
    amount: usize,
}

impl Reservation {
    /// Says whether the budget had room.
    #[must_use]
    pub fn grow(&mut self, amount: usize) -> bool {
        let has_room = self.budget.has_room(self.holder, self.need, amount);
        if has_room {
            self.resize(self.amount + amount);
        }
        has_room
    }

    pub fn clear(&mut self) {
        self.resize(0);
    }

    pub fn reassign(&mut self, holder: Holder, need: Need) {
        let amount = self.amount;
        self.clear();
        (self.holder, self.need) = (holder, need);
        self.resize(amount);
    }

    fn resize(&mut self, new: usize) {
        let old = std::mem::replace(&mut self.amount, new);
        if old == new {
            return;
        }
        let Ledger { used, by_holder, .. } = &*self.budget.0;
        used.update(|used| used - old + new);
        let mut by_holder = by_holder.borrow_mut();
        let held = by_holder.entry(self.holder).or_default();
        *held = *held - old + new;
        if *held == 0 {
            by_holder.remove(&self.holder);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::{Budget, Need};

    #[test]
    fn whoever_holds_most_is_refused_first_and_accepted_work_last() {
        let budget = Budget::new(400);
        let fill =
            |holder, need| Vec::from_iter(std::iter::from_fn(|| budget.reserve(holder, need, 10)));
        let requests = fill(1, Need::New);
        assert_eq!(budget.used(), 150);
        let answers = fill(1, Need::Accepted);
        assert_eq!(budget.used(), 200);

        let others = fill(2, Need::New);
        assert_eq!(budget.used(), 250);
        assert!(budget.has_room(2, Need::Accepted, 100) && budget.has_room(3, Need::New, 50));
        drop((requests, answers, others));
        assert!(budget.used() == 0 && budget.0.by_holder.borrow().is_empty());
    }
}
