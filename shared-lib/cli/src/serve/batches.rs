//! The filter's batches: one route for each kind of operation.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{Extension, Router, extract::State, routing::post};
use bytes::Bytes;
use futures_util::future::join_all;
use http::{HeaderMap, StatusCode, header::CONTENT_TYPE};
use weir_core::{
    idempotency::{Claim, Settle},
    limits::Charges,
    lookups::{CachePeek, CacheRead, CacheWrite, Check, Pages, bloom::PAGE_BYTES},
    mqtt::presence::Report,
    outage::Probe,
    tags::registry::{Changes, Find},
    wire::{self, Frame, Operation},
};
use weir_native::{Error, ErrorKind, Name, Result, budgets::Room, lookups::Reading};

use super::{Service, access::Client, exchange::Rooms, problem::Problem};

/// Before a reply that had room for nothing, so that the filter does not ask again in a tight loop.
const NO_ROOM_PAUSE: Duration = Duration::from_millis(10);

struct Batch<O> {
    service: Arc<Service>,
    namespace: Name,
    operations: Vec<O>,
    /// A little less than the filter will wait.
    timeout: Duration,
    /// When the service had read it.
    began: Instant,
    /// For the stored values in the reply.
    room: Room,
}

pub fn routes() -> Router<Arc<Service>> {
    [
        route(|b: Batch<Charges>| async move {
            b.service.limiter.charge_by(&b.namespace, b.operations, b.began + b.timeout).await
        }),
        route(|b: Batch<Report>| async move {
            let reported = b.service.registry(b.namespace).report_presence(&b.operations).await;
            vec![reported; b.operations.len()]
        }),
        route(|b: Batch<Probe>| async move {
            b.service.prober.probe(&b.service.limiter, &b.namespace, &b.operations).await
        }),
        route(|b: Batch<Claim>| async move {
            b.service.idempotency.within(b.room).claim(&b.namespace, b.operations, b.timeout).await
        }),
        route(|b: Batch<Settle>| async move {
            b.service.idempotency.settle(&b.namespace, b.operations).await
        }),
        route(|b: Batch<Check>| async move {
            b.service.lookups.check(&b.namespace, b.operations).await
        }),
        route(|b: Batch<CacheRead>| async move {
            b.service
                .lookups
                .read_cache_within(&b.namespace, Reading::ToFill, b.operations, &b.room)
                .await
        }),
        route(|b: Batch<CachePeek>| async move {
            let reads = b.operations.into_iter().map(|CachePeek(read)| read).collect();
            b.service.lookups.read_cache_within(&b.namespace, Reading::Peek, reads, &b.room).await
        }),
        route(|b: Batch<CacheWrite>| async move {
            b.service.lookups.write_cache(&b.namespace, b.operations).await
        }),
        route(|b: Batch<Pages>| async move {
            let runs = b.operations.iter().map(|wanted| async {
                if !b.room.take(Pages::PER_REPLY * PAGE_BYTES) {
                    return Err(ErrorKind::NoRoom.into());
                }
                Ok(b.service.lookups.pages(&b.namespace, wanted).await)
            });
            join_all(runs).await
        }),
        route(|b: Batch<Changes>| async move {
            let registry = b.service.registry(b.namespace.clone());
            join_all(b.operations.iter().map(|since| registry.changed(since))).await
        }),
        route(|b: Batch<Find>| async move {
            let found = b.service.registry(b.namespace.clone()).find_each(&b.operations).await;
            if found.iter().any(Result::is_ok) {
                b.service.prober.note_registry_read(&b.namespace);
            }
            found.into_iter().map(|found| Ok(found?.map(|entry| entry.device))).collect()
        }),
    ]
    .into_iter()
    .fold(Router::new(), Router::merge)
}

fn route<O, F>(
    answer: impl Fn(Batch<O>) -> F + Copy + Send + Sync + 'static,
) -> Router<Arc<Service>>
where
    O: Operation<Reply: Send> + Send + 'static,
    F: Future<Output = Vec<Result<O::Reply>>> + Send + 'static,
{
    let kind = O::PATH.rsplit('/').next().unwrap_or_default();
    let handler = move |State(service),
                        client: Client,
                        Extension(rooms): Extension<Rooms>,
                        headers: HeaderMap,
                        body: Bytes| async move {
        // This type needs a CORS preflight, so a web page cannot call a service on loopback.
        if headers.get(CONTENT_TYPE).is_none_or(|given| given != wire::CONTENT_TYPE) {
            return Err(Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "expected a batch"));
        }
        let wire::Batch { namespace, timeout, operations } =
            wire::decode_batch::<O>(&body).map_err(Problem::bad_request)?;
        drop(body);
        let (namespace, began) = (client.authorize(&namespace)?, Instant::now());
        metrics::histogram!("weir_batch_size", "kind" => kind).record(operations.len() as f64);

        let timeout = Duration::from_micros(timeout / 10 * 9);
        let room = rooms.reply.clone();
        let answering = answer(Batch { service, namespace, operations, timeout, began, room });
        // Spawned so that a store that hangs is still reported after the filter has stopped waiting.
        let replies = tokio::spawn(async move {
            let replies = answering.await;
            drop(rooms);
            metrics::histogram!("weir_batch_seconds", "kind" => kind).record(began.elapsed());
            report_failures(kind, &replies);
            replies
        });
        let replies = replies
            .await
            .map_err(|_| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "the batch failed"))?;
        let no_room = replies.iter().filter(|reply| reply.as_ref().is_err_and(lacks_room)).count();
        if no_room > 0 {
            metrics::counter!("weir_no_room_total", "kind" => kind).increment(no_room as u64);
            if no_room == replies.len() {
                tokio::time::sleep(NO_ROOM_PAUSE.min(timeout / 4)).await;
            }
        }
        let frame = |reply: Result<O::Reply>| match reply {
            Ok(reply) => Frame::Reply(reply),
            Err(error) if lacks_room(&error) => Frame::Again,
            Err(error) => Frame::Failed(error.to_string()),
        };
        Ok(wire::encode_reply(replies.into_iter().map(frame)))
    };
    Router::new().route(O::PATH, post(handler))
}

fn lacks_room(error: &Error) -> bool {
    error.kind() == ErrorKind::NoRoom
}

/// Counts every failure, and logs at most one every few seconds.
fn report_failures<T>(kind: &'static str, replies: &[Result<T>]) {
    const LOG_EVERY: Duration = Duration::from_secs(5);
    static LOGGED: std::sync::Mutex<Option<Instant>> = std::sync::Mutex::new(None);

    let errors = replies.iter().filter_map(|reply| reply.as_ref().err());
    let errors = errors.filter(|error| !lacks_room(error));
    metrics::counter!("weir_store_failures_total", "kind" => kind)
        .increment(errors.clone().count() as u64);
    if let Some(error) = errors.into_iter().next()
        && let Ok(mut logged) = LOGGED.try_lock()
        && logged.is_none_or(|at| at.elapsed() >= LOG_EVERY)
    {
        *logged = Some(Instant::now());
        tracing::warn!(kind, %error, "operations are failing");
    }
}
