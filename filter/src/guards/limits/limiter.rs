//! Gets a verdict: from a remembered refusal, from the service, or from this process's own counts.

use std::{cell::RefCell, rc::Rc, time::Duration};

use strum::IntoStaticStr;
use weir_core::{
    config::{OnOutage, Percent, Policy},
    limits::{self, Charge, Charges, Refusals, Selection, Verdicts},
    outage::Probe,
    refusal::{Reason, Refusal},
};

use super::{debts::Debts, local::LocalCounters};
use crate::{
    host::clock,
    runtime::{NoAnswer, Outages, Outcome, Runtime, Unanswered},
};

#[derive(Clone, Copy, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
enum LimitOutcome {
    Allowed,
    Refused,
    WouldRefuse,
    Fallback,
    Overloaded,
    /// The limit could not count the request.
    #[strum(transparent)]
    Uncountable(Reason),
}

impl Outcome for LimitOutcome {
    const FAMILY: &str = "limit";
}

/// What each limit said of a request. Unless one refused it, all were charged.
#[derive(Default)]
pub struct Decision {
    pub charges: Vec<Charge>,
    pub verdicts: Verdicts,
    pub refusal: Option<Refusal>,
}

pub struct Limiter {
    runtime: Rc<Runtime>,
    outages: Rc<Outages>,
    on_outage: OnOutage,
    refusals: RefCell<Refusals>,
    local: Rc<LocalCounters>,
    debts: Rc<Debts>,
}

impl Limiter {
    pub fn new(runtime: Rc<Runtime>, outages: Rc<Outages>, config: &Policy) -> Self {
        let share =
            if runtime.service.is_some() { config.outage_share } else { Percent::default() };
        let local = Rc::new(LocalCounters::new(runtime.clone(), &config.namespace, share));
        Self {
            debts: Debts::new(runtime.clone(), outages.clone(), local.clone(), &config.namespace)
                .into(),
            local,
            runtime,
            outages,
            on_outage: config.on_outage,
            refusals: RefCell::default(),
        }
    }

    /// An error is a refusal for which no limit gave a verdict.
    pub async fn charge(&self, selection: Selection<'_>) -> Result<Decision, Refusal> {
        for (limit, refusal, enforced) in selection.refusals {
            if enforced {
                self.runtime.metrics.count(&limit.name, LimitOutcome::Uncountable(refusal.reason));
                return Err(refusal);
            }
            self.runtime.metrics.count(&limit.name, LimitOutcome::WouldRefuse);
        }
        if selection.charges.is_empty() {
            return Ok(Decision::default());
        }

        let mut charges = Charges(selection.charges);
        let verdicts = match self.recall(&charges.0) {
            Some(verdicts) => verdicts,
            None if self.runtime.service.is_none() => self.local.charge(&charges.0).await?,
            None => self.ask(&mut charges).await?,
        };
        let Charges(charges) = charges;
        let refusal = limits::refusal(&charges, &verdicts);
        for (charge, verdict) in charges.iter().zip(&verdicts) {
            let outcome = match verdict.is_some_and(|verdict| verdict.refuses()) {
                true if charge.enforced => LimitOutcome::Refused,
                true => LimitOutcome::WouldRefuse,
                false if refusal.is_none() => LimitOutcome::Allowed,
                false => continue,
            };
            self.runtime.metrics.count(&charge.limit, outcome);
        }
        Ok(Decision { charges, verdicts, refusal })
    }

    /// Must be called at the end of every callback.
    pub fn flush(&self) {
        self.local.flush();
    }

    /// The verdicts, if a refusal that is remembered settles the request.
    fn recall(&self, charges: &[Charge]) -> Option<Verdicts> {
        let mut refusals = self.refusals.borrow_mut();
        let verdicts: Verdicts =
            charges.iter().map(|charge| refusals.recall(charge, clock::now())).collect();
        if limits::admits(charges, &verdicts) {
            return None;
        }
        charges.iter().for_each(|charge| refusals.count_repeat(charge));
        Some(verdicts)
    }

    async fn ask(&self, charges: &mut Charges) -> Result<Verdicts, Refusal> {
        for charge in &mut charges.0 {
            charge.refused_locally = self.refusals.borrow_mut().take_repeats(charge);
        }
        let (operation, Charges(charges)) = (&*charges, &*charges);
        let (part, counts_locally) = (&Probe::of(charges), self.on_outage == OnOutage::Local);

        // Until the store has been charged for an outage, only this Envoy knows what is left.
        let is_unpaid =
            || counts_locally && charges.iter().any(|charge| self.debts.may_be_unpaid(charge));
        let mut counted = None;
        if is_unpaid() && !self.outages.is_down(part) {
            let verdicts = Box::pin(self.local.charge(charges)).await?;
            if !limits::admits(charges, &verdicts) {
                return Ok(verdicts);
            }
            counted = Some(verdicts);
        }

        let asked = clock::now();
        let verdicts = match self.outages.ask(operation, part).await {
            Ok(verdicts) if verdicts.len() == charges.len() => verdicts,
            Ok(_) => return self.shed(charges, Unanswered::Failed),
            Err(NoAnswer::Unproven(cause)) => return self.shed(charges, cause),
            Err(NoAnswer::Outage) => return Box::pin(self.fall_back(charges, counted)).await,
        };
        for (charge, verdict) in charges.iter().zip(&verdicts) {
            verdict.inspect(|&verdict| self.refusals.borrow_mut().remember(charge, verdict, asked));
        }
        // Another worker may have fallen back while this request waited for the store.
        if counted.is_none() && limits::admits(charges, &verdicts) && is_unpaid() {
            let local = Box::pin(self.local.charge(charges)).await?;
            if !limits::admits(charges, &local) {
                return Ok(local);
            }
            counted = Some(local);
        }
        if counts_locally {
            self.local.follow_store(charges, &verdicts, counted.is_some());
        }
        Ok(verdicts)
    }

    /// Overload is not an outage. Falling back would let a flood buy itself more quota.
    fn shed(&self, charges: &[Charge], cause: Unanswered) -> Result<Verdicts, Refusal> {
        self.count_all(charges, LimitOutcome::Overloaded);
        refuse_if_enforced(charges, cause)
    }

    /// `counted` has the verdicts if the request has already been charged locally.
    async fn fall_back(
        &self,
        charges: &[Charge],
        counted: Option<Verdicts>,
    ) -> Result<Verdicts, Refusal> {
        self.count_all(charges, LimitOutcome::Fallback);
        let verdicts = match (self.on_outage, counted) {
            (OnOutage::Deny, _) => return refuse_if_enforced(charges, Unanswered::NotSent),
            (OnOutage::Allow, _) => return Ok(vec![None; charges.len()]),
            (OnOutage::Local, Some(verdicts)) => verdicts,
            (OnOutage::Local, None) => self.local.charge(charges).await?,
        };
        for (charge, verdict) in limits::taken(charges, &verdicts) {
            self.debts.add(charge, Duration::from_micros(verdict.reset));
        }
        Ok(verdicts)
    }

    fn count_all(&self, charges: &[Charge], outcome: LimitOutcome) {
        charges.iter().for_each(|charge| self.runtime.metrics.count(&charge.limit, outcome));
    }
}

fn refuse_if_enforced(charges: &[Charge], cause: Unanswered) -> Result<Verdicts, Refusal> {
    if charges.iter().any(|charge| charge.enforced) {
        Err(cause.into())
    } else {
        Ok(vec![None; charges.len()])
    }
}
