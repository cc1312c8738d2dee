//! Charges a request to its limits.

mod local;

use weir_core::{
    config::{LimitHeaders, OnOutage, Percent},
    limits::{self, Charge, Charges, Selection, Verdict},
    refusal::Refusal,
    tags::Tags,
};

use crate::{
    exchange::Exchange,
    host,
    service::{Lane, Unanswered},
    worker::Worker,
};
pub use local::Admitted;
use local::Counters;

type Verdicts = Vec<Option<Verdict>>;

pub async fn charge(exchange: &mut Exchange<'_>, tags: &Tags<'_>) -> Result<(), Refusal> {
    let (worker, progress) = (exchange.worker, &mut exchange.progress);
    let Selection { mut charges, refusals } =
        limits::select(exchange.config, &exchange.request, tags);
    let is_new = |limit: &str| !progress.charged.iter().any(|charged| charged == limit);
    for (limit, refusal, enforced) in refusals.into_iter().filter(|it| is_new(&it.0.name)) {
        let outcome = if enforced { refusal.reason.name() } else { "would_refuse" };
        worker.metrics.count("limit", &limit.name, outcome);
        if enforced {
            return Err(refusal);
        }
    }
    charges.retain(|charge| is_new(&charge.limit));
    if charges.is_empty() {
        return Ok(());
    }

    let mut charges = Charges(charges);
    let verdicts = match recall(worker, &charges.0) {
        Some(verdicts) => verdicts,
        None => decide(worker, &mut charges).await?,
    };
    let Charges(charges) = charges;
    let refusal = limits::refusal(&charges, &verdicts);
    for (charge, verdict) in charges.iter().zip(&verdicts) {
        let outcome = match (verdict.is_some_and(|verdict| verdict.refuses()), charge.enforced) {
            (true, true) => "refused",
            (true, false) => "would_refuse",
            (false, _) if refusal.is_none() => "allowed",
            (false, _) => continue,
        };
        worker.metrics.count("limit", &charge.limit, outcome);
    }
    if exchange.config.limit_headers != LimitHeaders::None {
        progress.limit_headers =
            limits::headers(exchange.config.limit_headers, &charges, &verdicts);
        exchange.stream.set_limit_headers(progress.limit_headers.clone());
    }
    progress.charged.extend(charges.into_iter().map(|charge| charge.limit));
    refusal.map_or(Ok(()), Err)
}

/// The verdicts, if a refusal that is remembered settles the request.
fn recall(worker: &Worker, charges: &[Charge]) -> Option<Verdicts> {
    let mut refusals = worker.refusals.borrow_mut();
    let verdicts: Verdicts =
        charges.iter().map(|charge| refusals.recall(charge, host::now())).collect();
    if limits::admits(charges, &verdicts) {
        return None;
    }
    charges.iter().for_each(|charge| refusals.count_repeat(charge));
    Some(verdicts)
}

async fn decide(worker: &Worker, charges: &mut Charges) -> Result<Verdicts, Refusal> {
    let config = &worker.config;
    if config.service.is_none() {
        return Counters::new(worker, Percent::default()).charge(&charges.0).await;
    }
    for charge in &mut charges.0 {
        charge.refused_locally = worker.refusals.borrow_mut().take_repeats(charge);
    }
    let asked = host::now();
    let reply = worker.ask(Lane::Limits, charges).await;
    let (Charges(charges), local) = (&*charges, Counters::new(worker, config.outage_share));

    let cause = match reply {
        Ok(verdicts) if verdicts.len() == charges.len() => {
            for (charge, verdict) in charges.iter().zip(&verdicts) {
                verdict.inspect(|&verdict| {
                    worker.refusals.borrow_mut().remember(charge, verdict, asked);
                });
            }
            // So that an outage does not refill what was just used.
            if config.on_outage == OnOutage::Local {
                local.note(charges, &verdicts);
            }
            return Ok(verdicts);
        }
        Ok(_) => Unanswered::Failed,
        Err(cause) => cause,
    };
    let overloaded = cause == Unanswered::Overloaded;
    for charge in charges {
        worker.metrics.count(
            "limit",
            &charge.limit,
            if overloaded { "overloaded" } else { "fallback" },
        );
    }
    let is_enforced = charges.iter().any(|charge| charge.enforced);
    match config.on_outage {
        // Overload is not an outage. Falling back would let a flood buy itself more quota.
        _ if overloaded && is_enforced => Err(cause.into()),
        OnOutage::Deny if is_enforced => Err(cause.into()),
        OnOutage::Local => local.charge(charges).await,
        OnOutage::Allow | OnOutage::Deny => Ok(vec![None; charges.len()]),
    }
}
