//! A detached request is the same request: one differential test over Envoy's features.

use weir_tests::{App, Bootstrap, Call, Setup, Value, http_filter, json, tls};

use super::{detached, in_redis, order};
use crate::limits::with;

fn header(name: &str, value: &str, action: &str) -> Value {
    json!({ "header": { "key": name, "value": value }, "append_action": action })
}

fn overwrite(name: &str, value: &str) -> Value {
    header(name, value, "OVERWRITE_IF_EXISTS_OR_ADD")
}

fn claim(name: &str) -> String {
    format!("%DYNAMIC_METADATA(envoy.filters.http.jwt_authn:payload:{name})%")
}

/// Each feature's route, in which `match` and `route` hold only what it adds.
fn routes() -> Vec<(&'static str, Value)> {
    let is_gold = json!({
        "filter": "envoy.filters.http.jwt_authn",
        "path": [{ "key": "payload" }, { "key": "plan" }],
        "value": { "string_match": { "exact": "gold" } },
    });
    let weighted = json!({ "clusters": [
        { "name": "application", "weight": 0 },
        { "name": "other", "weight": 1, "request_headers_to_add": [overwrite("x-side", "other")] },
    ] });
    let cors = json!({
        "@type": "type.googleapis.com/envoy.extensions.filters.http.cors.v3.CorsPolicy",
        "allow_origin_string_match": [{ "prefix": "https://" }],
    });
    let rewrite = json!({ "pattern": { "regex": "^/(.*)$" }, "substitution": "/v3/\\1" });
    let formats = [
        overwrite("x-sub", &claim("sub")),
        overwrite("x-claims", &["n", "ok", "roles", "org:name", "absent"].map(claim).join(" ")),
        overwrite("x-other", "%DYNAMIC_METADATA(billing:plan)%"),
        overwrite("x-address", "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%"),
        overwrite("x-request", "%REQ(:method)% %REQ(:authority)% %REQ(x-forwarded-proto)%"),
    ];
    vec![
        ("plain", json!({})),
        ("formats", json!({ "request_headers_to_add": formats })),
        (
            "mutations",
            json!({
                "request_headers_to_add": [header("x-twice", "route", "APPEND_IF_EXISTS_OR_ADD")],
                "request_headers_to_remove": ["x-sub"],
                "response_headers_to_add": [header("x-by", "route", "APPEND_IF_EXISTS_OR_ADD"), overwrite("x-for", &claim("sub"))],
                "response_headers_to_remove": ["x-private"],
            }),
        ),
        (
            "claim",
            json!({ "match": { "dynamic_metadata": [is_gold] }, "route": { "cluster": "other" } }),
        ),
        (
            "prefix",
            json!({ "route": { "prefix_rewrite": "/v2", "host_rewrite_literal": "inner", "append_x_forwarded_host": true } }),
        ),
        ("regex", json!({ "route": { "regex_rewrite": rewrite } })),
        ("weighted", json!({ "route": { "weighted_clusters": weighted } })),
        ("timeout", json!({ "route": { "timeout": "1s" } })),
        ("cors", json!({ "typed_per_filter_config": { "envoy.filters.http.cors": cors } })),
        (
            "direct",
            json!({ "direct_response": { "status": 200, "body": { "inline_string": "hello" } } }),
        ),
    ]
}

fn with_every_feature(envoy: &mut Bootstrap, other: &App) {
    envoy.add_cluster("other", &[other.address]);
    envoy.edit_routes(|all| {
        for (name, mut route) in routes() {
            route["match"]["prefix"] = format!("/{name}").into();
            if route.get("direct_response").is_none() && name != "weighted" && name != "claim" {
                route["route"]["cluster"] = "application".into();
            }
            all.insert(0, route);
        }
    });
    let gzip = json!({ "@type": "type.googleapis.com/envoy.extensions.compression.gzip.compressor.v3.Gzip" });
    let billing =
        json!([{ "metadata_namespace": "billing", "value": { "plan": "50% off, \u{e9}" } }]);
    for filter in [
        http_filter("cors.v3.Cors", json!({})),
        http_filter(
            "compressor.v3.Compressor",
            json!({ "compressor_library": { "name": "gzip", "typed_config": gzip } }),
        ),
        http_filter("set_metadata.v3.Config", json!({ "metadata": billing })),
    ] {
        envoy.filters().insert(0, filter);
    }
    envoy.verify_jwts();
    let manager = envoy.manager();
    manager["xff_num_trusted_hops"] = 1.into();
    manager["via"] = "edge".into();
    manager["internal_address_config"] =
        json!({ "cidr_ranges": [{ "address_prefix": "127.0.0.0", "prefix_len": 8 }] });
    manager["local_reply_config"] = rewording();
}

