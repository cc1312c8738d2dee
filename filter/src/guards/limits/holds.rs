//! Keeps the slots and the unsettled charges of the requests that are in flight.

use std::{cell::RefCell, rc::Rc, time::Duration};

use rustc_hash::FxHashMap;
use weir_core::{
    limits::{Action, Charge, Charges, HOLD_TERM, HoldId},
    outage::Probe,
    time::Instant,
};

use super::store::{Place, Store};
use crate::{
    host::clock,
    runtime::{Chore, Runtime},
};

/// So that three renewals in a row may fail.
const RENEW_AFTER: Duration = Duration::from_micros(HOLD_TERM / 4);
/// Well within an inquiry, so that slots are counted locally before an outage begins.
const LOOK_EVERY: Duration = Duration::from_millis(250);
const MAX_RENEWALS_AT_ONCE: usize = 8192;

struct Entry {
    charges: Vec<Charge>,
    place: Place,
    renew_at: Instant,
}

pub struct Holds {
    runtime: Rc<Runtime>,
    store: Rc<Store>,
    chore: Chore,
    open: RefCell<FxHashMap<HoldId, Entry>>,
}

/// One request's holds. They are settled when this is dropped.
pub struct Held {
    holds: Rc<Holds>,
    id: HoldId,
}

impl Holds {
    pub fn new(runtime: Rc<Runtime>, store: Rc<Store>) -> Self {
        Self {
            chore: Chore::optional(runtime.clone(), LOOK_EVERY),
            runtime,
            store,
            open: RefCell::default(),
        }
    }

    pub fn keep(self: &Rc<Self>, id: HoldId, charges: Vec<Charge>, place: Place) -> Held {
        let mut open = self.open.borrow_mut();
        self.chore.start(self, Self::renew_due);
        open.insert(id, Entry { charges, place, renew_at: clock::now() + RENEW_AFTER });
        Held { holds: self.clone(), id }
    }

    fn renew_due(self: &Rc<Self>) -> bool {
        let (now, may_fall_back) =
            (clock::now(), self.store.falls_back() && self.store.outages.is_in_doubt());
        let lacks_local = |entry: &Entry| {
            may_fall_back && !entry.place.is_local && entry.charges.iter().any(Charge::is_slot)
        };
        let mut open = self.open.borrow_mut();
        let due = open.iter_mut().filter(|(_, entry)| entry.renew_at <= now || lacks_local(entry));
        for (id, entry) in due.take(MAX_RENEWALS_AT_ONCE) {
            entry.place.is_local |= lacks_local(entry);
            entry.place.is_in_store = self.runtime.service.is_some();
            entry.renew_at = now + RENEW_AFTER;
            let request =
                Charges { charges: entry.charges.clone(), id: *id, action: Action::Renew };
            self.runtime.executor.spawn(self.clone().renew(request, entry.place));
        }
        !open.is_empty()
    }

    async fn renew(self: Rc<Self>, mut request: Charges, place: Place) {
        if place.is_local {
            Box::pin(self.store.apply_locally(&request)).await.ok();
        }
        if place.is_in_store {
            self.store.outages.ask(&request, &Probe::of(&request.charges)).await.ok();
        }
        // The renewal may have come after the settlement, and so put a slot back.
        request.charges.retain(Charge::is_slot);
        if !request.charges.is_empty() && !self.open.borrow().contains_key(&request.id) {
            self.store.settle(Charges { action: Action::SETTLE, ..request }, place);
        }
    }
}

impl Held {
    /// Shows each charge. Unless `visit` changes its cost, that is what it is settled to.
    pub fn for_each(&self, visit: impl FnMut(&mut Charge)) {
        let mut open = self.holds.open.borrow_mut();
        open.get_mut(&self.id).into_iter().flat_map(|entry| &mut entry.charges).for_each(visit);
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Some(Entry { charges, place, .. }) = self.holds.open.borrow_mut().remove(&self.id) {
            let request = Charges { charges, id: self.id, action: Action::SETTLE };
            self.holds.store.settle(request, place);
        }
    }
}
