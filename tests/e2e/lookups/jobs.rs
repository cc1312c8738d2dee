//! `weir bloom`, and the upkeep that needs no operator.

use weir_tests::{Service, Setup, Stack, eventually, json};

use super::{ITEMS, item, rule, shop};

const SAVED: &str = "weir:{shop.bloom.items}:pages";

#[tokio::test]
async fn a_bloom_that_outgrows_its_size_is_rebuilt_by_one_replica() {
    let stack = shop(json!({})).await;
    let (_envoy, other) = stack.another_proxy().await;
    stack.postgres().run("insert into items (id) select generate_series(101, 50000)").await;
    eventually("it has grown", async || {
        stack.weir("bloom status items").await["capacity"].as_u64() > Some(50_000)
    })
    .await;
    let filled = async |service: &Service| {
        (0.1..0.35).contains(&service.metric("weir_bloom_fill_ratio").await)
    };
    eventually("both have swapped it in", async || {
        filled(&stack.service).await && filled(&other).await
    })
    .await;
    assert_eq!(
        stack.service.metric("weir_bloom_builds_total").await
            + other.metric("weir_bloom_builds_total").await,
        1.0
    );
    assert_eq!([item(&stack, 50_000).await, item(&stack, 50_001).await], ["200", "404 not_found"]);
}

#[tokio::test]
async fn a_saved_bloom_that_is_lost_or_truncated_is_made_again() {
    let stack = shop(json!({})).await;
    stack.redis.run::<()>(&["FLUSHALL"]).await;
    eventually("it is saved again", async || stack.redis.run::<bool>(&["EXISTS", SAVED]).await)
        .await;

    for damage in [
        &["HSET", SAVED, "0", "short"][..],
        &["HSET", SAVED, "0", &"\0".repeat(4 * 4080)],
        &["FLUSHALL"],
    ] {
        stack.service.process.kill();
        stack.redis.run::<()>(damage).await;
        stack.envoy.restart().await;
        stack.service.restart().await;
        eventually("it is ready", async || {
            assert_eq!(item(&stack, 7).await, "200");
            item(&stack, 0).await == "404 not_found"
        })
        .await;
        assert_eq!(stack.service.metric("weir_bloom_builds_total").await, 1.0);
    }
}

#[tokio::test]
async fn a_dba_can_attach_a_table_in_another_database_from_printed_sql() {
    let stack = Stack::with_postgres(rule(json!({}))).await;
    stack.postgres().run("create database catalog").await;
    let catalog = stack.postgres().try_connect("catalog").await.unwrap();
    let sql = stack
        .try_weir(&["bloom", "attach", "items", "--table", "items", "--print-sql"])
        .await
        .stdout;
    catalog
        .batch_execute(&format!("{ITEMS} commit; {}", String::from_utf8(sql).unwrap()))
        .await
        .unwrap();

    let source = format!("--source=catalog={}", stack.postgres().url_of("catalog"));
    let service = Service::start(&[
        "--redis",
        &stack.redis.url(),
        "--postgres",
        &stack.postgres().url(),
        &source,
    ])
    .await;
    let envoy = Setup::new(rule(json!({}))).start_envoy(&stack.app, &service).await;
    let status = async |id: u32| envoy.client.get(&format!("/items/{id}")).await.status;
    eventually("the service has built it", async || status(777).await == 404).await;
    assert_eq!(status(7).await, 200);

    stack.weir(&format!("bloom detach items {source}")).await;
    assert_eq!(status(777).await, 200);
    assert!(
        catalog
            .query("select from pg_trigger where not tgisinternal", &[])
            .await
            .unwrap()
            .is_empty()
    );
}

#[tokio::test]
async fn a_set_from_a_file_is_kept_up_by_command_and_api() {
    let stack = Stack::with_postgres(rule(json!({}))).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "id\r\n1\r\n002\r\n").unwrap();
    let attach = format!("bloom attach items --id integer --file {}", file.path().display());
    assert_eq!(stack.weir(&attach).await["ids"], 2);
    stack.until_refused("/items/3").await;

    stack.weir("bloom add items 03").await;
    let add = |ids| {
        stack
            .service
            .client
            .post("/v1/namespaces/shop/blooms/items/ids")
            .json(json!({ "ids": ids }))
    };
    assert_eq!(add(json!([4, "5"])).await.status, 204);
    assert_eq!(add(json!([6, "seven"])).await.status, 400);
    for id in 1..=5 {
        assert_eq!(item(&stack, id).await, "200");
    }
    assert_eq!(item(&stack, 6).await, "404 not_found");

    assert_eq!(stack.weir(&attach).await["ids"], 5, "attaching again keeps what was added");
    stack.postgres().run(ITEMS).await;
    let as_table = stack.try_weir(&["bloom", "attach", "items", "--table", "items"]).await;
    assert!(String::from_utf8_lossy(&as_table.stderr).contains("detach it first"));
}

#[tokio::test]
async fn attach_refuses_a_column_whose_spellings_it_cannot_know() {
    let stack = Stack::with_postgres(json!({})).await;
    stack.postgres().run("create table t (n numeric, c char(4))").await;
    for (table, column, expected) in [
        ("t", "n", "integer, uuid or text"),
        ("t", "c", "integer, uuid or text"),
        ("t; drop table t", "n", "invalid name"),
    ] {
        let refused =
            stack.try_weir(&["bloom", "attach", "b", "--table", table, "--column", column]).await;
        assert!(String::from_utf8_lossy(&refused.stderr).contains(expected), "{refused:?}");
    }
    assert_eq!(stack.weir("bloom status").await, json!([]));
}
