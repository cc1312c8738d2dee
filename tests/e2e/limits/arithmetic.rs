//! Cells and windows, to the microsecond.

use weir_core::{
    MILLISECOND, Micros, SECOND,
    limits::{Charges, Counter, Quota, Verdict, Wait},
    wire,
};
use weir_native::limits::Limiter;
use weir_tests::{Redis, eventually};

use super::twins::{START, Twins};

/// Where the counter of key 0 is stored.
const KEY: &str = "weir:{test}:AAAAAAAAAAAAAAAAAAAAAA";

fn charge(key: u128, quota: Quota, cost: u32) -> Charges {
    Charges::take(vec![super::charge(key, quota, cost)])
}

async fn on_one_key(test: impl AsyncFnOnce(Twins)) {
    let redis = Redis::start().await;
    test(Twins::new(&redis)).await;
}

#[tokio::test]
async fn a_cell_follows_redis_cells_own_sequence() {
    let ms = |ms: u64| Wait::For(ms * MILLISECOND);
    let steps = [
        (0, 6, Wait::Forever, 5, 0),
        (0, 1, Wait::None, 4, 1000),
        (0, 1, Wait::None, 3, 2000),
        (0, 1, Wait::None, 2, 3000),
        (0, 1, Wait::None, 1, 4000),
        (0, 1, Wait::None, 0, 5000),
        (0, 1, ms(1000), 0, 5000),
        (3000, 1, Wait::None, 2, 3000),
        (3100, 1, Wait::None, 1, 3900),
        (4000, 1, Wait::None, 1, 4000),
        (8000, 1, Wait::None, 4, 1000),
        (9500, 1, Wait::None, 4, 1000),
        (9500, 0, Wait::None, 4, 1000),
        (9500, 2, Wait::None, 2, 3000),
        (9500, 5, ms(3000), 2, 3000),
    ];
    on_one_key(async |mut twins| {
        for (at, cost, wait, remaining, reset) in steps {
            let verdict =
                twins.charge(Quota::cell(1, SECOND, 5).unwrap(), cost, at * MILLISECOND).await;
            assert_eq!(
                (verdict.wait, verdict.remaining, verdict.reset),
                (wait, remaining, reset * MILLISECOND)
            );
        }
    })
    .await;
}

#[tokio::test]
async fn a_cell_whose_interval_is_no_whole_microsecond_admits_exactly_its_capacity() {
    on_one_key(async |mut twins| {
        let quota = Quota::cell(6000, SECOND, 6001).unwrap();
        assert_eq!(twins.charge(quota, 1, 0).await.remaining, 6000);
        let rest = vec![charge(0, quota, 1); 6999];
        let verdicts = twins.limiter.charge_at(&"test".parse().unwrap(), &rest, Some(START)).await;
        let admitted = verdicts
            .iter()
            .filter(|verdicts| !verdicts.as_ref().unwrap().verdicts[0].unwrap().refuses());
        assert_eq!(1 + admitted.count(), 6001);
    })
    .await;
}

#[tokio::test]
async fn a_window_never_refuses_a_client_at_exactly_its_rate() {
    on_one_key(async |mut twins| {
        let quota = Quota::window(5, SECOND).unwrap();
        for step in 0..50 {
            assert!(!twins.charge(quota, 1, step * 200 * MILLISECOND).await.refuses());
        }
        assert_eq!(twins.charge(quota, 1, 10 * SECOND - 1).await.wait, Wait::For(1));
    })
    .await;
}

#[tokio::test]
async fn changing_the_algorithm_refills_nothing() {
    on_one_key(async |mut twins| {
        let (cell, window) =
            (Quota::cell(3, 60 * SECOND, 3).unwrap(), Quota::window(3, 60 * SECOND).unwrap());
        assert_eq!(twins.charge(cell, 1, 0).await.remaining, 2);
        assert_eq!(twins.charge(window, 1, 0).await.remaining, 1);
        assert_eq!(twins.charge(cell, 1, 0).await.remaining, 0);
    })
    .await;
}

#[tokio::test]
async fn a_clock_that_steps_back_stops_no_refill_and_gives_no_token() {
    const STEP: Micros = 600 * SECOND;
    on_one_key(async |mut twins| {
        let cell = Quota::cell(1, SECOND, 2).unwrap();
        assert_eq!(twins.charge(cell, 2, STEP).await.remaining, 0);
        assert_eq!(twins.charge(cell, 1, 0).await.wait, Wait::For(SECOND));
        assert_eq!(twins.charge(cell, 1, SECOND - 1).await.wait, Wait::For(1));
        assert_eq!(twins.charge(cell, 1, SECOND).await.wait, Wait::None);
        assert!(twins.charge(cell, 1, SECOND).await.refuses());

        for cost in [1, 3] {
            twins.key = cost.into();
            let window = Quota::window(2 * cost, 10 * SECOND).unwrap();
            twins.charge(window, cost, STEP).await;
            twins.charge(window, cost, STEP + 4 * SECOND).await;
            assert_eq!(twins.charge(window, cost, 0).await.wait, Wait::For(6 * SECOND));
            assert_eq!(twins.charge(window, cost, 6 * SECOND - 1).await.wait, Wait::For(1));
            assert_eq!(twins.charge(window, cost, 6 * SECOND).await.wait, Wait::None);
            assert_eq!(twins.charge(window, cost, 6 * SECOND).await.wait, Wait::For(4 * SECOND));
        }
    })
    .await;
}

async fn stored_bytes(redis: &Redis) -> usize {
    redis.run(&["STRLEN", KEY]).await
}

