//! Gives a request's slots back when it ends, and settles its charges by its response.

use weir_core::{
    config::{CostSource, Policy},
    http::encoding,
    limits::meter::{Meter, Reading},
};

use super::guards::Guards;
use crate::{
    guards::limits::{Held, LimitOutcome},
    stream::Exchange,
};

/// Must come before the request is forwarded.
pub fn watch(config: &Policy, exchange: &mut Exchange, held: &Held) {
    let mut reads_body = false;
    held.for_each(|charge| {
        let Some(settle) = config.settle_of(charge) else { return };
        reads_body |= matches!(settle.cost, Some(CostSource::Json(_)));
        exchange.stream.add_meter(Meter::new(settle));
    });
    // Otherwise a client could hide its cost by asking for Brotli.
    if let Some(codings) =
        reads_body.then(|| encoding::readable_codings(&exchange.request.headers)).flatten()
    {
        exchange.set_header("accept-encoding", Some(&codings));
    }
}

pub async fn when_ended(guards: &Guards, exchange: &Exchange<'_>, held: Vec<Held>) {
    let mut meters = exchange.stream.meters().await.into_iter();
    for held in held {
        held.for_each(|charge| {
            let Some(meter) = guards.config.settle_of(charge).and_then(|_| meters.next()) else {
                return;
            };
            let cost = match meter.reading(charge.cost, exchange.is_replayed()) {
                Reading::Stands => charge.cost,
                Reading::Free => 0,
                Reading::Cost(cost) => cost,
                Reading::Missing(estimate) => {
                    guards.runtime.metrics.count(&charge.limit, LimitOutcome::Unsettled);
                    estimate
                }
            };
            (charge.cost, charge.excess) = (cost, cost.saturating_sub(charge.cost));
        });
    }
}
