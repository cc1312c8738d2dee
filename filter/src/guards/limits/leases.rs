//! Admits the requests of a busy key from tokens that were paid for in advance.
//!
//! The store holds a lease's tokens, so they neither refill nor go to anybody else, until the worker
//! says how many it has spent. A lease is timed from before it was asked for.

use std::{cell::RefCell, rc::Rc, time::Duration};

use rustc_hash::FxHashMap;
use weir_core::{
    Micros, SECOND,
    limits::{Action, Algorithm, Charge, Charges, HoldId, Ruling, Verdict, Verdicts},
    time::{Instant, micros},
};

use super::store::{Place, Store};
use crate::{
    host::clock,
    runtime::{Chore, Runtime},
};

pub const TERM: Duration = Duration::from_millis(400);
/// In this last part of its term, or with this part of its tokens left, a lease is renewed.
const RENEW_IN_LAST: u32 = 4;
/// A lease that is not used for this long is given back early.
const MAX_IDLE: Duration = Duration::from_millis(120);
pub const SWEEP_EVERY: Duration = Duration::from_millis(30);
/// A key is busy from this many requests in one term.
const BUSY_FROM: u32 = 4;
/// A window counts leased tokens from when they are reported, up to a term after they were spent.
/// In one shorter than this, that would refuse a key that is well within its limit.
const SHORT_WINDOW: Micros = 20 * SECOND;
/// So a short one is leased only by a worker that takes at most this fraction of it.
const SHORT_WINDOW_FRACTION: u64 = 8;
const MAX_SIZE: u32 = 1 << 16;
const MAX_LEASES: usize = 1 << 14;
const RATE_SLOTS: usize = 1 << 14;

/// Stands for the counters of one request.
type SetKey = u64;

/// How often one set of counters has lately been charged. Sets that share a slot take turns in it.
#[derive(Clone, Copy, Default)]
struct Rate {
    key: SetKey,
    since: Instant,
    count: u32,
    count_before: u32,
    /// No lease is asked for until then, because another request is asking.
    asking_until: Instant,
}

struct Lease {
    /// Each `cost` is what has been spent.
    charges: Vec<Charge>,
    /// For each charge, the tokens that were granted.
    granted: Vec<u32>,
    verdicts: Verdicts,
    id: HoldId,
    place: Place,
    requests: u32,
    ends: Instant,
    last_used: Instant,
}

pub enum Offer {
    Decided(Verdicts),
    /// Ask the store, and for a lease of this size.
    Ask(u32),
}

pub struct Leases {
    store: Rc<Store>,
    rates: RefCell<Vec<Rate>>,
    chore: Chore,
    held: RefCell<FxHashMap<SetKey, Lease>>,
}

/// `None` if the charges cannot be leased. Those of two slots are decided one after the other.
/// Leased tokens refill a little late, which must not earn a key a ban.
fn set_key(charges: &[Charge]) -> Option<SetKey> {
    let is_sharded = charges.first()?.shard.is_some();
    charges.iter().try_fold(0, |key: SetKey, charge| {
        let own = SetKey::from_ne_bytes(*charge.key.first_chunk()?);
        (!charge.settles && charge.ban == 0 && charge.shard.is_some() == is_sharded)
            .then_some(key.rotate_left(7) ^ own)
    })
}

impl Leases {
    pub fn new(runtime: Rc<Runtime>, store: Rc<Store>) -> Self {
        Self {
            chore: Chore::new(runtime, SWEEP_EVERY),
            store,
            rates: RefCell::default(),
            held: RefCell::default(),
        }
    }

    /// The request that renews a lease waits for the store, while the others go on with the old one.
    pub fn offer(&self, charges: &[Charge]) -> Offer {
        let Some(key) = set_key(charges) else { return Offer::Ask(0) };
        let (now, mut rates, mut held) =
            (clock::now(), self.rates.borrow_mut(), self.held.borrow_mut());
        rates.resize(RATE_SLOTS, Rate::default());
        let Some(rate) = rates.get_mut(key as usize % RATE_SLOTS) else { return Offer::Ask(0) };
        let size = rate.count_request(key, now);

        let has_room = held.len() < MAX_LEASES;
        let lease = held.get_mut(&key).filter(|lease| lease.covers(charges, now));
        let needs_new = lease.as_ref().map_or(has_room, |lease| lease.is_running_out(now));
        let size = if charges.iter().any(|it| rate.may_fill(it)) { 0 } else { size };
        if needs_new && size > 0 && rate.asking_until <= now && !self.store.is_owed(charges) {
            rate.asking_until = now + TERM / RENEW_IN_LAST;
            return Offer::Ask(size);
        }
        lease.map_or(Offer::Ask(0), |lease| Offer::Decided(lease.spend(charges, now)))
    }

