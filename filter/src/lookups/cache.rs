//! Serves a document from the cache, or fills the cache from the application's answer.

use weir_core::{
    MILLISECOND, Micros, SECOND,
    config::{ConnectionFact, LookupRule, Pointer, Size},
    digest::{Digest, ShortDigest},
    http::Answer,
    idempotency::Delivery,
    lookups::{
        CacheEntry, CacheRead, CacheWrite, Cached, Fill, Version,
        cache_rules::{self, Vary},
        document_key, meta,
    },
    refusal::Reason,
    tags::Proxy,
};

use crate::{
    exchange::Exchange,
    host,
    service::Lane,
    stream::{Ending, Watch},
};

/// How long a request waits on another's miss before it asks the application itself.
const MOST_WAIT: Micros = 5 * SECOND;
/// How long a document may take to arrive when its meta view is wanted.
const WITHHOLD_TIMEOUT: Micros = 30 * SECOND;
const MISSING_ANSWER_BYTES: usize = 8 << 10;

struct Lookup<'l, 'c> {
    exchange: &'l Exchange<'c>,
    rule: &'c LookupRule,
    meta_fields: &'c [Pointer],
    wants_meta: bool,
    credential: Option<Digest>,
    /// Only for remembered 404s, which are kept for each mTLS peer too.
    peer: Vec<u8>,
}

pub async fn serve<'c>(exchange: &mut Exchange<'c>, rule: &'c LookupRule, id: &str) {
    let meta_fields = rule.cache.as_ref().map_or(&[][..], |cache| &cache.meta);
    let for_detail =
        meta::request_for_detail(&exchange.request).filter(|_| !meta_fields.is_empty());
    let wants_meta = for_detail.map(|headers| *exchange.headers_mut() = headers).is_some();
    let credential = cache_rules::credential(&exchange.request, exchange);
    let peer = remembers_missing(rule).and_then(|_| exchange.connection(ConnectionFact::Peer));
    let lookup = Lookup {
        exchange,
        rule,
        meta_fields,
        wants_meta,
        credential,
        peer: peer.unwrap_or_default(),
    };

    let entry = CacheEntry {
        collection: rule.collection().to_string(),
        document: document_key(id),
        variant: lookup.variant(),
    };
    match lookup.read(&entry).await {
        Ok(answer) => {
            lookup.count(if answer.status == 404 { "remembered_missing" } else { "cache_hit" });
            exchange.answer("cached", answer);
        }
        Err(version) => {
            lookup.count(if version.is_some() { "cache_miss" } else { "cache_bypass" });
            let fill = lookup.fetch(version.is_some()).await;
            if let Some(version) = version {
                let finish = CacheWrite::Finish { entry, version, fill };
                // If this is lost, the next request to wait takes over in a few seconds.
                let _ = exchange.worker.ask(Lane::CacheWrites, &finish).await;
            }
        }
    }
}

/// With a bloom, the service remembers missing ids itself, and exactly.
fn remembers_missing(rule: &LookupRule) -> Option<Micros> {
    rule.cache_missing.filter(|_| rule.bloom.is_none()).map(|ttl| ttl.micros())
}

impl Lookup<'_, '_> {
    /// A hit, or else the version to fill under, if the cache is to be filled.
    async fn read(&self, entry: &CacheEntry) -> Result<Answer, Option<Version>> {
        let Exchange { worker, request, stream, .. } = self.exchange;
        let read = CacheRead {
            entry: entry.clone(),
            meta: self.wants_meta,
            missing_variant: remembers_missing(self.rule).map(|_| self.missing_variant()),
            follows_feed: self.rule.bloom.is_some(),
        };
        let (give_up, mut pause) = (host::now() + MOST_WAIT, 5 * MILLISECOND);
        while !cache_rules::bypasses(request) && stream.is_held() && host::now() < give_up {
            match worker.ask(Lane::CacheReads, &read).await {
                Ok(Cached::Hit { answer, age }) => {
                    let mut answer = Answer::decode(&answer).map_err(|_| None)?;
                    let age =
                        answer.headers.number("age").unwrap_or(0_u64).saturating_add(age / SECOND);
                    answer.headers.set("age", age.to_string());
                    return cache_rules::accepts_age(request, age).then_some(answer).ok_or(None);
                }
                Ok(Cached::Miss(version)) => return Err(Some(version)),
                Ok(Cached::Filling) => worker.timers.sleep(pause).await,
                Ok(Cached::Bypass) | Err(_) => break,
            }
            pause = (pause * 2).min(40 * MILLISECOND);
        }
        Err(None)
    }

