//! Tokens that are held for a packet before it is known whether they will be spent.

use std::time::Duration;

use weir_core::{digest::ShortDigest, limits::Selection, time::Instant};

use crate::{guards::limits::Held, host::clock};

const TERM: Duration = Duration::from_millis(500);

/// Dropped, it gives them back.
pub struct Advance {
    held: Held,
    costs: Vec<(ShortDigest, u32)>,
    pub ends: Instant,
}

impl Advance {
    /// Makes the charges such that they are only held.
    pub fn prepare(selection: &mut Selection) {
        for charge in &mut selection.charges {
            (charge.settles, charge.delay, charge.ban) = (true, 0, 0);
        }
    }

    pub fn new(held: Held) -> Self {
        let mut costs = Vec::new();
        held.for_each(|charge| costs.push((charge.key, std::mem::take(&mut charge.cost))));
        Self { held, costs, ends: clock::now() + TERM }
    }

    pub fn spend_all(self) {
        let mut costs = self.costs.iter();
        self.held.for_each(|charge| charge.cost = costs.next().map_or(0, |(_, cost)| *cost));
    }

    /// Says whether it covers these charges, and if so spends them.
    pub fn spend(mut self, selection: &Selection) -> bool {
        let Selection { charges, refusals, .. } = selection;
        let covers = refusals.is_empty()
            && charges
                .iter()
                .all(|it| self.costs.iter().any(|&(key, cost)| key == it.key && cost >= it.cost));
        for (key, cost) in &mut self.costs {
            *cost = charges.iter().find(|it| covers && it.key == *key).map_or(0, |it| it.cost);
        }
        self.spend_all();
        covers
    }
}
