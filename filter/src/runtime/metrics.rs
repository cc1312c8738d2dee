//! Counters, added up here and handed to Envoy on the tick, so that a request costs no hostcall.
//!
//! Envoy's counters have no labels, and Istio rewrites names with dots. So each is one flat name:
//! `weir_FAMILY__RULE__OUTCOME`.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
};

use crate::host::{abi::CounterId, vm};

/// An enum of the things that one family of counters counts. Each converts to its name.
pub trait Outcome: Into<&'static str> {
    const FAMILY: &'static str;
}

struct Counter {
    family: &'static str,
    outcome: &'static str,
    id: Option<CounterId>,
    unflushed: u64,
}

#[derive(Default)]
pub struct Metrics {
    /// Names come only from the config, so this is bounded.
    by_rule: RefCell<BTreeMap<String, Vec<Counter>>>,
    dirty: Cell<bool>,
}

impl Metrics {
    pub fn count<O: Outcome>(&self, rule: &str, outcome: O) {
        self.add(O::FAMILY, rule, outcome.into(), 1);
    }

    /// Makes a counter exist at zero, so that an alert sees its first rise.
    pub fn declare<O: Outcome>(&self, rule: &str, outcome: O) {
        self.add(O::FAMILY, rule, outcome.into(), 0);
    }

    fn add(&self, family: &'static str, rule: &str, outcome: &'static str, amount: u64) {
        self.dirty.set(true);
        let mut by_rule = self.by_rule.borrow_mut();
        let is_it = |counter: &&mut Counter| counter.outcome == outcome && counter.family == family;
        if let Some(counter) = by_rule.get_mut(rule).and_then(|own| own.iter_mut().find(is_it)) {
            counter.unflushed += amount;
            return;
        }
        let id = vm::define_counter(&format!("weir_{family}__{rule}__{outcome}"));
        let counter = Counter { family, outcome, id, unflushed: amount };
        by_rule.entry(rule.to_owned()).or_default().push(counter);
    }

    pub(super) fn is_dirty(&self) -> bool {
        self.dirty.get()
    }

    pub fn flush(&self) {
        if !self.dirty.take() {
            return;
        }
        for counter in self.by_rule.borrow_mut().values_mut().flatten() {
            if let (Some(id), amount @ 1..) = (counter.id, std::mem::take(&mut counter.unflushed)) {
                vm::add_to_counter(id, amount);
            }
        }
    }
}
