//! Calendar quotas, and their usage in Postgres.

use weir_core::{
    SECOND,
    limits::{Every, Quota, Wait},
};
use weir_tests::{Redis, Stack, Value, eventually, json};

use super::{
    from,
    twins::{START, Twins},
};
use crate::{at_once, in_turn, passed, statuses};

fn monthly(max: u64) -> Value {
    let quota = json!({ "max": max, "every": "month", "zone": "Asia/Shanghai" });
    json!({ "limits": [{ "name": "plan", "per": ["device"], "quota": quota }], "limit_headers": "x-ratelimit" })
}

#[tokio::test]
async fn a_period_ends_at_local_midnight_across_daylight_saving_and_month_ends() {
    let redis = Redis::start().await;
    let mut twins = Twins::new(&redis);
    // Its first second, and its length in hours.
    let periods = [
        (Every::Day, "America/New_York", 1_805_000_400, 23),
        (Every::Day, "America/New_York", 1_825_560_000, 25),
        (Every::Week, "UTC", 1_800_835_200, 7 * 24),
        (Every::Month, "Asia/Shanghai", 1_832_947_200, 29 * 24),
    ];
    for (every, zone, begins, hours) in periods {
        let quota = Quota::calendar(2, every, zone.parse().unwrap()).unwrap();
        let (begins, length) = (begins * SECOND - START, hours * 3600 * SECOND);
        twins.key += 1;
        assert_eq!(twins.charge(quota, 2, begins - 1).await.reset, 1, "{zone}");
        assert_eq!(twins.charge(quota, 2, begins).await.reset, length);
        assert_eq!(twins.charge(quota, 1, begins + length - 1).await.wait, Wait::For(1));
        assert_eq!(twins.charge(quota, 1, begins + length).await.remaining, 1);
    }
}

#[tokio::test]
async fn the_largest_quota_is_counted_to_the_last_token() {
    let stack = Stack::start(monthly(1 << 53)).await;
    let responses = in_turn(2, || from(&stack, "d1")).await;
    assert_eq!(responses[1].header("x-ratelimit-remaining"), Some("9007199254740990"));
}

#[tokio::test]
async fn usage_is_exported_and_outlives_redis() {
    let stack = Stack::with_postgres(monthly(5)).await;
    assert_eq!(passed(&in_turn(3, || from(&stack, "=1+1")).await), 3);
    assert_eq!(passed(&at_once(9, || from(&stack, "007")).await), 5);
    let used = async || {
        let rows = stack.weir("limit usage").await;
        rows.as_array().unwrap().iter().map(|row| row["used"].as_u64().unwrap()).sum::<u64>()
    };
    eventually("the usage is saved", async || used().await == 8).await;
    let csv = String::from_utf8(stack.try_weir(&["limit", "usage"]).await.stdout).unwrap();
    assert!(csv.contains("'=1+1") && csv.contains(r#""=""007""""#), "{csv}");

    stack.redis.run::<()>(&["FLUSHALL"]).await;
    assert_eq!(statuses(&in_turn(3, || from(&stack, "=1+1")).await), [200, 200, 429]);
    eventually("the usage grows", async || used().await == 10).await;

    stack.weir("limit reset plan device=007").await;
    eventually("the refusal is forgotten", async || from(&stack, "007").await.status == 200).await;
    eventually("the reset is saved", async || used().await == 6).await;
}
