//! Serves a document from the cache, or fills the cache from the application's answer.

use weir_core::{
    MILLISECOND, Micros, SECOND,
    config::{LookupRule, Pointer, Size},
    digest::ShortDigest,
    http::Answer,
    idempotency::Delivery,
    lookups::{
        CacheEntry, CacheRead, CacheWrite, Cached, Destination, Fill, Vary, Version,
        cache_rules::{self, NotKept},
        document_key, meta,
    },
    refusal::Reason,
};

use super::writes;
use crate::{
    exchange::Exchange,
    host,
    service::Lane,
    stream::{Ending, RouteHeaders, Watch},
};

/// How long a request waits on another's miss before it asks the application itself.
const MOST_WAIT: Micros = 5 * SECOND;
/// How long a document may take to arrive.
const DOCUMENT_TIMEOUT: Micros = 30 * SECOND;
const MISSING_ANSWER_BYTES: usize = 8 << 10;

struct Lookup<'l, 'c> {
    exchange: &'l Exchange<'c>,
    rule: &'c LookupRule,
    meta_fields: &'c [Pointer],
    wants_meta: bool,
    destination: Destination,
}

enum Found {
    Hit(Answer),
    /// This request is to fill the cache, under this version.
    Miss(Version),
    Bypass,
}

pub async fn serve<'c>(exchange: &mut Exchange<'c>, rule: &'c LookupRule, id: &str) {
    let meta_fields = rule.cache.as_ref().map_or(&[][..], |cache| &cache.meta);
    let for_detail =
        meta::request_for_detail(&exchange.request).filter(|_| !meta_fields.is_empty());
    let wants_meta = for_detail.map(|headers| *exchange.headers_mut() = headers).is_some();
    let destination = exchange.destination();
    let lookup = Lookup { exchange, rule, meta_fields, wants_meta, destination };

    let entry = CacheEntry {
        collection: rule.collection().to_string(),
        document: document_key(id),
        variant: lookup.variant(),
    };
    match lookup.read(&entry).await {
        Found::Hit(answer) => {
            lookup.count(if answer.status == 404 { "remembered_missing" } else { "cache_hit" });
            let answer = cache_rules::conditional(&exchange.request, answer);
            exchange.answer("cached", answer, RouteHeaders::Outdated);
            if exchange.stream.status().await.is_some() && !lookup.kept_its_route() {
                let refusal = Reason::Unavailable.because("");
                exchange.stream.amend_reply(Answer { body: Vec::new(), ..refusal.answer(false) });
            }
        }
        Found::Miss(version) => {
            lookup.count("cache_miss");
            let (worker, fill) = (exchange.worker.clone(), lookup.fetch(true).await);
            // If this is lost, the next request to wait takes over in a few seconds.
            exchange.worker.executor.spawn(async move {
                let _ = worker
                    .ask(Lane::CacheWrites, &CacheWrite::Finish { entry, version, fill })
                    .await;
            });
        }
        Found::Bypass => {
            lookup.count("cache_bypass");
            lookup.fetch(false).await;
        }
    }
}

impl Lookup<'_, '_> {
    async fn read(&self, entry: &CacheEntry) -> Found {
        let Exchange { worker, config, request, stream, .. } = self.exchange;
        if cache_rules::bypasses(request) {
            return Found::Bypass;
        }
        let read = CacheRead {
            entry: entry.clone(),
            meta: self.wants_meta,
            missing_variant: None,
            follows_feed: self.rule.bloom.is_some(),
        };
        let (give_up, mut pause) = (host::now() + MOST_WAIT, 5 * MILLISECOND);
        while stream.is_held() && host::now() < give_up && !writes::cache_is_behind(config) {
            match worker.ask(Lane::CacheReads, &read).await {
                Ok(Cached::Hit { answer, age }) => {
                    let Ok(mut answer) = Answer::decode(&answer) else { break };
                    let age = cache_rules::age(&answer.headers).saturating_add(age / SECOND);
                    if !cache_rules::accepts_age(request, age) {
                        break;
                    }
                    answer.headers.set("age", age.to_string());
                    return Found::Hit(answer);
                }
                Ok(Cached::Miss(version)) => return Found::Miss(version),
                Ok(Cached::Filling) => worker.timers.sleep(pause).await,
                Ok(Cached::Bypass) | Err(_) => break,
            }
            pause = (pause * 2).min(40 * MILLISECOND);
        }
        Found::Bypass
    }