/// A `local_reply_config` that changes the status, headers and body of every local reply.
fn rewording() -> Value {
    let always = json!({ "comparison": { "op": "GE", "value": { "default_value": 0, "runtime_key": "a" } } });
    json!({
        "mappers": [{ "filter": { "status_code_filter": always }, "status_code": 418, "headers_to_add": [overwrite("x-error", "1")] }],
        "body_format": { "json_format": { "error": "%LOCAL_REPLY_BODY%" } },
    })
}

/// Which backend got the request, what it saw, and what the client saw.
async fn observe(call: Call, backends: [&App; 2]) -> String {
    let before = backends.map(App::runs);
    let mut response = call.await;
    for name in ["connection", "date", "x-envoy-upstream-service-time"] {
        response.headers.remove(name);
    }
    // The compressor frames its output by the chunks that it gets.
    if response.header("content-encoding") == Some("gzip") {
        let decoded = std::io::read_to_string(flate2::read::GzDecoder::new(&response.body[..]));
        response.body = decoded.unwrap().into();
    }
    let sorted = |headers: &http::HeaderMap| {
        let mut all =
            Vec::from_iter(headers.iter().map(|(name, value)| (name.to_string(), value.clone())));
        all.retain(|(name, _)| !matches!(&**name, "idempotency-key" | "x-request-id"));
        all.sort_by(|a, b| a.0.cmp(&b.0));
        format!("{all:#?}")
    };
    let seen =
        backends.iter().zip(before).map(|(backend, before)| {
            let new = backend.received().split_off(before).into_iter();
            Vec::from_iter(new.map(|it| {
                format!("{} {} {} {:?}", it.method, it.path, sorted(&it.headers), it.body)
            }))
        });
    let seen = Vec::from_iter(seen.map(|requests| requests.join("\n"))).join("\n--\n");
    format!("{seen}\n=> {} {} {:?}", response.status, sorted(&response.headers), response.body)
}

#[tokio::test]
async fn a_detached_request_and_its_answer_are_the_same_as_routed_ones() {
    let other = App::start().await;
    let backend = other.clone();
    let setup = in_redis(with(detached(), json!({ "required": false })));
    let stack = setup.envoy(move |envoy| with_every_feature(envoy, &backend)).start().await;
    for app in [&stack.app, &other] {
        app.handle(async |_| {
            let reply = http::Response::builder().status(201).header("content-type", "text/plain");
            reply
                .header("x-by", "app")
                .header("x-private", "1")
                .body("answer ".repeat(20).into())
                .unwrap()
        });
    }
    let claims = json!({ "sub": "ann", "plan": "gold", "n": 1.5, "ok": true, "roles": ["a b", 2], "org": { "name": "x" } });
    let requests: [(&str, &dyn Fn(Call) -> Call); 5] = [
        ("a stranger", &|call| call),
        ("behind a trusted hop", &|call| {
            call.jwt(claims.clone()).header("x-forwarded-for", "198.51.100.1, 203.0.113.9")
        }),
        ("internal", &|call| {
            call.header("x-envoy-upstream-rq-timeout-ms", "9000")
                .header("x-envoy-upstream-alt-stat-name", "a")
        }),
        ("a browser", &|call| {
            call.jwt(claims.clone())
                .header("origin", "https://a.example")
                .header("accept-encoding", "gzip")
        }),
        ("an empty answer", &|call| {
            call.header("x-reply-status", "204").header("x-reply-bytes", "0")
        }),
    ];
    let same = async |key: &str, call: &dyn Fn() -> Call| {
        let routed = observe(call(), [&stack.app, &other]).await;
        let detached = observe(call().key(key), [&stack.app, &other]).await;
        assert!(routed == detached, "{key}\nrouted: {routed}\ndetached: {detached}");
        routed
    };
    let post = |path: &str| {
        let call = stack.post(&format!("/{path}/a%20b?c=1")).header("x-user", "ann").json("{}");
        call.header("x-sub", "bob").header("x-twice", "client").header("x-name", b"caf\xe9")
    };
    for (feature, _) in routes() {
        for (who, shape) in requests {
            let seen = same(&format!("{feature}, {who}"), &|| shape(post(feature))).await;
            if (feature, who) == ("formats", "behind a trusted hop") {
                assert!(seen.contains("203.0.113.9\",") && !seen.contains("bob"), "{seen}");
            }
        }
    }
    let late = same("late", &|| post("timeout").header("x-reply-when", "released")).await;
    assert!(late.contains("=> 418"), "Envoy's own errors are reworded: {late}");
    // All were detached, but for the direct responses, which reach no application.
    stack.envoy.counts("idempotency__orders__not_detached", requests.len() as u64).await;
    let failed = "^http.weir_detached.downstream_rq_5xx$";
    assert_eq!(stack.envoy.stat(failed).await, 1, "only the late one");
}

