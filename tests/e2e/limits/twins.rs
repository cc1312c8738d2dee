//! The Lua script and core's `decide` give the same rulings.

use std::collections::HashMap;

use proptest::{prelude::*, strategy::ValueTree, test_runner::TestRunner};
use weir_core::{
    Micros, SECOND,
    digest::ShortDigest,
    limits::{
        self, Action, Algorithm, Charge, Charges, Counter, Every, Quota, Ruling, Terms, Verdict,
    },
};
use weir_native::limits::Limiter;
use weir_tests::Redis;

use super::charge;

/// As large as a real clock, where a double has no digits to spare.
pub const START: Micros = 1_800_000_000_000_001;

/// Counters that both keep.
pub struct Twins {
    pub limiter: Limiter,
    /// The one that [`Self::charge`] uses.
    pub key: u128,
    pub counters: HashMap<ShortDigest, Counter>,
}

impl Twins {
    pub fn new(redis: &Redis) -> Self {
        Self { limiter: Limiter::new(redis.client()), key: 0, counters: HashMap::new() }
    }

    pub async fn decide(&mut self, request: Charges, since_start: Micros) -> Ruling {
        let now = START + since_start;
        let stored = |charge: &Charge| self.counters.remove(&charge.key).unwrap_or_default();
        let mut counters = Vec::from_iter(request.charges.iter().map(stored));
        let before = counters.clone();
        let mut open =
            Vec::from_iter(counters.iter_mut().zip(&request.charges).map(|(counter, charge)| {
                counter.rewind(now);
                counter.open(terms(charge.quota, now), now)
            }));
        let ruling = limits::decide(&request, &mut open);
        self.counters.extend(request.charges.iter().map(|charge| charge.key).zip(counters));

        let (namespace, requests) = ("test".parse().unwrap(), [request]);
        let lua = self.limiter.charge_at(&namespace, &requests, Some(now)).await;
        assert_eq!(lua, [Ok(ruling.clone())], "at {now}: {requests:?} on {before:?}");
        ruling
    }

    pub async fn charge(&mut self, quota: Quota, cost: u32, since_start: Micros) -> Verdict {
        let request = Charges::take(vec![charge(self.key, quota, cost)]);
        self.decide(request, since_start).await.verdicts[0].unwrap()
    }
}

/// With the calendar's own period, which a proxy cannot know.
fn terms(quota: Quota, now: Micros) -> Terms {
    let Algorithm::Calendar(every, zone) = quota.algorithm() else { return quota.terms(now) };
    let period = zone.period(every, now).unwrap();
    Terms { step: period.start, unit: period.end, ..quota.terms(now) }
}

fn rate(periods: impl Strategy<Value = Micros>) -> impl Strategy<Value = Quota> {
    (any::<bool>(), 1..40_u32, 1..60_u32, periods).prop_map(|(is_cell, rate, size, period)| {
        if is_cell { Quota::cell(rate, period * 40, size) } else { Quota::window(size, period) }
            .unwrap()
    })
}

#[tokio::test]
async fn both_agree_on_random_traffic_with_changing_rules_and_a_clock_that_steps_back() {
    let quota = || rate(prop_oneof![Just(60 * SECOND), 60 * SECOND..86_400 * SECOND]);
    // Which quota, the cost, and the step in time as thousandths of its period.
    let steps = prop::collection::vec(
        (prop_oneof![9 => Just(0), 1 => Just(1)], prop_oneof![Just(1), 0..6_u32], -20..150_i64),
        40,
    );
    let (cases, mut runner) = ((quota(), quota(), steps), TestRunner::deterministic());

    let redis = Redis::start().await;
    let mut twins = Twins::new(&redis);
    for key in 0..150 {
        let (first, second, steps) = cases.new_tree(&mut runner).unwrap().current();
        let mut now = 0_u64;
        twins.key = key;
        for (which, cost, step) in steps {
            let quota: Quota = [first, second][which];
            now = now.saturating_add_signed(quota.period() as i64 / 1000 * step);
            twins.charge(quota, cost, now).await;
        }
    }
}

/// A limit of any kind, with any of the settings that it may have.
fn any_limit() -> impl Strategy<Value = Charge> {
    let hourly = |max| Quota::calendar(max, Every::Hour, "Asia/Kolkata".parse().unwrap()).unwrap();
    let quota = prop_oneof![
        4 => rate(20 * SECOND..90 * SECOND),
        1 => (1..80_u64).prop_map(hourly),
        1 => (1..5_u64).prop_map(|max| Quota::concurrent(max).unwrap()),
    ];
    let seconds = || prop_oneof![3 => Just(0), 1 => 20 * SECOND..40 * SECOND];
    let (settles, enforced) = (prop::bool::weighted(0.25), prop::bool::weighted(0.9));
    (quota, settles, enforced, seconds(), seconds()).prop_map(
        |(quota, settles, enforced, ban, delay)| {
            let plain = charge(0, quota, 1);
            Charge { settles: settles || plain.settles, enforced, ban, delay, ..plain }
        },
    )
}

