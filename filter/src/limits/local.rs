//! Counts limits within one Envoy process, across its workers: with no service, and in an outage.
//!
//! Shared data is never freed, so counters live in a fixed set of buckets.

use weir_core::{
    MILLISECOND, Micros, SECOND,
    config::Percent,
    digest::ShortDigest,
    limits::{self, Charge, Counter, Terms, Wait},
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
        let now = host::fresh_now();
        let mut counters = Vec::with_capacity(charges.len());
        for charge in charges {
            let (stored, terms) = (shared::get(&self.bucket_of(&charge.key)), self.terms(charge));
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
        self.take(charges, &verdicts);
        for (charge, (_, terms, counter)) in
            charges.iter().zip(&mut counters).filter(|(_, c)| c.0 == Wait::None)
        {
            counter.take(*terms, charge.cost, now);
        }
        Ok(counters.iter().map(verdict).collect())
    }

    /// Counts a request that was admitted, here or by the store.
    pub fn take(&self, charges: &[Charge], verdicts: &Verdicts) {
        if !limits::admits(charges, verdicts) {
            return;
        }
        let now = host::now();
        let taken = charges.iter().zip(verdicts).filter(|(_, v)| v.is_some_and(|v| !v.refuses()));
        for (charge, _) in taken {
            let terms = self.terms(charge);
            shared::update(&self.bucket_of(&charge.key), |stored| {
                let mut bucket = live_counters(&stored, now);
                let mut counter = Counter::at(remove(&mut bucket, &charge.key), terms, now);
                counter.take(terms, charge.cost, now);
                let (reset, encoded) =
                    (counter.verdict(terms, Wait::None, now).reset, wire::encode(&counter));
                bucket.push((&charge.key, now + reset, &encoded));
                (bucket.len() <= COUNTERS_PER_BUCKET).then(|| wire::encode(&bucket))
            });
        }
    }

    fn terms(&self, charge: &Charge) -> Terms {
        charge.quota.share(self.share).terms()
    }

    fn bucket_of(&self, &[high, low, ..]: &ShortDigest) -> String {
        let bucket = u16::from_be_bytes([high, low]) % BUCKETS;
        format!("{PREFIX}{}/{bucket}", self.worker.config.namespace)
    }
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
