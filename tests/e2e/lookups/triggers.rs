//! The statement triggers and the row trigger together see every write.

use weir_core::lookups::Presence;
use weir_tests::{Postgres, Setup, eventually, json};

use super::{
    ITEMS,
    cache::until_cached,
    follower::{Follower, attach},
    item, rule, shop_with,
};

async fn follow(postgres: &Postgres, schema: &str) -> Follower {
    postgres.run(schema).await;
    attach("items", "id").run(&postgres.client(), &[]).await.unwrap();
    Follower::start(postgres.client()).await
}

/// Each statement's id must come through the feed, since a rebuild would answer "not ready".
async fn all_are_fed(postgres: &Postgres, follower: &Follower, writes: &[(i64, &str)]) {
    follower.until_ready().await;
    for &(id, sql) in writes {
        assert_eq!(follower.presence(id).await, Presence::Absent, "{sql}");
        postgres.run(sql).await;
        assert_eq!(follower.presence(id).await, Presence::Maybe, "{sql}");
    }
}

#[tokio::test]
async fn every_kind_of_statement_feeds_its_ids() {
    let postgres = Postgres::start().await;
    let schema = "create table owners (id bigint primary key); insert into owners values (1);
        create table items (id bigint unique, part integer);
        insert into items select generate_series(-20000, -2); create view shown as table items";
    let follower = follow(&postgres, schema).await;
    let writes = [
        (1, "insert into items values (1), (null)"),
        (
            2,
            "alter table items add foreign key (id) references owners on update cascade not valid;
             update owners set id = 2; alter table items drop constraint items_id_fkey",
        ),
        (3, "insert into items values (2) on conflict (id) do update set id = 3"),
        (4, "insert into items values (3), (4) on conflict (id) do update set part = 1"),
        (
            5,
            "merge into items using (values (4)) as v (n) on id = n when matched then update set id = 5",
        ),
        (
            6,
            "merge into items using (values (6)) as v (n) on id = n when not matched then insert values (n)",
        ),
        (
            7,
            "with gone as (delete from items where id = 6 returning id) insert into shown select id + 1 from gone",
        ),
        (8, "set session_replication_role = replica; update items set id = 8 where id = 7"),
        (9, "set session_replication_role = local; insert into items values (9)"),
        (299, "copy items (id) from program 'seq 100 299'"),
        (1299, "update items set id = id + 1000 where id >= 100"),
    ];
    all_are_fed(&postgres, &follower, &writes).await;
    for id in 1100..1300 {
        assert_eq!(follower.presence(id).await, Presence::Maybe, "{id}");
    }
}

#[tokio::test]
async fn writes_to_any_level_of_old_and_new_partitions_are_fed() {
    let postgres = Postgres::start().await;
    let schema = "create table items (id bigint) partition by range (id);
        create table low partition of items for values from (0) to (100) partition by range (id);
        create table lowest partition of low for values from (0) to (50)";
    postgres.run(schema).await;
    attach("items", "id").run(&postgres.client(), &[]).await.unwrap();
    postgres.run("create table later partition of low for values from (50) to (100)").await;
    let follower = Follower::start(postgres.client()).await;
    let writes = [
        (1, "insert into items values (1)"),
        (2, "insert into low values (2)"),
        (3, "insert into lowest values (3)"),
        (51, "insert into later values (51)"),
        (52, "update items set id = 52 where id = 1"),
        (4, "update low set id = 4 where id = 51"),
        (5, "copy items from program 'echo 5'"),
        (6, "set session_replication_role = replica; insert into items values (6)"),
    ];
    all_are_fed(&postgres, &follower, &writes).await;

    postgres.run("alter table low disable trigger weir_1_1_insert").await;
    follower.is_not_ready_because("a trigger on lowest is missing").await;
}

#[tokio::test]
async fn writes_through_a_parent_table_are_never_missed() {
    let postgres = Postgres::start().await;
    let schema =
        "create table items (id bigint); create table parent (id bigint) partition by list (id)";
    let follower = follow(&postgres, schema).await;
    follower.until_ready().await;
    let adopt = "alter table parent attach partition items default";
    postgres
        .run(&format!(
            "{adopt}; insert into parent values (1); alter table parent detach partition items"
        ))
        .await;
    assert_ne!(follower.presence(1).await, Presence::Absent);

    postgres.run(adopt).await;
    follower.is_not_ready_because("has gained a parent").await;
    attach("items", "id").run(&postgres.client(), &[]).await.unwrap();
    all_are_fed(&postgres, &follower, &[(2, "insert into parent values (2)")]).await;
}

#[tokio::test]
async fn rows_that_a_subscription_applies_are_fed() {
    let (publisher, postgres) =
        tokio::join!(Postgres::start_with(&["fsync=off", "wal_level=logical"]), Postgres::start());
    let table = "create table items (id bigint primary key)";
    publisher
        .run(&format!(
            "{table}; insert into items values (1); create publication shop for table items"
        ))
        .await;
    let follower = follow(&postgres, table).await;
    follower.until_ready().await;
    let url = publisher.url();
    postgres.run(&format!("create subscription shop connection '{url}' publication shop")).await;
    for (id, sql) in
        [(1, ""), (2, "insert into items values (2)"), (3, "update items set id = 3 where id = 2")]
    {
        publisher.run(sql).await;
        let count = format!("select count(*) from items where id = {id}");
        eventually("it is applied", async || postgres.number(&count).await == 1).await;
        assert_eq!(follower.presence(id).await, Presence::Maybe, "{id}");
    }
}

#[tokio::test]
async fn a_bulk_write_adds_few_rows_to_the_feed_and_drops_every_document_that_it_changed() {
    let schema = format!("{ITEMS} insert into items (id) select generate_series(101, 30000)");
    let setup = Setup::new(rule(json!({ "cache": { "ttl": "10m", "public": true } })));
    let stack = shop_with(setup, &schema, "").await;
    for (id, sql) in [(100, "delete from items where id <= 100"), (30000, "delete from items")] {
        until_cached(&stack, &format!("/items/{id}")).await;
        stack.postgres().run(sql).await;
        eventually(sql, async || item(&stack, id).await.starts_with("404")).await;
    }
    stack.postgres().run("insert into items (id) select generate_series(1, 30000)").await;
    assert!(stack.postgres().number("select count(*) from weir.feed").await < 1100);

    until_cached(&stack, "/items/7").await;
    stack.postgres().run("truncate items").await;
    eventually("it is truncated", async || item(&stack, 7).await.starts_with("404")).await;
}

#[tokio::test]
async fn writes_through_a_parent_that_a_partitioned_table_gains_are_never_missed() {
    let postgres = Postgres::start().await;
    let schema = "create table items (id bigint) partition by list (id);
        create table rest partition of items default;
        create table parent (id bigint) partition by list (id)";
    let follower = follow(&postgres, schema).await;
    follower.until_ready().await;
    postgres
        .run("alter table parent attach partition items default; insert into parent values (1)")
        .await;
    assert_ne!(follower.presence(1).await, Presence::Absent);
    follower.is_not_ready_because("has gained a parent").await;
}

#[tokio::test]
async fn a_generated_id_is_fed_from_a_partition_with_another_layout() {
    let postgres = Postgres::start().await;
    let schema =
        "create table items (junk integer, n integer, id bigint generated always as (n * 2) stored)
            partition by range (n);
        alter table items drop junk; create table rest partition of items default";
    let follower = follow(&postgres, schema).await;
    let writes =
        [(8, "copy items (n) from program 'echo 4'"), (10, "insert into items values (5)")];
    all_are_fed(&postgres, &follower, &writes).await;
}
