//! The cache shares only what is declared to be the same for everybody.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};
use weir_tests::{App, Call, Setup, Stack, eventually, free_address, json};

use super::{
    cache::{plain_cache, until_cached},
    rule,
};
use crate::in_turn;

fn replying(call: Call, headers: &[&str]) -> Call {
    headers.iter().fold(call, |call, header| call.header("x-reply-header", header))
}

#[tokio::test]
async fn a_document_is_shared_only_if_the_application_or_the_rule_says_so() {
    let cache =
        |public: bool| rule(json!({ "bloom": null, "cache": { "ttl": "10m", "public": public } }));
    let stack = Stack::start(cache(false)).await;
    // Whether it is shared by default, and whether under `"public": true`.
    let cases: [(&[&str], [bool; 2]); 18] = [
        (&[], [false, true]),
        (&["cache-control: max-age=60, must-revalidate"], [false, true]),
        (&["cache-control: ext=\"a, public, b\""], [false, true]),
        (&["cache-control: Public"], [true, true]),
        (&["cache-control: s-maxage=60"], [true, true]),
        (&["cache-control: public, Private"], [false, false]),
        (&["cache-control: public", "cache-control: no-store"], [false, false]),
        (&["cache-control: max-age=60, s-maxage=0"], [false, false]),
        (&["cache-control: public, max-age=60, max-age=0"], [false, false]),
        (&["cache-control: public, max-age=3600", "age: 7200, 0"], [false, false]),
        (&["cache-control: public, max-age=3600", "age: soon"], [false, false]),
        (&["cache-control: public", "cdn-cache-control: no-store"], [false, false]),
        (&["cache-control: s-maxage=60", "cdn-cache-control: max-age=0"], [false, false]),
        (&["cache-control: public", "surrogate-control: no-store"], [false, false]),
        (&["cache-control: public", "expires: Thu, 01 Jan 2015 00:00:00 GMT"], [false, false]),
        (&["cache-control: public", "set-cookie: a=1"], [false, false]),
        (&["cache-control: public", "vary: *"], [false, false]),
        (&["pragma: no-cache"], [false, false]),
    ];
    for public in [false, true] {
        assert!(!public || stack.reload(cache(true)).await);
        for (id, (headers, is_shared)) in cases.iter().enumerate() {
            let get = |user| stack.get(&format!("/items/{id}")).header("x-user", user);
            let (ann, bob) =
                (replying(get("ann"), headers).await, replying(get("bob"), headers).await);
            assert_eq!(
                ann.body == bob.body,
                is_shared[usize::from(public)],
                "{headers:?}, {public}"
            );
        }
    }
    assert!(stack.envoy.counter("lookup__items__not_public").await >= 3);
}

