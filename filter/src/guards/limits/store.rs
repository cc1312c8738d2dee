//! Sends charges to where they are counted: the service or, with none or in an outage, this Envoy.

use std::{rc::Rc, time::Duration};

use weir_core::{
    config::{OnOutage, Percent, Policy},
    limits::{self, Action, Algorithm, Charge, Charges, HOLD_TERM, Ruling},
    outage::Probe,
    refusal::Refusal,
    time::Instant,
};

use super::{debts::Debts, local::LocalCounters, outcome::LimitOutcome, shadow::Shadow};
use crate::{
    host::clock,
    runtime::{NoAnswer, Outages, Runtime, Unanswered},
};

const RETRY_PAUSES: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(20)..=Duration::from_millis(500);
/// With the default timeout, a question has landed by then.
const SETTLE_AGAIN_AFTER: Duration = Duration::from_millis(500);
const SETTLE_QUOTAS_FOR: Duration = Duration::from_secs(120);

/// Where a request may have holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    pub is_in_store: bool,
    pub is_local: bool,
    /// It was admitted in an outage, so the store is owed what it turns out to cost.
    is_owed: bool,
    /// A question has had no answer, so a settlement may overtake it.
    is_under_way: bool,
    /// When the store said that it had placed them.
    placed: Option<Instant>,
}

pub struct Store {
    runtime: Rc<Runtime>,
    pub outages: Rc<Outages>,
    on_outage: OnOutage,
    local: Rc<LocalCounters>,
    shadow: Rc<Shadow>,
    debts: Rc<Debts>,
}

impl Store {
    pub fn new(runtime: Rc<Runtime>, outages: Rc<Outages>, config: &Policy) -> Self {
        let share =
            if runtime.service.is_some() { config.outage_share } else { Percent::default() };
        let local = Rc::new(LocalCounters::new(runtime.clone(), &config.namespace, share));
        Self {
            debts: Debts::new(runtime.clone(), outages.clone(), local.clone(), &config.namespace)
                .into(),
            shadow: Shadow::new(runtime.clone(), outages.clone(), local.clone()).into(),
            local,
            runtime,
            outages,
            on_outage: config.on_outage,
        }
    }

    pub fn falls_back(&self) -> bool {
        self.runtime.service.is_some() && self.on_outage == OnOutage::Local
    }

    /// Until the store has been charged for an outage, only this Envoy knows what is left.
    pub fn is_owed(&self, charges: &[Charge]) -> bool {
        self.falls_back() && charges.iter().any(|charge| self.debts.may_be_unpaid(charge))
    }

    /// For `Take` and `Look`. An error is a refusal for which no limit gave a verdict.
    pub async fn ask(&self, request: &Charges, place: &mut Place) -> Result<Ruling, Refusal> {
        let (charges, part) = (&request.charges, &Probe::of(&request.charges));
        if self.runtime.service.is_none() {
            place.is_local = true;
            return self.local.apply(request).await;
        }
        let mut counted = None;
        if !self.outages.is_down(part)
            && self.is_owed(charges)
            && let Some(refused) = Box::pin(self.count_too(request, place, &mut counted)).await?
        {
            return Ok(refused);
        }

        place.is_under_way = !self.outages.is_down(part);
        place.is_in_store |= place.is_under_way;
        let mut ruling = match self.outages.ask(request, part).await {
            Ok(ruling) if ruling.verdicts.len() == charges.len() => ruling,
            Ok(_) => return self.shed(charges, Unanswered::Failed),
            Err(NoAnswer::Unproven(cause)) => return self.shed(charges, cause),
            Err(NoAnswer::Outage) => {
                return Box::pin(self.fall_back(request, place, counted)).await;
            }
        };
        (place.placed, place.is_under_way) = (Some(clock::now()), false);
        // Another worker may have fallen back while this request waited for the store.
        if limits::admits(charges, &ruling.verdicts) && self.is_owed(charges) {
            ruling.lease = 0;
            if let Some(refused) = Box::pin(self.count_too(request, place, &mut counted)).await? {
                return Ok(refused);
            }
        }
        self.follow(request, &ruling, place.is_local);
        Ok(ruling)
    }

    /// Charges this Envoy's own counters, unless that has been done. Gives the ruling if they refuse.
    async fn count_too(
        &self,
        request: &Charges,
        place: &mut Place,
        counted: &mut Option<Ruling>,
    ) -> Result<Option<Ruling>, Refusal> {
        if counted.is_some() {
            return Ok(None);
        }
        place.is_local = true;
        let ruling = self.apply_locally(request).await?;
        if !limits::admits(&request.charges, &ruling.verdicts) {
            return Ok(Some(ruling));
        }
        *counted = Some(ruling);
        Ok(None)
    }

    /// As a stand-in for the store, which gives no leases.
    pub async fn apply_locally(&self, request: &Charges) -> Result<Ruling, Refusal> {
        self.shadow.write_now(&request.charges);
        let action = if let Action::Take { .. } = request.action {
            Action::Take { lease: 0 }
        } else {
            request.action
        };
        self.local.apply(&Charges { action, ..request.clone() }).await
    }

