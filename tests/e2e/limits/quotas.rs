//! Calendar quotas, and their usage in Postgres.

use weir_core::{
    SECOND,
    limits::{Every, Quota, Wait},
};
use weir_tests::{Redis, Stack, Value, eventually, json};

use super::{
    from,
    twins::{START, Twins},
    with,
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

#[tokio::test]
async fn what_is_used_around_a_loss_of_redis_is_all_billed_and_then_counts() {
    let stack = Stack::with_postgres(with(monthly(30), json!({ "leases": false }))).await;
    let (other, _service) = stack.another_proxy().await;
    assert_eq!(passed(&in_turn(10, || from(&stack, "d1")).await), 10);
    stack.redis.run::<()>(&["FLUSHALL"]).await;
    assert_eq!(passed(&in_turn(10, || from(&other.client, "d1")).await), 10);
    eventually("all is billed", async || stack.weir("limit usage").await[0]["used"] == 20).await;
    weir_tests::sleep_ms(500).await;
    assert_eq!(passed(&in_turn(20, || from(&other.client, "d1")).await), 10);
}

#[tokio::test]
async fn each_calendar_is_billed_by_itself() {
    let stack = Stack::with_postgres(monthly(30)).await;
    in_turn(2, || from(&stack, "d1")).await;
    let mut daily = monthly(30);
    daily["limits"][0]["quota"]["every"] = "day".into();
    assert!(stack.reload(daily).await);
    in_turn(3, || from(&stack, "d1")).await;
    eventually("both are saved", async || {
        let rows = stack.weir("limit usage").await;
        [2, 3].iter().all(|used| rows.as_array().unwrap().iter().any(|row| row["used"] == *used))
    })
    .await;
}

#[tokio::test]
async fn leases_and_requests_in_flight_are_billed_across_a_restart_of_redis() {
    let mut filter = monthly(100_000);
    let settling =
        json!({ "name": "tokens", "match": { "path": "/slow" }, "settle": { "header": "x-cost" } });
    let settling = with(filter["limits"][0].clone(), settling);
    filter["limits"].as_array_mut().unwrap().push(settling);
    let stack = Stack::with_postgres(filter).await;
    let slow = stack.get("/slow").header("x-device", "d1").header("x-reply-when", "released");
    let busy = async {
        let client = stack.keep_alive();
        assert_eq!(passed(&in_turn(300, || from(&client, "d1")).await), 300);
        stack.redis.restart().await;
        stack.app.release();
    };
    tokio::join!(slow.header("x-reply-header", "x-cost: 70").into_future(), busy);
    eventually("all is billed", async || {
        let rows = stack.weir("limit usage").await;
        [&rows[0]["used"], &rows[1]["used"]] == [301, 70]
    })
    .await;
}
