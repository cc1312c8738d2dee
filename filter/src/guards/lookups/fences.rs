//! Keeps a document out of the cache for as long as a write may change it.

use std::{cell::RefCell, future::pending, pin::pin, rc::Rc, time::Duration};

use futures_util::future::{join_all, select};
use rustc_hash::FxHashSet;
use weir_core::{
    config::{OnOutage, Policy},
    digest::ShortDigest,
    http::Request,
    lookups::{CacheWrite, document_key, written_documents},
    outage::Probe,
};

use crate::{
    host::shared::TimedLock,
    runtime::{Budget, Holder, Need, NoAnswer, Outages, Runtime, Unanswered},
};

const MAX_FENCE_ATTEMPTS: usize = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// Beyond this many unreported documents, a worker has their whole collections dropped.
const MAX_BACKLOG: usize = 4096;

/// The documents that one request may change, each with its collection.
pub struct Writes(Vec<(String, ShortDigest)>);

impl Writes {
    /// `None` unless the request writes to a path that a rule caches.
    pub fn of(config: &Policy, request: &Request) -> Option<Self> {
        let written = written_documents(config, request).into_iter();
        let written = written.map(|(rule, id)| (rule.collection().to_string(), document_key(&id)));
        Some(Self(written.collect())).filter(|writes| !writes.0.is_empty())
    }

    fn map(&self, operation: impl Fn(String, ShortDigest) -> CacheWrite) -> Vec<CacheWrite> {
        self.0
            .iter()
            .map(|(collection, document)| operation(collection.clone(), *document))
            .collect()
    }
}

pub struct Fences {
    runtime: Rc<Runtime>,
    outages: Rc<Outages>,
    denies_in_outage: bool,
    /// If no rule is enforced, nothing is cached, and no write is ever refused.
    is_enforced: bool,
    /// Held while any worker of this Envoy has a write that the service has not heard of.
    unreported: TimedLock,
    /// After this long, all that was cached has expired.
    longest_ttl: Duration,
    backlog: Budget,
    /// The collections that are waiting to be dropped.
    clearing: RefCell<FxHashSet<String>>,
}

impl Fences {
    pub(super) fn new(runtime: Rc<Runtime>, outages: Rc<Outages>, config: &Policy) -> Self {
        let ttls = (config.lookups.iter())
            .flat_map(|rule| rule.cache.iter().map(|cache| cache.ttl).chain(rule.cache_missing));
        Self {
            runtime,
            outages,
            denies_in_outage: config.on_outage == OnOutage::Deny,
            is_enforced: config.lookups.iter().any(|it| it.caches() && it.enforce.of(1) > 0),
            unreported: TimedLock(["weir/1/cache-behind/", &config.namespace].concat()),
            longest_ttl: ttls.map(|ttl| ttl.duration()).max().unwrap_or_default(),
            backlog: Budget::for_one_holder(MAX_BACKLOG),
            clearing: RefCell::default(),
        }
    }

    /// Whether this Envoy has let a write through that the cache may not know of.
    pub(super) fn cache_is_behind(&self) -> bool {
        self.unreported.is_held()
    }

    /// Fences the documents off before `write` begins, so that nothing that happens to this proxy
    /// afterwards can leave an old one cached. `write` says whether the application is done.
    ///
    /// An error means that `write` was not begun.
    pub async fn around(
        self: &Rc<Self>,
        writes: Writes,
        write: impl Future<Output = bool>,
    ) -> Result<(), Unanswered> {
        let writer = self.runtime.unique_token();
        let begins =
            writes.map(|collection, document| CacheWrite::Begin { collection, document, writer });
        let replies = join_all(begins.iter().map(|begin| self.fence(begin))).await;
        let is_fenced = replies.iter().all(Result::is_ok);
        let verdict = replies.into_iter().try_for_each(|reply| self.excuse(reply));

        let fence_late = async {
            if !is_fenced {
                self.send_until_applied(&begins).await;
            }
            pending().await
        };
        let finished =
            verdict.is_err() || select(pin!(fence_late), pin!(write)).await.factor_first().0;

        let ends = writes.map(|collection, document| CacheWrite::End {
            collection,
            document,
            writer,
            finished,
        });
        let fences = self.clone();
        self.runtime.executor.spawn(async move {
            if !(is_fenced && fences.send(&ends).await) {
                fences.report_late(ends).await;
            }
        });
        verdict
    }

    /// Asking twice is harmless, because a fence has its writer's name.
    async fn fence(&self, begin: &CacheWrite) -> Result<(), NoAnswer> {
        let part = Probe::Cache(begin.collection().to_owned());
        let mut attempts = 1;
        loop {
            match self.outages.ask(begin, &part).await {
                Err(NoAnswer::Unproven(_)) if attempts < MAX_FENCE_ATTEMPTS => attempts += 1,
                reply => return reply,
            }
        }
    }

    /// A write may go unfenced only in an outage, when no other proxy can read the cache either.
    fn excuse(&self, reply: Result<(), NoAnswer>) -> Result<(), Unanswered> {
        match reply {
            Err(NoAnswer::Unproven(cause)) if self.is_enforced => Err(cause),
            Err(NoAnswer::Outage) if self.is_enforced && self.denies_in_outage => {
                Err(Unanswered::NotSent)
            }
            _ => Ok(()),
        }
    }

    async fn report_late(&self, ends: Vec<CacheWrite>) {
        if let Some(_in_backlog) =
            self.backlog.reserve(Holder::default(), Need::Accepted, ends.len())
        {
            return self.send_until_applied(&ends).await;
        }
        let names = ends.iter().map(|end| end.collection().to_owned());
        let new: Vec<_> =
            names.filter(|name| self.clearing.borrow_mut().insert(name.clone())).collect();
        let clears: Vec<_> =
            new.iter().map(|name| CacheWrite::Clear { collection: name.clone() }).collect();
        self.send_until_applied(&clears).await;
        // That may have been applied before the latest write, so it is sent once more.
        self.clearing.borrow_mut().retain(|name| !new.contains(name));
        self.send_until_applied(&clears).await;
    }

    /// Gives up once all that was cached has expired. Meanwhile this Envoy does without the cache.
    async fn send_until_applied(&self, writes: &[CacheWrite]) {
        let retry = async {
            let mut backoff = self.runtime.backoff(RETRY_PAUSE..=RETRY_PAUSE, self.longest_ttl);
            while !self.send(writes).await && backoff.wait().await {}
        };
        self.runtime.holding(&self.unreported, retry).await;
    }

    async fn send(&self, writes: &[CacheWrite]) -> bool {
        let replies = join_all(writes.iter().map(|write| self.runtime.ask(write))).await;
        replies.iter().all(Result::is_ok)
    }
}
