//! No way of writing a request buys a new quota.

use weir_tests::{Call, Setup, Stack, Value, json};

use super::{window, with};
use crate::{in_turn, statuses};

/// A limit that refuses whatever it applies to.
fn never(name: &str, conditions: Value) -> Value {
    json!({ "name": name, "match": conditions, "cost": 2, "window": { "max": 1, "period": "1s" } })
}

#[tokio::test]
async fn a_match_covers_every_reading_and_an_exemption_only_what_all_agree_on() {
    let generous = json!({
        "name": "generous", "match": { "path": "/api/bulk" }, "replaces": ["api"], "window": { "max": 99, "period": "1s" },
    });
    let limits = [
        never("login", json!({ "path": "/v1/login" })),
        never("reports", json!({ "methods": ["GET", "DELETE"], "path": "/reports" })),
        never(
            "api",
            json!({ "path": "/api/**", "except": ["/api/health", { "tags": { "user": "ann" } }] }),
        ),
        generous,
    ];
    let stack = Stack::start(json!({ "limits": limits })).await;
    let long = format!("/v1/{}login", "a/../".repeat(100));
    let as_ann = |name| stack.get("/api/x").header(name, "ann");
    let guarded = [
        "/V1/LOGIN",
        "/v1//../login",
        "//x/v1/login",
        "/v1/login.json",
        &long,
        "/api/HEALTH",
        "/api/BULK",
    ];
    let guarded = guarded.map(|path| stack.get(path)).into_iter().chain([
        stack.call("HEAD", "/reports"),
        stack.post("/reports").header("x-http-method-override", "delete"),
        as_ann("x_user"),
        as_ann("x-user").header("x-user", "bob"),
    ]);
    for (case, call) in guarded.enumerate() {
        assert_eq!(call.await.status, 429, "case {case}");
    }
    for call in
        [stack.get("/api/health"), stack.get("/api/bulk"), stack.post("/reports"), as_ann("x-user")]
    {
        assert!(call.await.status < 300);
    }
}

#[tokio::test]
async fn a_tag_has_one_value_however_it_is_written() {
    let tags = json!({
        "header": { "header": "x-api-key" },
        "bearer": { "header": "authorization" },
        "query": { "query": "api_key" },
        "cookie": { "cookie": "sid" },
        "path": { "path": "/devices/{id}/**" },
    });
    let limit =
        |tag: &String| with(window(tag, 1, "1h"), json!({ "per": [tag], "on_missing": "skip" }));
    let limits: Vec<_> = tags.as_object().unwrap().keys().map(limit).collect();
    let stack = Stack::start(json!({ "tags": tags, "limits": limits })).await;
    let sending = |headers: &[(&str, &str)]| {
        headers.iter().fold(stack.get("/"), |call, (name, value)| call.header(name, value))
    };
    let cases: [(Call, Vec<Call>, Vec<Call>); 5] = [
        (
            sending(&[("x-api-key", "k")]),
            vec![
                sending(&[("x_api_key", "k")]),
                sending(&[("x-api-key", "k"), ("x-api-key", "k")]),
            ],
            vec![
                sending(&[("x-api-key", "k"), ("x-api-key", "1")]),
                sending(&[("x-api-key", "2"), ("x_api_key", "k")]),
            ],
        ),
        (
            sending(&[("authorization", "Bearer k")]),
            vec![sending(&[("authorization", "bEARER   k")])],
            vec![sending(&[("authorization", "Bearer k"), ("authorization", "Bearer 1")])],
        ),
        (
            stack.get("/?api_key=k"),
            ["/?API_KEY=%6B", "/?api.key=k", "/?api_key[]=k"].map(|path| stack.get(path)).into(),
            vec![stack.get("/?api_key=k&api_key=1")],
        ),
        (
            sending(&[("cookie", "sid=k")]),
            vec![sending(&[("cookie", "a=1;sid=\"%6b\"")])],
            vec![sending(&[("cookie", "sid=k; sid=1")])],
        ),
        (
            stack.get("/devices/k"),
            ["/DEVICES/k", "/devices/k;1/x", "/x/../devices/k"].map(|path| stack.get(path)).into(),
            vec![stack.get("/devices/k/files/..%2F..%2F1")],
        ),
    ];
    for (case, (first, same, conflicting)) in cases.into_iter().enumerate() {
        assert_eq!(first.await.outcome(), "200", "case {case}");
        for (calls, expected) in [(same, "429 limit_exceeded"), (conflicting, "400 malformed_tag")]
        {
            for call in calls {
                assert_eq!(call.await.outcome(), expected, "case {case}");
            }
        }
    }
}

