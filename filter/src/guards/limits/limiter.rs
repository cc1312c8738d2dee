//! Gets a verdict: from a remembered refusal, from a lease, or from the store.

use std::{cell::RefCell, ops::RangeInclusive, rc::Rc, time::Duration};

use weir_core::{
    config::Policy,
    limits::{self, Action, Charge, Charges, Refusals, Ruling, Selection, Verdicts},
    refusal::Refusal,
    tags::Tags,
};

use super::{
    holds::{Held, Holds},
    leases::{self, Leases, Offer},
    outcome::LimitOutcome,
    store::{Place, Store},
};
use crate::{
    host::clock,
    runtime::{Budget, Holder, Need, Outages, Reservation, Runtime},
};

/// Of which one key may take at most half of what is free.
const MAX_WAITING: usize = 1 << 15;
const ASK_AGAIN_AFTER: RangeInclusive<Duration> =
    Duration::from_millis(5)..=Duration::from_millis(50);
/// A client's next request can overtake the settlement of its last.
const WAIT_FOR_SETTLEMENT: Duration = Duration::from_millis(25);
const WAIT_FOR_LEASES: Duration =
    leases::TERM.saturating_add(leases::SWEEP_EVERY.saturating_mul(4));

/// What each limit said of a request. Unless one refused it, all were charged.
#[derive(Default)]
pub struct Decision {
    pub charges: Vec<Charge>,
    pub verdicts: Verdicts,
    pub refusal: Option<Refusal>,
    /// Its slots, and its charges that settle.
    pub held: Option<Held>,
}

pub struct Limiter {
    runtime: Rc<Runtime>,
    store: Rc<Store>,
    holds: Rc<Holds>,
    leases: Option<Rc<Leases>>,
    refusals: RefCell<Refusals>,
    waiting: Budget,
}

/// A request that is being put to the store. If it is given up, so is all that it may hold.
struct Question<'l> {
    store: &'l Rc<Store>,
    request: Charges,
    place: Place,
    may_hold: bool,
}

impl Drop for Question<'_> {
    fn drop(&mut self) {
        if self.may_hold {
            let has_lease = self.request.action != Action::Take { lease: 0 };
            let holding = self.request.charges.iter().filter(|charge| charge.settles || has_lease);
            let charges = holding.map(|charge| Charge { cost: 0, ..charge.clone() }).collect();
            let request = Charges { charges, id: self.request.id, action: Action::SETTLE };
            self.store.settle(request, self.place);
        }
    }
}

impl Limiter {
    pub fn new(runtime: Rc<Runtime>, outages: Rc<Outages>, config: &Policy) -> Self {
        let store = Rc::new(Store::new(runtime.clone(), outages, config));
        Self {
            holds: Holds::new(runtime.clone(), store.clone()).into(),
            leases: config.leases.then(|| Leases::new(runtime.clone(), store.clone()).into()),
            store,
            runtime,
            refusals: RefCell::default(),
            waiting: Budget::new(MAX_WAITING),
        }
    }

    /// Returns once the request may go on, or is refused. An error is a refusal for which no limit
    /// gave a verdict.
    pub async fn charge(
        &self,
        mut selection: Selection<'_>,
        tags: &Tags<'_>,
    ) -> Result<Decision, Refusal> {
        self.check(&mut selection)?;
        if selection.charges.is_empty() {
            return Ok(Decision::default());
        }
        let offer = match (self.recall(&selection.charges), &self.leases) {
            (Some(verdicts), _) => Offer::Decided(verdicts),
            (None, Some(leases)) => leases.offer(&selection.charges),
            (None, None) => Offer::Ask(0),
        };
        let mut decision = match offer {
            Offer::Decided(verdicts) => {
                Decision { charges: selection.charges, verdicts, ..Decision::default() }
            }
            Offer::Ask(lease) => {
                if self.runtime.service.is_some() {
                    selection.label(tags);
                }
                // Boxed, so that a request that needs no trip has a small task.
                Box::pin(self.ask(selection.charges, Action::Take { lease })).await?
            }
        };
        self.conclude(&mut decision, Some(LimitOutcome::Allowed));
        Ok(decision)
    }

