//! Twenty minutes of ever-new devices, keys and ids, with 200 config updates: `make soak`.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};
use weir_tests::{
    Setup, Stack, eventually,
    traffic::{self, Pace, Traffic},
};

const MINUTES: u32 = 20;
const UPDATES_A_MINUTE: u32 = 10;
const MINUTE: Duration = Duration::from_secs(60);
/// Of counters, keys, cached documents and the feed alike.
const LIFETIME: &str = "1m";
/// How far the last quarter's peak of memory may lie above the first half's.
const GROWTH: f64 = 1.15;

const MEASURES: [&str; 5] = ["Envoy kB", "service kB", "Redis keys", "claims", "feed rows"];

async fn measure(stack: &Stack) -> [u64; MEASURES.len()] {
    let rows = async |table: &str| {
        stack.postgres().number(&format!("select count(*) from weir.{table}")).await as u64
    };
    [
        stack.envoy.process.resident_bytes() >> 10,
        stack.service.process.resident_bytes() >> 10,
        stack.redis.run(&["DBSIZE"]).await,
        rows("claims").await,
        rows("feed").await,
    ]
}

fn print_row(label: impl ToString, cells: [impl ToString; MEASURES.len()]) {
    let cells = cells.map(|cell| format!("{:>12}", cell.to_string()));
    println!("{:>6}{}", label.to_string(), cells.concat());
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let mut filter = traffic::filter(LIFETIME);
    // A claim that times out leaves a tombstone for ten minutes, which would outlive the run.
    filter["service"]["timeout"] = "5s".into();
    let setup = Setup::new(filter.clone()).postgres().service(&["--feed-retention", LIFETIME]);
    let stack = setup.start().await;
    let traffic = Traffic::start_at(&stack, Pace { repeats_old_keys: false, ..Pace::default() });
    let traffic = traffic.await;

    print_row("minute", MEASURES);
    let (began, mut samples) = (Instant::now(), Vec::new());
    for update in 1..=MINUTES * UPDATES_A_MINUTE {
        sleep_until(began + MINUTE * update / UPDATES_A_MINUTE).await;
        filter["idempotency"][0]["max_body"] = format!("{}KB", 100 + update).into();
        assert!(stack.reload(filter.clone()).await, "Envoy refused update {update}");
        if update % UPDATES_A_MINUTE == 0 {
            let sample = measure(&stack).await;
            samples.push(sample);
            print_row(samples.len(), sample);
        }
    }
    traffic.judge().await;

    // The feed is pruned in steps, so a row stays for up to two lifetimes.
    sleep(2 * MINUTE).await;
    // Whatever is gone by now cannot pile up. What stays is the saved bloom and the list of limits.
    eventually("everything has expired", async || {
        let [_, _, keys, claims, feed] = measure(&stack).await;
        keys < 20 && claims == 0 && feed == 0
    })
    .await;
    print_row("idle", measure(&stack).await);

    let quarters: Vec<_> = samples.chunks(samples.len() / 4).collect();
    for (index, name) in MEASURES.into_iter().enumerate().filter(|(_, name)| name.ends_with("kB")) {
        let peak = |quarter: usize| quarters[quarter].iter().map(|row| row[index]).max().unwrap();
        let (early, late) = (peak(0).max(peak(1)), peak(3));
        assert!(late as f64 <= early as f64 * GROWTH, "{name} grew from {early} to {late}");
    }
}
