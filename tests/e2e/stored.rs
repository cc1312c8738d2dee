//! What an earlier release stored still opens. `tests/fixtures` holds each format as it was written.

use std::time::Duration;

use weir_core::{
    SECOND,
    http::Answer,
    limits::{Charge, Charges, Quota},
    lookups::{CacheEntry, CacheRead, Cached, document_key},
};
use weir_native::{limits::Limiter, lookups::Lookups};
use weir_tests::{Redis, Setup, Stack, Value, eventually, json};

/// When the fixture's counters were charged.
const CHARGED_AT: u64 = 1_800_000_000 * SECOND;

fn filter() -> Value {
    let rule = |store: &str| json!({ "name": store, "match": { "path": format!("/{store}") }, "caller": ["user"], "store": store });
    json!({
        "tags": { "user": { "header": "x-user" }, "line": { "registry": "line", "forward": "x-line" } },
        "registry": { "client": "user" },
        "idempotency": [rule("postgres"), rule("redis")],
        "lookups": [{ "name": "items", "match": { "path": "/items/{id}" }, "id": "integer", "bloom": "items" }],
    })
}

fn setup() -> Setup {
    Setup::new(filter()).postgres().service(&["--answer-key", &"11".repeat(32)])
}

async fn order(stack: &Stack, store: &str, key: &str) -> weir_tests::Response {
    stack
        .post(&format!("/{store}"))
        .header("host", "shop")
        .header("x-user", "ann")
        .key(key)
        .json("{}")
        .await
}

/// A cell, a window, and a counter with an override.
async fn remaining(redis: &Redis, cost: u32) -> Vec<u64> {
    let quotas = [
        Quota::cell(1, 60 * SECOND, 5),
        Quota::window(5, 60 * SECOND),
        Quota::window(5, 60 * SECOND),
    ];
    let charge = |(key, quota): (usize, Result<Quota, _>)| {
        Charge::plain("limit".parse().unwrap(), [key as u8; 16], quota.unwrap(), cost)
    };
    let charges = [Charges::take(quotas.into_iter().enumerate().map(charge).collect())];
    let verdicts = Limiter::new(redis.client())
        .charge_at(&"shop".parse().unwrap(), &charges, Some(CHARGED_AT))
        .await;
    verdicts[0]
        .as_ref()
        .unwrap()
        .verdicts
        .iter()
        .map(|verdict| verdict.unwrap().remaining)
        .collect()
}

/// Each line is a command, a key, and further arguments in hex.
async fn load(redis: &Redis, fixture: &str) {
    let mut connection =
        redis::Client::open(redis.url()).unwrap().get_multiplexed_async_connection().await.unwrap();
    for words in fixture.lines().map(|line| line.split(' ').collect::<Vec<_>>()) {
        let arguments: Vec<_> = words[2..].iter().map(|word| hex::decode(word).unwrap()).collect();
        let mut write = redis::pipe();
        write.cmd(words[0]).arg(words[1]).arg(arguments).expire(words[1], 3600);
        write.exec_async(&mut connection).await.unwrap();
    }
}

#[tokio::test]
async fn redis_values_of_format_1_open() {
    let stack = setup().start().await;
    load(&stack.redis, include_str!("../fixtures/redis-1.txt")).await;
    assert_eq!(remaining(&stack.redis, 0).await, [3, 3, 7]);
    for (store, run) in [("postgres", 1), ("redis", 2)] {
        eventually("it replays", async || order(&stack, store, "done").await.is_replay()).await;
        assert_eq!(order(&stack, store, "done").await.json(), json!({ "run": run }));
    }
    stack.get("/").header("x-user", "c1").await;
    assert_eq!(stack.app.received().last().unwrap().header("x-line"), Some("assembly-3"));
}

#[tokio::test]
async fn a_database_and_a_saved_bloom_of_format_1_open() {
    let stack = setup().start().await;
    stack.service.process.kill();
    stack.postgres().run("drop schema if exists weir cascade").await;
    stack.postgres().run(include_str!("../fixtures/postgres-1.sql")).await;

    stack.weir("migrate").await;

    // A saved bloom belongs to one run of one server and one schema, so it is told that this is the one.
    let saved = include_str!("../fixtures/redis-1.txt")
        .lines()
        .find(|line| line.contains(".bloom."))
        .unwrap();
    load(&stack.redis, saved).await;
    let key = saved.split(' ').nth(1).unwrap();
    let mut manifest: Value =
        serde_json::from_str(&stack.redis.run::<String>(&["HGET", key, "manifest"]).await).unwrap();
    let here = "select signature, pg_current_snapshot()::text from weir.signature(1)";
    let here = stack.postgres().connect().await.query_one(here, &[]).await.unwrap();
    manifest["state"]["signature"] = here.get::<_, &str>(0).into();
    manifest["state"]["cursor"] = here.get::<_, &str>(1).into();
    stack.redis.run::<()>(&["HSET", key, "manifest", &manifest.to_string()]).await;

    stack.service.restart().await;
    stack.until_refused("/items/4").await;
    assert_eq!(stack.service.metric("weir_bloom_builds_total").await, 0.0);
    stack.postgres().run("insert into items values (4)").await;
    for id in 1..=4 {
        assert_eq!(stack.get(&format!("/items/{id}")).await.status, 200);
    }
    let replay = order(&stack, "postgres", "done").await;
    assert_eq!((replay.outcome().as_str(), replay.json()), ("201 replayed", json!({ "run": 1 })));
    assert_eq!(order(&stack, "postgres", "lost").await.outcome(), "409 outcome_unknown");
    assert_eq!(order(&stack, "postgres", "new").await.outcome(), "201");
}

#[tokio::test]
async fn a_cached_document_of_format_1_opens() {
    let redis = Redis::start().await;
    let lookups = Lookups::new(redis.client(), Vec::new(), Duration::from_secs(60));
    let read = async |meta| {
        let variant = 0xea3f_2426_deac_acda_7d09_a5e9_39ee_9c98_u128.to_be_bytes();
        let entry =
            CacheEntry { collection: "pages".to_owned(), document: document_key("7"), variant };
        let read = CacheRead { entry, meta, missing_variant: None, follows_feed: false };
        lookups.read_cache(&"shop".parse().unwrap(), vec![read]).await.remove(0).unwrap()
    };
    // A replica's first read clears the collection.
    read(false).await;
    redis.run::<()>(&["FLUSHALL"]).await;
    load(&redis, include_str!("../fixtures/redis-1.txt")).await;
    for (meta, body) in [(false, r#"{"title":"Hinge","price":3}"#), (true, r#"{"title":"Hinge"}"#)]
    {
        let Cached::Hit { answer, .. } = read(meta).await else { panic!("expected a hit") };
        assert_eq!(Answer::decode(&answer).unwrap().body, body.as_bytes());
    }
}
