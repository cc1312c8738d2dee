//! The service and Redis count bytes, and nobody's large values or slowness cost another an answer.

mod clients;
mod ledger;
mod memory;
mod reads;

use weir_core::{
    SECOND,
    idempotency::{Claim, Decision, Outcome, Settle, Store},
    lookups::{CacheEntry, CacheRead, CacheWrite, Cached, Fill, document_key},
    wire::{self, Frame, Operation},
};
use weir_tests::{NAMESPACE, Postgres, Redis, Service};

use crate::idempotency::settlements::new_key;

const LARGE: usize = 900_000;
const WON: Frame<Decision> = Frame::Reply(Decision::Won { recovery: false });

async fn serve(redis: &Redis, postgres: Option<&Postgres>) -> Service {
    let mut arguments = vec!["--redis".to_owned(), redis.url()];
    arguments.extend(postgres.into_iter().flat_map(|it| ["--postgres".to_owned(), it.url()]));
    Service::start(&arguments).await
}

fn batch<O: Operation>(operations: &[O]) -> Vec<u8> {
    let mut body = wire::begin_batch(NAMESPACE, 20 * SECOND);
    operations.iter().for_each(|operation| body.extend(wire::encode(operation)));
    body
}

/// Sends one batch, as the filter would.
async fn ask<O: Operation>(service: &Service, operations: &[O]) -> Vec<Frame<O::Reply>> {
    let call = service.client.post(O::PATH).header("content-type", wire::CONTENT_TYPE);
    let reply = call.body(batch(operations)).await;
    assert_eq!(reply.status, 200, "{reply:?}");
    let frames = wire::split_reply(&reply.body, operations.len()).unwrap();
    frames.into_iter().map(|frame| wire::decode(frame).unwrap()).collect()
}

fn read(collection: &str, id: usize) -> CacheRead {
    let (collection, document) = (collection.to_owned(), document_key(&id.to_string()));
    let entry = CacheEntry { collection, document, variant: [1; 16] };
    CacheRead { entry, meta: false, missing_variant: None, follows_feed: false }
}

/// Offers the cache a document of this size for each read, in one batch.
async fn fill(service: &Service, reads: &[CacheRead], size: usize) {
    let finish = |(found, read): (Frame<Cached>, &CacheRead)| {
        let Frame::Reply(Cached::Miss(version)) = found else { panic!("expected a miss") };
        let (entry, detail) = (read.entry.clone(), vec![7; size]);
        let fill = Fill::Store { variant: entry.variant, ttl: 3600 * SECOND, detail, meta: None };
        CacheWrite::Finish { entry, version, fill }
    };
    let fills: Vec<_> = ask(service, reads).await.into_iter().zip(reads).map(finish).collect();
    assert!(ask(service, &fills).await.iter().all(|frame| *frame == Frame::Reply(())));
}

fn is_hit(frame: &Frame<Cached>, size: usize) -> bool {
    matches!(frame, Frame::Reply(Cached::Hit { answer, .. }) if *answer == vec![7; size])
}

/// Runs a new key to an answer of this size, and returns a retry of it.
async fn finished_key(service: &Service, store: Store, size: usize) -> Claim {
    let claim = new_key(store);
    assert_eq!(ask(service, std::slice::from_ref(&claim)).await, [WON]);
    let retry = Claim { owner: rand::random(), ..claim.clone() };
    let settle = Settle { claim, outcome: Outcome::Complete(Some(vec![7; size])) };
    assert_eq!(ask(service, &[settle]).await, [Frame::Reply(())]);
    retry
}

fn is_replay(frame: &Frame<Decision>, size: usize) -> bool {
    matches!(frame, Frame::Reply(Decision::Replay { answer, .. }) if *answer == vec![7; size])
}

/// A number from `INFO`.
async fn info(redis: &Redis, field: &str) -> usize {
    let info: String = redis.run(&["INFO", "everything"]).await;
    let value = info.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    value.split(',').next().unwrap().parse().unwrap()
}

async fn copies(redis: &Redis) -> usize {
    redis.run::<Vec<String>>(&["KEYS", "*:done:*"]).await.len()
}
