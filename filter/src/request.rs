//! One request, from its headers to its verdict: tags, then limits, then idempotency or a lookup.

use std::rc::Rc;

use futures_util::future::join;
use weir_core::{config::Config, http::Request, tags::Tags};

use crate::{
    exchange::Exchange, idempotency, limits, lookups, stream::Stream, tags, worker::Worker,
};

/// Whether any rule can be about the request. Other traffic gets no task.
pub fn is_guarded(config: &Config, request: &Request) -> bool {
    config.matches().any(|rule| rule.may_apply(request))
        || config.tags.values().any(|tag| tag.forward.is_some())
        || idempotency::writes_trusted_headers(config)
        || lookups::Writes::of(config, request).is_some()
}

pub async fn handle(worker: Rc<Worker>, stream: Stream, request: Request) {
    let exchange = &mut Exchange::new(&worker, &stream, request);

    // The registry may keep the request waiting before it is known which guard wants its body.
    stream.copy_body(Guard::most_body_needed(exchange));
    let tags = tags::read(exchange).await;
    idempotency::remove_forged_headers(exchange);
    let guard = Guard::choose(exchange, &tags);
    stream.copy_body(guard.body_needed());

    if let Err(refusal) = limits::charge(exchange, &tags).await {
        return exchange.refuse(&refusal);
    }

    match lookups::Writes::of(exchange.config, &exchange.request) {
        None => guard.run(exchange).await,
        Some(writes) => {
            let invalidation = writes.invalidate_before_response(&worker, &stream);
            // Boxed, so that this rare path does not make every request's task larger.
            let (invalidated, ()) = Box::pin(join(invalidation, guard.run(exchange))).await;
            if !invalidated {
                writes.invalidate(&worker).await;
            }
        }
    }
}

enum Guard<'c> {
    None,
    Idempotency(Box<idempotency::Guard<'c>>),
    Lookup(lookups::Guard<'c>),
}

impl<'c> Guard<'c> {
    /// Idempotency comes first, because skipping it would break a promise and skipping a lookup
    /// would not.
    fn choose(exchange: &Exchange<'c>, tags: &Tags) -> Self {
        if exchange.request.is_tunnel() {
            Self::None
        } else if let Some(guard) = idempotency::Guard::choose(exchange, tags) {
            Self::Idempotency(guard.into())
        } else {
            lookups::Guard::choose(exchange, tags).map_or(Self::None, Self::Lookup)
        }
    }

    fn body_needed(&self) -> Option<usize> {
        match self {
            Self::None => None,
            Self::Idempotency(guard) => guard.body_needed(),
            Self::Lookup(guard) => lookups::body_needed(guard.rule),
        }
    }

    fn most_body_needed(Exchange { config, request, .. }: &Exchange) -> Option<usize> {
        config.registry.as_ref()?;
        let keyed = config.idempotency.iter().filter(|rule| rule.matches.may_apply(request));
        let looked_up = config.lookups.iter().filter(|rule| rule.matches.may_apply(request));
        keyed.map(|rule| rule.max_body.0).chain(looked_up.filter_map(lookups::body_needed)).max()
    }

    async fn run(self, exchange: &mut Exchange<'c>) {
        match self {
            Self::None => exchange.forward(),
            Self::Idempotency(guard) => Box::pin(guard.run(exchange)).await,
            Self::Lookup(guard) => Box::pin(guard.run(exchange)).await,
        }
    }
}
