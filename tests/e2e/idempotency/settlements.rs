//! What each outcome leaves in either store.

use std::time::Duration;

use weir_core::{
    Micros, SECOND,
    digest::Digest,
    idempotency::{Claim, Decision, Outcome, Settle, State},
};
use weir_native::{
    Name,
    idempotency::{AnswerKeys, Entry, Idempotency, Resolution, Store},
};
use weir_tests::{NAMESPACE, Postgres, Redis};

pub const STORES: [Store; 2] = [Store::Postgres, Store::Redis];
const HOUR: Micros = 3600 * SECOND;
const WON: Decision = Decision::Won { recovery: false };

/// The library, asked one thing at a time.
pub struct Keys(pub Idempotency, pub Name);

impl Keys {
    pub fn new(redis: &Redis, postgres: weir_native::Postgres, answer_keys: &[&str]) -> Self {
        let answer_keys = AnswerKeys::parse(answer_keys).unwrap();
        let keys = Idempotency::new(redis.client(), Some(postgres), answer_keys);
        Self(keys, NAMESPACE.parse().unwrap())
    }

    async fn try_claim(&self, claim: &Claim) -> weir_native::Result<Decision> {
        self.0.claim(&self.1, vec![claim.clone()], Duration::from_secs(30)).await.remove(0)
    }

    pub async fn claim(&self, claim: &Claim) -> Decision {
        self.try_claim(claim).await.unwrap()
    }

    /// With a ttl of two hours, where the claim's was a day.
    pub async fn settle(&self, claim: &Claim, outcome: Outcome) {
        let claim = Claim { ttl: 2 * HOUR, ..claim.clone() };
        self.0.settle(&self.1, vec![Settle { claim, outcome }]).await.remove(0).unwrap();
    }

    pub async fn find(&self, claim: &Claim) -> Entry {
        self.0.find(&self.1, claim.key).await.unwrap().unwrap()
    }

    /// The key's state, and its hours to live.
    async fn state(&self, claim: &Claim) -> (State, u64) {
        let record = self.find(claim).await.record;
        (record.state, (record.expires_in + HOUR / 2) / HOUR)
    }
}

pub fn new_key(store: Store) -> Claim {
    Claim {
        key: Digest(rand::random()),
        fingerprint: Digest(rand::random()),
        credential: Some(Digest(rand::random())),
        owner: rand::random(),
        store,
        deadline: 600 * SECOND,
        ttl: 24 * HOUR,
        recover: false,
        note: "POST /orders by ann".to_owned(),
    }
}

fn retry(first: &Claim) -> Claim {
    Claim { owner: rand::random(), ..first.clone() }
}

fn answered() -> Outcome {
    Outcome::Complete(Some(b"answer".to_vec()))
}

async fn start() -> (Keys, Redis, Postgres) {
    let (redis, postgres) = (Redis::start().await, Postgres::start().await);
    (Keys::new(&redis, postgres.client(), &[]), redis, postgres)
}

#[tokio::test]
async fn an_outcome_is_unknown_at_once_and_its_owner_or_an_operator_can_still_complete_it() {
    let (keys, _redis, _postgres) = start().await;
    for store in STORES {
        let (late, resolved) = (new_key(store), new_key(store));
        for claim in [&late, &resolved] {
            assert_eq!(keys.claim(claim).await, WON);
            keys.settle(&retry(claim), Outcome::Unknown).await;
            assert_eq!(keys.state(claim).await, (State::Running, 24), "only the owner says so");
            for _ in 0..2 {
                keys.settle(claim, Outcome::Unknown).await;
                assert_eq!(keys.claim(&retry(claim)).await, Decision::Unknown);
                assert_eq!(keys.state(claim).await, (State::Unknown, 2));
            }
        }
        keys.settle(&late, answered()).await;
        let ran = Resolution::Ran(Some(b"answer".to_vec()));
        keys.0.resolve(&keys.1, resolved.key, ran).await.unwrap();
        for claim in [&late, &resolved] {
            keys.settle(claim, Outcome::Unknown).await;
            assert!(matches!(keys.state(claim).await, (State::Done(Some(_)), 2)));
        }
    }
}

