//! Counts limits within one Envoy process, across its workers: with no service, and in an outage.
//!
//! Shared data is never freed, so counters live in a fixed set of buckets. One bucket is changed by
//! compare-and-swap. To change several at once, all but the last are first locked in the same way.

use std::{fmt::NumBuffer, rc::Rc, time::Duration};

use weir_core::{
    Micros, SECOND,
    config::Percent,
    digest::ShortDigest,
    limits::{self, Charges, Counter, OpenCounter, Quota, Ruling, Wait},
    refusal::{Reason, Refusal},
    wire,
};

use crate::{
    host::{abi::Versioned, clock, shared},
    runtime::Runtime,
};

const BUCKETS: u16 = 1 << 15;
const COUNTERS_PER_BUCKET: usize = 64;
/// A bucket is locked for microseconds, unless the kernel sets its worker's thread aside.
const SPINS: usize = 100;
const LOCK_PAUSE: Duration = Duration::from_millis(1);
const LOCK_TERM: Micros = SECOND;
/// Shared data outlives an upgrade of the module, so a new format takes a new prefix.
const PREFIX: &str = "weir/3/limits/";

/// Until when it is locked. Then each counter's key, when it is as good as new, and its encoding.
type Contents<'b> = (Micros, Vec<(&'b [u8], Micros, &'b [u8])>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// Another worker was at the same bucket.
    Contended,
    /// Making room would refill somebody's quota.
    Full,
}

pub struct LocalCounters {
    runtime: Rc<Runtime>,
    key_prefix: String,
    /// How much of each limit this process may admit.
    share: Percent,
}

impl LocalCounters {
    pub fn new(runtime: Rc<Runtime>, namespace: &str, share: Percent) -> Self {
        Self { runtime, key_prefix: [PREFIX, namespace, "/"].concat(), share }
    }

    pub async fn apply(&self, request: &Charges) -> Result<Ruling, Refusal> {
        let keys = Vec::from_iter(request.charges.iter().map(|charge| (charge.key, charge.quota)));
        let mut backoff = None;
        loop {
            let mut ruling = Ruling::default();
            match self.change(&keys, &mut |counters| ruling = limits::decide(request, counters)) {
                Ok(()) => return Ok(ruling),
                Err(Failure::Full) if request.charges.iter().all(|charge| !charge.enforced) => {
                    return Ok(ruling);
                }
                Err(Failure::Full) => break,
                Err(Failure::Contended) => {}
            }
            let begin = || {
                self.runtime.backoff(LOCK_PAUSE..=LOCK_PAUSE, Duration::from_micros(2 * LOCK_TERM))
            };
            if !Box::pin(backoff.get_or_insert_with(begin).wait()).await {
                break;
            }
        }
        Err(Reason::Overloaded.because("The proxy is counting more keys than it has room for."))
    }

    /// How many of a counter's tokens are taken now.
    pub fn used(&self, key: ShortDigest, quota: Quota) -> Option<u64> {
        let mut verdict = None;
        self.change(&[(key, quota)], &mut |open| {
            verdict = open.first().map(|it| it.verdict(Wait::None));
        })
        .ok()?;
        verdict.map(|verdict| verdict.size - verdict.remaining)
    }

    /// Changes all of the counters or none. `change` may run several times, and the last counts.
    pub fn change(
        &self,
        keys: &[(ShortDigest, Quota)],
        change: &mut dyn FnMut(&mut [OpenCounter]),
    ) -> Result<(), Failure> {
        let mut attempts = (0..SPINS).map(|_| self.try_change(keys, change));
        attempts
            .find(|result| *result != Err(Failure::Contended))
            .unwrap_or(Err(Failure::Contended))
    }

    fn try_change(
        &self,
        keys: &[(ShortDigest, Quota)],
        change: &mut dyn FnMut(&mut [OpenCounter]),
    ) -> Result<(), Failure> {
        let mut stored: Vec<(u16, String, Versioned)> = Vec::with_capacity(keys.len());
        for number in keys.iter().map(|(key, _)| bucket_of(key)) {
            if let Err(place) = stored.binary_search_by_key(&number, |(number, ..)| *number) {
                let name = [&self.key_prefix, number.format_into(&mut NumBuffer::new())].concat();
                let read = shared::read(&name).ok_or(Failure::Full)?;
                stored.insert(place, (number, name, read));
            }
        }
        let now = clock::fresh_now().as_micros();
        let mut buckets: Vec<Contents> = Vec::with_capacity(stored.len());
        for (.., read) in &stored {
            let (locked_until, mut counters): Contents =
                wire::decode(&read.value).unwrap_or_default();
            if locked_until > now {
                return Err(Failure::Contended);
            }
            counters.retain(|(_, expires, _)| *expires > now);
            buckets.push((0, counters));
        }

        let all = || buckets.iter().flat_map(|(_, counters)| counters);
        let old =
            Vec::from_iter(keys.iter().map(|(key, _)| all().find(|it| it.0 == key).map(|it| it.2)));
        let mut counters: Vec<Counter> = old
            .iter()
            .map(|bytes| bytes.and_then(|it| wire::decode(it).ok()).unwrap_or_default())
            .collect();
        let terms = keys.iter().map(|(_, quota)| quota.share(self.share).terms(now));
        let mut open =
            Vec::from_iter(counters.iter_mut().zip(terms).map(|(it, terms)| it.open(terms, now)));
        change(&mut open);
        let expiries = Vec::from_iter(open.iter().map(OpenCounter::expires));
        let new =
            Vec::from_iter(counters.iter().map(|it| (!it.is_new()).then(|| wire::encode(it))));
        if new.iter().map(Option::as_deref).eq(old) {
            return Ok(());
        }

        for ((number, ..), (_, counters)) in stored.iter().zip(&mut buckets) {
            let own = keys
                .iter()
                .zip(&expiries)
                .zip(&new)
                .filter(|(((key, _), _), _)| bucket_of(key) == *number);
            for (((key, _), expires), bytes) in own {
                counters.retain(|(other, ..)| other != key);
                counters.extend(bytes.as_deref().map(|bytes| (&key[..], *expires, bytes)));
            }
            if counters.len() > COUNTERS_PER_BUCKET {
                return Err(Failure::Full);
            }
        }
        commit(&stored, &buckets, now)
    }
}

fn commit(
    stored: &[(u16, String, Versioned)],
    new: &[Contents],
    now: Micros,
) -> Result<(), Failure> {
    let mut pairs = stored.iter().zip(new);
    let Some(((_, last_name, last_read), last_new)) = pairs.next_back() else { return Ok(()) };
    let lock = |((_, name, read), _): &(&(u16, String, Versioned), &Contents)| {
        let (_, counters): Contents = wire::decode(&read.value).unwrap_or_default();
        shared::try_replace(name, &wire::encode(&(now + LOCK_TERM, counters)), read.version)
            == Some(true)
    };
    let locked = Vec::from_iter(pairs.take_while(lock));
    let is_done = locked.len() + 1 == stored.len()
        && shared::try_replace(last_name, &wire::encode(last_new), last_read.version) == Some(true);
    for ((_, name, read), new) in locked {
        shared::set(name, &if is_done { wire::encode(new) } else { read.value.clone() });
    }
    is_done.ok_or(Failure::Contended)
}

fn bucket_of(&[high, low, ..]: &ShortDigest) -> u16 {
    u16::from_be_bytes([high, low]) % BUCKETS
}
