//! Tokens that are held for packets before it is known whether they will be spent.

use std::time::Duration;

use weir_core::{
    limits::{Charge, Selection},
    time::Instant,
};

use crate::{guards::limits::Held, host::clock};

const TERM: Duration = Duration::from_millis(500);
/// Tokens count from when they are settled, so that must come soon after the first is spent.
const TERM_ONCE_USED: Duration = Duration::from_millis(20);

/// Dropped, it gives back what has not been spent.
pub struct Advance {
    /// Each charge's cost is what has been spent.
    held: Held,
    /// Each charge's cost is what is left.
    left: Vec<Charge>,
    pub ends: Instant,
}

impl Advance {
    /// Makes the charges such that they are only held, for this many packets.
    pub fn prepare(selection: &mut Selection, packets: u32) {
        for charge in &mut selection.charges {
            (charge.settles, charge.delay, charge.ban) = (true, 0, 0);
            charge.cost = charge.cost.saturating_mul(packets);
        }
    }

    pub fn new(held: Held) -> Self {
        let mut left = Vec::new();
        held.for_each(|charge| {
            left.push(charge.clone());
            charge.cost = 0;
        });
        Self { held, left, ends: clock::now() + TERM }
    }

    pub fn spend_all(mut self) {
        self.spend(&self.left.clone());
    }

    /// Says whether it covers these charges, and if so spends them.
    pub fn spend(&mut self, charges: &[Charge]) -> bool {
        let is_left =
            |it: &Charge| self.left.iter().any(|own| own.key == it.key && own.cost >= it.cost);
        if !charges.iter().all(is_left) {
            return false;
        }
        let cost =
            |own: &Charge| charges.iter().find(|it| it.key == own.key).map_or(0, |it| it.cost);
        self.left.iter_mut().for_each(|own| own.cost -= cost(own));
        self.held.for_each(|own| own.cost += cost(own));
        self.ends = self.ends.min(clock::now() + TERM_ONCE_USED);
        true
    }
}
