//! A bloom of ten million ids: what loading it costs, and what gets past it.

use std::{cell::Cell, time::Instant};

use tokio::process::Command;
use weir_tests::{Envoy, Service, Value, eventually, join_all, tools};

use crate::{
    contestant::{Application, Proxy, Stores, forwarded},
    load::{Requests, Sender},
    machine::{self, Cores, cost_of, output_of},
    race::{ROUNDS, assert_no_fallback, median},
    report::{heading, met, whole},
};

const REAL: u32 = 10_000_000;
const ABSENT: f64 = 3e6;
const WRITERS: u32 = 4;
const INSERTS: u32 = 10_000;

/// Makes a table of the ids below `count`, and returns the size of its bloom in bytes.
pub async fn attach(stores: &Stores, count: u32) -> f64 {
    let ids = format!("create table items as select generate_series(0, {count} - 1)::bigint id");
    for sql in
        [&ids, "alter table items add primary key (id)", "vacuum analyze items", "checkpoint"]
    {
        stores.postgres().run(sql).await;
    }
    let status = output_of(&mut stores.weir("bloom attach items --table items --json")).await;
    let status: Value = serde_json::from_str(&status).unwrap();
    assert_eq!(status["ids"], count);
    status["bytes"].as_f64().unwrap()
}

/// A request makes Envoy fetch its copy.
pub async fn until_loaded(envoy: &Envoy) {
    eventually("Envoy holds the bloom", async || {
        envoy.client.get("/items/999999999").await.status == 404
            && envoy.counter("bloom__items__loaded").await > 0
    })
    .await;
}

pub async fn preload() {
    machine::run_on(Cores::Both);
    heading("Ids | `COPY` s | Preload s | Ratio | At most 2x | Bloom MB | Peak memory MB");
    for count in [REAL / 10, REAL] {
        let stores = Stores::with_postgres().await;
        let megabytes = attach(&stores, count).await / 1e6;
        let mut copy = Command::new(tools::tool("psql"));
        copy.args([&stores.postgres().url(), "--no-psqlrc", "-c", "copy items (id) to stdout"]);
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            let copy = cost_of(&mut copy).await.seconds;
            let own = cost_of(&mut stores.weir("bloom rebuild items")).await;
            rounds.push([copy, own.seconds, own.seconds / copy, own.peak_bytes / 1e6]);
        }
        let [copy, own, ratio, peak] = [0, 1, 2, 3].map(|i| median(rounds.iter().map(|r| r[i])));
        let (count, met) = (whole(count.into()), met(ratio <= 2.0));
        println!(
            "| {count} | {copy:.2} | {own:.2} | {ratio:.2}x | {met} | {megabytes:.1} | {peak:.0} |"
        );
    }
}

/// Floods one Envoy with absent ids, while new rows are read through a second Envoy and replica.
pub async fn penetration() {
    machine::run_on(Cores::Rest);
    let (stores, application) = (Stores::with_postgres().await, Application::start().await);
    let bloom_bytes = attach(&stores, REAL).await;
    let services = [stores.serve().await, stores.serve().await];
    let flooded = application.envoy(&Proxy::Bloom.filter(), services[0].address, |_| {}).await;
    let other = application.envoy(&Proxy::Bloom.filter(), services[1].address, |_| {}).await;
    until_loaded(&other).await;
    // Not its resident memory, which would hide the heap that was free after it started.
    let allocated = async || {
        let memory = flooded.admin.get("/memory").await.json();
        memory["allocated"].as_str().unwrap().parse::<f64>().unwrap()
    };
    let empty = allocated().await;
    until_loaded(&flooded).await;
    let grown = allocated().await - empty;

    let (forwarded_before, is_writing) = (forwarded(&flooded).await, Cell::new(true));
    let flood = async {
        let (mut sender, mut sent, mut most_reads) = (Sender::new(), 0.0, 0.0_f64);
        while sent < ABSENT || is_writing.get() {
            let (began, before) = (Instant::now(), feed_reads(&services).await);
            let load = Requests::AbsentItems.over(1000);
            sent += sender.send(load, flooded.client.address, 5).await.requests;
            for (after, before) in feed_reads(&services).await.into_iter().zip(before) {
                most_reads = most_reads.max((after - before) / began.elapsed().as_secs_f64());
            }
        }
        (sent, most_reads)
    };
    let writes = async {
        let writers = (0..WRITERS).map(|writer| insert_and_get(&stores, &other, writer));
        let not_found: u32 = join_all(writers).await.into_iter().sum();
        is_writing.set(false);
        not_found
    };
    let ((sent, reads), not_found) = tokio::join!(flood, writes);
    let passed = forwarded(&flooded).await - forwarded_before;
    assert_no_fallback(&flooded).await;
    assert_no_fallback(&other).await;
    assert_eq!(not_found, 0, "committed rows were answered 404");

    heading(&format!("With {} real ids | Measured | Target | Met", whole(REAL.into())));
    let line = |what: &str, measured: f64, decimals: usize, most: f64| {
        println!("| {what} | {measured:.decimals$} | ≤ {most} | {} |", met(measured <= most));
    };
    line(
        &format!("Of {} absent ids, those that reach the application", whole(sent)),
        passed,
        0,
        3.0,
    );
    line("Bytes per id in the bloom", bloom_bytes / f64::from(REAL), 2, 6.0);
    line("Bytes per id by which Envoy's heap grows", grown / f64::from(REAL), 2, 6.0);
    line(
        &format!("404s in {} rounds of INSERT, then GET", whole(INSERTS.into())),
        not_found.into(),
        0,
        0.0,
    );
    line("Feed reads a second by one replica, in the busiest 5 s", reads, 0, 200.0);
}

async fn feed_reads(services: &[Service]) -> Vec<f64> {
    join_all(services.iter().map(|service| service.metric("weir_feed_reads_total"))).await
}

/// Returns how many got 404, which the application never answers.
async fn insert_and_get(stores: &Stores, envoy: &Envoy, writer: u32) -> u32 {
    let (database, client) = (stores.postgres().connect().await, envoy.client.keep_alive());
    let mut not_found = 0;
    for id in (REAL + writer..REAL + INSERTS).step_by(WRITERS as usize) {
        database.batch_execute(&format!("insert into items values ({id})")).await.unwrap();
        let status = client.get(&format!("/items/{id}")).await.status;
        assert!(matches!(status, 200 | 404), "{status}");
        not_found += u32::from(status == 404);
    }
    not_found
}
