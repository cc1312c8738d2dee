//! Where tags come from, and which requests a rule matches.

use weir_tests::{Setup, Stack, Value, eventually, json, jwt};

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
            json!("a\r\nb: c"),
        ] {
            stack.get("/").jwt(json!({ "org": { "id": id } })).await;
        }
        stack.get("/").jwt(json!({ "iss": jwt::OTHER_ISSUER, "org": { "id": "x" } })).await;
    });
    assert_eq!(seen.await, some(&["12345", "12345678", "true", "", "", ""]));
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
    const PEER: &str = "spiffe://cluster.local/ns/shop/sa/cart";
    let directory = tempfile::TempDir::new().unwrap();
    let [key, certificate] = ["key.pem", "certificate.pem"].map(|name| directory.path().join(name));
    let openssl = |words: &str| {
        let mut command = tokio::process::Command::new(weir_tests::tools::tool("openssl"));
        command.args(words.split(' ')).current_dir(&directory).kill_on_drop(true);
        command
    };
    let make = "req -x509 -newkey ed25519 -nodes -subj /CN=cart -keyout key.pem -out certificate.pem -addext";
    assert!(
        openssl(make)
            .arg(format!("subjectAltName=URI:{PEER}"))
            .output()
            .await
            .unwrap()
            .status
            .success()
    );
    let ec =
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=shop -keyout server-key.pem -out server.pem";
    assert!(openssl(ec).output().await.unwrap().status.success());

    let folder = directory.path().to_owned();
    let tls = json!({
        "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext",
        "require_client_certificate": true,
        "common_tls_context": {
            "tls_params": { "signature_algorithms": ["ed25519", "rsa_pss_rsae_sha256"] },
            "tls_certificates": [{
                "certificate_chain": { "filename": folder.join("server.pem") },
                "private_key": { "filename": folder.join("server-key.pem") },
            }],
            "validation_context": { "trusted_ca": { "filename": certificate } },
        },
    });
    let setup =
        Setup::new(json!({ "tags": { "caller": { "connection": "peer", "forward": "x-peer" } } }));
    let socket = json!({ "name": "tls", "typed_config": tls });
    let stack = setup
        .envoy(move |envoy| {
            envoy.listeners()[0]["filter_chains"][0]["transport_socket"] = socket.clone();
        })
        .start()
        .await;

    std::fs::write(
        folder.join("request"),
        "GET / HTTP/1.1\r\nhost: shop\r\nconnection: close\r\n\r\n",
    )
    .unwrap();
    let mut client =
        openssl(&format!("s_client -quiet -cert certificate.pem -connect {} -key", stack.address));
    let output = client
        .arg(key)
        .stdin(std::fs::File::open(folder.join("request")).unwrap())
        .stdout(std::process::Stdio::null());
    output.stderr(std::process::Stdio::null()).status().await.unwrap();
    assert_eq!(stack.app.received()[0].header("x-peer"), Some(PEER));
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
    let tags = json!({ "device": { "header": "x-device" }, "key": { "header": "x-api-key" } });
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

    in_turn(2, || stack.get("/").header("x-device", "d 1 key=x").header("x-api-key", "hunter2"))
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