    /// Forwards the request, cuts the answer down to its meta view if that was asked for, and says
    /// what to keep. It says so as soon as it can, because others may be waiting.
    async fn fetch(&self, filling: bool) -> Fill {
        let Exchange { worker, request, stream, .. } = self.exchange;
        if request.method() == "HEAD" || !filling && !self.wants_meta {
            self.exchange.forward();
            return Fill::Abandoned;
        }
        let max_bytes =
            self.rule.cache.as_ref().map_or(MISSING_ANSWER_BYTES, |cache| cache.max_answer.0);
        stream.watch(Watch::Answer(if self.wants_meta { Size::MAX_BODY.0 } else { max_bytes }));
        self.exchange.forward();
        if stream.status().await.is_none() {
            return Fill::Abandoned;
        }

        let head = stream.head();
        let ttl = if filling && self.kept_its_route() { self.lifetime(&head) } else { None };
        let rewrites = self.wants_meta
            && head.status == 200
            && head.headers.is_json()
            && !head.headers.has("content-encoding")
            && stream.withhold_response();
        if !rewrites && ttl.is_none() {
            return Fill::Uncacheable;
        }
        let whole =
            async { if stream.overflows().await { None } else { Some(stream.ending().await) } };
        let ending = worker.timers.within(DOCUMENT_TIMEOUT, whole).await.flatten();
        let Some(Ending { delivery: Delivery::Answered { .. }, answer, whole: true }) = ending
        else {
            if rewrites {
                let refusal = Reason::NoAnswer
                    .because("The document is too large or too slow for its meta view.");
                let Answer { status, headers, body, .. } = refusal.answer(false);
                stream.replace_response(|http| http.reply(status, &headers, &body));
            }
            return Fill::Uncacheable;
        };
        let view = match answer.status {
            _ if self.meta_fields.is_empty() => None,
            200 => meta::view(&answer, self.meta_fields),
            _ => Some(answer.clone()),
        };
        if rewrites {
            stream.rewrite_response(view.as_ref().unwrap_or(&answer));
        }
        match ttl.filter(|_| answer.body.len() <= max_bytes) {
            Some(ttl) => Fill::Store {
                variant: self.variant(),
                ttl,
                detail: answer.encode(),
                meta: view.map(|view| view.encode()),
            },
            None => Fill::Uncacheable,
        }
    }

    /// An earlier filter may have made Envoy forget the route. Envoy goes on naming the old one
    /// until something asks for it, as a response does.
    fn kept_its_route(&self) -> bool {
        let Exchange { worker, .. } = self.exchange;
        let kept = matches!(self.destination, Destination::Unknown(_))
            || self
                .exchange
                .route_names()
                .is_some_and(|now| self.destination == Destination::Named(now));
        if !kept {
            worker.lookups.routes_change.set(true);
            worker.warn("route", || {
                "a request changed its route, so only identical requests share documents from now \
                 on; put the `weir-route` filter from `weir render` directly before Weir"
                    .to_owned()
            });
        }
        kept
    }

    /// How long an answer with this head may be kept.
    fn lifetime(&self, head: &Answer) -> Option<Micros> {
        let rule = self.rule;
        let max = match head.status {
            200 if head.headers.is_json() => rule.cache.as_ref()?.ttl,
            // With a bloom, the service remembers missing ids itself, and exactly.
            404 if rule.bloom.is_none() => rule.cache_missing?,
            _ => return None,
        };
        let ttl = cache_rules::lifetime(head, rule.is_public(), max.micros(), host::wall_time());
        if ttl == Err(NotKept::NotPublic) {
            self.count("not_public");
        }
        ttl.ok().filter(|_| self.with_vary(|vary| vary.learn(head)))
    }

    fn variant(&self) -> ShortDigest {
        self.with_vary(|vary| vary.variant(&self.exchange.request, &self.destination))
    }

    fn with_vary<T>(&self, act: impl FnOnce(&mut Vary) -> T) -> T {
        let mut by_rule = self.exchange.worker.lookups.vary.borrow_mut();
        let new = || Vary::new(self.exchange.config, self.rule);
        act(by_rule.entry(self.rule.name.to_string()).or_insert_with(new))
    }

    fn count(&self, outcome: &'static str) {
        self.exchange.worker.metrics.count("lookup", &self.rule.name, outcome);
    }
}