    /// A charge that settles is followed when it does.
    fn follow(&self, request: &Charges, ruling: &Ruling, is_counted: bool) {
        let is_taken = matches!(request.action, Action::Take { .. } | Action::Settle { .. })
            && limits::admits(&request.charges, &ruling.verdicts);
        let is_settlement = matches!(request.action, Action::Settle { .. });
        for (charge, verdict) in request.charges.iter().zip(&ruling.verdicts) {
            let Some(verdict) = verdict.filter(|_| self.falls_back() && !charge.is_slot()) else {
                continue;
            };
            if !charge.settles || is_settlement || verdict.refuses_for_certain() {
                let is_new = is_taken && !is_counted && !verdict.refuses();
                self.shadow.note(charge, verdict, if is_new { charge.cost } else { 0 });
            }
        }
    }

    /// Overload is not an outage. Falling back would let a flood buy itself more quota.
    fn shed(&self, charges: &[Charge], cause: Unanswered) -> Result<Ruling, Refusal> {
        self.count_all(charges, LimitOutcome::Overloaded);
        refuse_if_enforced(charges, cause)
    }

    /// `counted` has the ruling if the request has already been charged locally.
    async fn fall_back(
        &self,
        request: &Charges,
        place: &mut Place,
        mut counted: Option<Ruling>,
    ) -> Result<Ruling, Refusal> {
        let charges = &request.charges;
        self.count_all(charges, LimitOutcome::Fallback);
        match self.on_outage {
            OnOutage::Deny => return refuse_if_enforced(charges, Unanswered::NotSent),
            OnOutage::Allow => return Ok(vec![None; charges.len()].into()),
            OnOutage::Local => place.is_owed = true,
        }
        let refused = self.count_too(request, place, &mut counted).await?;
        let ruling = refused.or(counted).unwrap_or_default();
        if request.action != Action::Look {
            self.owe(request, &ruling, |charge| !charge.settles);
        }
        Ok(ruling)
    }

    fn owe(&self, request: &Charges, ruling: &Ruling, is_final: impl Fn(&Charge) -> bool) {
        let taken = limits::taken(&request.charges, &ruling.verdicts);
        for (charge, verdict) in taken.filter(|(charge, _)| charge.cost > 0 && is_final(charge)) {
            self.debts.add(charge, Duration::from_micros(verdict.reset + ruling.turn));
        }
    }

    /// Ends holds in the background, wherever they may be.
    pub fn settle(self: &Rc<Self>, request: Charges, place: Place) {
        let store = self.clone();
        self.runtime.executor.spawn(async move {
            if place.is_local
                && let Ok(ruling) = Box::pin(store.apply_locally(&request)).await
            {
                store.owe(&request, &ruling, |charge| place.is_owed && !charge.is_slot());
            }
            let again = (place.is_under_way && !place.is_owed).then(|| request.clone());
            if place.is_in_store {
                store.settle_in_store(request, place).await;
            }
            if let Some(request) = again {
                store.runtime.timers.sleep(SETTLE_AGAIN_AFTER).await;
                store.settle_in_store(request, place).await;
            }
        });
    }

    async fn settle_in_store(&self, mut request: Charges, place: Place) {
        let part = Probe::of(&request.charges);
        let is_billed = request
            .charges
            .iter()
            .any(|it| matches!(it.quota.algorithm(), Algorithm::Calendar(..)));
        // Any other's holds have run out by then.
        let patience = if is_billed { SETTLE_QUOTAS_FOR } else { Duration::from_micros(HOLD_TERM) };
        let mut backoff = self.runtime.backoff(RETRY_PAUSES, patience);
        // Of a settlement, only its excess would count twice.
        let mut may_be_paid = place.is_owed;
        loop {
            request.charges.iter_mut().filter(|_| may_be_paid).for_each(|it| it.excess = 0);
            if let (Action::Settle { age_ms, .. }, Some(placed)) =
                (&mut request.action, place.placed)
            {
                *age_ms = clock::now().since(placed).as_millis() as u32 + 1;
            }
            if !self.outages.is_down(&part) {
                match self.runtime.ask(&request).await {
                    Ok(ruling) => return self.follow(&request, &ruling, place.is_local),
                    Err(cause) => may_be_paid |= cause == Unanswered::Failed,
                }
            }
            if !backoff.wait().await {
                return;
            }
        }
    }

    fn count_all(&self, charges: &[Charge], outcome: LimitOutcome) {
        charges.iter().for_each(|charge| self.runtime.metrics.count(&charge.limit, outcome));
    }
}

fn refuse_if_enforced(charges: &[Charge], cause: Unanswered) -> Result<Ruling, Refusal> {
    if charges.iter().any(|charge| charge.enforced) {
        Err(cause.into())
    } else {
        Ok(vec![None; charges.len()].into())
    }
}
