//! However a row arrives, it is never answered 404.

use std::cell::Cell;

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use weir_tests::{Setup, Stack, eventually, json, sleep_ms};

use super::{ITEMS, item, rule, shop, shop_with};

/// Runs SQL that adds this id, and asks for it at once and again after any rebuild.
async fn arrives(stack: &Stack, id: i64, sql: &str) {
    stack.until_refused(&format!("/items/{id}")).await;
    stack.postgres().run(sql).await;
    assert_eq!(item(stack, id).await, "200", "{sql}");
    stack.until_refused("/items/0").await;
    assert_eq!(item(stack, id).await, "200", "{sql}");
}

#[tokio::test]
async fn a_row_is_served_at_once_through_any_proxy_even_during_rebuilds() {
    let stack = shop(json!({})).await;
    let (second, _service) = stack.another_proxy().await;
    let (database, writing) = (stack.postgres().connect().await, Cell::new(true));
    let write = async {
        for id in 1000..1300_i64 {
            let client = if id % 2 == 0 { &second.client } else { &stack.envoy.client };
            assert_eq!(client.get(&format!("/items/{id}")).await.status, 404);
            database.execute("insert into items (id) values ($1)", &[&id]).await.unwrap();
            assert_eq!(client.get(&format!("/items/{id}")).await.status, 200, "{id}");
        }
        writing.set(false);
    };
    let rebuild = async {
        while writing.get() {
            stack.weir("bloom rebuild items").await;
            sleep_ms(500).await;
        }
    };
    tokio::join!(write, rebuild);
    assert!(second.counter("lookup__items__absent").await > 0);
}

#[tokio::test]
async fn commits_out_of_order_and_older_than_the_feeds_retention_are_not_missed() {
    let stack =
        shop_with(Setup::new(rule(json!({}))).service(&["--feed-retention=300ms"]), ITEMS, "")
            .await;
    let slow = stack.postgres().connect().await;
    slow.batch_execute("begin; savepoint s; insert into items (id) values (200)").await.unwrap();
    arrives(&stack, 201, "insert into items (id) values (201)").await;
    sleep_ms(1500).await;
    assert_eq!(item(&stack, 200).await, "404 not_found");
    slow.batch_execute("commit").await.unwrap();
    assert_eq!(item(&stack, 200).await, "200");
    eventually("the feed is pruned", async || {
        stack.postgres().number("select count(*) from weir.feed").await == 0
    })
    .await;
}

#[tokio::test]
async fn a_replica_whose_cursor_was_pruned_away_refuses_nothing_wrongly() {
    let stack =
        shop_with(Setup::new(rule(json!({}))).service(&["--feed-retention=300ms"]), ITEMS, "")
            .await;
    let _pruner = stack.another_proxy().await;
    stack.until_refused("/items/200").await;
    stack.service.process.freeze();
    stack.postgres().run("insert into items (id) values (200)").await;
    eventually("the feed is pruned", async || {
        stack.postgres().number("select count(*) from weir.feed").await == 0
    })
    .await;
    stack.service.process.thaw();
    assert_eq!(item(&stack, 200).await, "200");
    stack.until_refused("/items/0").await;
    assert_eq!(item(&stack, 200).await, "200");
}

#[tokio::test]
async fn rows_that_come_by_copy_replication_update_or_rewrite_are_served() {
    let stack = shop(json!({})).await;
    for (id, sql) in [
        (201, "copy items (id) from program 'echo 201'"),
        (202, "set session_replication_role = replica; insert into items (id) values (202)"),
        (203, "update items set id = 203 where id = 3"),
        (
            204,
            "alter table items disable trigger all; insert into items (id) values (204); alter table items enable always trigger weir_1_1",
        ),
        (1005, "alter table items alter column id type bigint using id + 1000"),
        (206, "truncate items; insert into items (id) values (206)"),
        (
            207,
            "create role writer; grant insert on items to writer; set role writer; insert into items (id) values (207)",
        ),
    ] {
        arrives(&stack, id, sql).await;
    }
}

