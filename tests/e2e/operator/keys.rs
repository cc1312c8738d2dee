//! Finding a key by what the customer knows, and acting on it.

use weir_tests::{Setup, eventually, json, jwt};

use super::error_of;

#[tokio::test]
async fn a_customers_key_is_found_shown_and_forgotten_in_either_store() {
    let rule = |store| json!({ "name": store, "match": { "path": format!("/{store}") }, "caller": ["user", "account"], "store": store });
    let tags = json!({ "user": { "jwt": "sub" }, "account": { "header": "x-account" } });
    let setup =
        Setup::new(json!({ "tags": tags, "idempotency": [rule("postgres"), rule("redis")] }));
    let setup = setup.postgres().variable("WEIR_ANSWER_KEY", "11".repeat(32));
    let stack = setup.envoy(|envoy| envoy.verify_jwts()).start().await;
    for store in ["postgres", "redis"] {
        let order = || {
            let call = stack.post(&format!("/{store}")).key(store).jwt(json!({ "sub": "ann" }));
            call.header("x-account", "acme").header("x-reply-status", "402")
        };
        assert_eq!(order().await.outcome(), "402");
        let known = format!("{store} user=ann account=acme --issuer {}", jwt::ISSUER);
        eventually("it is done", async || {
            stack.weir(&format!("key show {known}")).await["state"] == "done"
        })
        .await;
        assert_eq!(stack.weir(&format!("key show {known}")).await["status"], 402);
        assert!(
            error_of(&stack, &format!("key show {store} user=ann account=acme"))
                .await
                .contains("issuer")
        );
        assert!(
            error_of(&stack, &format!("key show {}", known.replace("ann", "bob")))
                .await
                .contains("no such key")
        );

        stack.weir(&format!("key forget {known}")).await;
        assert_eq!(order().await.outcome(), "402");
    }
    assert_eq!(stack.app.runs(), 4);
}

#[tokio::test]
async fn the_admin_api_lists_resolves_and_forgets() {
    let (admin, own) = ("the-admin-token-of-this-test", "the-shop-token-of-this-test");
    let setup =
        Setup::new(json!({ "idempotency": [{ "name": "orders", "caller": ["user"] }] })).postgres();
    let setup = setup.service(&["--admin-token", admin, "--token", &format!("shop={own}")]);
    let stack = setup
        .envoy(move |envoy| envoy.environment.push(("WEIR_TOKEN".into(), own.into())))
        .start()
        .await;
    let api = |method: &str, path: &str, token: &str| {
        let call = stack.service.client.call(method, &format!("/v1/namespaces/shop/keys{path}"));
        call.header("authorization", format!("Bearer {token}"))
    };
    let order = || stack.post("/").header("x-user", "ann").key("a/b");
    order().header("x-reply-reset", "true").await;
    eventually("it is unknown", async || {
        api("GET", "?state=unknown", admin).await.json()[0].is_object()
    })
    .await;
    for (method, path) in [("GET", ""), ("GET", "/k"), ("DELETE", "/k"), ("POST", "/k/resolve")] {
        assert_eq!(api(method, path, own).await.status, 401);
    }

    assert_eq!(api("DELETE", "/a%2Fb?user=ann", admin).await.status, 400);
    let answer = json!({ "ran": true, "status": 201, "body": { "order": 7 } });
    assert_eq!(api("POST", "/a%2Fb/resolve?user=ann", admin).json(answer).await.status, 204);
    let key = api("GET", "", admin).await.json()[0]["key"].as_str().unwrap().to_owned();
    assert_eq!(api("GET", &format!("/{key}"), admin).await.json()["status"], 201);
    assert_eq!(order().await.json(), json!({ "order": 7 }));

    assert_eq!(api("DELETE", &format!("/{key}"), admin).await.status, 204);
    assert_eq!(api("GET", &format!("/{key}"), admin).await.status, 404);
    eventually("the proxy has forgotten it too", async || order().await.outcome() == "201").await;
}
