//! Counters, added up here and handed to Envoy on the tick, so that a request costs no hostcall.
//!
//! Envoy's counters have no labels, and Istio rewrites names with dots. So each is one flat name:
//! `weir_FAMILY__RULE__OUTCOME`.

use std::cell::{Cell, OnceCell, RefCell};

use rustc_hash::FxHashMap;

use crate::host::{
    abi::{MetricId, MetricKind},
    vm,
};

/// An enum of the things that one family of counters counts. Each converts to its name.
pub trait Outcome: Into<&'static str> {
    const FAMILY: &'static str;
}

struct Counter {
    family: &'static str,
    outcome: &'static str,
    id: Option<MetricId>,
    unflushed: i64,
}

#[derive(Default)]
pub struct Metrics {
    /// Names come only from the config, so this is bounded.
    by_rule: RefCell<FxHashMap<String, Vec<Counter>>>,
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

    fn add(&self, family: &'static str, rule: &str, outcome: &'static str, amount: i64) {
        self.dirty.set(true);
        let mut by_rule = self.by_rule.borrow_mut();
        let is_it = |counter: &&mut Counter| counter.outcome == outcome && counter.family == family;
        if let Some(counter) = by_rule.get_mut(rule).and_then(|own| own.iter_mut().find(is_it)) {
            counter.unflushed += amount;
            return;
        }
        let id =
            vm::define_metric(MetricKind::Counter, &format!("weir_{family}__{rule}__{outcome}"));
        let counter = Counter { family, outcome, id, unflushed: amount };
        by_rule.entry(rule.to_owned()).or_default().push(counter);
    }

    pub(super) fn is_dirty(&self) -> bool {
        self.dirty.get()
    }

    pub(super) fn flush(&self) {
        if !self.dirty.take() {
            return;
        }
        for counter in self.by_rule.borrow_mut().values_mut().flatten() {
            if let (Some(id), amount @ 1..) = (counter.id, std::mem::take(&mut counter.unflushed)) {
                vm::add_to_metric(id, amount);
            }
        }
    }
}

/// This worker's part of a gauge that all workers add to.
pub(super) struct Gauge {
    name: &'static str,
    id: OnceCell<Option<MetricId>>,
    reported: Cell<usize>,
}

impl Gauge {
    pub fn new(name: &'static str) -> Self {
        Self { name, id: OnceCell::new(), reported: Cell::new(0) }
    }

    pub fn reported(&self) -> usize {
        self.reported.get()
    }

    pub fn report(&self, value: usize) {
        let change = value as i64 - self.reported.replace(value) as i64;
        if change != 0 {
            let id = self.id.get_or_init(|| vm::define_metric(MetricKind::Gauge, self.name));
            id.iter().for_each(|&id| vm::add_to_metric(id, change));
        }
    }
}
