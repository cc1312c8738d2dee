//! Charges the store, once it is back, for what this worker admitted during an outage.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc, time::Duration};

use futures_util::future::join_all;
use weir_core::{
    digest::ShortDigest,
    limits::{Charge, Counter, Debt, Wait},
    outage::Probe,
    time::Instant,
    wire,
};

use crate::{
    host::{clock, shared::TimedLock},
    runtime::{Budget, Holder, Need, Outages, Reservation, Runtime},
};

/// Beyond this, what further keys take is not charged afterwards.
const BUDGET_BYTES: usize = 64 << 20;
const KEY_BYTES: usize = 512;
const RETRY_PAUSE: Duration = Duration::from_millis(50);
const RETRY_FOR: Duration = Duration::from_secs(3600);
/// How long a worker goes by what it last saw of the other workers' debts.
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(50);

/// A counter's place among the shards.
type Shard = Option<u8>;

struct Owed {
    charge: Charge,
    /// Of the tokens that are owed. Those that the store would have refilled by now are not.
    counter: Counter,
    _room: Reservation,
}

pub struct Debts {
    runtime: Rc<Runtime>,
    outages: Rc<Outages>,
    key_prefix: String,
    budget: Budget,
    /// A shard is here for as long as a task repays it.
    owed: RefCell<BTreeMap<Shard, BTreeMap<ShortDigest, Owed>>>,
    /// Whether any worker owed a shard anything, and until when to believe that.
    seen: RefCell<BTreeMap<Shard, (bool, Instant)>>,
}

impl Debts {
    pub fn new(runtime: Rc<Runtime>, outages: Rc<Outages>, namespace: &str) -> Self {
        let (key_prefix, (owed, seen)) =
            (["weir/1/debts/", namespace, "/"].concat(), Default::default());
        Self { runtime, outages, key_prefix, budget: Budget::new(BUDGET_BYTES), owed, seen }
    }

    /// Whether the store may not yet know all that this Envoy has admitted under this charge.
    pub fn may_be_unpaid(&self, charge: &Charge) -> bool {
        let (shard, now) = (shard_of(charge), clock::now());
        let mut seen = self.seen.borrow_mut();
        let (is_unpaid, until) = seen.entry(shard).or_default();
        if *until <= now {
            (*is_unpaid, *until) = (self.unpaid_lock(shard).is_held(), now + LOOK_AGAIN_AFTER);
        }
        *is_unpaid
    }

    pub fn add(self: &Rc<Self>, charge: &Charge) {
        let (shard, terms, now) =
            (shard_of(charge), charge.quota.terms(), clock::now().as_micros());
        let mut owed = self.owed.borrow_mut();
        let keys = owed.entry(shard).or_insert_with(|| {
            self.runtime.executor.spawn(self.clone().repay(shard));
            BTreeMap::new()
        });
        let (earlier, room) = match keys.remove(&charge.key) {
            Some(Owed { counter, _room, .. }) => (Some(counter), Some(_room)),
            None => (None, self.budget.reserve(Holder::default(), Need::Accepted, KEY_BYTES)),
        };
        let mut counter = Counter::at(earlier, terms, now);
        counter.take(terms, charge.cost, now);
        keys.extend(
            room.map(|_room| (charge.key, Owed { charge: charge.clone(), counter, _room })),
        );
    }

    async fn repay(self: Rc<Self>, shard: Shard) {
        let part = Probe::Limits { shard, wide: shard.is_none() };
        let repay_all = async {
            let mut backoff = self.runtime.backoff(RETRY_PAUSE..=RETRY_PAUSE, RETRY_FOR);
            while self.owed.borrow().get(&shard).is_some_and(|keys| !keys.is_empty()) {
                let is_paid = !self.outages.is_down(part) && self.repay_some(shard, part).await;
                if !is_paid && !backoff.wait().await {
                    break;
                }
            }
            self.owed.borrow_mut().remove(&shard);
        };
        self.runtime.holding(&self.unpaid_lock(shard), repay_all).await;
    }

    /// A debt that may have been applied is sent again, which can only err on the side of the limit.
    async fn repay_some(self: &Rc<Self>, shard: Shard, part: Probe) -> bool {
        let next = || self.owed.borrow_mut().get_mut(&shard)?.pop_first();
        let debts = std::iter::from_fn(next).take(wire::MAX_OPERATIONS);
        let debts = Vec::from_iter(debts.filter_map(|(_, owed)| owed.still_due()));
        let replies = join_all(debts.iter().map(|debt| self.outages.ask(debt, part))).await;
        let unpaid = debts.iter().zip(replies).filter(|(_, reply)| reply.is_err());
        unpaid.map(|(Debt(charge), _)| self.add(charge)).count() == 0
    }

    fn unpaid_lock(&self, shard: Shard) -> TimedLock {
        let place = shard.map_or(-1, i16::from);
        TimedLock([&self.key_prefix, itoa::Buffer::new().format(place)].concat())
    }
}

impl Owed {
    fn still_due(self) -> Option<Debt> {
        let (terms, now) = (self.charge.quota.terms(), clock::now().as_micros());
        let left = Counter::at(Some(self.counter), terms, now).verdict(terms, Wait::None, now);
        let cost = left.size - left.remaining;
        (cost > 0).then_some(Debt(Charge { cost, refused_locally: 0, ..self.charge }))
    }
}

fn shard_of(charge: &Charge) -> Shard {
    charge.shard.as_ref().map(|shard| shard.place)
}