    /// The refusal that [`Self::charge`] would give, with nothing charged. Otherwise gives, for
    /// each charge, how many such requests it has room for: `u64::MAX` if it would refuse none.
    pub async fn look(
        &self,
        mut selection: Selection<'_>,
        tags: &Tags<'_>,
    ) -> Result<Vec<u64>, Refusal> {
        self.check(&mut selection)?;
        if selection.charges.is_empty() {
            return Ok(Vec::new());
        }
        selection.label(tags);
        let mut decision = match self.recall(&selection.charges) {
            Some(verdicts) => {
                Decision { charges: selection.charges, verdicts, ..Decision::default() }
            }
            None => Box::pin(self.ask(selection.charges, Action::Look)).await?,
        };
        self.conclude(&mut decision, None);
        let room = |(charge, verdict): (&Charge, Option<limits::Verdict>)| {
            let left = verdict.filter(|_| charge.enforced).map(|verdict| verdict.remaining);
            left.and_then(|left| left.checked_div(charge.cost.into()))
                .map_or(u64::MAX, |it| it.max(1))
        };
        let rooms = decision.charges.iter().zip(decision.verdicts).map(room).collect();
        decision.refusal.map_or(Ok(rooms), Err)
    }

    /// Refuses a request that an enforced limit cannot count.
    fn check(&self, selection: &mut Selection) -> Result<(), Refusal> {
        for (limit, refusal, enforced) in selection.refusals.drain(..) {
            if enforced {
                self.runtime.metrics.count(&limit.name, LimitOutcome::Uncountable(refusal.reason));
                return Err(refusal);
            }
            self.runtime.metrics.count(&limit.name, LimitOutcome::WouldRefuse);
        }
        Ok(())
    }

    fn conclude(&self, decision: &mut Decision, if_admitted: Option<LimitOutcome>) {
        decision.refusal = limits::refusal(&decision.charges, &decision.verdicts);
        for (charge, verdict) in decision.charges.iter().zip(&decision.verdicts) {
            let outcome = match verdict.is_some_and(|verdict| verdict.refuses()) {
                true if charge.enforced => Some(LimitOutcome::Refused),
                true => if_admitted.and(Some(LimitOutcome::WouldRefuse)),
                false => if_admitted.filter(|_| decision.refusal.is_none()),
            };
            outcome.inspect(|&outcome| self.runtime.metrics.count(&charge.limit, outcome));
        }
    }

    /// The verdicts, if a refusal that is remembered settles the request.
    fn recall(&self, charges: &[Charge]) -> Option<Verdicts> {
        let mut refusals = self.refusals.borrow_mut();
        charges
            .iter()
            .find(|charge| charge.enforced && refusals.recall(charge, clock::now()).is_some())?;
        charges.iter().for_each(|charge| refusals.count_repeat(charge));
        Some(charges.iter().map(|charge| refusals.recall(charge, clock::now())).collect())
    }

    async fn ask(&self, mut charges: Vec<Charge>, action: Action) -> Result<Decision, Refusal> {
        let _waiting = self.make_room_to_wait(&mut charges);
        for charge in &mut charges {
            charge.refused_locally = self.refusals.borrow_mut().take_repeats(charge);
        }
        let settles = charges.iter().any(|charge| charge.settles) && action != Action::Look;
        let may_hold = settles || matches!(action, Action::Take { lease: 1.. });
        let request = Charges { charges, id: self.runtime.unique_id(), action };
        let mut question =
            Question { store: &self.store, request, place: Place::default(), may_hold };

        let asked = clock::now();
        let mut ruling = self.insist(&mut question).await?;
        let Question { request, place, may_hold, .. } = &mut question;
        let is_admitted = limits::admits(&request.charges, &ruling.verdicts);
        if ruling.turn > 0 {
            let delaying = request.charges.iter().filter(|charge| charge.delay > 0);
            delaying.for_each(|charge| {
                self.runtime.metrics.count(&charge.limit, LimitOutcome::Delayed);
            });
            self.runtime.timers.sleep(Duration::from_micros(ruling.turn)).await;
        }
        if let Some(leases) = self.leases.as_ref().filter(|_| ruling.lease > 0) {
            request
                .charges
                .iter()
                .for_each(|it| self.runtime.metrics.count(&it.limit, LimitOutcome::Leased));
            leases.add(request, &mut ruling, *place, asked);
        }
        let holding = || request.charges.iter().filter(|charge| charge.settles);
        let held = (settles && is_admitted)
            .then(|| self.holds.keep(request.id, holding().cloned().collect(), *place));

        // A refusal holds nothing, but for a place in a queue or what was asked elsewhere before it.
        let was_split = place.is_local && place.is_in_store;
        let is_left = |charge: &Charge| charge.delay > 0 || charge.shard.is_some() || was_split;
        *may_hold &= held.is_none() && (holding().any(is_left) || was_split);
        let charges =
            if *may_hold { request.charges.clone() } else { std::mem::take(&mut request.charges) };
        Ok(Decision { charges, verdicts: ruling.verdicts, refusal: None, held })
    }

