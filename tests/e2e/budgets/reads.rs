//! Replies are bounded before their values are fetched, and each value is fetched once.

use weir_core::{
    idempotency::{Claim, Decision, Store},
    lookups::Cached,
    wire::Frame,
};
use weir_native::{
    budgets::Budget,
    lookups::{Lookups, Reading},
};
use weir_tests::{NAMESPACE, Postgres, Redis, Stack, eventually, json};

use super::{
    LARGE, WON, ask, copies, fill, finished_key, info, is_hit, is_replay, new_key, read, serve,
};
use crate::at_once;

/// How many large values a reply has room for.
const FITTING: usize = (8_usize << 20).div_ceil(LARGE);

/// What `work` gives, and how many large values Redis sent meanwhile.
async fn counting_values<T>(redis: &Redis, work: impl Future<Output = T>) -> (T, usize) {
    let before = info(redis, "total_net_output_bytes:").await;
    let result = work.await;
    (result, (info(redis, "total_net_output_bytes:").await - before) / LARGE)
}

#[tokio::test]
async fn a_document_is_read_once_for_a_batch_and_what_does_not_fit_is_asked_for_again() {
    let redis = Redis::start().await;
    let service = serve(&redis, None).await;
    fill(&service, &[read("items", 0)], LARGE).await;
    fill(&service, &[read("items", 1)], 100).await;

    let mut reads = vec![read("items", 0); 200];
    reads.extend([read("items", 1), read("items", 2), read("items", 2)]);
    let (frames, sent) = counting_values(&redis, ask(&service, &reads)).await;
    assert_eq!(sent, 1);
    assert!(frames[..FITTING].iter().all(|frame| is_hit(frame, LARGE)));
    assert!(frames[FITTING..200].iter().all(|frame| *frame == Frame::Again));
    assert!(is_hit(&frames[200], 100));
    assert!(matches!(
        frames[201..],
        [Frame::Reply(Cached::Miss(_)), Frame::Reply(Cached::Filling)]
    ));
}

#[tokio::test]
async fn no_script_is_given_or_returns_more_than_about_a_megabyte() {
    let redis = Redis::start().await;
    let service = serve(&redis, None).await;
    let reads: Vec<_> = (0..300).map(|id| read("items", id)).collect();
    let scripts = async || info(&redis, "cmdstat_evalsha:calls=").await;

    fill(&service, &reads, 16_000).await;
    assert_eq!(scripts().await, 1 + 5, "one read, and 4.8 MB of fills");
    redis.run::<()>(&["CONFIG", "RESETSTAT"]).await;
    assert!(ask(&service, &reads).await.iter().all(|frame| is_hit(frame, 16_000)));
    assert_eq!(info(&redis, "cmdstat_hget:calls=").await, 300 + (1 << 20) / 16_000);

    let large: Vec<_> = (0..5).map(|id| read("large", id)).collect();
    fill(&service, &large, 100_000).await;
    assert_eq!(scripts().await, 1 + 1 + 5, "two reads, and each large fill alone");
}

#[tokio::test]
async fn an_answer_is_read_once_for_a_batch_from_redis_from_its_copy_and_from_the_ledger() {
    let (redis, postgres) = (Redis::start().await, Postgres::start().await);
    let service = serve(&redis, Some(&postgres)).await;
    let replay = async |retry: &Claim| {
        let mut claims = vec![retry.clone(); 100];
        claims.push(Claim { fingerprint: retry.key, ..retry.clone() });
        claims.push(new_key(retry.store));
        let (frames, sent) = counting_values(&redis, ask(&service, &claims)).await;
        assert!(frames[..FITTING].iter().all(|frame| is_replay(frame, LARGE)));
        assert!(frames[FITTING..100].iter().all(|frame| *frame == Frame::Again));
        assert!(matches!(frames[100], Frame::Reply(Decision::OtherPayload) | Frame::Again));
        assert_eq!(frames[101], WON);
        sent
    };
    assert_eq!(replay(&finished_key(&service, Store::Redis, LARGE).await).await, 1);

    let retry = finished_key(&service, Store::Postgres, LARGE).await;
    eventually("Redis has a copy", async || copies(&redis).await == 1).await;
    assert!(replay(&retry).await <= 1);
    redis.run::<()>(&["FLUSHALL"]).await;
    assert_eq!(replay(&retry).await, 0);
    eventually("it is copied again", async || copies(&redis).await == 1).await;
}

#[tokio::test]
async fn when_replies_fill_the_service_large_values_stay_in_redis_and_small_ones_are_served() {
    let redis = Redis::start().await;
    let lookups = Lookups::new(redis.client(), Vec::new(), std::time::Duration::from_secs(60));
    let (namespace, reads) = (NAMESPACE.parse().unwrap(), vec![read("items", 0), read("items", 1)]);
    // A replica's first read clears the collection.
    lookups.read_cache(&namespace, vec![read("items", 2)]).await;
    let service = serve(&redis, None).await;
    fill(&service, &reads[..1], LARGE).await;
    fill(&service, &reads[1..], 100).await;

    let budget = Budget::new(8 << 20);
    let others = [budget.room(), budget.room()];
    assert!(others[0].take(4 << 20) && !others[0].take(1) && others[1].take(2 << 20));
    let try_reads = async || {
        let room = budget.room();
        counting_values(
            &redis,
            lookups.read_cache_within(&namespace, Reading::ToFill, reads.clone(), &room),
        )
        .await
    };
    let (found, sent) = try_reads().await;
    assert!(
        matches!(found[..], [Err(ref error), Ok(Cached::Hit { .. })] if error.kind() == weir::ErrorKind::NoRoom)
            && sent == 0
    );
    drop(others);
    let (found, sent) = try_reads().await;
    assert!(matches!(found[..], [Ok(Cached::Hit { .. }), Ok(Cached::Hit { .. })]) && sent == 1);
}

#[tokio::test]
async fn two_hundred_clients_of_one_large_document_all_get_it() {
    let cache = json!({ "ttl": "1h", "public": true });
    let rule = json!({ "name": "items", "match": { "path": "/items/{id}" }, "id": "text", "cache": cache });
    let stack = Stack::start(json!({ "lookups": [rule] })).await;
    let document = bytes::Bytes::from(format!("\"{}\"", "x".repeat(LARGE)));
    let served = document.clone();
    stack.app.handle(move |_| {
        let mut reply = weir_tests::Reply::new(served.clone());
        reply.headers_mut().insert("content-type", "application/json".parse().unwrap());
        async { reply }
    });
    eventually("it is cached", async || stack.get("/items/1").await.header("age").is_some()).await;

    let reading = at_once(200, || stack.get("/items/1"));
    let (responses, sent) = counting_values(&stack.redis, reading).await;
    assert!(responses.iter().all(|response| response.body == document));
    assert!(sent as f64 <= stack.service.metric("weir_batch_size_count").await, "{sent}");
}
