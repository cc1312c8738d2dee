//! Statements that Weir gives up on hold no more backends than its pool has.

use std::time::Duration;

use weir_native::idempotency::Idempotency;
use weir_tests::{Postgres, Redis, eventually, join_all, sleep_ms};

use super::{new_claim, replica, try_claim, wins};
use crate::lookups::follower::attach;

const BACKENDS: &str = "select count(*) from pg_stat_activity where application_name = 'weir'";
const WAITING: &str = "from pg_stat_activity where wait_event = 'SyncRep'";

async fn set_standby(postgres: &Postgres, name: &str) {
    postgres.run(&format!("alter system set synchronous_standby_names = '{name}'")).await;
    postgres.run("select pg_reload_conf()").await;
}

async fn waiting(postgres: &Postgres) -> i64 {
    postgres.number(&format!("select count(*) {WAITING}")).await
}

/// A ledger whose commits wait for a standby that is not there.
async fn without_standby() -> (Postgres, Redis, Idempotency) {
    let postgres = Postgres::start_with(&["fsync=off", "client_min_messages=error"]).await;
    let redis = Redis::start().await;
    let replica = replica(&redis, &postgres.url());
    assert!(wins(&replica, &new_claim()).await);
    set_standby(&postgres, "away").await;
    // The setting takes effect when the checkpointer has read it.
    postgres.run("checkpoint").await;
    postgres.run("checkpoint").await;
    (postgres, redis, replica)
}

#[tokio::test]
async fn with_the_standby_away_claims_fail_and_their_statements_are_cancelled() {
    let (postgres, _redis, replica) = without_standby().await;
    let claim = new_claim();
    // The second attempt finds its own row, which the first committed on the primary alone.
    for _ in 0..2 {
        assert!(try_claim(&replica, &claim).await.is_err());
        eventually("it is cancelled", async || waiting(&postgres).await == 0).await;
    }
    set_standby(&postgres, "").await;
    eventually("claims are won again", async || wins(&replica, &new_claim()).await).await;
}

#[tokio::test]
async fn a_claim_whose_wait_for_the_standby_an_operator_cancels_is_not_won() {
    let (postgres, _redis, replica) = without_standby().await;
    let (claim, cancel) = (new_claim(), format!("select count(pg_cancel_backend(pid)) {WAITING}"));
    let (decision, ()) = tokio::join!(
        try_claim(&replica, &claim),
        eventually("it is cancelled", async || postgres.number(&cancel).await > 0)
    );
    let error = decision.unwrap_err().to_string();
    assert!(error.contains("synchronous standby was cancelled"), "{error}");
}

#[tokio::test]
async fn statements_that_outlast_their_cancellation_hold_no_more_backends_than_the_pool() {
    let postgres = Postgres::start().await;
    postgres.run("create table items (id bigint)").await;
    let source = postgres.client();
    attach("items", "id").run(&source, &[]).await.unwrap();
    // Listing the blooms now hangs as on a stalled disk, until `stall` is emptied.
    let stall = "create table stall as select 1;
        create function stalled() returns boolean language plpgsql as $$ begin
            loop
                begin
                    while exists (select from stall) loop perform pg_sleep(0.5); end loop;
                    return true;
                exception when query_canceled then null;
                end;
            end loop;
        end $$;
        alter table weir.blooms rename to hidden;
        create view weir.blooms as select * from weir.hidden where stalled()";
    postgres.run(stall).await;
    let list = || weir_native::lookups::Definition::all(&source);
    for _ in 0..8 {
        join_all((0..20).map(|_| tokio::time::timeout(Duration::from_millis(400), list()))).await;
        sleep_ms(200).await;
    }
    let busy = postgres.number(&format!("{BACKENDS} and query like '%weir.blooms%'")).await;
    assert!((1..=11).contains(&busy), "{busy}");

    postgres.run("delete from stall").await;
    eventually("the pool works again", async || list().await.is_ok()).await;
}
