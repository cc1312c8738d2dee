//! What is slow in the ledger holds up nothing else.

use std::time::{Duration, Instant};

use weir_core::idempotency::{Decision, Outcome, Store};
use weir_tests::{Postgres, Redis, eventually};

use super::{LARGE, new_key};
use crate::idempotency::settlements::Keys;

const WON: Decision = Decision::Won { recovery: false };

/// A ledger that runs this PL/pgSQL in each write.
async fn ledger_with(trigger: &str) -> (Keys, Redis, Postgres) {
    let (redis, postgres) = (Redis::start().await, Postgres::start().await);
    let keys = Keys::new(&redis, postgres.client(), &[]);
    keys.0.migrate().await.unwrap();
    let sql = format!(
        "create function slow() returns trigger language plpgsql as $$ begin {trigger} return new; end $$;
         create trigger slow before insert on weir.claims for each row execute function slow()"
    );
    postgres.run(&sql).await;
    (keys, redis, postgres)
}

#[tokio::test]
async fn a_namespace_whose_timeout_is_shorter_than_a_commit_costs_another_nothing() {
    let (keys, _redis, _postgres) = ledger_with("perform pg_sleep(0.015);").await;
    let hasty = "hasty".parse().unwrap();
    for _ in 0..2 {
        // Long enough to open a breaker.
        let until = Instant::now() + Duration::from_millis(1500);
        while Instant::now() < until {
            let claims = vec![new_key(Store::Postgres)];
            let _ = keys.0.claim(&hasty, claims, Duration::from_millis(9)).await;
        }
        assert_eq!(keys.claim(&new_key(Store::Postgres)).await, WON);
    }
}

#[tokio::test]
async fn a_small_answer_is_stored_while_large_ones_are_stuck() {
    let stuck = "if octet_length(new.answer) > 100000 then
        while not exists (select from public.go_on) loop perform pg_sleep(0.02); end loop; end if;";
    let (keys, _redis, postgres) = ledger_with(stuck).await;
    postgres.run("create table go_on ()").await;
    let settle = async |size| {
        keys.settle(&new_key(Store::Postgres), Outcome::Complete(Some(vec![7; size]))).await;
    };
    let until_stuck = async |count| {
        let sleeping = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'";
        eventually("they are stuck", async || postgres.number(sleeping).await == count).await;
    };
    let second = async {
        until_stuck(1).await;
        settle(LARGE).await;
    };
    let small = async {
        until_stuck(2).await;
        settle(100).await;
        postgres.run("insert into go_on default values").await;
    };
    tokio::join!(settle(LARGE), second, small);
    assert_eq!(postgres.number("select count(answer) from weir.claims").await, 3);
}
