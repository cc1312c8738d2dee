//! Claims in Postgres with no Envoy: the library and the consumer API, against pgbench.

use tokio::process::Command;
use weir_tests::tools;

use crate::{
    contestant::Stores,
    load::{Requests, Sample, Sender},
    machine::{self, Cores, output_of},
    race::{ROUND_SECONDS, ROUNDS, median},
    report::{heading, met, whole},
};

const TITLES: [&str; 6] = [
    "`pgbench`, one claim per commit, at the best of 8, 32 and 128 clients",
    "Library, 128 callers",
    "Library, 1,000 callers",
    "Consumer API over HTTP, 128 connections",
    "The same in batches of 100, 8 connections",
    "`weir.claim_message`, one claim per commit, 32 clients",
];

pub async fn claims() {
    machine::run_on(Cores::Both);
    let stores = Stores::with_postgres().await;
    let (service, mut sender) = (stores.serve().await, Sender::new());
    let (redis, postgres) = (stores.redis.url(), stores.postgres().url());
    let library = ["claims", &redis, &postgres];
    // This also makes the tables.
    sender.native(&library, 128, 1).await;

    // Each starts on an empty table, or the later ones would pay for a larger index.
    let empty = async || stores.postgres().run("truncate weir.claims").await;
    let checked = async |sample: Sample| {
        let rows = stores.postgres().number("select count(*) from weir.claims").await;
        assert!(sample.refused == 0.0 && rows as f64 >= sample.requests, "claims were lost");
        empty().await;
        sample.per_second
    };
    let (api, mut rounds) = (Requests::MessageClaims(1).over(128), Vec::new());
    let batches = Requests::MessageClaims(100).over(8);
    for _ in 0..ROUNDS {
        let mut plain = 0.0;
        for clients in [8, 32, 128] {
            plain = pgbench(&postgres, "claim.sql", clients).await.max(plain);
            empty().await;
        }
        rounds.push([
            plain,
            checked(sender.native(&library, 128, ROUND_SECONDS).await).await,
            checked(sender.native(&library, 1000, ROUND_SECONDS).await).await,
            checked(sender.send(api, service.address, ROUND_SECONDS).await).await,
            100.0 * checked(sender.send(batches, service.address, ROUND_SECONDS).await).await,
            pgbench(&postgres, "claim_message.sql", 32).await,
        ]);
    }
    heading("Claims | Per second | Of `pgbench` | At least 5x");
    for (index, title) in TITLES.into_iter().enumerate() {
        let per_second = whole(median(rounds.iter().map(|round| round[index])));
        let ratio = median(rounds.iter().map(|round| round[index] / round[0]));
        let met = if title.starts_with("Library") { met(ratio >= 5.0) } else { "" };
        println!("| {title} | {per_second} | {ratio:.2}x | {met} |");
    }
}

async fn pgbench(url: &str, script: &str, clients: u32) -> f64 {
    let mut command = Command::new(tools::tool("pgbench"));
    command.args(["--no-vacuum", "--protocol=prepared", &format!("--client={clients}")]);
    command.arg(format!("--time={ROUND_SECONDS}"));
    command.arg("--file").arg(tools::repository().join("tests/benches/bench").join(script));
    let output = output_of(command.arg(url)).await;
    let rate = output.lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next());
    rate.unwrap().parse().unwrap()
}
