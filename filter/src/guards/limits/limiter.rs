//! Gets a verdict: from a remembered refusal, from the service, or from this process's own counts.

use std::{cell::RefCell, rc::Rc};

use strum::IntoStaticStr;
use weir_core::{
    config::{OnOutage, Percent, Policy},
    limits::{self, Charge, Charges, Refusals, Selection, Verdicts},
    refusal::{Reason, Refusal},
};

use super::local::LocalCounters;
use crate::{
    host::clock,
    runtime::{Outcome, Runtime, Unanswered},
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
    on_outage: OnOutage,
    refusals: RefCell<Refusals>,
    local: LocalCounters,
}

impl Limiter {
    pub fn new(runtime: Rc<Runtime>, config: &Policy) -> Self {
        let share =
            if runtime.service.is_some() { config.outage_share } else { Percent::default() };
        Self {
            local: LocalCounters::new(runtime.clone(), &config.namespace, share),
            runtime,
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
        let asked = clock::now();
        let (reply, Charges(charges)) = (self.runtime.ask(charges).await, &*charges);
        let verdicts = match reply {
            Ok(verdicts) if verdicts.len() == charges.len() => verdicts,
            Ok(_) => return self.fall_back(charges, Unanswered::Failed).await,
            Err(cause) => return self.fall_back(charges, cause).await,
        };
        for (charge, verdict) in charges.iter().zip(&verdicts) {
            verdict.inspect(|&verdict| self.refusals.borrow_mut().remember(charge, verdict, asked));
        }
        // Counted here too, so that an outage does not refill what was just used.
        if self.on_outage == OnOutage::Local {
            self.local.record(charges, &verdicts);
        }
        Ok(verdicts)
    }

    async fn fall_back(&self, charges: &[Charge], cause: Unanswered) -> Result<Verdicts, Refusal> {
        let is_overload = cause == Unanswered::Overloaded;
        let outcome = if is_overload { LimitOutcome::Overloaded } else { LimitOutcome::Fallback };
        charges.iter().for_each(|charge| self.runtime.metrics.count(&charge.limit, outcome));
        let is_enforced = charges.iter().any(|charge| charge.enforced);
        match self.on_outage {
            // Overload is not an outage. Falling back would let a flood buy itself more quota.
            _ if is_overload && is_enforced => Err(cause.into()),
            OnOutage::Deny if is_enforced => Err(cause.into()),
            OnOutage::Local => Box::pin(self.local.charge(charges)).await,
            OnOutage::Allow | OnOutage::Deny => Ok(vec![None; charges.len()]),
        }
    }
}