#[tokio::test]
async fn an_ipv6_subscriber_has_one_quota() {
    let filter = |prefix: u8| json!({ "ipv6_prefix": prefix, "limits": [with(window("ip", 1, "1h"), json!({ "per": ["address"] }))] });
    let setup =
        Setup::new(filter(64)).envoy(|envoy| envoy.manager()["xff_num_trusted_hops"] = 1.into());
    let stack = setup.start().await;
    let from = async |address: &str| stack.get("/").header("x-forwarded-for", address).await.status;
    for (address, status) in [
        ("2001:db8::1", 200),
        ("2001:DB8::ffff:2", 429),
        ("2001:db8:0:1::1", 200),
        ("192.0.2.1", 200),
        ("::ffff:192.0.2.1", 429),
    ] {
        assert_eq!(from(address).await, status, "{address}");
    }
    assert!(stack.reload(filter(48)).await);
    assert_eq!([from("2001:db8:0:2::1").await, from("2001:db8:0:3::1").await], [200, 429]);
}

#[tokio::test]
async fn a_cost_that_is_no_plain_number_is_refused() {
    let limit =
        json!({ "name": "all", "cell": { "rate": 5, "period": "1h" }, "cost": { "tag": "cost" } });
    let stack =
        Stack::start(json!({ "tags": { "cost": { "query": "n" } }, "limits": [limit] })).await;
    for cost in ["1_000", "1,000", "1000e-3", "0x10", "-5", "NaN", "5x", "%D9%A9"] {
        assert_eq!(
            stack.get(&format!("/?n={cost}")).await.outcome(),
            "400 malformed_tag",
            "{cost}"
        );
    }
    assert_eq!(stack.get("/?n=1&n=9").await.outcome(), "429 cost_too_high");
}

#[tokio::test]
async fn a_preflight_is_not_charged_for_the_tag_that_it_cannot_carry() {
    let all = json!({ "name": "all", "window": { "max": 22, "period": "1h" } });
    let strict = with(
        window("strict", 1, "1h"),
        json!({ "match": { "path": "/strict" }, "on_missing": "refuse" }),
    );
    let stack = Stack::start(json!({ "limits": [window("device", 1, "1h"), strict, all] })).await;
    let preflight = |path| {
        let call = stack.call("OPTIONS", path).header("origin", "https://app.example");
        call.header("access-control-request-method", "POST")
    };
    assert_eq!(statuses(&in_turn(20, || preflight("/strict")).await), [200; 20]);
    assert_eq!(statuses(&in_turn(2, || preflight("/").body("x")).await), [200, 429]);
    assert_eq!(statuses(&in_turn(2, || preflight("/")).await), [200, 429], "`all` still counts");
}

#[tokio::test]
async fn a_calling_envoy_does_not_retry_a_refusal_and_the_applications_own_limit_shows() {
    let filter = json!({ "limits": [window("device", 1, "1h")], "limit_headers": "ietf" });
    let stack = Stack::start(filter).await;
    let mut caller =
        weir_tests::Bootstrap::render(&json!({ "namespace": "a" }), stack.address, stack.address);
    caller.filters().remove(0);
    let retry = json!({ "retry_on": "retriable-status-codes", "retriable_status_codes": [429], "num_retries": 3 });
    caller.edit_routes(|routes| routes[0]["route"]["retry_policy"] = retry.clone());
    let caller = weir_tests::Envoy::start(caller).await;

    let first = caller.client.get("/").header("x-reply-header", "ratelimit: \"app\";r=7").await;
    let limits = Vec::from_iter(first.headers.get_all("ratelimit"));
    assert_eq!(limits, ["\"app\";r=7", "\"device\";r=0;t=3600"]);
    assert_eq!(caller.client.get("/").await.status, 429);
    stack.envoy.counts("limit__device__refused", 1).await;

    let roomy = json!({ "limits": [window("roomy", 50, "1h")], "limit_headers": "x-ratelimit" });
    assert!(stack.reload(roomy).await);
    for (own, shown) in [("7", "7"), ("700", "48")] {
        let response =
            stack.get("/").header("x-reply-header", format!("x-ratelimit-remaining: {own}")).await;
        assert_eq!(Vec::from_iter(response.headers.get_all("x-ratelimit-remaining")), [shown]);
    }
}

#[tokio::test]
async fn escapes_and_suffixes_buy_no_quota_and_no_exemption() {
    let tags = json!({ "session": { "cookie": "sid" }, "site": { "path": "/sites/{id}/**" } });
    let once = |tag: &str, conditions| json!({ "name": tag, "match": conditions, "per": [tag], "window": { "max": 1, "period": "1h" } });
    let sites = json!({ "path": "/sites/**", "except": [{ "tags": { "site": "hq" } }] });
    let limits = [once("session", json!({ "path": "/" })), once("site", sites)];
    let stack = Stack::start(json!({ "tags": tags, "limits": limits })).await;
    for (cookie, status) in [("sid=abc", 200), (r#"sid="\141bc""#, 429), (r#"sid="\a\bc""#, 429)] {
        assert_eq!(stack.get("/").header("cookie", cookie).await.status, status, "{cookie}");
    }
    for (site, status) in
        [("7", 200), ("7.json", 429), ("hq", 200), ("hq;a", 200), ("hq%3Bb", 429), ("hq", 200)]
    {
        assert_eq!(stack.get(&format!("/sites/{site}")).await.status, status, "{site}");
    }
}