    /// Forwards the request, cuts the answer down to its meta view if that was asked for, and says
    /// what to keep.
    async fn fetch(&self, filling: bool) -> Fill {
        let Exchange { worker, request, stream, .. } = self.exchange;
        if request.method() == "HEAD" || !filling && !self.wants_meta {
            self.exchange.forward();
            return Fill::Abandoned;
        }
        let kept =
            self.rule.cache.as_ref().map_or(MISSING_ANSWER_BYTES, |cache| cache.max_answer.0);
        stream.watch(Watch::Answer(if self.wants_meta { Size::MAX_BODY.0 } else { kept }));
        self.exchange.forward();

        let is_document =
            |head: Answer| head.headers.is_json() && !head.headers.has("content-encoding");
        let rewrites = stream.status().await == Some(200)
            && self.wants_meta
            && is_document(stream.head())
            && stream.withhold_response();
        let ending = worker.timers.within(WITHHOLD_TIMEOUT, stream.ending()).await;
        let Some(Ending { delivery: Delivery::Answered { .. }, answer, whole: true }) = ending
        else {
            if rewrites {
                let refusal = Reason::NoAnswer
                    .because("The document is too large or too slow for its meta view.");
                let Answer { status, headers, body, .. } = refusal.answer(false);
                stream.replace_response(|http| http.reply(status, &headers, &body));
            }
            let arrived = ending.is_some_and(|ending| ending.answer.status != 0);
            return if arrived { Fill::Uncacheable } else { Fill::Abandoned };
        };
        let view = (answer.status == 200 && !self.meta_fields.is_empty())
            .then(|| meta::view(&answer, self.meta_fields))
            .flatten();
        if rewrites {
            stream.rewrite_response(view.as_ref().unwrap_or(&answer));
        }
        self.fill(&answer, view, kept).unwrap_or(Fill::Uncacheable)
    }

    fn fill(&self, answer: &Answer, view: Option<Answer>, most_bytes: usize) -> Option<Fill> {
        let is_missing = cache_rules::may_remember_missing(answer);
        let ttl = if is_missing {
            remembers_missing(self.rule)?
        } else {
            let most = self.rule.cache.as_ref()?.ttl.micros();
            cache_rules::lifetime(answer, self.credential.is_some(), most, host::wall_time())?
        };
        (answer.body.len() <= most_bytes && self.with_vary(|vary| vary.learn(answer))).then(|| {
            Fill::Store {
                variant: if is_missing { self.missing_variant() } else { self.variant() },
                ttl,
                detail: answer.encode(),
                meta: view.map(|view| view.encode()),
            }
        })
    }

    /// Callers with a credential see only what was marked public in an answer to such a caller.
    fn variant(&self) -> ShortDigest {
        let fields: String = self.meta_fields.iter().map(|field| format!("{field}\n")).collect();
        let scope = [b"document", &[u8::from(self.credential.is_some())][..], fields.as_bytes()];
        self.with_vary(|vary| vary.variant(&self.exchange.request, &scope))
    }

    fn missing_variant(&self) -> ShortDigest {
        let credential = self.credential.as_ref().map_or(&[][..], |digest| &digest.0);
        self.with_vary(|vary| {
            vary.variant(&self.exchange.request, &[b"missing", credential, &self.peer])
        })
    }

    fn with_vary<T>(&self, act: impl FnOnce(&mut Vary) -> T) -> T {
        let mut by_rule = self.exchange.worker.lookups.vary.borrow_mut();
        let new = || Vary::new(self.exchange.config);
        act(by_rule.entry(self.rule.name.to_string()).or_insert_with(new))
    }

    fn count(&self, outcome: &'static str) {
        self.exchange.worker.metrics.count("lookup", &self.rule.name, outcome);
    }
}
