//! Keeps requests for ids that do not exist from the application, and serves cached documents.

mod bloom;
mod cache;
mod writes;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
};

use weir_core::{
    MILLISECOND, Micros, SECOND,
    config::{IdSource, LookupRule},
    digest::{Hasher, ShortDigest},
    http::{Answer, Headers, grpc},
    lookups::{self, Check, Presence, Vary},
    lru::Lru,
    refusal::Reason,
    tags::Tags,
};
pub use writes::Writes;

use crate::{
    exchange::Exchange,
    host,
    service::Lane,
    stream::{RouteHeaders, Watch},
};
use bloom::{Local, LocalState};

/// A request that names one id is small, and comes at once. Any other passes.
const MESSAGE_BYTES: usize = 64 << 10;
const MESSAGE_TIMEOUT: Micros = 250 * MILLISECOND;
const SUSPECTS_BYTES: usize = 4 << 20;
/// A bloom that is not ready is not asked again for this long.
const NOT_READY_FOR: Micros = SECOND / 4;

/// What a worker remembers between lookups.
pub struct Memory {
    /// By bloom.
    copies: RefCell<BTreeMap<String, LocalState>>,
    /// Ids that the application did not find. That is a hint to ask the service, and no more.
    suspects: RefCell<Lru<ShortDigest, ()>>,
    /// By rule.
    vary: RefCell<BTreeMap<String, Vary>>,
    backlog: writes::Backlog,
    /// A request has taken another route than the one that Envoy had named to the filter.
    pub routes_change: Cell<bool>,
}

impl Default for Memory {
    fn default() -> Self {
        let (copies, vary, backlog, routes_change) = Default::default();
        Self { copies, suspects: Lru::new(SUSPECTS_BYTES).into(), vary, backlog, routes_change }
    }
}

pub fn body_needed(rule: &LookupRule) -> Option<usize> {
    matches!(rule.from, IdSource::Protobuf(_)).then_some(MESSAGE_BYTES)
}

pub struct Guard<'c> {
    pub rule: &'c LookupRule,
}

/// What is known of an id before the application is asked.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Known {
    Maybe,
    Nothing,
    /// With the layer that knows it.
    Absent(&'static str),
}

impl<'c> Guard<'c> {
    pub fn choose(exchange: &Exchange<'c>, tags: &Tags) -> Option<Self> {
        lookups::rule_for(exchange.config, &exchange.request, tags).map(|rule| Self { rule })
    }

    pub async fn run(self, exchange: &mut Exchange<'c>) {
        let (rule, worker, stream) = (self.rule, exchange.worker, exchange.stream);
        let count = |outcome| worker.metrics.count("lookup", &rule.name, outcome);
        let Some(id) = self.id(exchange).await else {
            count("no_id");
            return exchange.forward();
        };
        let enforced = rule.enforce.includes(|| self.digest(&id));
        let known = self.ask_bloom(exchange, &id).await;
        match known {
            Known::Absent(layer) if enforced => {
                count(layer);
                return self.refuse(exchange);
            }
            Known::Absent(_) => {
                worker.metrics.add("lookup", &rule.name, "wrongly_absent", 0);
                count("would_refuse");
            }
            Known::Maybe => count("maybe"),
            Known::Nothing if rule.bloom.is_some() => count("not_ready"),
            Known::Nothing => {}
        }

        stream.watch(Watch::Status);
        if enforced && rule.caches() && !exchange.request.is_write() {
            Box::pin(cache::serve(exchange, rule, &id)).await;
        } else {
            exchange.forward();
        }
        match (known, stream.status().await) {
            (Known::Absent(_), Some(200..300)) => count("wrongly_absent"),
            (Known::Maybe, Some(404)) => {
                count("false_positive");
                if rule.cache_missing.is_some() {
                    worker.lookups.suspects.borrow_mut().insert(self.digest(&id).short(), (), 0);
                }
            }
            _ => {}
        }
    }

    async fn id(&self, exchange: &Exchange<'c>) -> Option<String> {
        if body_needed(self.rule).is_none() {
            return lookups::id_in_head(self.rule, &exchange.request);
        }
        let stream = exchange.stream;
        // To the end of the request, because a later message of a stream may name another id.
        exchange.worker.timers.within(MESSAGE_TIMEOUT, stream.body_until(|_| false)).await?;
        let body = stream.body();
        let is_unary =
            body.overflow.is_none() && grpc::first_frame(body.bytes()) == Some(body.bytes());
        lookups::id_in_message(self.rule, body.bytes()).filter(|_| is_unary)
    }

    /// This proxy's copy of the bloom can only let a request pass. Whatever it lacks goes to the
    /// service, whose freshness check alone can refuse.
    async fn ask_bloom(&self, exchange: &Exchange<'c>, id: &str) -> Known {
        let Some(name) = &self.rule.bloom else { return Known::Nothing };
        let (worker, suspects) = (exchange.worker, &exchange.worker.lookups.suspects);
        let bloom = Local::new(worker, name);
        let suspect = (!suspects.borrow().is_empty()).then(|| self.digest(id).short());
        let suspect = suspect.filter(|digest| suspects.borrow_mut().get(digest).is_some());
        if suspect.is_none() && bloom.holds(id) {
            return Known::Maybe;
        }
        if bloom.with_copy(|copy| copy.not_ready_until) > host::now() {
            return Known::Nothing;
        }

        let missed = suspect.and(self.rule.cache_missing).map(|ttl| ttl.micros());
        let check =
            Check { bloom: name.to_string(), kind: self.rule.id, id: id.to_owned(), missed };
        let Ok((presence, seed)) = worker.ask(Lane::Checks, &check).await else {
            return Known::Nothing;
        };
        let known = match presence {
            Presence::Absent => Known::Absent("absent"),
            Presence::Missing => Known::Absent("remembered_missing"),
            Presence::Maybe => {
                suspect.and_then(|digest| suspects.borrow_mut().remove(&digest));
                bloom.learn(id, seed);
                Known::Maybe
            }
            Presence::NotReady(reason) => {
                worker.warn("bloom", || format!("the bloom `{name}` is not ready: {reason:?}"));
                bloom.with_copy(|copy| copy.not_ready_until = host::now() + NOT_READY_FOR);
                return Known::Nothing;
            }
        };
        bloom.follow(seed);
        known
    }

    fn refuse(&self, exchange: &Exchange) {
        let answer = match &self.rule.not_found {
            None => {
                return exchange
                    .refuse(&Reason::NotFound.because("There is nothing with this id."));
            }
            Some(own) if exchange.request.is_grpc() => {
                grpc::status(grpc::Code::NotFound, &own.body)
            }
            Some(own) => {
                let headers = Headers::from_iter([("content-type", &*own.content_type)]);
                Answer::new(404, headers, own.body.clone().into_bytes())
            }
        };
        exchange.answer(Reason::NotFound.name(), answer, RouteHeaders::Missing);
    }

    fn digest(&self, id: &str) -> weir_core::digest::Digest {
        Hasher::new("id").part(&**self.rule.collection()).part(id).finish()
    }
}
