//! Postgres as the arbiter.

use std::time::Duration;

use weir_core::{
    SECOND,
    digest::Hasher,
    idempotency::{Claim, Decision, Outcome, Settle},
};
use weir_native::idempotency::{AnswerKeys, Idempotency, Store};
use weir_tests::{Postgres, Redis, Service, Setup, Stack, eventually, join_all, json};

use super::{order, rule};

pub fn claim(store: Store, key: usize) -> Claim {
    let key = Hasher::new("test").part(key.to_string()).finish();
    let (owner, note, minute) = (rand::random(), String::new(), 60 * SECOND);
    Claim {
        key,
        fingerprint: key,
        credential: None,
        owner,
        store,
        deadline: minute,
        ttl: minute,
        recover: false,
        note,
    }
}

async fn try_claims(replica: &Idempotency, namespace: &str, claims: Vec<Claim>) -> Vec<Decision> {
    let decisions =
        replica.claim(&namespace.parse().unwrap(), claims, Duration::from_secs(30)).await;
    decisions.into_iter().map(Result::unwrap).collect()
}

#[tokio::test]
async fn answers_replay_through_lost_redis_data_and_through_a_postgres_outage() {
    let stack = Stack::with_postgres(rule(json!({}))).await;
    for key in ["flushed", "killed", "copied"] {
        assert_eq!(order(&stack, key).await.outcome(), "201");
    }
    eventually("all are done", async || stack.weir("key list --state done").await[2].is_object())
        .await;
    stack.redis.run::<()>(&["FLUSHALL"]).await;
    assert_eq!(order(&stack, "flushed").await.outcome(), "201 replayed");
    stack.redis.process.kill();
    assert_eq!(order(&stack, "killed").await.outcome(), "201 replayed");
    assert_eq!(order(&stack, "new").await.outcome(), "201");

    stack.redis.restart().await;
    eventually("Redis has a copy", async || {
        stack.envoy.restart().await;
        order(&stack, "copied").await.is_replay() && stack.redis.run::<u64>(&["DBSIZE"]).await > 0
    })
    .await;
    stack.envoy.restart().await;
    stack.postgres().process.kill();
    eventually("Redis replays", async || order(&stack, "copied").await.is_replay()).await;
    let refused = order(&stack, "newer").await;
    assert_eq!(
        (refused.outcome().as_str(), refused.header("retry-after")),
        ("503 unavailable", Some("1"))
    );
    assert_eq!(stack.app.runs(), 4);
}

#[tokio::test]
async fn with_no_postgres_new_keys_get_503_and_both_logs_say_why() {
    let stack = Stack::start(rule(json!({}))).await;
    assert_eq!(
        (order(&stack, "k").await.outcome().as_str(), stack.app.runs()),
        ("503 unavailable", 0)
    );
    stack.envoy.process.logs("is not configured").await;
    stack.service.process.logs("is not configured").await;
}

#[tokio::test]
async fn replicas_start_together_and_claim_overlapping_batches_with_one_winner_and_no_deadlock() {
    let (redis, postgres) = (Redis::start().await, Postgres::start().await);
    let replica = async |_| {
        let replica =
            Idempotency::new(redis.client(), Some(postgres.client()), AnswerKeys::default());
        let mut won = 0;
        for round in 0..20 {
            let mut claims: Vec<_> =
                (0..100).map(|key| claim(Store::Postgres, round * 50 + key / 2)).collect();
            rand::seq::SliceRandom::shuffle(&mut claims[..], &mut rand::rng());
            let decisions = try_claims(&replica, "shop", claims.clone()).await;
            won += decisions
                .iter()
                .filter(|decision| matches!(decision, Decision::Won { .. }))
                .count();
            // Losers' words too, which must change nothing.
            let settle = |claim: Claim| Settle {
                outcome: Outcome::Complete(Some(claim.owner.to_vec())),
                claim,
            };
            let settled = replica
                .settle(&"shop".parse().unwrap(), claims.into_iter().map(settle).collect())
                .await;
            assert!(settled.iter().all(Result::is_ok), "{settled:?}");
        }
        won
    };
    assert_eq!(join_all((0..6).map(replica)).await.iter().sum::<usize>(), 1000);
    let own_answers = "select count(*) from weir.claims where state = 'done' and answer = '\\x00'::bytea || owner";
    assert_eq!(postgres.number(own_answers).await, 1000);
    assert!(postgres.number("select count(distinct claimed) from weir.claims").await <= 20 * 6);
}

