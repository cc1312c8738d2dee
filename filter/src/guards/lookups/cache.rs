//! Serves a document from the cache, or fills the cache from the application's answer.

use std::{
    cell::{Cell, RefCell},
    ops::RangeInclusive,
    rc::Rc,
    time::Duration,
};

use rustc_hash::FxHashMap;
use weir_core::{
    SECOND,
    config::{LookupRule, Name, Pointer, Policy, Size},
    digest::ShortDigest,
    http::{Answer, Headers, Request},
    idempotency::Delivery,
    lookups::{
        CacheEntry, CacheRead, CacheWrite, Cached, Destination, Fill, Vary, Version,
        cache_rules::{self, NotKept},
        document_key, meta,
    },
    refusal::Reason,
    tags::Proxy,
    time,
};

use super::{
    fences::Fences,
    outcome::LookupOutcome,
    peeks::{Peek, Peeks},
};
use crate::{
    host::clock,
    runtime::Runtime,
    stream::{Ending, Exchange, RouteHeaders, Verdict, Watch},
};

/// How long a request waits on another's miss before it asks the application itself.
const MAX_WAIT: Duration = Duration::from_secs(5);
const POLL_PAUSES: RangeInclusive<Duration> = Duration::from_millis(5)..=Duration::from_millis(40);
/// How long a document may take to arrive.
const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_404_BYTES: usize = 8 << 10;

pub struct Cache {
    runtime: Rc<Runtime>,
    fences: Rc<Fences>,
    peeks: Peeks,
    vary_by_rule: FxHashMap<Name, RefCell<Vary>>,
    /// A request has taken another route than the one that Envoy had named to the filter.
    routes_change: Cell<bool>,
}

/// One request's dealings with the cache.
struct Lookup<'l> {
    cache: &'l Cache,
    exchange: &'l Exchange<'l>,
    rule: &'l LookupRule,
    vary: &'l RefCell<Vary>,
    wants_meta: bool,
    destination: Destination,
}

enum Found {
    Hit(Answer),
    /// This request is to fill the cache, under this version.
    Miss(CacheEntry, Version),
    Bypass,
}

impl Cache {
    pub fn new(runtime: Rc<Runtime>, config: &Policy, fences: Rc<Fences>) -> Self {
        let mut vary_by_rule = FxHashMap::default();
        for rule in &config.lookups {
            vary_by_rule.insert(rule.name.clone(), Vary::new(config, rule).into());
        }
        Self {
            peeks: Peeks::new(runtime.clone()),
            runtime,
            fences,
            vary_by_rule,
            routes_change: Cell::new(false),
        }
    }

    /// Looks for what [`Self::serve`] will read, unless that must change the request first.
    pub fn peek(&self, rule: &LookupRule, id: &str, exchange: &Exchange) -> Option<Peek> {
        if self.fences.cache_is_behind() || for_detail(rule, &exchange.request).is_some() {
            return None;
        }
        self.peeks.start(|| self.lookup(rule, exchange, false)?.question(id))
    }

    pub async fn serve(
        &self,
        rule: &LookupRule,
        id: &str,
        exchange: &mut Exchange<'_>,
        peek: Option<Peek>,
    ) {
        let for_detail = for_detail(rule, &exchange.request);
        let wants_meta = for_detail.map(|headers| *exchange.headers_mut() = headers).is_some();
        let Some(lookup) = self.lookup(rule, exchange, wants_meta) else {
            return exchange.forward();
        };
        match lookup.read(id, peek).await {
            Found::Hit(answer) => lookup.send_hit(answer).await,
            Found::Miss(entry, version) => {
                lookup.count(LookupOutcome::CacheMiss);
                let finish = CacheWrite::Finish { entry, version, fill: lookup.fetch(true).await };
                let runtime = self.runtime.clone();
                // If this is lost, the next request to wait takes over in a few seconds.
                self.runtime
                    .executor
                    .spawn(async move { runtime.ask(&finish).await.unwrap_or(()) });
            }
            Found::Bypass => {
                lookup.count(LookupOutcome::CacheBypass);
                lookup.fetch(false).await;
            }
        }
    }