    /// With no room, the request does not wait.
    fn make_room_to_wait(&self, charges: &mut [Charge]) -> Option<Reservation> {
        let key = charges.iter().find(|charge| charge.delay > 0)?.key;
        let room =
            self.waiting.reserve(Holder::from_ne_bytes(*key.first_chunk()?), Need::Accepted, 1);
        if room.is_none() {
            charges.iter_mut().for_each(|charge| charge.delay = 0);
        }
        room
    }

    /// Asks, and asks again for a while if all that is in the way is tokens that others hold.
    async fn insist(&self, question: &mut Question<'_>) -> Result<Ruling, Refusal> {
        let Question { request, place, .. } = question;
        // A slot that is being given back is no reason for a ban.
        let is_deferred = |charge: &Charge| charge.is_slot() && charge.ban > 0;
        let mut whole = request.charges.iter().any(is_deferred).then(|| request.charges.clone());
        request
            .charges
            .iter_mut()
            .filter(|charge| charge.is_slot())
            .for_each(|charge| charge.ban = 0);
        let (began, mut backoff) = (clock::now(), None);
        let ruling = loop {
            let asked = clock::now();
            let ruling = self.store.ask(request, place).await?;
            for (charge, verdict) in request.charges.iter().zip(&ruling.verdicts) {
                verdict.inspect(|&verdict| {
                    self.refusals.borrow_mut().remember(charge, verdict, asked);
                });
            }
            let Some(patience) = patience(&request.charges, &ruling.verdicts) else { break ruling };
            let whole = whole.get_or_insert_with(|| request.charges.clone());
            if let Action::Take { lease } = &mut request.action {
                if let Some(verdicts) = self.leases.as_ref().and_then(|leases| leases.spend(whole))
                {
                    break verdicts.into();
                }
                *lease = 0;
            }
            let is_last = !backoff
                .get_or_insert_with(|| self.runtime.backoff(ASK_AGAIN_AFTER, patience))
                .wait()
                .await;
            if is_last && request.charges.iter().zip(&*whole).all(|(sent, own)| sent.ban == own.ban)
            {
                break ruling;
            }
            let waited = weir_core::time::micros(clock::now().since(began));
            let was_asked_last = |(charge, verdict): (&Charge, &Option<_>)| {
                charge.shard.is_none() && verdict.is_some()
            };
            let shard_has_charged =
                request.charges.iter().zip(&ruling.verdicts).any(was_asked_last) && !place.is_local;
            for (sent, own) in request.charges.iter_mut().zip(&*whole) {
                sent.ban = if is_last { own.ban } else { sent.ban };
                sent.cost = if shard_has_charged && own.shard.is_some() { 0 } else { sent.cost };
                (sent.delay, sent.refused_locally) = (own.delay.saturating_sub(waited), 0);
            }
        };
        whole.into_iter().for_each(|whole| request.charges = whole);
        Ok(ruling)
    }
}

/// How long it is worth asking again. `None` if the request is admitted, or refused for certain.
fn patience(charges: &[Charge], verdicts: &Verdicts) -> Option<Duration> {
    let enforced = charges.iter().zip(verdicts).filter(|(charge, _)| charge.enforced);
    let refusing =
        enforced.filter_map(|(charge, verdict)| Some((charge, verdict.filter(|it| it.refuses())?)));
    let patience = |(charge, verdict): (&Charge, limits::Verdict)| {
        let usual = if charge.settles { WAIT_FOR_SETTLEMENT } else { WAIT_FOR_LEASES };
        (!verdict.refuses_for_certain()).then(|| usual.max(Duration::from_micros(charge.delay)))
    };
    refusing.map(patience).min()?
}
