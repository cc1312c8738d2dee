//! Counts limits within one Envoy process, across its workers: with no service, and in an outage.
//!
//! Shared data is never freed, so counters live in a fixed set of buckets.

use std::{cell::RefCell, rc::Rc, time::Duration};

use weir_core::{
    Micros,
    config::Percent,
    digest::ShortDigest,
    limits::{self, Charge, Counter, Terms, Verdict, Verdicts, Wait},
    refusal::{Reason, Refusal},
    wire,
};

use crate::{
    host::{
        clock,
        shared::{self, TimedLock},
    },
    runtime::Runtime,
};

const BUCKETS: u16 = 1 << 15;
const COUNTERS_PER_BUCKET: usize = 64;
/// A holder keeps the lock for microseconds, unless the kernel sets its thread aside.
const LOCK_SPINS: usize = 100;
const LOCK_PAUSE: Duration = Duration::from_millis(1);
const LOCK_TERM: Duration = Duration::from_secs(1);
/// Shared data outlives an upgrade of the module, so a new format takes a new prefix.
const PREFIX: &str = "weir/2/limits/";

/// Each counter's key, the time when it is as good as new, and its encoding.
type Bucket<'b> = Vec<(&'b [u8], Micros, &'b [u8])>;

struct Taken {
    key: ShortDigest,
    terms: Terms,
    cost: u32,
    /// What the store then said was left.
    store: Option<Verdict>,
}

pub struct LocalCounters {
    runtime: Rc<Runtime>,
    /// Its key also starts those of the buckets.
    lock: TimedLock,
    /// How much of each limit this process may admit.
    share: Percent,
    /// Requests share wide limits, so writing a callback's tokens together saves hostcalls.
    unflushed: RefCell<Vec<Taken>>,
}

impl LocalCounters {
    pub fn new(runtime: Rc<Runtime>, namespace: &str, share: Percent) -> Self {
        let lock = TimedLock([PREFIX, namespace].concat());
        Self { runtime, lock, share, unflushed: RefCell::default() }
    }

    /// Charges all of the limits or none.
    pub async fn charge(&self, charges: &[Charge]) -> Result<Verdicts, Refusal> {
        let mut backoff = self.runtime.backoff(LOCK_PAUSE..=LOCK_PAUSE, 2 * LOCK_TERM);
        while !(0..LOCK_SPINS).any(|_| self.lock.try_take(LOCK_TERM)) {
            if !backoff.wait().await {
                return Err(overloaded());
            }
        }
        let verdicts = self.decide(charges);
        self.lock.release();
        verdicts
    }

    fn decide(&self, charges: &[Charge]) -> Result<Verdicts, Refusal> {
        self.flush();
        let now = clock::fresh_now().as_micros();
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
        for (charge, _) in limits::taken(charges, &verdicts) {
            self.write(&Taken {
                key: charge.key,
                terms: self.terms(charge),
                cost: charge.cost,
                store: None,
            });
        }
        for (charge, (wait, terms, counter)) in charges.iter().zip(&mut counters) {
            if *wait == Wait::None {
                counter.take(*terms, charge.cost, now);
            }
        }
        Ok(counters.iter().map(verdict).collect())
    }

    /// How many of a counter's tokens are taken now.
    pub fn used(&self, charge: &Charge) -> u32 {
        let (stored, terms) = (shared::get(&self.bucket_of(&charge.key)), self.terms(charge));
        let now = clock::now().as_micros();
        let counter =
            Counter::at(remove(&mut live_counters(&stored, now), &charge.key), terms, now);
        let Verdict { size, remaining, .. } = counter.verdict(terms, Wait::None, now);
        size - remaining
    }

    /// Notes what the store decided, at the next [`Self::flush`], so that an outage starts from there.
    pub fn follow_store(&self, charges: &[Charge], verdicts: &Verdicts, is_counted: bool) {
        let is_new = !is_counted && limits::admits(charges, verdicts);
        for (charge, &store) in charges.iter().zip(verdicts).filter(|(_, it)| it.is_some()) {
            let cost =
                if is_new && store.is_some_and(|it| !it.refuses()) { charge.cost } else { 0 };
            self.unflushed.borrow_mut().push(Taken {
                key: charge.key,
                terms: self.terms(charge),
                cost,
                store,
            });
        }
    }

    pub fn flush(&self) {
        let mut unflushed = self.unflushed.borrow_mut();
        unflushed.sort_unstable_by_key(|taken| u128::from_ne_bytes(taken.key));
        for same_key in unflushed.chunk_by(|a, b| a.key == b.key) {
            let Some(first) = same_key.first() else { continue };
            let cost = same_key.iter().fold(0, |sum, taken| taken.cost.saturating_add(sum));
            let store =
                same_key.iter().filter_map(|taken| taken.store).min_by_key(|it| it.remaining);
            self.write(&Taken { cost, store, ..*first });
        }
        unflushed.clear();
    }

    fn write(&self, &Taken { ref key, terms, cost, store }: &Taken) {
        let now = clock::now().as_micros();
        shared::update(&self.bucket_of(key), |stored| {
            let mut bucket = live_counters(&stored, now);
            let mut counter = Counter::at(remove(&mut bucket, key), terms, now);
            counter.take(terms, cost, now);
            store.inspect(|store| counter.catch_up(terms, store, now));
            let encoded = wire::encode(&counter);
            bucket.push((key, now + counter.verdict(terms, Wait::None, now).reset, &encoded));
            (bucket.len() <= COUNTERS_PER_BUCKET).then(|| wire::encode(&bucket))
        });
    }

    fn terms(&self, charge: &Charge) -> Terms {
        charge.quota.share(self.share).terms()
    }

    fn bucket_of(&self, &[high, low, ..]: &ShortDigest) -> String {
        let bucket = u16::from_be_bytes([high, low]) % BUCKETS;
        [&self.lock.0, "/", itoa::Buffer::new().format(bucket)].concat()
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
