//! Keyed gRPC calls, with a real client and server.

use futures_util::stream;
use tonic::Code;
use weir_tests::{
    Setup, Stack, Value,
    grpc::{Client, Order, order},
    json, sleep_ms,
};

use super::{detached, in_redis, rule};
use crate::{limits::with, streamed::redirecting};

const KEYED: &[(&str, &str)] = &[("x-user", "ann"), ("idempotency-key", "k")];
const TOKEN: &str = "a-token-for-the-shop";

fn replaying(settings: Value) -> Setup {
    let filter =
        with(rule(with(json!({ "store": "redis" }), settings)), json!({ "grpc_replay": true }));
    let setup = Setup::new(filter).service(&["--token", &format!("shop={TOKEN}")]);
    setup.envoy(|envoy| envoy.environment.push(("WEIR_TOKEN".to_owned(), TOKEN.to_owned())))
}

#[tokio::test]
async fn a_unary_call_is_replayed_with_its_message_and_metadata() {
    let stack = replaying(detached()).start().await;
    let client = Client::connect(stack.address).await;
    let large = order(1, &"x".repeat(200_000));
    let first = client.create(large.clone(), KEYED).await.unwrap();
    for _ in 0..3 {
        let replay = client.create(large.clone(), KEYED).await.unwrap();
        assert!(replay.get_ref() == first.get_ref());
        let metadata = ["x-shard", "idempotent-replayed", "grpc-status"]
            .map(|name| replay.metadata().get(name).unwrap());
        assert_eq!(metadata, ["7", "true", "0"]);
    }
    assert_eq!(stack.app.runs(), 1);
    // The service mirrors only for the filter.
    let direct = stack
        .service
        .client
        .http2()
        .post("/weir.v1.Replay/Mirror")
        .header("x-weir-namespace", "shop")
        .header("x-weir-proof", "00".repeat(32))
        .body("x")
        .await;
    assert_eq!(direct.status, 403);
}

#[tokio::test]
async fn each_refusal_has_its_status_and_errors_replay_too() {
    let stack = in_redis(json!({ "wait": "1ms" })).start().await;
    let client = Client::connect(stack.address).await;
    let code = async |order, metadata| {
        client.create(order, metadata).await.map_or_else(|status| status.code(), |_| Code::Ok)
    };
    assert_eq!(code(order(1, "a"), &KEYED[..1]).await, Code::InvalidArgument);

    let slow = [KEYED, &[("x-reply-when", "released")]].concat();
    let duplicate = async {
        stack.app.until_runs(1).await;
        let codes = [code(order(1, "a"), KEYED).await, code(order(1, "b"), KEYED).await];
        stack.app.release();
        codes
    };
    assert_eq!(
        tokio::join!(code(order(1, "a"), &slow), duplicate),
        (Code::Ok, [Code::Aborted, Code::InvalidArgument])
    );
    weir_tests::eventually("it is done", async || {
        code(order(1, "a"), KEYED).await == Code::AlreadyExists
    })
    .await;

    assert!(stack.reload(rule(json!({ "store": "redis" }))).await);
    for (failure, key, last_run) in
        [(Code::Internal, "stored", 2), (Code::Unauthenticated, "released", 4)]
    {
        let (failing, metadata) =
            (Order { code: failure as i32, ..order(1, "") }, [KEYED[0], ("idempotency-key", key)]);
        client.create(failing.clone(), &metadata).await.unwrap_err();
        let again = client.create(failing, &metadata).await.unwrap_err();
        assert_eq!(
            (again.code(), again.message()),
            (failure, &*format!("failed in run {last_run}"))
        );
    }
}

#[tokio::test]
async fn if_the_replay_route_is_missing_a_duplicate_gets_already_exists_and_does_not_run() {
    let stack = replaying(json!({}))
        .envoy(|envoy| envoy.edit_routes(|routes| drop(routes.remove(0))))
        .start()
        .await;
    let client = Client::connect(stack.address).await;
    client.create(order(1, "a"), KEYED).await.unwrap();
    assert_eq!(client.create(order(1, "a"), KEYED).await.unwrap_err().code(), Code::AlreadyExists);
    stack.envoy.process.logs("cannot replay gRPC").await;
    let astray = &stack.app.received()[1];
    assert_eq!(astray.path, "/weir.v1.Replay/Mirror");
    assert!(!format!("{:?}", astray.headers).contains(TOKEN));
}

#[tokio::test]
async fn the_key_can_be_a_protobuf_field_and_another_field_can_be_ignored() {
    let stack = replaying(json!({ "key": { "fields": ["/1"] }, "ignore": ["/4"] })).start().await;
    let client = Client::connect(stack.address).await;
    let run = async |order| {
        client
            .create(order, &KEYED[..1])
            .await
            .map(|reply| reply.get_ref().run)
            .map_err(|s| s.code())
    };
    assert_eq!(run(order(1, "a")).await, Ok(1));
    assert_eq!(run(Order { run: 99, ..order(1, "a") }).await, Ok(1));
    assert_eq!(run(order(2, "a")).await, Ok(2));
    assert_eq!(run(order(1, "b")).await, Err(Code::InvalidArgument));
    assert_eq!(run(order(0, "no id")).await, Err(Code::InvalidArgument));
}

#[tokio::test]
async fn a_stream_passes_unharmed_and_a_keyed_one_runs_once() {
    streams_pass(&replaying(detached()).start().await).await;
}

#[tokio::test]
async fn that_holds_where_the_router_keeps_a_copy_of_the_stream() {
    streams_pass(&replaying(json!({})).envoy(redirecting(true)).start().await).await;
}

async fn streams_pass(stack: &Stack) {
    let client = Client::connect(stack.address).await;
    // Each message waits for the echo of the last, so a chunk that is held or dropped hangs the call.
    let converse = async |metadata, silent_for| {
        let (say, mut said) = tokio::sync::mpsc::unbounded_channel();
        let opening = async {
            sleep_ms(silent_for).await;
            say.send(order(0, &"x".repeat(100))).unwrap();
        };
        let (echoes, ()) = tokio::join!(
            client.chat(stream::poll_fn(move |task| said.poll_recv(task)), metadata),
            opening
        );
        let mut echoes = echoes?;
        for id in 0..20 {
            let echo =
                tokio::time::timeout(weir_tests::TIMEOUT, echoes.message()).await.unwrap()?;
            assert_eq!(echo.map(|order| (order.id, order.text.len())), Some((id, 100)));
            say.send(order(id + 1, &"x".repeat(100))).unwrap();
        }
        drop(say);
        while echoes.message().await?.is_some() {}
        Ok::<_, tonic::Status>(())
    };
    converse(&[][..], 0).await.unwrap();
    converse(&KEYED[..1], 600).await.unwrap();
    converse(KEYED, 0).await.unwrap();
    assert_eq!(converse(KEYED, 0).await.unwrap_err().code(), Code::AlreadyExists);
    assert_eq!(stack.app.runs(), 3);
}
