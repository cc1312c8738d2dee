//! Where tags come from, and which requests a rule matches.

use weir_tests::{Setup, Stack, Value, eventually, http_filter, json, jwt, tls};

use crate::{in_turn, statuses};

/// What the application is told of a request's tag, for each request that `send` makes.
async fn forwarded(source: Value, send: impl AsyncFn(&Stack)) -> Vec<Option<String>> {
    let mut tag = source;
    tag["forward"] = "x-tag".into();
    let stack = Setup::new(json!({ "tags": { "tag": tag } }))
        .envoy(|envoy| envoy.verify_jwts())
        .start()
        .await;
    send(&stack).await;
    stack.app.received().iter().map(|request| request.header("x-tag").map(str::to_owned)).collect()
}

fn some(values: &[&str]) -> Vec<Option<String>> {
    values.iter().map(|value| (!value.is_empty()).then(|| value.to_string())).collect()
}

#[tokio::test]
async fn a_claim_counts_only_when_envoy_has_verified_its_token() {
    let seen = forwarded(json!({ "jwt": "sub" }), async |stack| {
        stack.get("/").jwt(json!({ "sub": "ann" })).await;
        stack
            .get("/")
            .header("authorization", format!("Bearer {}x", jwt::token(json!({ "sub": "bob" }))))
            .await;
        stack.get("/").header("x-tag", "forged").await;
    });
    assert_eq!(seen.await, some(&["ann", "", ""]));
}

#[tokio::test]
async fn claims_may_be_nested_numbers_or_flags_and_held_to_one_issuer() {
    let seen = forwarded(json!({ "jwt": "/org/id", "issuer": jwt::ISSUER }), async |stack| {
        for id in [
            json!(12345),
            json!("12345678"),
            json!(true),
            json!(9_007_199_254_740_993_u64),
            // The bytes of these two doubles are printable, and the same.
            json!(9_150_696_301_691_524_u64),
            json!(9_150_696_301_691_525_u64),
            json!(["a", 1]),
            json!("a\r\nb: c"),
        ] {
            stack.get("/").jwt(json!({ "org": { "id": id } })).await;
        }
        stack.get("/").jwt(json!({ "iss": jwt::OTHER_ISSUER, "org": { "id": "x" } })).await;
    });
    assert_eq!(seen.await, some(&["12345", "12345678", "true", "", "", "", "a,1", "", ""]));
}

#[tokio::test]
async fn tags_come_from_the_path_the_query_the_route_and_the_user_agent() {
    let tags = json!({
        "a": { "path": "/devices/{id}/**", "forward": "x-a" },
        "b": { "query": "site", "forward": "x-b" },
        "c": { "connection": "route", "forward": "x-c" },
        "d": { "user_agent": "product", "forward": "x-d" },
        "e": { "user_agent": "version", "forward": "x-e" },
        "f": { "user_agent": "kind", "forward": "x-f" },
    });
    let stack = Stack::start(json!({ "tags": tags, "service": null })).await;
    stack
        .get("//devices/d%31;v=2/readings?site=new+york")
        .header("user-agent", "sensor-fw/2.1 (esp32)")
        .await;
    let request = &stack.app.received()[0];
    let seen = ["x-a", "x-b", "x-c", "x-d", "x-e", "x-f"].map(|name| request.header(name).unwrap());
    assert_eq!(seen, ["d1", "new york", "application", "sensor-fw", "2.1", "other"]);
}

#[tokio::test]
async fn the_address_is_never_one_that_the_client_wrote() {
    let seen = forwarded(json!({ "connection": "address" }), async |stack| {
        stack
            .get("/")
            .header("x-forwarded-for", "203.0.113.9")
            .header("x-envoy-external-address", "203.0.113.9")
            .await;
    });
    assert_eq!(seen.await, some(&["127.0.0.1"]));
}

#[tokio::test]
async fn the_mtls_peer_is_a_tag() {
    let certificates = tls::Certificates::new(&["cart"]).await;
    let socket = certificates.socket();
    let stack =
        Setup::new(json!({ "tags": { "caller": { "connection": "peer", "forward": "x-peer" } } }))
            .envoy(move |envoy| {
                envoy.listeners()[0]["filter_chains"][0]["transport_socket"] = socket.clone();
            })
            .start()
            .await;
    certificates.post(stack.address, "cart", &[]).await;
    assert_eq!(stack.app.received()[0].header("x-peer"), Some(&*tls::peer("cart")));
}

#[tokio::test]
async fn tags_come_from_cookies_and_metadata_and_a_forwarded_one_has_no_look_alike() {
    let tags = json!({
        "session": { "cookie": "sid", "forward": "x-session" },
        "plan": { "metadata": ["billing", "account", "plan"], "forward": "x-plan" },
    });
    let metadata =
        json!([{ "metadata_namespace": "billing", "value": { "account": { "plan": 3 } } }]);
    let filter = http_filter("set_metadata.v3.Config", json!({ "metadata": metadata }));
    let setup = Setup::new(json!({ "tags": tags }));
    let stack = setup.envoy(move |envoy| envoy.filters().insert(0, filter.clone())).start().await;
    stack.get("/").header("cookie", "a=1; sid=\"%41b\"; xsid=2").header("x_plan", "9").await;
    let request = &stack.app.received()[0];
    let seen = ["x-session", "x-plan", "x_plan"].map(|name| request.header(name));
    assert_eq!(seen, [Some("Ab"), Some("3"), None]);
}