#[tokio::test]
async fn both_agree_on_holds_leases_bans_and_delays_over_several_limits() {
    let action = prop_oneof![
        8 => prop_oneof![Just(0), 0..9_u32].prop_map(|lease| Action::Take { lease }),
        4 => Just(Action::SETTLE),
        1 => prop::sample::select(&[Action::Look, Action::Renew, Action::Renew, Action::Debt, Action::Reset][..]),
    ];
    let pause = prop_oneof![8 => 0..SECOND, 3 => 0..15 * SECOND, 1 => 0..900 * SECOND];
    // The action, how many requests ago its hold was placed, the cost, and the pause before it.
    let steps = prop::collection::vec((action, 1..5_u8, prop_oneof![Just(1), 0..9_u32], pause), 50);
    let cases = (prop::collection::vec(any_limit(), 1..4), steps);

    let (redis, mut runner) = (Redis::start().await, TestRunner::deterministic());
    let mut twins = Twins::new(&redis);
    for case in 0..300_u128 {
        let (limits, steps) = cases.new_tree(&mut runner).unwrap().current();
        let (mut now, mut requests) = (0, 10_u8);
        for (action, age, cost, pause) in steps {
            let is_new = matches!(action, Action::Take { .. });
            (now, requests) = (now + pause, requests + u8::from(is_new));
            let charges = limits.iter().zip(case * 4..).map(|(limit, key)| Charge {
                key: key.to_le_bytes(),
                cost: if limit.is_slot() { 1 } else { cost },
                excess: if limit.settles { cost / 2 } else { 0 },
                ..limit.clone()
            });
            let id = [if is_new { requests } else { requests + 1 - age }; 8];
            twins.decide(Charges { charges: charges.collect(), id, action }, now).await;
        }
    }
}

/// A lease's tokens can be spent at any time until it is settled, so the worst is the last moment.
#[tokio::test]
async fn leases_that_are_spent_at_their_worst_moment_exceed_no_limit() {
    const TERM: Micros = 400_000;
    // The pause before a request, and whether its lease is spent at its end and not its start.
    let steps = prop::collection::vec(
        (prop_oneof![9 => 0..TERM / 20, 1 => 0..4 * TERM], any::<bool>()),
        300,
    );
    let cases = (any::<bool>(), 40..200_u32, steps);

    let (redis, mut runner) = (Redis::start().await, TestRunner::deterministic());
    let (mut twins, mut leased) = (Twins::new(&redis), 0);
    for key in 0..30 {
        let (is_cell, size, steps) = cases.new_tree(&mut runner).unwrap().current();
        let quota =
            if is_cell { Quota::cell(size, SECOND, size) } else { Quota::window(size, SECOND) };
        let quota = quota.unwrap();
        let request = |id: u64, cost, action| Charges {
            charges: vec![charge(key, quota, cost)],
            id: id.to_le_bytes(),
            action,
        };
        let (mut now, mut admitted, mut open) = (0, Vec::new(), Vec::<(Micros, u64, u32)>::new());
        for (id, (pause, is_late)) in (0..).zip(steps) {
            now += pause;
            for (ends, id, lease) in Vec::from_iter(open.extract_if(.., |lease| lease.0 <= now)) {
                twins
                    .decide(request(id, lease, Action::Settle { leased: lease, age_ms: 0 }), ends)
                    .await;
            }
            let Ruling { verdicts, lease, .. } =
                twins.decide(request(id, 1, Action::Take { lease: 50 }), now).await;
            admitted.extend((!verdicts[0].unwrap().refuses()).then_some(now));
            admitted.extend((0..lease).map(|_| if is_late { now + TERM } else { now }));
            open.extend((lease > 0).then_some((now + TERM, id, lease)));
            leased += lease;
        }
        admitted.sort_unstable();
        for (first, from) in admitted.iter().enumerate() {
            for (count, to) in (1..).zip(&admitted[first..]) {
                let refilled = u64::from(size) * (to - from) / SECOND;
                let is_within = if is_cell {
                    count <= u64::from(size) + refilled
                } else {
                    count <= size.into() || to - from >= SECOND
                };
                assert!(is_within, "{count} of {quota:?} from {from} to {to}");
            }
        }
    }
    assert!(leased > 1000, "only {leased} tokens were leased");
}