#[tokio::test]
async fn the_outcome_of_a_claim_that_the_store_lost_is_recorded() {
    let (keys, _redis, _postgres) = start().await;
    let outcomes =
        [(Outcome::Unknown, Decision::Unknown), (Outcome::Complete(None), Decision::NotStored)];
    for store in STORES {
        for (outcome, decision) in &outcomes {
            let (absent, vacated) = (new_key(store), new_key(store));
            let other = Claim { key: vacated.key, ..new_key(store) };
            assert_eq!(keys.claim(&other).await, WON);
            keys.settle(&other, Outcome::Release).await;
            for lost in [absent, vacated] {
                keys.settle(&lost, outcome.clone()).await;
                assert_eq!(keys.claim(&retry(&lost)).await, *decision);
                assert_eq!(keys.state(&lost).await.1, 2);
            }
        }
    }
}

#[tokio::test]
async fn a_release_does_not_leave_the_claims_long_expiry() {
    let (keys, redis, postgres) = start().await;
    for store in STORES {
        let released = new_key(store);
        assert_eq!(keys.claim(&released).await, WON);
        keys.settle(&released, Outcome::Release).await;
        keys.settle(&released, Outcome::Unknown).await;
        assert!(keys.0.find(&keys.1, released.key).await.unwrap().is_none());
    }
    let brief = "select count(*) from weir.claims where expires < now() + interval '11 minutes'";
    assert_eq!(postgres.number(brief).await, 1);
    let key: String = redis.run(&["RANDOMKEY"]).await;
    assert!((1..=600).contains(&redis.run::<i64>(&["TTL", &key]).await));

    for store in STORES {
        let first = new_key(store);
        keys.settle(&first, Outcome::Unknown).await;
        let recovery = Claim { recover: true, ..retry(&first) };
        assert_eq!(keys.claim(&recovery).await, Decision::Won { recovery: true });
        keys.settle(&retry(&first), Outcome::Release).await;
        assert_eq!(keys.state(&first).await, (State::Running, 24));
        keys.settle(&recovery, Outcome::Release).await;
        assert_eq!(keys.state(&first).await, (State::Unknown, 2));
    }
}

#[tokio::test]
async fn a_replica_of_0_1_0_still_settles_in_the_upgraded_ledger() {
    let (keys, _redis, postgres) = start().await;
    let claim = new_key(Store::Postgres);
    assert_eq!(keys.claim(&claim).await, WON);
    let as_it_calls = "select count(*) from weir.claims, weir.settle(array[key], array[namespace], \
        array[owner], array[fingerprint], array[credential], '{0}'::bigint[], '{3600000000}'::bigint[], \
        array[note], array[true], '{null}'::bytea[])";
    assert_eq!(postgres.number(as_it_calls).await, 1);
    assert_eq!(keys.state(&claim).await, (State::Done(None), 1));
}

#[tokio::test]
async fn a_role_that_may_not_upgrade_the_ledger_says_so_and_works_once_the_owner_has() {
    let (owner, redis, postgres) = start().await;
    postgres.run(include_str!("../../fixtures/postgres-1.sql")).await;
    postgres
        .run("create role service login; grant usage on schema weir to service; grant all on all tables in schema weir to service")
        .await;
    let limited =
        weir_native::Postgres::new(&postgres.url().replace("postgres@", "service@")).unwrap();
    let (keys, claim) = (Keys::new(&redis, limited, &[]), new_key(Store::Postgres));
    let error = keys.try_claim(&claim).await.unwrap_err().to_string();
    assert!(error.contains("upgrade the schema `weir`: permission denied"), "{error}");

    owner.0.list(&owner.1, None, 1).await.unwrap();
    assert_eq!(keys.claim(&claim).await, WON);
}
