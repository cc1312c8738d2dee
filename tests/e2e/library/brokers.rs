//! The Python examples on Redis Streams, killed at the worst moments.

use std::{fs, process::Command};

use tempfile::TempDir;
use weir_tests::{Process, Redis, eventually, tools};

use super::Stores;

const ORDERS: usize = 12;

/// Each order is published twice. Two consumers run, and one is killed each time that it has printed
/// `moment`, until each moment has come twice.
async fn consume_with_crashes(broker: &Redis, example: impl Fn() -> Command) {
    for number in (0..ORDERS).chain(0..ORDERS) {
        broker
            .run::<()>(&["XADD", "orders", "*", "id", &format!("order-{number}"), "amount", "30"])
            .await;
    }
    let logs = TempDir::new().unwrap();
    let start = |name: String| {
        let mut command = example();
        command.env("BROKER_URL", broker.url());
        Process::spawn(&name, command, logs.path().join(&name))
    };
    for (round, moment) in ["charging", "charged", "charging", "charged"].into_iter().enumerate() {
        let doomed = start(format!("doomed-{round}"));
        doomed.logs(moment).await;
        doomed.kill();
    }
    let _survivors = [0, 1, 2].map(|number| start(format!("survivor-{number}")));
    eventually("every message is acknowledged", async || {
        let groups: Vec<std::collections::HashMap<String, redis::Value>> =
            broker.run(&["XINFO", "GROUPS", "orders"]).await;
        ["pending", "lag"].iter().all(|field| groups[0][*field] == redis::Value::Int(0))
    })
    .await;
}

#[tokio::test]
async fn a_consumer_on_the_json_api_charges_each_order_once_however_it_is_killed() {
    let (stores, charges) = (Stores::start().await, TempDir::new().unwrap());
    let service = stores.serve().await;
    let example = || {
        let mut command = tools::python("shared-lib/weir/examples/consumer.py");
        command.arg(charges.path()).env("WEIR_URL", format!("http://{}", service.address));
        command
    };
    consume_with_crashes(&Redis::start().await, example).await;
    let charged = fs::read_dir(&charges)
        .unwrap()
        .map(|file| fs::read_to_string(file.unwrap().path()).unwrap());
    assert_eq!(Vec::from_iter(charged), ["30\n"; ORDERS]);
    assert!(stores.postgres.number("select count(*) from weir.claims where recovery").await > 0);
}

#[tokio::test]
async fn consumers_on_the_sql_function_charge_each_order_once_however_they_are_killed() {
    let Stores { redis, postgres } = Stores::start().await;
    let mut migrate = tools::weir();
    migrate.args(["migrate", "--postgres", &postgres.url()]);
    tools::output_of(migrate).await;
    postgres.run("create table charges (id text, amount text)").await;
    let example = || {
        let mut command = tools::python("shared-lib/weir/examples/exactly_once.py");
        command.env("WEIR_POSTGRES", postgres.url());
        command
    };
    consume_with_crashes(&redis, example).await;
    for count in ["count(*)", "count(distinct id)"] {
        assert_eq!(postgres.number(&format!("select {count} from charges")).await, ORDERS as i64);
    }
}