    fn lookup<'l>(
        &'l self,
        rule: &'l LookupRule,
        exchange: &'l Exchange<'l>,
        wants_meta: bool,
    ) -> Option<Lookup<'l>> {
        let (vary, destination) = (self.vary_by_rule.get(&rule.name)?, self.destination(exchange));
        Some(Lookup { cache: self, exchange, rule, vary, wants_meta, destination })
    }

    /// Where Envoy is going to send the request.
    fn destination(&self, exchange: &Exchange) -> Destination {
        let [host, route, cluster] =
            exchange.stream.http().map_or_default(|http| http.route_names());
        if route.is_empty() || exchange.is_rerouted() || self.routes_change.get() {
            let metadata = exchange.metadata(&[]).unwrap_or_default().to_string();
            return Destination::Unknown([cluster, metadata.into()]);
        }
        Destination::Named([host, route, cluster])
    }
}

fn meta_fields(rule: &LookupRule) -> &[Pointer] {
    rule.cache.as_ref().map_or(&[], |cache| &cache.meta)
}

/// What to send in place of a request for the meta view.
fn for_detail(rule: &LookupRule, request: &Request) -> Option<Headers> {
    meta::request_for_detail(request).filter(|_| !meta_fields(rule).is_empty())
}

impl Lookup<'_> {
    /// `None` if the request wants nothing from a cache.
    fn question(&self, id: &str) -> Option<CacheRead> {
        if cache_rules::bypasses(&self.exchange.request) {
            return None;
        }
        let (collection, document) = (self.rule.collection().to_string(), document_key(id));
        Some(CacheRead {
            entry: CacheEntry { collection, document, variant: self.variant() },
            meta: self.wants_meta,
            missing_variant: None,
            follows_feed: self.rule.bloom.is_some(),
        })
    }

    async fn read(&self, id: &str, peek: Option<Peek>) -> Found {
        let Cache { runtime, fences, peeks, .. } = self.cache;
        let Some(read) = self.question(id) else { return Found::Bypass };
        let mut peeked = None;
        if let Some(peek) = peek {
            peeked = peeks.finish(peek, &read).await;
        }
        let mut backoff = runtime.backoff(POLL_PAUSES, MAX_WAIT);
        while self.exchange.stream.is_held() && !fences.cache_is_behind() {
            let cached = match peeked.take() {
                Some(hit) => Ok(hit),
                None => runtime.ask(&read).await,
            };
            match cached {
                Ok(Cached::Hit { answer, age }) => {
                    peeks.count_hit(answer.len());
                    return self.usable(&answer, age / SECOND).map_or(Found::Bypass, Found::Hit);
                }
                Ok(Cached::Miss(version)) => return Found::Miss(read.entry, version),
                Ok(Cached::Filling) if backoff.wait().await => {}
                Ok(Cached::Filling | Cached::Bypass) | Err(_) => break,
            }
        }
        Found::Bypass
    }

    /// The stored answer with its `Age`, unless it is too old for this request.
    fn usable(&self, stored: &[u8], seconds_stored: u64) -> Option<Answer> {
        let mut answer = Answer::decode(stored).ok()?;
        let age = cache_rules::age(&answer.headers).saturating_add(seconds_stored);
        answer.headers.set("age", age.to_string());
        cache_rules::accepts_age(&self.exchange.request, age).then_some(answer)
    }

    async fn send_hit(&self, answer: Answer) {
        let Exchange { request, stream, .. } = self.exchange;
        self.count(match answer.status {
            404 => LookupOutcome::RememberedMissing,
            _ => LookupOutcome::CacheHit,
        });
        let answer = cache_rules::conditional(request, answer);
        self.exchange.answer(Verdict::Cached, answer, RouteHeaders::Outdated);
        if stream.status().await.is_some() && !self.kept_its_route() {
            let refusal = self.exchange.word(&Reason::Unavailable.because("")).0;
            stream.amend_reply(Answer { body: Vec::new(), ..refusal });
        }
    }

    /// Forwards the request, cuts the answer down to its meta view if that was asked for, and says
    /// what to store. It says so as soon as it can, because others may be waiting.
    async fn fetch(&self, is_filling: bool) -> Fill {
        let Exchange { request, stream, .. } = self.exchange;
        if request.method() == "HEAD" || !is_filling && !self.wants_meta {
            self.exchange.forward();
            return Fill::Abandoned;
        }
        let max_bytes = self.rule.cache.as_ref().map_or(MAX_404_BYTES, |cache| cache.max_answer.0);
        stream.watch(Watch::Answer(if self.wants_meta { Size::MAX_BODY.0 } else { max_bytes }));
        self.exchange.forward();
        if stream.status().await.is_none() {
            return Fill::Abandoned;
        }

        let head = stream.head();
        let ttl = if is_filling && self.kept_its_route() { self.lifetime(&head) } else { None };
        let rewrites = self.wants_meta
            && head.status == 200
            && head.headers.is_json()
            && !head.headers.has("content-encoding")
            && stream.withhold_response();
        if !rewrites && ttl.is_none() {
            return Fill::Uncacheable;
        }
        let Some(answer) = self.whole_answer().await else {
            if rewrites {
                let refusal = Reason::NoAnswer
                    .because("The document is too large or too slow for its meta view.");
                stream.replace_response(|http| http.reply(&self.exchange.word(&refusal).0));
            }
            return Fill::Uncacheable;
        };
        let view = match answer.status {
            _ if meta_fields(self.rule).is_empty() => None,
            200 => meta::view(&answer, meta_fields(self.rule)),
            _ => Some(answer.clone()),
        };
        if rewrites {
            stream.rewrite_response(view.as_ref().unwrap_or(&answer).clone());
        }
        match ttl.filter(|_| answer.body.len() <= max_bytes) {
            Some(ttl) => Fill::Store {
                variant: self.variant(),
                ttl: time::micros(ttl),
                detail: answer.encode(),
                meta: view.map(|view| view.encode()),
            },
            None => Fill::Uncacheable,
        }
    }

    /// `None` if it is too large, too slow, cut short, or not the application's own.
    async fn whole_answer(&self) -> Option<Answer> {
        let (timers, stream) = (&self.cache.runtime.timers, self.exchange.stream);
        if timers.timeout(DOCUMENT_TIMEOUT, stream.overflows()).await != Ok(false) {
            return None;
        }
        let Ending { delivery, answer, is_whole } = stream.ending().await;
        (is_whole && matches!(delivery, Delivery::Answered { .. })).then_some(answer)
    }

    /// An earlier filter may have made Envoy forget the route. Envoy goes on naming the old one
    /// until something asks for the route, as a response does.
    ///
    /// Source: `clearRouteCache` and `refreshCachedRoute` in Envoy's `conn_manager_impl.cc`.
    fn kept_its_route(&self) -> bool {
        let Destination::Named(names) = &self.destination else { return true };
        let is_kept = self.exchange.stream.http().is_some_and(|http| http.route_names() == *names);
        // A request for the meta view is routed again because Weir has changed its path.
        if !is_kept && !self.wants_meta {
            self.cache.routes_change.set(true);
            let message = format_args!(
                "a request changed its route, so only identical requests share documents from now \
                 on; `weir doctor` says which filter causes that"
            );
            self.cache.runtime.warn("route", message);
        }
        is_kept
    }

    /// How long an answer with this head may be stored.
    fn lifetime(&self, head: &Answer) -> Option<Duration> {
        let rule = self.rule;
        let max = match head.status {
            200 if head.headers.is_json() => rule.cache.as_ref()?.ttl,
            // With a bloom, the service remembers missing ids itself, and exactly.
            404 if rule.bloom.is_none() => rule.cache_missing?,
            _ => return None,
        };
        let ttl = cache_rules::lifetime(head, rule.is_public(), max.duration(), clock::wall_time());
        let metadata = || self.exchange.metadata(&[]).unwrap_or_default();
        let ttl = ttl.and_then(|ttl| {
            if cache_rules::names_its_reader(head, &metadata()) {
                Err(NotKept::NotPublic)
            } else {
                Ok(ttl)
            }
        });
        if ttl == Err(NotKept::NotPublic) {
            self.count(LookupOutcome::NotPublic);
        }
        ttl.ok().filter(|_| self.vary.borrow_mut().learn(head))
    }

    fn variant(&self) -> ShortDigest {
        self.vary.borrow().variant(&self.exchange.request, &self.destination, self.exchange)
    }

    fn count(&self, outcome: LookupOutcome) {
        self.cache.runtime.metrics.count(&self.rule.name, outcome);
    }
}
