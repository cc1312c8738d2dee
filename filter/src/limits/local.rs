//! Counts limits within one Envoy process, across its workers: with no service, and in an outage.
//!
//! Shared data is never freed, so counters live in a fixed set of buckets.

use std::cell::RefCell;

use weir_core::{
    MILLISECOND, Micros, SECOND,
    config::Percent,
    digest::ShortDigest,
    limits::{self, Charge, Counter, Terms, Verdict, Wait},
    refusal::{Reason, Refusal},
    wire,
};

use super::Verdicts;
use crate::{
    host::{self, shared},
    worker::Worker,
};

const BUCKETS: u16 = 1 << 15;
const COUNTERS_PER_BUCKET: usize = 64;
/// A holder keeps the lock for microseconds, unless the kernel sets its thread aside.
const SPINS: usize = 100;
const LOCK_LIFE: Micros = SECOND;
/// Shared data outlives an upgrade of the module, so a new format takes a new prefix.
const PREFIX: &str = "weir/1/limits/";

/// Each counter, encoded, with its key and the time when it is as good as new.
type Bucket<'b> = Vec<(&'b [u8], Micros, &'b [u8])>;

pub struct Counters<'w> {
    worker: &'w Worker,
    share: Percent,
}

impl<'w> Counters<'w> {
    pub fn new(worker: &'w Worker, share: Percent) -> Self {
        Self { worker, share }
    }

    /// Charges all of the limits or none.
    pub async fn charge(&self, charges: &[Charge]) -> Result<Verdicts, Refusal> {
        let lock = [PREFIX, &self.worker.config.namespace].concat();
        let give_up = host::now() + 2 * LOCK_LIFE;
        while !(0..SPINS).any(|_| shared::try_lock(&lock, LOCK_LIFE)) {
            if host::now() > give_up {
                return Err(overloaded());
            }
            self.worker.timers.sleep(MILLISECOND).await;
        }
        let verdicts = self.decide(charges);
        shared::hold_lock_for(&lock, 0);
        verdicts
    }

    fn decide(&self, charges: &[Charge]) -> Result<Verdicts, Refusal> {
        let (namespace, admitted) = (&self.worker.config.namespace, &self.worker.admitted);
        admitted.write(namespace);
        let now = host::fresh_now();
        let mut counters = Vec::with_capacity(charges.len());
        for charge in charges {
            let (stored, terms) =
                (shared::get(&bucket_of(namespace, &charge.key)), self.terms(charge));
            let mut bucket = live_counters(&stored, now);
            let counter = Counter::at(remove(&mut bucket, &charge.key), terms, now);
            // Making room would refill somebody's quota.
            if charge.enforced && bucket.len() >= COUNTERS_PER_BUCKET {
                return Err(overloaded());
            }
            counters.push((counter.wait(terms, charge.cost, now), terms, counter));
        }
        let verdict = |(wait, terms, counter): &(Wait, Terms, Counter)| {
            Some(counter.verdict(*terms, *wait, now))
        };
        let verdicts: Verdicts = counters.iter().map(verdict).collect();
        if !limits::admits(charges, &verdicts) {
            return Ok(verdicts);
        }
        self.note(charges, &verdicts);
        admitted.write(namespace);
        for (charge, (_, terms, counter)) in
            charges.iter().zip(&mut counters).filter(|(_, c)| c.0 == Wait::None)
        {
            counter.take(*terms, charge.cost, now);
        }
        Ok(counters.iter().map(verdict).collect())
    }

    /// Notes a request that was admitted, here or by the store, for [`Admitted::write`].
    pub fn note(&self, charges: &[Charge], verdicts: &Verdicts) {
        if limits::admits(charges, verdicts) {
            let passed = |verdict: &Option<Verdict>| verdict.is_some_and(|v| !v.refuses());
            let taken = charges.iter().zip(verdicts).filter(|(_, verdict)| passed(verdict));
            let tokens = taken.map(|(charge, _)| (charge.key, self.terms(charge), charge.cost));
            self.worker.admitted.0.borrow_mut().extend(tokens);
        }
    }

    fn terms(&self, charge: &Charge) -> Terms {
        charge.quota.share(self.share).terms()
    }
}

/// Tokens that were taken in this callback. Requests share wide limits, so writing them together
/// touches each counter once.
#[derive(Default)]
pub struct Admitted(RefCell<Vec<(ShortDigest, Terms, u32)>>);

impl Admitted {
    pub fn write(&self, namespace: &str) {
        let mut admitted = self.0.borrow_mut();
        admitted.sort_unstable_by_key(|(key, ..)| u128::from_ne_bytes(*key));
        for same_key in admitted.chunk_by(|a, b| a.0 == b.0) {
            let Some((key, terms, _)) = same_key.first() else { continue };
            let cost = same_key.iter().fold(0, |sum, (.., cost)| cost.saturating_add(sum));
            take(namespace, key, *terms, cost);
        }
        admitted.clear();
    }
}

fn take(namespace: &str, key: &ShortDigest, terms: Terms, cost: u32) {
    let now = host::now();
    shared::update(&bucket_of(namespace, key), |stored| {
        let mut bucket = live_counters(&stored, now);
        let mut counter = Counter::at(remove(&mut bucket, key), terms, now);
        counter.take(terms, cost, now);
        let encoded = wire::encode(&counter);
        bucket.push((key, now + counter.verdict(terms, Wait::None, now).reset, &encoded));
        (bucket.len() <= COUNTERS_PER_BUCKET).then(|| wire::encode(&bucket))
    });
}

fn bucket_of(namespace: &str, &[high, low, ..]: &ShortDigest) -> String {
    let bucket = u16::from_be_bytes([high, low]) % BUCKETS;
    [PREFIX, namespace, "/", itoa::Buffer::new().format(bucket)].concat()
}

fn live_counters(stored: &[u8], now: Micros) -> Bucket<'_> {
    let mut bucket: Bucket = wire::decode(stored).unwrap_or_default();
    bucket.retain(|(_, expires, _)| *expires > now);
    bucket
}

fn remove(bucket: &mut Bucket, key: &ShortDigest) -> Option<Counter> {
    let place = bucket.iter().position(|(other, ..)| other == key)?;
    wire::decode(bucket.swap_remove(place).2).ok()
}

fn overloaded() -> Refusal {
    Reason::Overloaded.because("The proxy is counting more keys than it has room for.")
}
