//! The Lua script and core's `Counter` give the same verdicts.

use proptest::{prelude::*, strategy::ValueTree, test_runner::TestRunner};
use weir::limits::Limiter;
use weir_core::{
    MILLISECOND, Micros, SECOND,
    limits::{Charges, Counter, Quota, Verdict, Wait},
};
use weir_tests::{Redis, eventually};

/// As large as a real clock, where a double has no digits to spare.
const START: Micros = 1_800_000_000_000_001;

/// One key, counted by both.
struct Twins<'l> {
    limiter: &'l Limiter,
    key: u128,
    counter: Option<Counter>,
}

fn charge(key: u128, quota: Quota, cost: u32) -> Charges {
    Charges(vec![super::charge(key, quota, cost)])
}

impl Twins<'_> {
    async fn charge(&mut self, quota: Quota, cost: u32, since_start: Micros) -> Verdict {
        let (now, terms) = (START + since_start, quota.terms());
        let mut counter = Counter::at(self.counter.clone(), terms, now);
        let wait = counter.wait(terms, cost, now);
        if wait == Wait::None && cost > 0 {
            counter.take(terms, cost, now);
            self.counter = Some(counter.clone());
        }
        let requests = [charge(self.key, quota, cost)];
        let lua = self.limiter.charge_at(&"test".parse().unwrap(), &requests, Some(now)).await;
        let verdict = counter.verdict(terms, wait, now);
        assert_eq!(lua, [Ok(vec![Some(verdict)])], "{quota}, cost {cost}, at {since_start}");
        verdict
    }
}

async fn on_one_key(test: impl AsyncFnOnce(Twins)) {
    let redis = Redis::start().await;
    test(Twins { limiter: &Limiter::new(redis.client()), key: 0, counter: None }).await;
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
        let admitted =
            verdicts.iter().filter(|verdicts| !verdicts.as_ref().unwrap()[0].unwrap().refuses());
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
async fn both_agree_on_random_traffic_with_changing_rules_and_a_clock_that_steps_back() {
    let periods = prop_oneof![Just(60 * SECOND), 60 * SECOND..86_400 * SECOND];
    let quota =
        (any::<bool>(), 1..40_u32, 1..40_u32, periods).prop_map(|(is_cell, rate, size, period)| {
            if is_cell { Quota::cell(rate, period * 40, size) } else { Quota::window(size, period) }
                .unwrap()
        });
    // Which quota, the cost, and the step in time as thousandths of its period.
    let steps = prop::collection::vec(
        (prop_oneof![9 => Just(0), 1 => Just(1)], 0..6_u32, -20..150_i64),
        40,
    );
    let (cases, mut runner) = (([quota.clone(), quota], steps), TestRunner::deterministic());

    let redis = Redis::start().await;
    let limiter = Limiter::new(redis.client());
    for key in 0..150 {
        let (quotas, steps) = cases.new_tree(&mut runner).unwrap().current();
        let (mut twins, mut now) = (Twins { limiter: &limiter, key, counter: None }, 0_u64);
        for (which, cost, step) in steps {
            let quota: Quota = quotas[which];
            now = now.saturating_add_signed(quota.period() as i64 / 1000 * step);
            twins.charge(quota, cost, now).await;
        }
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