#[tokio::test]
async fn a_window_takes_space_by_requests_and_not_by_tokens() {
    let redis = Redis::start().await;
    let mut twins = Twins::new(&redis);
    let quota = Quota::window(10_000, 60 * SECOND).unwrap();
    assert_eq!(twins.charge(quota, 10_000, 0).await.remaining, 0);
    assert_eq!(stored_bytes(&redis).await, 35);
    assert!(wire::encode(&twins.counters[&[0; 16]]).len() < 20);

    // The log is never empty, so its running count wraps.
    for step in 3..40 {
        assert!(!twins.charge(quota, 3333, step * 20 * SECOND).await.refuses());
        twins.charge(quota, 5000 + 3333, step * 20 * SECOND).await;
    }
    assert_eq!(stored_bytes(&redis).await, 55);
}

/// What release 0.1.0's script leaves of a window after it has charged `cost`.
async fn remaining_in_release_1(
    redis: &Redis,
    quota: Quota,
    cost: u32,
    since_start: Micros,
) -> f64 {
    let terms = quota.terms(START);
    let mut packed = vec![0, 0, 0, 2, 1, 1, 0];
    for number in [terms.size, terms.step, terms.unit, cost.into()] {
        packed.extend((number as f64).to_be_bytes());
    }
    let mut connection =
        redis::Client::open(redis.url()).unwrap().get_multiplexed_async_connection().await.unwrap();
    let mut eval = redis::cmd("EVAL");
    eval.arg(include_str!("../../fixtures/charge-1.lua")).arg((2, "weir:{test}:overrides", KEY));
    let verdict: Vec<u8> =
        eval.arg(packed).arg(START + since_start).query_async(&mut connection).await.unwrap();
    f64::from_be_bytes(verdict.as_chunks().0[1])
}

#[tokio::test]
async fn release_1_shares_a_window_exactly_at_cost_1_and_otherwise_admits_no_more() {
    let redis = Redis::start().await;
    let limiter = Limiter::new(redis.client());
    let quota = Quota::window(100, 60 * SECOND).unwrap();
    let new = async |cost, seconds: u64| {
        let (requests, at) = ([charge(0, quota, cost)], Some(START + seconds * SECOND));
        let verdicts = limiter.charge_at(&"test".parse().unwrap(), &requests, at).await;
        verdicts[0].as_ref().unwrap().verdicts[0].unwrap().remaining
    };
    let old = async |cost, seconds: u64| {
        remaining_in_release_1(&redis, quota, cost, seconds * SECOND).await as u64
    };
    assert_eq!([new(1, 0).await, old(1, 10).await, new(1, 20).await], [99, 98, 97]);
    assert_eq!([old(0, 60).await, old(50, 60).await], [98, 48]);

    assert_eq!([new(10, 61).await, old(0, 61).await], [38, 38]);
    assert_eq!(stored_bytes(&redis).await, 25 + 4 * 10);
    assert_eq!([new(1, 100).await, new(0, 120).await, old(0, 120).await], [39, 89, 39]);

    // Once the costly requests have left, the old format is back.
    assert_eq!([new(1, 130).await, old(0, 130).await, old(0, 160).await], [98, 98, 99]);
}

#[tokio::test]
async fn a_proxy_that_catches_up_gets_its_tokens_back_when_the_store_does() {
    on_one_key(async |mut twins| {
        let hour = 3600 * SECOND;
        for quota in [Quota::window(5, hour).unwrap(), Quota::cell(5, hour, 5).unwrap()] {
            twins.key += 1;
            twins.charge(quota, 5, 0).await;
            let (store, terms) = (twins.charge(quota, 1, 600 * SECOND).await, quota.terms(0));
            // It knows nothing but this verdict, and its clock has only just begun.
            let mut counter = Counter::default();
            let mut local = counter.open(terms, 0);
            local.catch_up(0, &store);
            let (wait, _) = local.judge(&super::charge(0, quota, 1), [0; 8], 0);
            assert_eq!(local.verdict(wait), store);
            assert_eq!(counter.open(terms, store.reset).verdict(Wait::None).remaining, 5);
        }
    })
    .await;
}

#[test]
fn catching_up_with_a_busy_window_stays_small() {
    let quota = Quota::window(10_000, 10 * SECOND).unwrap();
    let (terms, mut counter) = (quota.terms(0), Counter::default());
    for step in 0..30_000 {
        let (now, remaining) = (step * MILLISECOND, 9999_u64.saturating_sub(step));
        let (reset, size, span) = (terms.unit - 500, 10_000, terms.unit);
        let mut open = counter.open(terms, now);
        open.catch_up(0, &Verdict { wait: Wait::None, remaining, reset, size, span });
        let local = open.verdict(Wait::None);
        assert!(local.remaining == remaining && local.reset <= reset, "{local:?}");
        assert!(step % 100 != 0 || wire::encode(&counter).len() < 1000);
    }
}

#[tokio::test]
async fn idle_keys_expire_near_their_refill_time() {
    let redis = Redis::start().await;
    let limiter = Limiter::new(redis.client());
    let quotas = [Quota::window(5, 2 * SECOND).unwrap(), Quota::cell(1, 2 * SECOND, 5).unwrap()];
    let requests: Vec<_> =
        (0..10_000).map(|key| charge(key, quotas[key as usize % 2], 1)).collect();
    assert!(
        limiter
            .charge_at(&"test".parse().unwrap(), &requests, None)
            .await
            .iter()
            .all(Result::is_ok)
    );

    let longest = "local most = 0 for _, key in ipairs(redis.call('KEYS', '*')) do \
        local ttl = redis.call('PTTL', key) most = math.max(most, ttl == -1 and 1e9 or ttl) end return most";
    assert!((1..=3000).contains(&redis.run::<i64>(&["EVAL", longest, "0"]).await));
    eventually("no key remains", async || redis.run::<u64>(&["DBSIZE"]).await == 0).await;
}
