//! A bloom is trusted only on a column whose values its trigger sees.

use weir_core::lookups::Presence;
use weir_native::lookups::{Attach, Column};
use weir_tests::Postgres;

use super::follower::{Follower, attach};

const VIRTUAL: &str = "id integer generated always as (n + 1)";

#[tokio::test]
async fn attach_refuses_every_column_that_a_trigger_cannot_see() {
    let postgres = Postgres::start().await;
    let schema = format!(
        "create table plain (id integer);
         create table computed (n integer, {VIRTUAL});
         create table split (n integer, {VIRTUAL}) partition by list (n);
         create table parent (id integer); create table child () inherits (parent);
         create unlogged table fleeting (id integer);
         create foreign data wrapper wrapper; create server elsewhere foreign data wrapper wrapper;
         create table partly (id integer) partition by list (id);
         create foreign table remote partition of partly default server elsewhere"
    );
    postgres.run(&schema).await;
    let watch = vec![Column { table: "computed".to_owned(), column: "id".to_owned() }];
    for (attach, reason) in [
        (attach("computed", "id"), "id of computed is a virtual generated column"),
        (attach("split", "id"), "virtual generated column"),
        (Attach { watch, ..attach("plain", "id") }, "virtual generated column"),
        (attach("plain", "xmin"), "integer, uuid or text"),
        (attach("plain", "tableoid"), "integer, uuid or text"),
        (attach("parent", "id"), "child inherits from public.parent"),
        (attach("fleeting", "id"), "fleeting is not a plain, logged table"),
        (attach("partly", "id"), "remote is not a plain, logged table"),
    ] {
        let error = attach.run(&postgres.client(), &[]).await.err().unwrap().to_string();
        assert!(error.contains(reason), "{error}");
        let printed = postgres.connect().await.batch_execute(&attach.sql().unwrap()).await;
        assert!(printed.unwrap_err().as_db_error().unwrap().message().contains(reason));
    }
    assert_eq!(postgres.number("select count(*) from pg_trigger where not tgisinternal").await, 0);
}

#[tokio::test]
async fn ids_that_come_by_a_change_to_the_column_are_never_absent() {
    let postgres = Postgres::start().await;
    // One session throughout, as an application's would outlive a migration.
    let session = postgres.connect().await;
    postgres.run(&format!("create table items (n integer, {VIRTUAL} stored)")).await;
    attach("items", "id").run(&postgres.client(), &[]).await.unwrap();
    let follower = Follower::start(postgres.client()).await;
    follower.until_ready().await;
    for (id, sql) in [
        (2, "insert into items values (1)"),
        (3, "update items set n = 2"),
        (20, "alter table items alter id set expression as (n * 10)"),
        (30, "alter table items alter id drop expression; insert into items values (0, 30)"),
        (40, "alter table items drop id, add id integer default 40"),
        (50, "alter table items alter id type bigint; insert into items values (0, 50)"),
        (60, "insert into items values (0, 60)"),
    ] {
        assert_eq!(follower.presence(id).await, Presence::Absent, "{sql}");
        session.batch_execute(sql).await.unwrap();
        assert_ne!(follower.presence(id).await, Presence::Absent, "{sql}");
        follower.until_ready().await;
        assert_eq!(follower.presence(id).await, Presence::Maybe, "{sql}");
    }
}

#[tokio::test]
async fn a_bloom_whose_trigger_goes_blind_is_not_ready_and_says_why() {
    let postgres = Postgres::start().await;
    postgres
        .run("create table items (n integer, id integer); create table parts (id integer)")
        .await;
    let watch = vec![Column { table: "parts".to_owned(), column: "id".to_owned() }];
    Attach { watch, ..attach("items", "id") }.run(&postgres.client(), &[]).await.unwrap();
    let follower = Follower::start(postgres.client()).await;
    for (change, reason, undo) in [
        (
            &*format!("alter table items drop id, add {VIRTUAL}"),
            "virtual generated column",
            "alter table items drop id, add id integer",
        ),
        (
            "alter table parts alter id type numeric",
            "parts.id is no longer of type integer",
            "alter table parts alter id type integer",
        ),
        ("create table child () inherits (items)", "child inherits", "drop table child"),
    ] {
        follower.until_ready().await;
        postgres.run(change).await;
        follower.is_not_ready_because(reason).await;
        postgres.run(undo).await;
    }
}

#[tokio::test]
async fn a_virtual_column_that_0_1_0_attached_is_not_ready_with_or_without_the_right_to_upgrade() {
    let postgres = Postgres::start().await;
    postgres.run(include_str!("../../fixtures/postgres-1.sql")).await;
    let limited = format!(
        "alter table items drop id, add n integer, add {VIRTUAL};
         create role service login; grant usage on schema weir to service;
         grant all on all tables in schema weir, public to service"
    );
    postgres.run(&limited).await;
    let limited =
        weir_native::Postgres::new(&postgres.url().replace("postgres@", "service@")).unwrap();
    let follower = Follower::start(limited).await;
    follower.is_not_ready_because("must run `weir migrate`").await;

    assert!(follower.status(postgres.client()).await.unwrap().contains("virtual"));
    follower.is_not_ready_because("virtual generated column").await;
    postgres.run("alter table items drop id, add id integer").await;
    follower.until_ready().await;
}
