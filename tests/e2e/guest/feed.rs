//! What following the feed costs the database, counted in reads and in pages.

use weir_core::lookups::Presence;
use weir_native::lookups::Attach;
use weir_tests::{Postgres, Redis, Service, Value, eventually, sleep_ms};

use crate::lookups::follower::{Follower, attach};

#[tokio::test]
async fn idle_blooms_are_not_read() {
    let (postgres, redis) = tokio::join!(Postgres::start(), Redis::start());
    let source = postgres.client();
    for number in 0..100 {
        let table = format!("items_{number}");
        postgres.run(&format!("create table {table} (id bigint)")).await;
        let attach = Attach { name: table.parse().unwrap(), ..attach(&table, "id") };
        attach.run(&source, &[]).await.unwrap();
    }
    let service = Service::start(&["--redis", &redis.url(), "--postgres", &postgres.url()]).await;
    eventually("all are ready", async || service.metric("weir_bloom_ready").await == 100.0).await;

    let reads = async || service.metric("weir_feed_reads_total").await;
    eventually("only the bloom that is written to is read", async || {
        let before = reads().await;
        for _ in 0..5 {
            postgres.run("insert into items_0 values (1)").await;
            sleep_ms(200).await;
        }
        (1.0..=10.0).contains(&(reads().await - before))
    })
    .await;
    assert_eq!(service.metric("weir_bloom_ready").await, 100.0);
}

#[tokio::test]
async fn no_read_touches_the_rows_of_an_open_transaction() {
    let postgres = Postgres::start().await;
    postgres.run("create table items (id bigint)").await;
    attach("items", "id").run(&postgres.client(), &[]).await.unwrap();
    let follower = Follower::start(postgres.client()).await;
    follower.until_ready().await;

    let (reader, loader) = (postgres.connect().await, postgres.connect().await);
    let cursor = async || -> String {
        reader.query_one("select pg_current_snapshot()::text", &[]).await.unwrap().get(0)
    };
    let pages = async |since: &str| {
        let explain = format!(
            "explain (analyze, buffers, format json) select from weir.quiet_blooms('{since}') \
             union all select from weir.read_feed(1, '{since}', (weir.signature(1)).signature)"
        );
        let mut pages = 0;
        // The first run also reads the catalog, to make its plans.
        for _ in 0..2 {
            let messages = reader.simple_query(&explain).await.unwrap();
            let tokio_postgres::SimpleQueryMessage::Row(row) = &messages[1] else { panic!() };
            let plan: Value = serde_json::from_str(row.get(0).unwrap()).unwrap();
            let count = |name: &str| plan[0]["Plan"][name].as_u64().unwrap();
            pages = count("Shared Hit Blocks") + count("Shared Read Blocks");
        }
        pages
    };
    let before = cursor().await;
    let usual = pages(&before).await;

    let load = "begin; insert into items select generate_series(1, 2000000)";
    loader.batch_execute(load).await.unwrap();
    assert!(pages(&before).await < usual + 50, "while it is the newest transaction");
    postgres.run("insert into items values (0)").await;
    assert!(pages(&before).await < usual + 50, "when it is new to the cursor");
    assert!(pages(&cursor().await).await < usual + 50, "when the cursor lists it as open");
    assert_eq!(follower.presence(0).await, Presence::Maybe);
    assert_eq!(follower.presence(-1).await, Presence::Absent);
}
