//! One request, from its headers to its verdict: tags, then limits, then idempotency or a lookup.

use std::rc::Rc;

use weir_core::{
    config::Config,
    http::{Request, grpc::MIRROR_PATH},
    refusal::{Reason, Refusal},
    tags::Tags,
};

use crate::{
    exchange::Exchange,
    idempotency, limits, lookups,
    redirect::{self, Progress},
    stream::{Stream, Watch},
    tags,
    worker::Worker,
};

/// Whether any rule can be about the request. Other traffic gets no task.
pub fn is_guarded(config: &Config, request: &Request) -> bool {
    config.matches().any(|rule| rule.may_apply(request))
        || config.tags.values().any(|tag| tag.forward.is_some())
        || idempotency::writes_trusted_headers(config)
        || lookups::Writes::of(config, request).is_some()
        || redirect::may_continue(request)
        || calls_the_mirror(config, request)
}

pub async fn handle(worker: Rc<Worker>, stream: Stream, request: Request) {
    let exchange = &mut Exchange::new(&worker, &stream, request);
    match Progress::inherit(exchange.config, &stream, &exchange.request) {
        Some(progress) => {
            stream.set_limit_headers(progress.limit_headers.clone());
            exchange.progress = progress;
        }
        None => idempotency::remove_forged_headers(exchange),
    }

    if let Err(refusal) = guard(exchange).await {
        exchange.refuse(&refusal);
    }

    if stream.was_forwarded() && stream.redirect().await.is_some() {
        exchange.progress.hand_over(exchange.config, &stream);
    } else if let Some(running) = exchange.progress.running.take() {
        running.abandon(&worker);
    }
}

async fn guard(exchange: &mut Exchange<'_>) -> Result<(), Refusal> {
    let stream = exchange.stream;
    if calls_the_mirror(exchange.config, &exchange.request) {
        return Err(Reason::ReservedPath.because("Only the proxy calls this path."));
    }

    // The registry may keep the request waiting before it is known which guard wants its body.
    stream.copy_body(Guard::most_body_needed(exchange));
    let tags = tags::read(exchange).await;
    let guard = Guard::choose(exchange, &tags);
    stream.copy_body(guard.body_needed());
    limits::charge(exchange, &tags).await?;

    let Some(writes) = lookups::Writes::of(exchange.config, &exchange.request) else {
        guard.run(exchange).await;
        return Ok(());
    };
    stream.watch(Watch::Answer(0));
    let worker = exchange.worker;
    let write = async {
        guard.run(exchange).await;
        match exchange.detached_is_done {
            Some(is_done) => is_done,
            None => !stream.was_forwarded() || stream.is_done().await,
        }
    };
    // Boxed, so that this rare path does not make every request's task larger.
    Box::pin(writes.fence(worker, write)).await;
    Ok(())
}

/// The service answers whatever it is sent there, and with no token it cannot tell who sent it.
fn calls_the_mirror(config: &Config, request: &Request) -> bool {
    config.grpc_replay && request.raw_path().eq_ignore_ascii_case(MIRROR_PATH.as_bytes())
}

enum Guard<'c> {
    None,
    /// An earlier stream of this request holds a claim.
    Redirected,
    Idempotency(Box<idempotency::Guard<'c>>),
    Lookup(lookups::Guard<'c>),
}

impl<'c> Guard<'c> {
    /// Idempotency comes first, because skipping it would break a promise and skipping a lookup
    /// would not.
    fn choose(exchange: &Exchange<'c>, tags: &Tags) -> Self {
        if exchange.progress.running.is_some() {
            Self::Redirected
        } else if exchange.request.is_tunnel() {
            Self::None
        } else if let Some(guard) = idempotency::Guard::choose(exchange, tags) {
            Self::Idempotency(guard.into())
        } else {
            lookups::Guard::choose(exchange, tags).map_or(Self::None, Self::Lookup)
        }
    }

    fn body_needed(&self) -> Option<usize> {
        match self {
            Self::None | Self::Redirected => None,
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
            Self::Redirected => Box::pin(idempotency::follow_redirect(exchange)).await,
            Self::Idempotency(guard) => Box::pin(guard.run(exchange)).await,
            Self::Lookup(guard) => Box::pin(guard.run(exchange)).await,
        }
    }
}
