//! Charges the store, once it is back, for what this worker admitted during an outage.

use std::{cell::RefCell, fmt::NumBuffer, rc::Rc, time::Duration};

use futures_util::future::join_all;
use rustc_hash::FxHashMap;
use weir_core::{
    digest::ShortDigest,
    limits::{Action, Charge, Charges},
    outage::Probe,
    time::Instant,
    wire,
};

use super::local::LocalCounters;
use crate::{
    host::{clock, shared::TimedLock},
    runtime::{Budget, Holder, Need, Outages, Reservation, Runtime},
};

/// Beyond this, what further keys take is not charged afterwards.
const MAX_KEYS: usize = 1 << 17;
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// How long a worker goes by what it last saw of the other workers' debts.
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(50);

/// A counter's place among the shards.
type Shard = Option<u8>;

/// What is owed to one shard.
#[derive(Default)]
struct Owed {
    /// Each charge's `cost` is all that its key has taken.
    charges: FxHashMap<ShortDigest, (Charge, Reservation)>,
    /// By then every token would be back.
    until: Instant,
}

pub struct Debts {
    runtime: Rc<Runtime>,
    outages: Rc<Outages>,
    local: Rc<LocalCounters>,
    key_prefix: String,
    budget: Budget,
    /// A shard is here for as long as a task repays it.
    owed: RefCell<FxHashMap<Shard, Owed>>,
    /// Whether any worker owed a shard anything, and until when to believe that.
    seen: RefCell<FxHashMap<Shard, (bool, Instant)>>,
}

impl Debts {
    pub fn new(
        runtime: Rc<Runtime>,
        outages: Rc<Outages>,
        local: Rc<LocalCounters>,
        namespace: &str,
    ) -> Self {
        let (key_prefix, (owed, seen)) =
            (["weir/1/debts/", namespace, "/"].concat(), Default::default());
        Self {
            runtime,
            outages,
            local,
            key_prefix,
            budget: Budget::for_one_holder(MAX_KEYS),
            owed,
            seen,
        }
    }

    /// Whether the store may not yet know all that this Envoy has admitted under this charge.
    pub fn may_be_unpaid(&self, charge: &Charge) -> bool {
        let (shard, now) = (shard_of(charge), clock::now());
        let mut seen = self.seen.borrow_mut();
        let (is_unpaid, until) = seen.entry(shard).or_default();
        if *until <= now {
            *is_unpaid = self.unpaid_lock(shard).is_held();
            // A debt follows an inquiry, so from then on every request looks.
            *until = if self.outages.is_in_doubt() { now } else { now + LOOK_AGAIN_AFTER };
        }
        *is_unpaid
    }

    /// `lasts` is how long the counter will take to refill.
    pub fn add(self: &Rc<Self>, charge: &Charge, lasts: Duration) {
        let (shard, mut owed) = (shard_of(charge), self.owed.borrow_mut());
        let Owed { charges, until } = owed.entry(shard).or_insert_with(|| {
            self.runtime.executor.spawn(self.clone().repay(shard));
            Owed::default()
        });
        *until = (clock::now() + lasts).max(*until);
        if let Some((earlier, _)) = charges.get_mut(&charge.key) {
            earlier.cost = earlier.cost.saturating_add(charge.cost);
        } else if let Some(room) = self.budget.reserve(Holder::default(), Need::Accepted, 1) {
            charges.insert(charge.key, (Charge { refused_locally: 0, ..charge.clone() }, room));
        }
    }

    async fn repay(self: Rc<Self>, shard: Shard) {
        let part = &Probe::Limits { shard, wide: shard.is_none() };
        let is_due = |owed: &Owed| !owed.charges.is_empty() && owed.until > clock::now();
        let repay_all = async {
            while self.owed.borrow().get(&shard).is_some_and(is_due) {
                if self.outages.is_down(part) || !self.repay_some(shard, part).await {
                    self.runtime.timers.sleep(RETRY_PAUSE).await;
                }
            }
            self.owed.borrow_mut().remove(&shard);
        };
        self.runtime.holding(&self.unpaid_lock(shard), repay_all).await;
    }

    /// A debt that may have been applied is sent again, which can only err on the side of the limit.
    async fn repay_some(self: &Rc<Self>, shard: Shard, part: &Probe) -> bool {
        let take_some = |owed: &mut Owed| {
            let charges = owed.charges.extract_if(|_, _| true).map(|(_, (charge, _))| charge);
            Vec::from_iter(charges.take(wire::MAX_OPERATIONS))
        };
        let charges = self.owed.borrow_mut().get_mut(&shard).map(take_some).into_iter().flatten();
        // Tokens that have come back meanwhile are not owed.
        let debts = charges.filter_map(|charge| {
            let used = self.local.used(charge.key, charge.quota).unwrap_or(u64::MAX);
            let cost = used.min(charge.cost.into()) as u32;
            (cost > 0).then(|| Charges::new(Action::Debt, vec![Charge { cost, ..charge }]))
        });
        let debts = Vec::from_iter(debts);
        let replies = join_all(debts.iter().map(|debt| self.outages.ask(debt, part))).await;
        let unpaid = debts.iter().zip(&replies).filter(|(_, reply)| reply.is_err());
        unpaid
            .flat_map(|(debt, _)| &debt.charges)
            .for_each(|charge| self.add(charge, Duration::ZERO));
        replies.iter().all(Result::is_ok)
    }

    fn unpaid_lock(&self, shard: Shard) -> TimedLock {
        let place = shard.map_or(-1, i16::from);
        TimedLock([&self.key_prefix, place.format_into(&mut NumBuffer::new())].concat())
    }
}

fn shard_of(charge: &Charge) -> Shard {
    charge.shard.as_ref().map(|shard| shard.place)
}
