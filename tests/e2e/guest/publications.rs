//! Weir's tables halt no subscriber unless the user has allowed it.

use std::time::Duration;

use weir_core::lookups::IdKind;
use weir_native::lookups::{Attach, Ids, Lookups};
use weir_tests::{Postgres, Redis, Service, eventually};

use super::{new_claim, replica, run_tool, wins};
use crate::lookups::follower::{Follower, attach};

const ITEMS: &str = "create table items (id bigint primary key)";
const REASON: &str = "the publication everything would include Weir's new tables";

async fn publisher(schema: &str) -> Postgres {
    let postgres = Postgres::start_with(&["fsync=off", "wal_level=logical"]).await;
    postgres.run(schema).await;
    postgres.run("create publication everything for all tables").await;
    postgres
}

fn set() -> Attach {
    Attach { name: "set".parse().unwrap(), ids: Ids::Set(IdKind::Integer), ..attach("", "") }
}

#[tokio::test]
async fn nothing_is_made_in_a_published_database_until_the_user_allows_it() {
    let (postgres, subscriber, redis) =
        tokio::join!(publisher(ITEMS), Postgres::start(), Redis::start());
    let url = postgres.url();
    subscriber.run(ITEMS).await;
    subscriber
        .run(&format!("create subscription copy connection '{url}' publication everything"))
        .await;
    let is_replicated = async |id: i64| {
        postgres.run(&format!("insert into items values ({id})")).await;
        let count = format!("select count(*) from items where id = {id}");
        eventually("it is replicated", async || subscriber.number(&count).await == 1).await;
    };

    let service = Service::start(&["--redis", &redis.url(), "--postgres", &url]).await;
    eventually("the log says why", async || service.process.log().contains(REASON)).await;
    let attach = attach("items", "id");
    let error = attach.run(&postgres.client(), &[]).await.err().unwrap();
    assert!(error.to_string().contains(REASON), "{error}");
    let printed = postgres.connect().await.batch_execute(&attach.sql().unwrap()).await;
    assert!(printed.unwrap_err().as_db_error().unwrap().message().contains(REASON));
    assert_eq!(
        postgres.number("select count(*) from pg_namespace where nspname = 'weir'").await,
        0
    );
    is_replicated(1).await;

    let allowed = format!("{url}?allow_published=true");
    replica(&redis, &allowed).migrate().await.unwrap();
    let source = weir_native::Postgres::new(&allowed).unwrap();
    attach.run(&source, &[]).await.unwrap();
    set().run(&source, &["1".to_owned()]).await.unwrap();
    let dump = tempfile::NamedTempFile::new().unwrap();
    let dump = dump.path().to_str().unwrap();
    run_tool("pg_dump", &["--schema-only", "--schema=weir", "-f", dump, &url]).await;
    run_tool("psql", &["-v", "ON_ERROR_STOP=1", "-f", dump, &subscriber.url()]).await;

    assert!(wins(&replica(&redis, &url), &new_claim()).await);
    is_replicated(2).await;
    let _pruner = Lookups::new(redis.client(), vec![source], Duration::from_millis(300));
    eventually("the feed is pruned", async || {
        postgres.number("select count(*) from weir.feed").await == 0
    })
    .await;
    let without_identity = "select count(*) from pg_class where relnamespace = 'weir'::regnamespace \
        and relkind = 'r' and relreplident <> 'f' and pg_get_replica_identity_index(oid) is null";
    assert_eq!(postgres.number(without_identity).await, 0);
    is_replicated(3).await;
}

#[tokio::test]
async fn what_0_1_0_made_in_a_published_database_goes_on_working_but_gains_no_table() {
    let (postgres, redis) =
        tokio::join!(publisher(include_str!("../../fixtures/postgres-1.sql")), Redis::start());
    assert!(wins(&replica(&redis, &postgres.url()), &new_claim()).await);
    Follower::start(postgres.client()).await.until_ready().await;
    let error = set().run(&postgres.client(), &[]).await.err().unwrap();
    assert!(error.to_string().contains(REASON), "{error}");
}
