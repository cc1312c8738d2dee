//! Deduplication for message consumers, through the library and through JSON.

use std::{process::Command, time::Duration};

use weir::idempotency::{AnswerKeys, Idempotency, InTransaction, Messages, Turn};
use weir_tests::{Postgres, Redis, Service, Value, eventually, join_all, json, tools};

async fn consumer() -> (Messages, Redis, Postgres) {
    let (redis, postgres) = (Redis::start().await, Postgres::start().await);
    let idempotency =
        Idempotency::new(redis.client(), Some(postgres.client()), AnswerKeys::default());
    idempotency.migrate().await.unwrap();
    (Messages::new(idempotency, "shop".parse().unwrap(), "billing"), redis, postgres)
}

#[tokio::test]
async fn a_message_is_handed_out_once() {
    let (messages, _redis, _postgres) = consumer().await;
    let turns = join_all((0..50).map(|_| messages.claim("m1", br#"{"a":1,"b":2}"#))).await;
    let (mut first, others): (Vec<_>, Vec<_>) =
        turns.into_iter().flatten().partition(|turn| *turn != Turn::Running);
    let (Some(Turn::First(ticket)), 49) = (first.pop(), others.len()) else {
        panic!("expected one winner")
    };
    messages.complete(ticket, b"charged").await.unwrap();
    assert_eq!(
        messages.claim("m1", br#"{"b":2,"a":1}"#).await,
        Ok(Turn::Duplicate(Some(b"charged".to_vec())))
    );
    assert_eq!(messages.claim("m1", b"other").await, Ok(Turn::OtherPayload));

    let hasty = messages.with_deadline(Duration::from_millis(1));
    let Ok(Turn::First(ticket)) = hasty.claim("m2", b"").await else {
        panic!("expected a new id to win")
    };
    hasty.release(ticket).await.unwrap();
    assert!(matches!(hasty.claim("m2", b"").await, Ok(Turn::First(_))));
    eventually("it is unknown", async || hasty.claim("m2", b"").await == Ok(Turn::Unknown)).await;
    assert!(
        matches!(hasty.recovering().claim("m2", b"").await, Ok(Turn::First(ticket)) if ticket.is_recovery())
    );
}

#[tokio::test]
async fn a_claim_in_the_consumers_transaction_is_exactly_once_and_stalls_nobody() {
    let (messages, _redis, postgres) = consumer().await;
    postgres.run("create table charges (attempt integer)").await;
    let deliver = async |attempt: i32| {
        let mut client = postgres.connect().await;
        let transaction = client.transaction().await.unwrap();
        if messages.claim_in(&transaction, "m1", b"30").await.unwrap() == InTransaction::First {
            transaction.execute("insert into charges values ($1)", &[&attempt]).await.unwrap();
            messages.claim("m1", b"30").await.expect("a batch does not wait for this transaction");
        }
        // Odd attempts crash before they commit.
        if attempt % 2 == 0 {
            transaction.commit().await.unwrap();
        }
    };
    deliver(1).await;
    join_all((2..12).map(deliver)).await;
    assert_eq!(postgres.number("select count(*) from charges").await, 1);

    let mut client = postgres.connect().await;
    assert_eq!(
        messages.claim_in(&client.transaction().await.unwrap(), "m1", b"31").await,
        Ok(InTransaction::OtherPayload)
    );
}

#[tokio::test]
async fn other_languages_get_the_same_through_json() {
    let (_, redis, postgres) = consumer().await;
    let service = Service::start(&["--redis", &redis.url(), "--postgres", &postgres.url()]).await;
    let post = |verb: &str, body: String| {
        service.client.post(&format!("/v1/namespaces/shop/messages/{verb}")).json(body)
    };
    let claim = async |consumer: &str| {
        post("claim", json!({ "consumer": consumer, "id": "m1", "payload": [1] }).to_string()).await
    };

    let ticket: Value = claim("billing").await.json()["ticket"].clone();
    assert_eq!(claim("billing").await.json(), json!({ "turn": "running" }));
    assert_eq!(claim("shipping").await.json()["turn"], "first");
    assert_eq!(
        post(
            "complete",
            format!(r#"{{"ticket":{ticket},"result":123456789012345678901234567890}}"#)
        )
        .await
        .status,
        204
    );
    assert_eq!(
        claim("billing").await.text(),
        r#"{"turn":"duplicate","result":123456789012345678901234567890}"#
    );
    assert_eq!(post("release", json!({ "ticket": "x" }).to_string()).await.outcome(), "400");
    assert_eq!(
        post("claim", json!({ "consumer": "a", "id": "" }).to_string()).await.outcome(),
        "400"
    );
}

#[tokio::test]
async fn the_examples_run() {
    let (_, redis, postgres) = consumer().await;
    let service = Service::start(&["--redis", &redis.url(), "--postgres", &postgres.url()]).await;
    let built = |name| {
        std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples").join(name)
    };
    let mut python = Command::new(tools::tool("python3"));
    python.arg(tools::repository().join("shared-lib/native/examples/consumer.py"));
    for mut example in
        [Command::new(built("consumer")), Command::new(built("exactly_once")), python]
    {
        example.env("WEIR_REDIS", redis.url()).env("WEIR_POSTGRES", postgres.url());
        let output =
            example.env("WEIR_URL", format!("http://{}", service.address)).output().unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        assert_eq!(
            printed, "order-1: charged\norder-2: charged\norder-1: duplicate\n",
            "{example:?} {output:?}"
        );
    }
}