#[tokio::test]
async fn replays_and_cache_hits_are_the_applications_bytes_whatever_local_reply_config_says() {
    let lookup = json!({ "name": "items", "match": { "path": "/{id}" }, "id": "integer", "cache": { "ttl": "1m", "public": true } });
    let filter = with(super::rule(json!({ "store": "redis" })), json!({ "lookups": [lookup] }));
    let setup =
        Setup::new(filter).envoy(|envoy| envoy.manager()["local_reply_config"] = rewording());
    let stack = setup.start().await;
    let empty =
        || order(&stack, "empty").header("x-reply-status", "204").header("x-reply-bytes", "0");
    let calls: [&dyn Fn() -> Call; 3] = [&|| order(&stack, "k"), &empty, &|| stack.get("/7")];
    for call in calls {
        let (first, again) = (call().await, call().await);
        assert_eq!(
            (again.status, &again.body, again.header("x-error")),
            (first.status, &first.body, None)
        );
        assert_eq!(again.header("content-type"), first.header("content-type"));
    }
    assert_eq!(stack.app.runs(), 3);
}

#[tokio::test]
async fn a_request_is_routed_if_what_it_needs_cannot_be_carried() {
    let certificates = tls::Certificates::new(&["cart"]).await;
    let socket = certificates.socket();
    let setup = in_redis(detached()).envoy(move |envoy| {
        envoy.listeners()[0]["filter_chains"][0]["transport_socket"] = socket.clone();
        let added = json!([overwrite("x-peer", "%DOWNSTREAM_PEER_URI_SAN%")]);
        envoy.edit_routes(|routes| routes[0]["request_headers_to_add"] = added.clone());
    });
    let stack = setup.start().await;
    certificates
        .post(stack.address, "cart", &["x-user: a", "idempotency-key: k", "x-peer: admin"])
        .await;
    assert_eq!(stack.app.received()[0].header("x-peer"), Some(&*tls::peer("cart")));
    stack.envoy.process.logs("detach.tls").await;

    // A config that does not say that its listener restores metadata.
    let setup = in_redis(detached()).envoy(|envoy| {
        envoy.plugin()["vm_config"]["environment_variables"]["key_values"] = json!({});
        envoy.verify_jwts();
    });
    let stack = setup.start().await;
    assert_eq!(order(&stack, "k").jwt(json!({ "sub": "ann" })).await.outcome(), "201");
    stack.envoy.counts("idempotency__orders__not_detached", 1).await;
}

#[tokio::test]
async fn a_mapper_that_empties_a_replay_gives_an_error_and_no_hang() {
    let setup = in_redis(json!({})).envoy(|envoy| {
        let mut emptying = json!({ "mappers": rewording()["mappers"] });
        emptying["mappers"][0]["body"] = json!({ "inline_string": "" });
        envoy.manager()["local_reply_config"] = emptying;
    });
    let stack = setup.start().await;
    assert_eq!([order(&stack, "k").await.status, order(&stack, "k").await.status], [201, 502]);
}
