//! Keeps a document out of the cache for as long as a write may change it.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    future::pending,
    pin::pin,
    rc::Rc,
};

use futures_util::future::{Either, join_all, select};
use weir_core::{
    Micros, SECOND,
    config::Config,
    digest::ShortDigest,
    http::Request,
    lookups::{CacheWrite, document_key, written_documents},
};

use crate::{
    host::{self, shared},
    service::Lane,
    worker::Worker,
};

const RETRY_AFTER: Micros = SECOND / 4;
/// Beyond this many documents, a worker has their whole collections dropped.
const MAX_BACKLOG: usize = 4096;

/// The writes whose end the service has yet to hear of.
#[derive(Default)]
pub struct Backlog {
    documents: Cell<usize>,
    collections: RefCell<BTreeSet<String>>,
}

/// The documents that one request may change, each with its collection.
pub struct Writes(Vec<(String, ShortDigest)>);

impl Writes {
    /// `None` unless the request writes to a path that a rule caches.
    pub fn of(config: &Config, request: &Request) -> Option<Self> {
        let written = written_documents(config, request).into_iter();
        let written = written.map(|(rule, id)| (rule.collection().to_string(), document_key(&id)));
        Some(Self(written.collect())).filter(|writes| !writes.0.is_empty())
    }

    /// Fences the documents off before `write` begins, so that nothing that happens to this proxy
    /// afterwards can leave an old one cached. `write` says whether the application is done.
    pub async fn fence(self, worker: &Rc<Worker>, write: impl Future<Output = bool>) {
        let writer = worker.new_owner();
        let documents = || self.0.iter().cloned();
        let begin = |(collection, document)| CacheWrite::Begin { collection, document, writer };
        let begins: Vec<_> = documents().map(begin).collect();
        let timeout = worker.config.service.as_ref().map_or(0, |service| service.timeout.micros());
        let fenced = worker.timers.within(timeout, send(worker, &begins)).await == Some(true);

        let catch_up = async {
            if !fenced {
                insist(worker, &begins).await;
            }
            pending().await
        };
        let (Either::Left((finished, _)) | Either::Right((finished, _))) =
            select(pin!(catch_up), pin!(write)).await;

        let end =
            |(collection, document)| CacheWrite::End { collection, document, writer, finished };
        let (ends, own): (Vec<_>, _) = (documents().map(end).collect(), worker.clone());
        worker.executor.spawn(async move {
            if !(fenced && send(&own, &ends).await) {
                report_late(&own, ends).await;
            }
        });
    }
}

/// Whether this Envoy has let a write through that the cache may not know of.
pub fn cache_is_behind(config: &Config) -> bool {
    shared::is_locked(&behind_key(config))
}

fn behind_key(config: &Config) -> String {
    ["weir/1/cache-behind/", &config.namespace].concat()
}

async fn report_late(worker: &Worker, ends: Vec<CacheWrite>) {
    let Backlog { documents, collections } = &worker.lookups.backlog;
    if documents.get() + ends.len() <= MAX_BACKLOG {
        documents.update(|count| count + ends.len());
        insist(worker, &ends).await;
        return documents.update(|count| count - ends.len());
    }
    let names = || ends.iter().map(|end| end.collection().to_owned());
    let new: Vec<_> =
        names().filter(|name| collections.borrow_mut().insert(name.clone())).collect();
    let clear = |name: &String| CacheWrite::Clear { collection: name.clone() };
    let clears: Vec<_> = new.iter().map(clear).collect();
    insist(worker, &clears).await;
    // That may have been applied before the latest write, so it is sent once more.
    collections.borrow_mut().retain(|name| !new.contains(name));
    insist(worker, &clears).await;
}

/// Sends until the service has them, or until all that was cached has expired. Meanwhile this
/// Envoy does without the cache.
async fn insist(worker: &Worker, writes: &[CacheWrite]) {
    let config = &worker.config;
    let lifetimes = config.lookups.iter().flat_map(|rule| {
        rule.cache.iter().map(|cache| cache.ttl).chain(rule.cache_missing).map(|ttl| ttl.micros())
    });
    let give_up = host::now() + lifetimes.max().unwrap_or(0);
    let mark_behind = async {
        loop {
            shared::hold_lock_for(&behind_key(config), 4 * RETRY_AFTER);
            worker.timers.sleep(RETRY_AFTER).await;
        }
    };
    let retry = async {
        while !send(worker, writes).await && host::now() < give_up {
            worker.timers.sleep(RETRY_AFTER).await;
        }
    };
    select(pin!(mark_behind), pin!(retry)).await;
}

async fn send(worker: &Worker, writes: &[CacheWrite]) -> bool {
    let sent = writes.iter().map(|write| worker.ask(Lane::CacheWrites, write));
    join_all(sent).await.iter().all(Result::is_ok)
}
