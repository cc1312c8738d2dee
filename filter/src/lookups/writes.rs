//! Drops the cached documents that a write may have changed, before its client hears of it.

use std::rc::Rc;

use futures_util::future::join_all;
use weir_core::{
    Micros, SECOND,
    config::Config,
    http::Request,
    lookups::{CacheWrite, document_key, written_documents},
};

use crate::{
    service::Lane,
    stream::{Stream, Watch},
    worker::Worker,
};

const ATTEMPTS: usize = 20;
const PAUSE: Micros = SECOND / 2;

pub struct Writes(Vec<CacheWrite>);

impl Writes {
    /// `None` unless the request writes to a path that a rule caches.
    pub fn of(config: &Config, request: &Request) -> Option<Self> {
        let written = written_documents(config, request).into_iter().map(|(rule, id)| {
            CacheWrite::Invalidate {
                collection: rule.collection().to_string(),
                document: document_key(&id),
            }
        });
        Some(Self(written.collect())).filter(|writes| !writes.0.is_empty())
    }

    /// Holds the response until the cache has dropped the documents, or for the service's timeout.
    /// Says whether they were dropped.
    pub async fn invalidate_before_response(&self, worker: &Rc<Worker>, stream: &Stream) -> bool {
        stream.watch(Watch::Status);
        if stream.status().await.is_none() {
            return false;
        }
        stream.hold_response();
        let timeout = worker.config.service.as_ref().map_or(0, |service| service.timeout.micros());
        let done = worker.timers.within(timeout, self.send(worker)).await;
        stream.release_response();
        done == Some(true)
    }

    /// Keeps trying for a while, with nobody waiting.
    pub async fn invalidate(&self, worker: &Worker) {
        for _ in 0..ATTEMPTS {
            if self.send(worker).await {
                return;
            }
            worker.timers.sleep(PAUSE).await;
        }
    }

    async fn send(&self, worker: &Worker) -> bool {
        let sent = self.0.iter().map(|write| worker.ask(Lane::CacheWrites, write));
        join_all(sent).await.iter().all(Result::is_ok)
    }
}
