//! The manual's grants are enough for the service, and keep the application's dumps working.

use weir_core::lookups::{IdKind, Presence};
use weir_native::lookups::{Attach, Definition, Ids};
use weir_tests::{Postgres, Redis, eventually, json};

use super::{new_claim, replica, run_tool, wins};
use crate::lookups::follower::{Follower, attach};

fn grants() -> &'static str {
    let (_, roles) = include_str!("../../../docs/stores.md").split_once("### Roles").unwrap();
    roles.split("```").nth(1).unwrap().strip_prefix("sql").unwrap()
}

async fn server() -> Postgres {
    let postgres = Postgres::start().await;
    postgres
        .run("create role shop_owner login; create role weir_service login; create role app login")
        .await;
    postgres.run("create database shop owner shop_owner").await;
    postgres
}

fn url(postgres: &Postgres, role: &str) -> String {
    format!("postgres://{role}@{}/shop", postgres.address)
}

async fn run_as(postgres: &Postgres, role: &str, sql: &str) {
    let client = postgres.try_connect("shop").await.unwrap();
    client.batch_execute(&format!("set role {role}; {sql}")).await.unwrap();
}

async fn the_service_works(postgres: &Postgres, redis: &Redis, new_id: i64) {
    let service = url(postgres, "weir_service");
    assert!(wins(&replica(redis, &service), &new_claim()).await);
    let source = weir_native::Postgres::new(&service).unwrap();
    Definition::all(&source).await.unwrap()[1].add(&[new_id.to_string()]).await.unwrap();
    let follower = Follower::start(source).await;
    follower.until_ready().await;
    run_as(postgres, "app", &format!("insert into items values ({new_id})")).await;
    assert_eq!(
        [follower.presence(1).await, follower.presence(new_id).await],
        [Presence::Maybe, Presence::Maybe]
    );
    eventually("the set is ready", async || {
        follower.presence_in("set", new_id).await == Presence::Maybe
    })
    .await;
    run_as(
        postgres,
        "weir_service",
        "insert into weir.later default values; delete from weir.later",
    )
    .await;
}

#[tokio::test]
async fn the_service_works_with_the_manuals_grants_before_and_after_the_owner_restores_a_dump() {
    let (first, second, redis) = tokio::join!(server(), server(), Redis::start());
    let schema = "create table items (id bigint primary key) partition by range (id);
        create table rest partition of items default; insert into items values (1);
        grant insert on items to app;";
    run_as(&first, "shop_owner", &[schema, grants()].concat()).await;
    let owner = url(&first, "shop_owner");
    replica(&redis, &owner).migrate().await.unwrap();
    let source = weir_native::Postgres::new(&owner).unwrap();
    attach("items", "id").run(&source, &[]).await.unwrap();
    let set =
        Attach { name: "set".parse().unwrap(), ids: Ids::Set(IdKind::Integer), ..attach("", "") };
    set.run(&source, &[]).await.unwrap();
    run_as(&first, "shop_owner", "create table weir.later (id serial primary key)").await;
    the_service_works(&first, &redis, 2).await;

    // As on a server that has run far more transactions than the one that it is restored to.
    let aged = "update weir.blooms set horizon = '9000000', next_horizon = '9000001'";
    run_as(&first, "shop_owner", aged).await;
    let dump = tempfile::NamedTempFile::new().unwrap();
    let dump = dump.path().to_str().unwrap();
    run_tool("pg_dump", &["--format=custom", "-f", dump, &owner]).await;
    run_tool("pg_restore", &["--exit-on-error", "-d", &url(&second, "shop_owner"), dump]).await;
    the_service_works(&second, &redis, 3).await;
}

/// Aurora refuses these unless `wal_level` is `logical`.
#[tokio::test]
async fn a_bloom_needs_no_function_of_the_write_ahead_log() {
    let lookup =
        json!({ "name": "items", "match": { "path": "/{id}" }, "id": "integer", "bloom": "items" });
    let stack = weir_tests::Stack::with_postgres(json!({ "lookups": [lookup] })).await;
    let refuse = "alter function pg_current_wal_lsn rename to refused_lsn; alter function pg_walfile_name rename to refused_name";
    stack.postgres().run(&format!("{refuse}; create table items (id integer)")).await;
    stack.weir("bloom attach items --table items").await;
    stack.until_refused("/7").await;
    stack.postgres().run("insert into items values (7)").await;
    assert_eq!(stack.get("/7").await.status, 200);
}