    /// For a request that the store has refused, perhaps because of this worker's own lease.
    pub fn spend(&self, charges: &[Charge]) -> Option<Verdicts> {
        let (now, mut held) = (clock::now(), self.held.borrow_mut());
        let lease = held.get_mut(&set_key(charges)?).filter(|lease| lease.covers(charges, now))?;
        Some(lease.spend(charges, now))
    }

    /// Takes up the lease that came with a ruling, and adds its tokens to what that says is left.
    pub fn add(
        self: &Rc<Self>,
        request: &Charges,
        ruling: &mut Ruling,
        place: Place,
        asked: Instant,
    ) {
        let Some(key) = set_key(&request.charges) else { return };
        let unspent = |charge: &Charge| Charge { cost: 0, refused_locally: 0, ..charge.clone() };
        let lease = Lease {
            charges: request.charges.iter().map(unspent).collect(),
            granted: request
                .charges
                .iter()
                .map(|it| it.cost.saturating_mul(ruling.lease))
                .collect(),
            verdicts: std::mem::take(&mut ruling.verdicts),
            id: request.id,
            place,
            requests: 0,
            ends: asked + TERM,
            last_used: clock::now(),
        };
        ruling.verdicts = lease.verdicts();
        let mut held = self.held.borrow_mut();
        self.chore.start(self, Self::sweep);
        held.insert(key, lease).into_iter().for_each(|old| self.give_back(old));
        let mut rates = self.rates.borrow_mut();
        rates
            .get_mut(key as usize % RATE_SLOTS)
            .into_iter()
            .for_each(|rate| rate.asking_until = asked);
    }

    fn sweep(self: &Rc<Self>) -> bool {
        let is_over = |lease: &Lease| lease.ends.min(lease.last_used + MAX_IDLE) <= clock::now();
        let mut held = self.held.borrow_mut();
        held.extract_if(|_, lease| is_over(lease)).for_each(|(_, lease)| self.give_back(lease));
        !held.is_empty()
    }

    fn give_back(&self, Lease { charges, id, place, requests, .. }: Lease) {
        self.store.settle(
            Charges { charges, id, action: Action::Settle { leased: requests, age_ms: 0 } },
            place,
        );
    }
}

impl Rate {
    /// Whether it is a short window that this rate may come near to filling.
    fn may_fill(&self, Charge { quota, cost, .. }: &Charge) -> bool {
        let per_term = u64::from(self.count.max(self.count_before)).saturating_mul((*cost).into());
        let per_period = per_term.saturating_mul(quota.period()) / micros(TERM);
        quota.algorithm() == Algorithm::Window
            && quota.period() < SHORT_WINDOW
            && (self.count_before == 0 || per_period > quota.size() / SHORT_WINDOW_FRACTION)
    }

    /// Gives the size of lease that would last a term, with room to grow.
    fn count_request(&mut self, key: SetKey, now: Instant) -> u32 {
        if self.key != key || now >= self.since + 2 * TERM {
            *self = Self { key, since: now, ..Self::default() };
        } else if now >= self.since + TERM {
            *self = Self { since: now, count: 0, count_before: self.count, ..*self };
        }
        self.count = self.count.saturating_add(1);
        let recent = self.count.max(self.count_before);
        if recent < BUSY_FROM { 0 } else { recent.min(MAX_SIZE / 2) * 2 }
    }
}

impl Lease {
    fn left(&self) -> impl Iterator<Item = u32> {
        self.charges.iter().zip(&self.granted).map(|(charge, granted)| granted - charge.cost)
    }

    fn covers(&self, charges: &[Charge], now: Instant) -> bool {
        let mut all = self.charges.iter().zip(self.left()).zip(charges);
        now < self.ends
            && charges.len() == self.charges.len()
            && all.all(|((own, left), charge)| own.key == charge.key && charge.cost <= left)
    }

    fn is_running_out(&self, now: Instant) -> bool {
        let mut all = self.left().zip(&self.granted);
        now + TERM / RENEW_IN_LAST >= self.ends
            || all.any(|(left, granted)| left < granted / RENEW_IN_LAST)
    }

    fn spend(&mut self, charges: &[Charge], now: Instant) -> Verdicts {
        self.charges.iter_mut().zip(charges).for_each(|(own, charge)| own.cost += charge.cost);
        (self.requests, self.last_used) = (self.requests + 1, now);
        self.verdicts()
    }

    fn verdicts(&self) -> Verdicts {
        let with_left = |(verdict, left): (&Option<Verdict>, u32)| {
            verdict.map(|verdict| Verdict {
                remaining: verdict.remaining + u64::from(left),
                ..verdict
            })
        };
        self.verdicts.iter().zip(self.left()).map(with_left).collect()
    }
}
