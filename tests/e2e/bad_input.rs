//! No request traps the VM, and users' text stays text. The harness fails any test whose filter
//! panics.

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use weir_tests::{Setup, Stack, json};

/// Every guard and every source of tags, on every request.
async fn everything() -> Stack {
    let tags = json!({
        "user": { "header": "x-user", "forward": "x-forwarded-user" },
        "query": { "query": "q", "forward": "x-query" },
        "path": { "path": "/{first}/**", "forward": "x-path" },
        "agent": { "user_agent": "version" },
        "claim": { "jwt": "sub" },
        "line": { "registry": "line" },
    });
    let keyed = |name: &str, key| {
        json!({
            "name": name, "match": { "methods": "POST", "path": format!("/{name}/**") }, "caller": ["user"], "key": key,
            "store": "redis", "ignore": ["/1/2", "/a"], "trace": true, "required": false, "detach": { "cluster": "weir-detached" },
        })
    };
    let filter = json!({
        "tags": tags,
        "registry": { "device": "user" },
        "limit_headers": "ietf",
        "limits": [{ "name": "all", "per": ["user", "query"], "cost": { "tag": "query" }, "window": { "max": 9999, "period": "1s" } }],
        "idempotency": [keyed("header", json!(null)), keyed("fields", json!({ "fields": ["/1", "/b"] })), keyed("body", json!("body"))],
        "lookups": [{ "name": "items", "match": { "path": "/items/{id}" }, "id": "text", "cache": { "ttl": "1m", "meta": ["/run"] } }],
    });
    Setup::new(filter).envoy(|envoy| envoy.verify_jwts()).start().await
}

#[tokio::test]
async fn random_hostile_requests_all_get_an_answer() {
    let stack = everything().await;
    let (client, mut random) = (stack.keep_alive(), StdRng::seed_from_u64(8));
    let huge = vec![b'x'; 9000];
    let values: [&[u8]; 8] =
        [b"", b"a", b"\xff\xfe", b"\"", b"{a},b;c=\\", b"%00", "é'--".as_bytes(), &huge];
    let types = [
        "application/json",
        "multipart/form-data; boundary=b",
        "multipart/form-data",
        "application/x-protobuf",
        "application/x-www-form-urlencoded",
        "application/grpc+x",
        ";;=",
    ];
    let pieces: [&[u8]; 14] = [
        b"{",
        b"[",
        b"}",
        b"\"b\":",
        b"\"\\ud800",
        b"1e999999999999999999999",
        b"--b\r\n",
        b"\r\n\r\n",
        b"--b--",
        b"\0\0\0\0\x02",
        b"\0\xff\xff\xff\xff",
        b"\x0a\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
        b"b=%",
        b"\xff",
    ];
    let (paths, tails) = (
        ["header", "fields", "body", "items", "%ff", "..", ""],
        ["", "/%", "/%00;x", "/a?view=meta", "/?q=%0d%0a&q=1e99", "/%ff?q=nan&&="],
    );

    for _ in 0..1500 {
        let path = format!(
            "/{}{}",
            paths.choose(&mut random).unwrap(),
            tails.choose(&mut random).unwrap()
        );
        let mut call = client.call(["GET", "POST", "POST"].choose(&mut random).unwrap(), &path);
        for name in
            ["x-user", "x-user", "idempotency-key", "user-agent", "baggage", "cache-control"]
        {
            if random.random_bool(0.5) {
                call = call.header(name, values.choose(&mut random).unwrap());
            }
        }
        let body: Vec<u8> = (0..random.random_range(0..6))
            .flat_map(|_| pieces.choose(&mut random).unwrap().to_vec())
            .collect();
        let response =
            call.header("content-type", types.choose(&mut random).unwrap()).body(body).await;
        assert!(response.status < 500, "{path}: {response:?}");
    }
    assert!(stack.app.runs() > 500);
}

#[tokio::test]
async fn deep_and_enormous_json_is_guarded_like_any_other() {
    let stack = everything().await;
    let deep = "[".repeat(400_000) + &"]".repeat(400_000);
    let wide = format!(
        "{{{}\"z\":0}}",
        (0..70_000).rev().map(|n| format!("\"{n}\":1,")).collect::<String>()
    );
    let number = "9".repeat(1_000_000);
    for body in [deep, wide, number] {
        let send = async || stack.post("/body").header("x-user", "ann").json(&body).await.outcome();
        assert_eq!([send().await, send().await], ["201", "201 replayed"]);
    }
}

#[tokio::test]
async fn values_that_look_like_syntax_stay_values() {
    let stack = everything().await;
    let nasty = "{shop}\"' \\ %s; drop table weir.claims --";
    let send = |user: &str, key: &str| stack.post("/header").header("x-user", user).key(key);
    assert_eq!(send(nasty, nasty).await.outcome(), "201");
    // Moving the boundary between two parts of a key makes another key.
    assert_eq!([send("ab", "c").await.outcome(), send("a", "bc").await.outcome()], ["201", "201"]);

    stack.get("/a%0d%0ax-injected:%201?q=%0d%0ax-injected:%201").await;
    assert!(stack.app.received().iter().all(|request| request.header("x-injected").is_none()));
    let keys: Vec<String> = stack.redis.run(&["KEYS", "*"]).await;
    assert!(keys.iter().all(|key| key.starts_with("weir:{shop") && !key.contains(' ')), "{keys:?}");
    assert!(!stack.envoy.admin.get("/stats").await.text().contains("drop table"));
}