#[tokio::test]
async fn rows_that_come_in_partitions_are_served() {
    let schema = "create table items (id bigint) partition by range (id); \
        create table low partition of items for values from (0) to (100); insert into items values (1)";
    let stack = shop_with(Setup::new(rule(json!({}))), schema, "").await;
    for (id, sql) in [
        (2, "insert into low values (2)"),
        (
            100,
            "create table mid (id bigint); insert into mid values (100); alter table items attach partition mid for values from (100) to (200)",
        ),
        (
            101,
            "alter table items detach partition mid; insert into mid values (101); alter table items attach partition mid for values from (100) to (200)",
        ),
        (
            200,
            "create table high partition of items for values from (200) to (300); insert into high values (200)",
        ),
    ] {
        arrives(&stack, id, sql).await;
    }
}

#[tokio::test]
async fn a_feed_that_cannot_be_trusted_lets_everything_pass_and_status_says_why() {
    let stack = shop(json!({})).await;
    for (id, sabotage, reason) in [
        (201, "drop trigger weir_1_1 on items", "trigger"),
        (202, "alter table items enable trigger weir_2_1", "ENABLE ALWAYS"),
        (
            203,
            "create table next (like items); drop table items; alter table next rename to items",
            "trigger",
        ),
        (
            204,
            "alter table items rename id to old; alter table items add id bigint; alter table items alter old drop not null; drop trigger weir_4_1 on items",
            "trigger",
        ),
    ] {
        stack.until_refused("/items/0").await;
        stack.postgres().run(&format!("{sabotage}; insert into items (id) values ({id})")).await;
        assert_eq!([item(&stack, id).await, item(&stack, 0).await], ["200", "404"], "{sabotage}");
        assert!(
            stack.weir("bloom status items").await["not_ready"].as_str().unwrap().contains(reason)
        );
        stack.weir("bloom attach items --table items").await;
    }
    stack
        .postgres()
        .run("alter table items drop id; insert into items (title) values ('writes still work')")
        .await;
}

#[tokio::test]
async fn rows_hidden_by_row_security_are_never_taken_for_absent() {
    let stack = shop(json!({})).await;
    stack.postgres().run(
        "create role reader login; grant all on schema weir to reader; grant all on all tables in schema weir, public to reader; \
         alter table items enable row level security",
    ).await;
    let as_reader = stack.postgres().url().replace("postgres@", "reader@");
    let rebuilt = stack.try_weir(&["bloom", "rebuild", "items", "--postgres", &as_reader]).await;
    assert!(String::from_utf8_lossy(&rebuilt.stderr).contains("row-level security"), "{rebuilt:?}");
}

#[tokio::test]
async fn no_cursor_is_trusted_after_a_backends_crash_or_in_a_copy_of_the_database() {
    let stack = shop(json!({})).await;
    stack.service.process.kill();
    let signature = async |database: &str| {
        let client = stack.postgres().try_connect(database).await.ok()?;
        let row = client.query_one("select signature from weir.signature(1)", &[]).await.ok()?;
        Some(row.get::<_, String>(0))
    };
    let first = signature("postgres").await.unwrap();

    let other = stack.postgres().try_connect("template1").await.unwrap();
    let end_the_others =
        "select pg_terminate_backend(pid) from pg_stat_activity where datname = 'postgres'";
    other.batch_execute(end_the_others).await.unwrap();
    other.batch_execute("create database copied template postgres").await.unwrap();
    assert_ne!(signature("copied").await.unwrap(), first);
    assert_eq!(signature("postgres").await.unwrap(), first);

    let backend = other.query_one("select pg_backend_pid()", &[]).await.unwrap().get(0);
    kill(Pid::from_raw(backend), Signal::SIGKILL).unwrap();
    let has_changed = async || signature("postgres").await.is_some_and(|now| now != first);
    eventually("the signature changes", has_changed).await;
}

#[tokio::test]
async fn a_feed_read_that_outlasts_the_usual_patience_is_given_longer() {
    let stack = shop(json!({})).await;
    // As slow as millions of changes, for as long as this one is new to the reader.
    let slow = "alter function weir.read_feed rename to quick; \
        create function weir.read_feed(integer, pg_snapshot, text) returns table (what text, value text) \
        language sql stable as 'select pg_sleep(6) from weir.quick($1, $2, $3) where what = ''added''; \
        select * from weir.quick($1, $2, $3)'";
    arrives(&stack, 200, &format!("{slow}; insert into items (id) values (200)")).await;
}
