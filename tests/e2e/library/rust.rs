//! The `weir` crate.

use std::{error::Error as _, process::Command, time::Duration};

use weir::{
    Attempt, Consumer, ErrorKind, IdKind, InTransaction, Message, Store, Ticket, Turn, Weir,
};
use weir_tests::{Postgres, eventually, free_address, join_all, sleep_ms, tools};

use super::Stores;

const MOMENT: Duration = Duration::from_millis(1);

fn message(id: &str) -> Message<'_> {
    Message::new(id, b"30")
}

async fn first(consumer: &Consumer, message: Message<'_>) -> Ticket {
    match consumer.claim(message).await {
        Ok(Turn::First(ticket)) => ticket,
        other => panic!("expected the first turn, found {other:?}"),
    }
}

async fn turn(consumer: &Consumer, message: Message<'_>) -> &'static str {
    consumer.claim(message).await.unwrap().name()
}

async fn in_both_stores(test: impl AsyncFn(Consumer)) {
    let stores = Stores::start().await;
    for store in [Store::Postgres, Store::Redis] {
        test(stores.open().await.consumer("billing").with_store(store)).await;
    }
}

#[tokio::test]
async fn a_message_is_handed_out_once() {
    in_both_stores(async |billing| {
        let turns = billing.claim_all([Message::new("m1", br#"{"a":1,"b":2}"#); 50]).await;
        let (mut won, waiting): (Vec<_>, Vec<_>) = turns.into_iter().flatten().partition(|turn| turn.name() == "first");
        let (Some(Turn::First(ticket)), 49) = (won.pop(), waiting.len()) else { panic!("expected one winner") };
        assert!(waiting.iter().all(|it| matches!(it, Turn::Running { retry_after } if (30..=60).contains(&retry_after.as_secs()))));
        for result in [b"charged", b"ignored"] {
            billing.complete(&ticket, result).await.unwrap();
        }
        let again = billing.claim(Message::new("m1", br#"{"b":2,"a":1}"#)).await;
        assert_eq!(again, Ok(Turn::Duplicate(Some(b"charged".to_vec()))));
        assert_eq!(turn(&billing, message("m1")).await, "other_payload");

        billing.release(&first(&billing, message("m2")).await).await.unwrap();
        assert_eq!(turn(&billing, message("m2")).await, "first");
    })
    .await;
}

#[tokio::test]
async fn a_claim_can_be_extended_until_it_is_superseded() {
    in_both_stores(async |billing| {
        let hasty = billing.clone().with_deadline(MOMENT);
        let ticket = first(&hasty, message("m")).await;
        sleep_ms(20).await;
        assert!(matches!(billing.claim(message("m")).await, Ok(Turn::Unknown { key }) if key.len() == 64));
        billing.extend(&ticket, Duration::from_secs(600)).await.unwrap();
        assert!(matches!(billing.claim(message("m")).await, Ok(Turn::Running { retry_after }) if retry_after.as_secs() > 500));

        billing.extend(&ticket, MOMENT).await.unwrap();
        sleep_ms(20).await;
        let successor = first(&billing.clone().recovering(), message("m")).await;
        assert!(successor.is_recovery());
        for stale in [billing.extend(&ticket, MOMENT).await, billing.complete(&ticket, b"late").await] {
            assert_eq!(stale.unwrap_err().kind(), ErrorKind::Superseded);
        }
        billing.complete(&successor, b"done").await.unwrap();
        assert_eq!(billing.complete(&ticket, b"late").await.unwrap_err().kind(), ErrorKind::Superseded);
        assert_eq!(billing.claim(message("m")).await, Ok(Turn::Duplicate(Some(b"done".to_vec()))));
    })
    .await;
}

#[tokio::test]
async fn one_attempt_gets_one_ticket_even_after_its_deadline() {
    in_both_stores(async |billing| {
        let (hasty, attempt) =
            (billing.with_deadline(Duration::from_millis(300)), Attempt::random());
        let ticket = first(&hasty, message("m").with_attempt(attempt)).await;
        for pause in [0, 400] {
            sleep_ms(pause).await;
            assert_eq!(first(&hasty, message("m").with_attempt(attempt)).await, ticket);
        }
        assert_eq!(
            turn(&hasty, Message::new("m", b"31").with_attempt(attempt)).await,
            "other_payload"
        );
        assert_ne!(turn(&hasty, message("m").with_attempt(Attempt::random())).await, "first");
        assert_eq!(turn(&hasty, message("other").with_attempt(attempt)).await, "first");
    })
    .await;
}

#[tokio::test]
async fn a_claim_that_times_out_and_commits_dead_letters_nothing() {
    let postgres = Postgres::start().await;
    let weir = Weir::builder("shop").postgres(postgres.url()).open().await.unwrap();
    let billing = weir.consumer("billing").with_deadline(MOMENT);
    let (named, unnamed) = (message("named").with_attempt(Attempt::random()), message("unnamed"));
    postgres.process.freeze();
    let cancelled =
        tokio::time::timeout(Duration::from_millis(500), billing.claim_all([named, unnamed]));
    assert!(cancelled.await.is_err());
    postgres.process.thaw();
    eventually("both have landed", async || {
        postgres.number("select count(*) from weir.claims").await == 2
    })
    .await;

    assert_eq!(turn(&billing, named).await, "first");
    eventually("the other is released", async || turn(&billing, unnamed).await == "first").await;
}

#[tokio::test]
async fn chosen_fields_name_a_message_and_ignored_ones_may_differ() {
    let stores = Stores::start().await;
    let billing = stores.open().await.consumer("billing").ignoring(&["/sent_at"]).unwrap();
    let by_fields = billing.clone().with_key_fields(&["/order", "/event"]).unwrap();
    for (consumer, payload, expected) in [
        (&by_fields, r#"{"order":7,"event":"paid","sum":1,"sent_at":1}"#, "first"),
        (&by_fields, r#"{"sent_at":2,"event":"paid","order":7.0,"sum":1}"#, "running"),
        (&by_fields, r#"{"order":7,"event":"paid","sum":2}"#, "other_payload"),
        (&by_fields, r#"{"order":7,"event":"sent"}"#, "first"),
        (&billing, r#"{"sum":1,"sent_at":1}"#, "first"),
        (&billing, r#"{"sum":1,"sent_at":2}"#, "running"),
        (&billing, r#"{"sum":2}"#, "first"),
    ] {
        assert_eq!(
            turn(consumer, Message::without_id(payload.as_bytes())).await,
            expected,
            "{payload}"
        );
    }
    let error =
        by_fields.claim(Message::without_id(br#"{"order":7,"event":null}"#)).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains("`/event`"));
}

#[tokio::test]
async fn a_claim_in_the_consumers_transaction_is_exactly_once_and_stalls_nobody() {
    let stores = Stores::start().await;
    let (billing, postgres) = (stores.open().await.consumer("billing"), &stores.postgres);
    postgres.run("create table charges (attempt integer)").await;
    let deliver = async |attempt: i32| {
        let mut client = postgres.connect().await;
        let transaction = client.transaction().await.unwrap();
        if billing.claim_in(&transaction, message("m\u{e9}")).await.unwrap() == InTransaction::First
        {
            transaction.execute("insert into charges values ($1)", &[&attempt]).await.unwrap();
            assert!(
                billing.claim(message("m\u{e9}")).await.is_ok(),
                "a batch waits for this transaction"
            );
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
    let other = billing
        .claim_in(&client.transaction().await.unwrap(), Message::new("m\u{e9}", b"31"))
        .await;
    assert_eq!(other, Ok(InTransaction::OtherPayload));
    // SQL makes the key that Rust does, which is the one that 0.1.0 stored.
    assert_eq!(
        postgres
            .number("select count(*) from weir.transaction_claims join weir.claims using (key)")
            .await,
        1
    );
    for (arguments, expected) in [
        ("'m\u{e9}', '30'", "duplicate"),
        (r#"'j', '{"a":1,"b":2}'"#, "first"),
        (r#"'j', '{"b":2, "a":1}'"#, "duplicate"),
        ("'j', '{}'", "other_payload"),
        ("'j'", "duplicate"),
    ] {
        let sql = format!("select weir.claim_message('shop', 'billing', {arguments})");
        assert_eq!(
            client.query_one(&sql, &[]).await.unwrap().get::<_, &str>(0),
            expected,
            "{arguments}"
        );
    }
    assert!(
        client.query_one("select weir.claim_message('shop', 'billing', null)", &[]).await.is_err()
    );
}

#[tokio::test]
async fn expired_ids_are_pruned_for_as_long_as_a_consumer_lives() {
    let stores = Stores::start().await;
    let brief = stores.open().await.consumer("billing").with_ttl(MOMENT);
    brief.complete(&first(&brief, message("m")).await, b"").await.unwrap();
    eventually("it is deleted", async || {
        stores.postgres.number("select count(*) from weir.claims").await == 0
    })
    .await;
}

#[tokio::test]
async fn an_error_is_transient_only_if_it_may_pass() {
    let stores = Stores::start().await;
    let open = async |url: String| Weir::builder("shop").postgres(url).open().await.unwrap_err();
    let only_postgres = Weir::builder("shop").postgres(stores.postgres.url()).open().await.unwrap();
    let in_redis = only_postgres.consumer("a").with_store(Store::Redis);
    let absent = stores.open().await.bloom("absent").unwrap();
    for (error, kind, has_source) in [
        (
            open(format!("postgres://weir:secret@{}/a", free_address())).await,
            ErrorKind::Unavailable,
            true,
        ),
        (open(stores.postgres.url_of("absent")).await, ErrorKind::Refused, true),
        (open("mysql://weir:secret@host".into()).await, ErrorKind::Invalid, false),
        (in_redis.claim(message("m")).await.unwrap_err(), ErrorKind::NotConfigured, false),
        (absent.status().await.unwrap_err(), ErrorKind::NotFound, false),
        (absent.attach_table("nothing", "id").await.unwrap_err(), ErrorKind::Refused, true),
    ] {
        let found = (error.kind(), error.is_transient(), error.source().is_some());
        assert_eq!(found, (kind, kind == ErrorKind::Unavailable, has_source), "{error}");
        assert!(
            !error.to_string().contains("secret") && !error.to_string().contains("--"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_bloom_is_attached_added_to_rebuilt_and_detached() {
    let stores = Stores::start().await;
    let codes = stores.open().await.bloom("codes").unwrap();
    assert_eq!(codes.attach_set(IdKind::Integer, &["1", "2"]).await.unwrap().ids, 2);
    assert_eq!(codes.add(&["3", "x"]).await.unwrap_err().kind(), ErrorKind::Invalid);
    codes.add(&["4"]).await.unwrap();
    let status = codes.rebuild().await.unwrap();
    assert_eq!((status.ids, status.not_ready), (3, None));
    codes.detach().await.unwrap();
    assert_eq!(codes.status().await.unwrap_err().kind(), ErrorKind::NotFound);
}

#[tokio::test]
async fn the_examples_run() {
    let postgres = Postgres::start().await;
    for name in ["examples/consumer", "examples/exactly_once"] {
        let mut example = Command::new(tools::built(&format!("debug/{name}")));
        example.env("WEIR_POSTGRES", postgres.url());
        assert_eq!(
            tools::output_of(example).await,
            "order-1: charged\norder-2: charged\norder-1: duplicate\n"
        );
    }
}
