//! Probes and debts, as a proxy sends them to the service.

use std::time::Duration;

use weir_core::{
    SECOND,
    limits::{Action, Charge, Charges, Quota},
    outage::Probe,
    tags::registry::Find,
    wire::Frame,
};
use weir_native::limits::Operator;
use weir_tests::{NAMESPACE, Redis, Service, eventually, join_all};

use super::charge;

const WIDE: Probe = Probe::Limits { shard: None, wide: true };
const YES: Frame<()> = Frame::Reply(());

async fn start() -> (Redis, Service) {
    let redis = Redis::start().await;
    let service = Service::start(&["--redis", &redis.url()]).await;
    (redis, service)
}

fn hourly(key: u128, cost: u32) -> Charge {
    charge(key, Quota::window(5, 3600 * SECOND).unwrap(), cost)
}

async fn until_probes_are(service: &Service, probes: &[Probe], text: &str) {
    eventually(&format!("probes give {text}"), async || {
        service.batch(probes).await.iter().all(|frame| format!("{frame:?}").contains(text))
    })
    .await;
}

async fn remaining(service: &Service, charge: &Charge) -> u64 {
    match &service.batch(&[Charges::take(vec![Charge { cost: 0, ..charge.clone() }])]).await[0] {
        Frame::Reply(ruling) => ruling.verdicts[0].unwrap().remaining,
        other => panic!("{other:?}"),
    }
}

async fn repay(service: &Service, debt: Charge) {
    let replies = service.batch(&[Charges::new(Action::Debt, vec![debt])]).await;
    assert!(matches!(replies[0], Frame::Reply(_)), "{replies:?}");
}

#[tokio::test]
async fn a_probe_fails_while_redis_is_full_or_a_replica() {
    let (redis, service) = start().await;
    let probes = [WIDE, Probe::Limits { shard: Some(7), wide: false }, Probe::Registry];
    until_probes_are(&service, &probes, "Reply").await;

    redis.run::<()>(&["CONFIG", "SET", "maxmemory", "1"]).await;
    until_probes_are(&service, &probes, "maxmemory").await;
    redis.run::<()>(&["CONFIG", "SET", "maxmemory", "0"]).await;
    until_probes_are(&service, &probes, "Reply").await;

    let primary = Redis::start().await;
    let (ip, port) = (primary.address.ip().to_string(), primary.address.port().to_string());
    redis.run::<()>(&["REPLICAOF", &ip, &port]).await;
    until_probes_are(&service, &probes, "read only").await;
}

#[tokio::test]
async fn refusals_from_a_full_redis_do_not_pass_for_work_but_registry_reads_do() {
    let (redis, service) = start().await;
    let [spent, fresh] = [hourly(1, 5), hourly(2, 1)].map(|charge| [Charges::take(vec![charge])]);
    service.batch(&spent).await;
    redis.run::<()>(&["CONFIG", "SET", "maxmemory", "1"]).await;
    until_probes_are(&service, &[WIDE, Probe::Registry], "maxmemory").await;

    assert!(matches!(service.batch(&fresh).await[0], Frame::Failed(_)));
    assert!(matches!(service.batch(&spent).await[0], Frame::Reply(_)));
    assert_ne!(service.batch(&[WIDE]).await, [YES]);

    eventually("a read answers the probe", async || {
        service.batch(&[Find::Device("d1".to_owned())]).await;
        service.batch(&[Probe::Registry]).await == [YES]
    })
    .await;
}

#[tokio::test]
async fn a_slot_that_has_just_served_is_not_written_to() {
    let (redis, service) = start().await;
    let mut key = 0;
    eventually("a probe needs no write", async || {
        key += 1;
        redis.run::<()>(&["DEL", "weir:{shop}:probe"]).await;
        service.batch(&[Charges::take(vec![hourly(key, 1)])]).await;
        service.batch(&[WIDE]).await == [YES]
            && !redis.run::<bool>(&["EXISTS", "weir:{shop}:probe"]).await
    })
    .await;
}

#[tokio::test]
async fn probes_of_a_hung_redis_fail_and_share_one_write() {
    let (redis, service) = start().await;
    until_probes_are(&service, &[WIDE], "Reply").await;
    redis.run::<()>(&["CONFIG", "RESETSTAT"]).await;
    redis.process.freeze();
    until_probes_are(&service, &[WIDE], "no answer").await;
    let replies = join_all((0..10).map(|_| service.batch(&[WIDE; 20]))).await;
    assert!(replies.iter().flatten().all(|frame| *frame != YES));

    redis.process.thaw();
    until_probes_are(&service, &[WIDE], "Reply").await;
    let stats: String = redis.run(&["INFO", "commandstats"]).await;
    let writes = stats.split("cmdstat_set:calls=").nth(1).unwrap().split(',').next().unwrap();
    assert!(writes.parse::<u32>().unwrap() < 5, "{stats}");
}

#[tokio::test]
async fn a_debt_takes_its_cost_or_all_that_is_left() {
    let (_redis, service) = start().await;
    let cell = charge(1, Quota::cell(5, 36_000 * SECOND, 5).unwrap(), 0);
    for counter in [cell, hourly(2, 0)] {
        for (cost, left) in [(2, 3), (9, 0), (1, 0)] {
            repay(&service, Charge { cost, ..counter.clone() }).await;
            assert_eq!(remaining(&service, &counter).await, left);
        }
    }
}

#[tokio::test]
async fn a_debt_is_taken_from_an_override() {
    let (redis, service) = start().await;
    let key = weir_core::limits::counter_key("limit", []).short();
    let counter = Charge { key, ..hourly(0, 8) };
    assert_eq!(remaining(&service, &counter).await, 5);
    let operator = Operator::new(redis.client(), NAMESPACE.parse().unwrap());
    eventually("the limit is known", async || !operator.limits().await.unwrap().is_empty()).await;
    let found = operator.target("limit", [].into(), None).await.unwrap();
    let larger = Quota::window(20, 3600 * SECOND).unwrap();
    operator.set(&found, larger.into(), Some(Duration::from_secs(3600))).await.unwrap();

    repay(&service, counter.clone()).await;
    assert_eq!(remaining(&service, &counter).await, 12);
}