#[tokio::test]
async fn a_list_matches_by_any_member() {
    let never = json!({
        "name": "free", "match": { "tags": { "scope": "free" } }, "cost": 2, "window": { "max": 1, "period": "1s" },
    });
    let filter = json!({ "tags": { "scope": { "jwt": "scope" } }, "limits": [never] });
    let stack = Setup::new(filter).envoy(|envoy| envoy.verify_jwts()).start().await;
    for (scope, status) in
        [(json!(["read", "free"]), 429), (json!(["free"]), 429), (json!(["freer"]), 200)]
    {
        assert_eq!(stack.get("/").jwt(json!({ "scope": scope })).await.status, status, "{scope}");
    }
}

#[tokio::test]
async fn the_registry_keeps_two_issuers_clients_apart() {
    let filter = |issuer: &str| {
        let client = json!({ "jwt": "sub", "issuer": issuer });
        let device = json!({ "registry": "device", "forward": "x-device" });
        json!({ "tags": { "client": client, "device": device }, "registry": { "client": "client" } })
    };
    let stack = Setup::new(filter(jwt::ISSUER)).envoy(|envoy| envoy.verify_jwts()).start().await;
    stack.weir("device set d1 --bind 17").await;
    stack.weir(&format!("device set d2 --bind {}#17", jwt::OTHER_ISSUER)).await;
    let device_of = async |issuer| {
        stack.get("/").jwt(json!({ "iss": issuer, "sub": "17" })).await;
        stack.app.received().pop().unwrap().header("x-device").unwrap_or("none").to_owned()
    };
    assert_eq!([device_of(jwt::ISSUER).await, device_of(jwt::OTHER_ISSUER).await], ["d1", "none"]);
    assert!(stack.reload(filter("*")).await);
    assert_eq!([device_of(jwt::ISSUER).await, device_of(jwt::OTHER_ISSUER).await], ["none", "d2"]);
}

#[tokio::test]
async fn two_issuers_never_share_a_subjects_quota() {
    let limit = json!({ "name": "user", "per": ["user"], "window": { "max": 1, "period": "1h" } });
    let filter = json!({ "tags": { "user": { "jwt": "sub" } }, "limits": [limit] });
    let stack = Setup::new(filter).envoy(|envoy| envoy.verify_jwts()).start().await;
    for issuer in [jwt::ISSUER, jwt::OTHER_ISSUER] {
        let responses =
            in_turn(2, || stack.get("/").jwt(json!({ "iss": issuer, "sub": "1" }))).await;
        assert_eq!(statuses(&responses), [200, 429]);
    }
}

#[tokio::test]
async fn a_rule_matches_on_method_host_path_and_tags_with_exceptions() {
    let conditions = json!({
        "methods": ["POST"], "host": "*.shop.example", "path": "/v1/**", "tags": { "device": ["a", "b"] },
        "except": ["/v1/health", { "tags": { "user": "*", "address": "127.0.0.0/8" } }],
    });
    let never = json!({ "name": "never", "match": conditions, "cost": 2, "window": { "max": 1, "period": "1s" } });
    let stack = Stack::start(json!({ "limits": [never] })).await;
    let call = |method, host: &str, path, device| {
        stack.call(method, path).header("host", host).header("x-device", device)
    };

    for path in ["/v1", "/v1/x", "//v1/x", "/%761/x", "/v1;a/x", "/x/../v1", "/v1/health/../x"] {
        assert_eq!(call("POST", "API.shop.example:80", path, "b").await.status, 429, "{path}");
    }
    for unmatched in [
        call("PUT", "api.shop.example", "/v1/x", "a"),
        call("POST", "shop.example", "/v1/x", "a"),
        call("POST", "api.shop.example", "/v2/x", "a"),
        call("POST", "api.shop.example", "/v1/x", "c"),
        call("POST", "api.shop.example", "/v1/health", "a"),
        call("POST", "api.shop.example", "/v1/x", "a").header("x-user", "ann"),
    ] {
        assert!(unmatched.await.status < 300);
    }
}

#[tokio::test]
async fn access_logs_see_tags_and_verdicts_but_no_secret() {
    let tags = json!({
        "device": { "header": "x-device" },
        "key": { "header": "x-access-key" },
        "plan": { "header": "x-plan", "secret": true },
    });
    let limit = json!({ "name": "all", "window": { "max": 1, "period": "1h" } });
    let format =
        "LOG %FILTER_STATE(wasm.weir.verdict:PLAIN)% %FILTER_STATE(wasm.weir.tags:PLAIN)%\n";
    let log = json!({
        "@type": "type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog",
        "log_format": { "text_format_source": { "inline_string": format } },
    });
    let setup = Setup::new(json!({ "tags": tags, "limits": [limit] }));
    let stack = setup
        .envoy(move |envoy| {
            envoy.manager()["access_log"] = json!([{ "name": "log", "typed_config": log }]);
        })
        .start()
        .await;

    in_turn(2, || {
        stack
            .get("/")
            .header("x-device", "d 1 key=x")
            .header("x-access-key", "hunter2")
            .header("x-plan", "hunter2")
    })
    .await;
    for verdict in ["forwarded", "limit_exceeded"] {
        stack.envoy.process.logs(&format!("LOG {verdict} device=d%201%20key=x key=secret:")).await;
    }
    assert!(!stack.envoy.process.log().contains("hunter2"));
    stack.envoy.counts("tag__device__found", 2).await;
}

#[tokio::test]
async fn wrong_json_is_refused_in_envoys_log_and_the_old_config_stays() {
    let limit = |rate: i64| json!({ "limits": [{ "name": "all", "cell": { "rate": rate, "period": "1h" } }] });
    let stack = Stack::start(limit(1)).await;
    assert_eq!(stack.get("/").await.status, 200);
    stack.reload(limit(0)).await;
    stack
        .envoy
        .process
        .logs("limits[0].cell.rate: invalid value: integer `0`, expected a nonzero u32")
        .await;
    eventually("the old limit refuses", async || stack.get("/").await.status == 429).await;
}