#[tokio::test]
async fn nothing_outside_the_key_shapes_what_is_stored() {
    let stack = plain_cache().await;
    let shapes: [&dyn Fn(Call) -> Call; 7] = [
        &|call| call.json(r#"{"fields": "secret"}"#),
        &|call| {
            call.frames(stream::iter([Bytes::from("x")]).map(http_body::Frame::data))
                .header("transfer-encoding", "chunked")
        },
        &|call| call.header("x-http-method-override", "DELETE"),
        &|call| call.header("x-forwarded-host", "evil.example"),
        &|call| call.header("x_original_url", "/admin"),
        &|call| call.header("accept", "application/vnd.v2+json"),
        &|call| call.header("x-reply-status", "500"),
    ];
    for (id, shape) in shapes.into_iter().enumerate() {
        let get = || stack.get(&format!("/items/{id}"));
        assert_ne!(shape(get()).await.body, get().await.body, "case {id}");
    }
    let aged = in_turn(2, || replying(stack.get("/items/99"), &["age: 30"])).await;
    assert!(
        aged[1].header("age").unwrap().parse::<u32>().unwrap() >= 30
            && aged[0].body == aged[1].body
    );
    assert_ne!(stack.get("/items/99").header("cache-control", "no-cache").await.body, aged[0].body);
}

#[tokio::test]
async fn documents_are_kept_apart_by_where_envoy_routes_them() {
    let other = App::start().await;
    let address = other.address;
    let cache = json!({ "bloom": null, "cache": { "ttl": "10m", "public": true } });
    let setup = Setup::new(rule(cache)).envoy(move |envoy| {
        envoy.add_cluster("other", &[address]);
        let when = |version: &str| {
            json!({ "prefix": "/", "headers": [{ "name": "x-version", "string_match": { "exact": version } }] })
        };
        let rewrite = |to: &str| json!({ "cluster": "application", "prefix_rewrite": to });
        envoy.edit_routes(|routes| {
            routes[0]["response_headers_to_add"] = json!([{ "header": { "key": "x-for", "value": "%REQ(x-user)%" } }]);
            routes.insert(0, json!({ "name": "application", "match": when("2"), "route": { "cluster": "other" } }));
            routes.insert(0, json!({ "match": when("3"), "route": rewrite("/v3/") }));
            routes.insert(0, json!({ "match": when("4"), "route": rewrite("/v4/") }));
        });
    });
    let stack = setup.start().await;
    for app in [&stack.app, &other] {
        let port = app.address.port();
        app.handle(move |request| async move {
            let reply = http::Response::builder().header("content-type", "application/json");
            reply.body(json!([port, request.path]).to_string().into()).unwrap()
        });
    }
    let (here, there) = (stack.app.address.port(), address.port());
    for (version, port, start) in
        [("2", there, ""), ("1", here, ""), ("3", here, "/v3"), ("4", here, "/v4")]
    {
        for response in in_turn(2, || {
            stack.get("/items/7").header("x-version", version).header("x-user", "ann")
        })
        .await
        {
            assert_eq!(response.json(), json!([port, format!("{start}/items/7")]));
        }
    }
    assert_eq!(stack.get("/items/7").header("x-user", "bob").await.header("x-for"), Some("bob"));
    assert_eq!(stack.app.runs() + other.runs(), 4);
}

#[tokio::test]
async fn a_client_that_has_the_document_gets_304() {
    let stack = plain_cache().await;
    let modified = "Thu, 01 Jan 2015 00:00:00 GMT";
    replying(stack.get("/items/7"), &["etag: \"a,1\"", &format!("last-modified: {modified}")])
        .await;
    until_cached(&stack, "/items/7").await;
    for (name, value, status) in [
        ("if-none-match", "\"b\", W/\"a,1\"", 304),
        ("if-none-match", "*", 304),
        ("if-none-match", "\"a\"", 200),
        ("if-modified-since", modified, 304),
        ("if-modified-since", "Wed, 31 Dec 2014 00:00:00 GMT", 200),
    ] {
        let response = stack.get("/items/7").header(name, value).await;
        assert_eq!((response.status, response.body.is_empty()), (status, status == 304), "{value}");
        assert_eq!(response.header("etag"), Some("\"a,1\""));
    }
    assert_eq!(stack.app.runs(), 1);
}

#[tokio::test]
async fn nobody_waits_for_a_stream_that_will_not_be_stored() {
    let address = free_address();
    let listener = TcpListener::bind(address).await.unwrap();
    let cache = json!({ "bloom": null, "cache": { "ttl": "10m", "public": true } });
    let setup = Setup::new(rule(cache)).envoy(move |envoy| {
        envoy.add_cluster("streams", &[address]);
        envoy.edit_routes(|routes| routes[0]["route"]["cluster"] = "streams".into());
    });
    let stack = setup.start().await;
    let mut open = Vec::new();
    for _ in 0..3 {
        let mut client = stack.raw("GET /items/7 HTTP/1.1\r\nhost: a\r\n\r\n").await;
        let (mut server, _) = listener.accept().await.unwrap();
        let head = "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncache-control: no-store\r\ncontent-length: 9\r\n\r\n";
        server.write_all(head.as_bytes()).await.unwrap();
        client.read_u8().await.unwrap();
        open.push((client, server));
        stack.envoy.counts("callout__cache-writes__answered", open.len() as u64).await;
    }
    // A request that waited would have asked again and again.
    stack.envoy.counts("callout__cache-reads__answered", 3).await;
}

#[tokio::test]
async fn that_holds_where_an_earlier_filter_has_made_envoy_route_again() {
    let other = App::start().await;
    let address = other.address;
    let cache = json!({ "bloom": null, "cache": { "ttl": "10m", "public": true } });
    let setup = Setup::new(rule(cache)).envoy(move |envoy| {
        envoy.verify_jwts();
        envoy.add_cluster("other", &[address]);
        let is_beta = json!({
            "filter": "envoy.filters.http.jwt_authn",
            "path": [{ "key": "payload" }, { "key": "beta" }],
            "value": { "bool_match": true },
        });
        let when = json!({ "prefix": "/", "dynamic_metadata": [is_beta] });
        let route = json!({ "name": "beta", "match": when, "route": { "cluster": "other" } });
        envoy.edit_routes(|routes| routes.insert(0, route.clone()));
    });
    let get = |stack: &Stack, id: u8, beta: bool| {
        stack.get(&format!("/items/{id}")).jwt(json!({ "beta": beta }))
    };
    let stack = setup.clone().start().await;
    for (id, beta) in [(1, true), (1, false), (2, false), (2, true)] {
        assert_eq!(get(&stack, id, beta).await.header("age"), None);
    }
    assert_eq!([stack.app.runs(), other.runs()], [2, 2]);

    // Without the filter that refreshes the route, Weir learns of the change from its own reply.
    let unaided = setup.envoy(|envoy| {
        envoy.workers = 1;
        envoy.filters().retain(|filter| filter["name"] != "weir-route");
    });
    let stack = unaided.start().await;
    until_cached(&stack, "/items/1").await;
    assert_eq!([get(&stack, 1, true).await.status, get(&stack, 1, true).await.status], [503, 200]);
    assert_eq!(other.runs(), 3);
    let found =
        stack.try_weir(&["doctor", "--envoy", &stack.envoy.admin.address.to_string()]).await;
    assert!(String::from_utf8_lossy(&found.stdout).contains("weir-route"));
}

#[tokio::test]
async fn what_envoy_makes_of_a_token_is_never_shared() {
    let setup =
        Setup::new(rule(json!({ "bloom": null, "cache": { "ttl": "10m", "public": true } })));
    let setup = setup.envoy(|envoy| {
        envoy.workers = 1;
        envoy.verify_jwts();
        envoy.edit_routes(|routes| {
            let subject = "%DYNAMIC_METADATA(envoy.filters.http.jwt_authn:payload:sub)%";
            let added = json!([{ "header": { "key": "x-sub", "value": subject } }]);
            let mut greeting = routes[0].clone();
            greeting["match"] = json!({ "path": "/items/3" });
            greeting["response_headers_to_add"] = added.clone();
            routes[0]["request_headers_to_add"] = added;
            routes.insert(0, greeting);
        });
    });
    let stack = setup.start().await;
    let by = |path, user| stack.get(path).jwt(json!({ "sub": user }));
    by("/items/3", "ann").await;
    assert_eq!(stack.get("/items/3").await.header("x-sub"), None);

    // `jwt_authn` removes the first of these headers, and the route adds the second.
    for (path, vary) in [("/items/1", "vary: authorization"), ("/items/2", "vary: x-sub")] {
        let mut ann = replying(by(path, "ann"), &[vary]).await.body;
        eventually("her answer is cached", async || {
            let next = replying(by(path, "ann"), &[vary]).await.body;
            std::mem::replace(&mut ann, next) == ann
        })
        .await;
        assert_ne!(replying(by(path, "bob"), &[vary]).await.body, ann, "{vary}");
        assert_ne!(replying(stack.get(path), &[vary]).await.body, ann, "{vary}");
    }
}

#[tokio::test]
async fn only_a_plain_get_fills_the_cache() {
    let stack = plain_cache().await;
    let options =
        stack.call("OPTIONS", "/items/7").header("content-type", "application/grpc+json").await;
    assert_ne!(stack.get("/items/7").await.body, options.body);
    until_cached(&stack, "/items/7").await;
    let looks_like_grpc = stack.get("/items/7").header("content-type", "application/grpc+json");
    assert!(!looks_like_grpc.await.body.is_empty());
}