#[tokio::test]
async fn only_the_owner_ends_a_claim_and_a_release_may_overtake_it() {
    let (redis, postgres) = (Redis::start().await, Postgres::start().await);
    let keys = Idempotency::new(redis.client(), Some(postgres.client()), AnswerKeys::default());
    let won = [Decision::Won { recovery: false }];
    for store in [Store::Postgres, Store::Redis] {
        let settle = async |claim: &Claim, outcome| {
            let one = Settle { claim: claim.clone(), outcome };
            keys.settle(&"shop".parse().unwrap(), vec![one]).await.remove(0).unwrap();
        };
        let [late, retry, stranger] = [(); 3].map(|()| claim(store, 1));
        settle(&late, Outcome::Release).await;
        assert_ne!(try_claims(&keys, "shop", vec![late.clone()]).await, won);
        assert_eq!(try_claims(&keys, "shop", vec![retry.clone()]).await, won);

        settle(&stranger, Outcome::Complete(None)).await;
        settle(&stranger, Outcome::Release).await;
        assert_eq!(try_claims(&keys, "shop", vec![claim(store, 1)]).await, [Decision::Running]);
        assert_eq!(try_claims(&keys, "other", vec![claim(store, 1)]).await, won);

        settle(&retry, Outcome::Release).await;
        for _ in 0..100 {
            settle(&claim(store, 1), Outcome::Release).await;
        }
        assert_ne!(try_claims(&keys, "shop", vec![late]).await, won);
        assert_eq!(try_claims(&keys, "shop", vec![claim(store, 1)]).await, won);
    }
}

#[tokio::test]
async fn an_absurd_claim_fails_nobody_in_its_batch() {
    let (redis, postgres) = (Redis::start().await, Postgres::start().await);
    let keys = Idempotency::new(redis.client(), Some(postgres.client()), AnswerKeys::default());
    let absurd = Claim { ttl: u64::MAX / 2, note: "a\0b".to_owned(), ..claim(Store::Postgres, 1) };
    let decisions = try_claims(&keys, "shop", vec![absurd, claim(Store::Postgres, 2)]).await;
    assert_eq!(decisions[1], Decision::Won { recovery: false });
}

#[tokio::test]
async fn expired_rows_are_deleted() {
    let stack = Stack::with_postgres(rule(json!({}))).await;
    order(&stack, "kept").await;
    stack.postgres().run(
        "insert into weir.claims (key, namespace, state, owner, fingerprint, deadline, expires, note) \
         select int4send(n), 'shop', 'done', '', '', now(), now(), '' from generate_series(1, 5000) as n",
    ).await;
    eventually("one row is left", async || {
        stack.postgres().number("select count(*) from weir.claims").await == 1
    })
    .await;
}

#[tokio::test]
async fn given_a_key_answers_are_encrypted_in_both_stores_and_the_key_can_be_rotated() {
    let (old, new) = ("11".repeat(32), "22".repeat(32));
    let setup = Setup::new(rule(json!({}))).postgres();
    let stack = setup.clone().service(&["--answer-key", &old]).start().await;
    order(&stack, "k").await;
    eventually("Redis has a copy", async || stack.redis.run::<u64>(&["DBSIZE"]).await == 1).await;
    let copy: Vec<u8> =
        stack.redis.run(&["GET", &stack.redis.run::<String>(&["RANDOMKEY"]).await]).await;
    assert!(!String::from_utf8_lossy(&copy).contains("application/json"));
    let sealed =
        "select count(*) from weir.claims where position('application/json' in answer) = 0";
    assert_eq!(stack.postgres().number(sealed).await, 1);

    for (keys, expected) in
        [(format!("{new},{old}"), "201 replayed"), (new, "409 answer_not_stored")]
    {
        let (redis, postgres) = (stack.redis.url(), stack.postgres().url());
        let service =
            Service::start(&["--redis", &redis, "--postgres", &postgres, "--answer-key", &keys])
                .await;
        assert_eq!(
            order(&setup.start_envoy(&stack.app, &service).await.client, "k").await.outcome(),
            expected
        );
    }
    assert_eq!(stack.app.runs(), 1);
}
