//! The service lets no one in.

use weir_core::wire;
use weir_tests::{Redis, Service, Setup, eventually, free_address, json, tools};

const SHOP: &str = "the-token-of-the-shop";
const BANK: &str = "the-token-of-the-bank";
const ADMIN: &str = "the-token-of-the-admin";

#[test]
fn it_refuses_to_start_unsafely_and_never_quotes_a_secret() {
    for (arguments, expected) in [
        ("--listen 0.0.0.0:0 --redis redis://localhost:1", "with no token"),
        ("--redis redis://localhost:1 --token shop=hunter2", "16 or more"),
        ("--redis redis://localhost:1 --token hunter2hunter2hunter2", "NAMESPACE=TOKEN"),
        (
            "--redis redis://localhost:1 --token a=hunter2hunter2hunter2 --admin-token hunter2hunter2hunter2",
            "must differ",
        ),
        ("--redis mysql://a:hunter2@localhost", "expected a Redis URL"),
        ("--redis redis://localhost:1 --postgres postgres://a:hunter2@localhost:x", "--postgres"),
        ("--redis redis://localhost:1 --source postgres://a:hunter2@localhost/db?a=b", "NAME=URL"),
        ("--redis redis://localhost:1 --answer-key hunter2", "64 hexadecimal digits"),
    ] {
        let output = tools::weir().arg("serve").args(arguments.split(' ')).output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && error.contains(expected) && !error.contains("hunter2"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_token_opens_only_its_own_namespace_and_no_admin_call() {
    let (redis, secrets) = (Redis::start().await, tempfile::TempDir::new().unwrap());
    std::fs::write(secrets.path().join("shop"), format!("{SHOP}\n")).unwrap();
    std::fs::write(secrets.path().join(".admin"), ADMIN).unwrap();
    let mut command = tools::weir();
    command.args(["serve", "--redis", &redis.url(), "--token-dir"]).arg(secrets.path());
    command.env("WEIR_TOKENS", format!("bank={BANK}"));
    command.env("WEIR_ADMIN_TOKEN", format!("file:{}/.admin", secrets.path().display()));
    let service = Service::start_command(command).await;

    for (token, expected) in
        [("", [401; 3]), (SHOP, [200, 200, 401]), (BANK, [403, 403, 401]), (ADMIN, [401, 401, 204])]
    {
        let call = |method, path| {
            service.client.call(method, path).header("authorization", format!("Bearer {token}"))
        };
        let batch = call("POST", "/v1/batch/claims")
            .header("content-type", wire::CONTENT_TYPE)
            .body(wire::begin_batch("shop", 1));
        let message = call("POST", "/v1/namespaces/shop/messages/claim")
            .json(json!({ "consumer": "c", "id": "1", "store": "redis" }));
        let admin = call("PATCH", "/v1/namespaces/shop/devices/d1").json("{}");
        assert_eq!(
            [batch.await.status, message.await.status, admin.await.status],
            expected,
            "{token}"
        );
    }
    assert_eq!(service.client.get("/readyz").await.status, 200);
}

#[tokio::test]
async fn no_token_key_or_body_reaches_a_log() {
    let filter = json!({ "idempotency": [{ "name": "orders", "caller": ["user"] }] });
    let setup =
        Setup::new(filter).postgres().service(&["--log=trace", "--token", &format!("shop={SHOP}")]);
    let stack = setup
        .clone()
        .envoy(|envoy| envoy.environment.push(("WEIR_TOKEN".into(), SHOP.into())))
        .start()
        .await;
    let order = |client: &weir_tests::Client| {
        client.post("/").header("x-user", "ann").key("the-key").body("the-body")
    };
    assert_eq!(order(&stack).await.status, 201);
    stack.postgres().run("alter table weir.claims add check (false) not valid").await;
    assert_eq!(stack.post("/").header("x-user", "ann").key("the-key-2").await.status, 503);

    let wrong = setup.envoy(|envoy| envoy.environment.push(("WEIR_TOKEN".into(), BANK.into())));
    let wrong = wrong.start_envoy(&stack.app, &stack.service).await;
    assert_eq!(order(&wrong.client).await.status, 503);
    wrong.process.logs("expected a namespace's token").await;
    stack.service.process.logs("violates check constraint").await;

    let logs = [&stack.envoy.process, &wrong.process, &stack.service.process]
        .map(|process| process.log())
        .concat();
    assert!(
        !["the-token", "the-key", "the-body"].iter().any(|secret| logs.contains(secret)),
        "{logs}"
    );
}

#[tokio::test]
async fn sigterm_fails_readiness_keeps_serving_and_then_exits_cleanly() {
    let redis = Redis::start().await;
    let service = Service::start(&["--redis", &redis.url(), "--drain", "3s"]).await;
    service.process.signal(nix::sys::signal::Signal::SIGTERM);
    eventually("it drains", async || service.client.get("/readyz").await.status == 503).await;
    assert_eq!(
        service.client.call("PATCH", "/v1/namespaces/shop/devices/d1").json("{}").await.status,
        204
    );
    eventually("it exits", async || {
        service.process.exit_status().inspect(|status| assert!(status.success())).is_some()
    })
    .await;
}

#[tokio::test]
async fn it_is_alive_but_not_ready_while_no_store_answers() {
    let service = Service::start(&["--redis", &format!("redis://{}", free_address())]).await;
    assert_eq!(service.client.get("/readyz").await.status, 503);
    eventually("a proxy would eject it", async || {
        service.client.get("/healthz?stores").await.status == 503
    })
    .await;
    for (content_type, body, expected) in [
        ("text/plain", wire::begin_batch("shop", 1), 415),
        (wire::CONTENT_TYPE, vec![9], 400),
        (wire::CONTENT_TYPE, [wire::begin_batch("shop", 1), vec![200]].concat(), 400),
        (wire::CONTENT_TYPE, wire::begin_batch("{other}", 1), 400),
    ] {
        assert_eq!(
            service
                .client
                .post("/v2/batch/limits")
                .header("content-type", content_type)
                .body(body)
                .await
                .status,
            expected
        );
    }
}
