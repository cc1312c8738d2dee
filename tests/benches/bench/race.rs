//! Puts proxies under the same load in interleaved rounds, and checks what they answered.

use std::time::Instant;

use weir_tests::{Envoy, eventually, sleep_ms};

use crate::{
    contestant::{Application, Contestant, DEVICES, ITEMS, ONE, PERIOD_SECONDS, Proxy, forwarded},
    load::{Load, Requests, Sample, Sender},
    machine::{self, Cores},
    paths::Row,
};

pub const ROUNDS: usize = 5;
pub const ROUND_SECONDS: u32 = 2;

#[derive(Clone, Copy)]
pub struct Round {
    pub sample: Sample,
    /// Microseconds per request, in Envoy, the service, Redis and Postgres.
    pub cpu: [f64; 4],
}

pub struct Results(Vec<(Load, Proxy, Vec<Round>)>);

impl Results {
    pub fn of(&self, load: Load, proxy: Proxy) -> &[Round] {
        &self.0.iter().find(|found| (found.0, found.1) == (load, proxy)).unwrap().2
    }

    /// The median of the per-round ratios of throughput.
    pub fn throughput(&self, load: Load, proxy: Proxy, other: Proxy) -> f64 {
        let pairs = self.of(load, proxy).iter().zip(self.of(load, other));
        median(pairs.map(|(own, other)| own.sample.per_second / other.sample.per_second))
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn distinct<T: PartialEq>(all: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for one in all {
        if !kept.contains(&one) {
            kept.push(one);
        }
    }
    kept
}

/// Rows with the same load share their rounds.
pub async fn run(rows: &[Row]) -> Results {
    machine::run_on(Cores::Rest);
    let (application, mut results) = (Application::start().await, Vec::new());
    for load in distinct(rows.iter().map(|row| row.load)) {
        let proxies = distinct(rows.iter().filter(|row| row.load == load).flat_map(Row::proxies));
        eprintln!("{load:?}: {proxies:?}");
        let mut lanes = Vec::new();
        for proxy in proxies {
            lanes.push(
                Lane::warm_up(Contestant::start(proxy, load, &application).await, load).await,
            );
        }
        for _ in 0..ROUNDS {
            for lane in &mut lanes {
                lane.round().await;
            }
        }
        for lane in lanes {
            lane.check().await;
            results.push((load, lane.contestant.proxy, lane.rounds));
        }
    }
    Results(results)
}

/// Longer for many connections, or opening them would be much of the round.
fn seconds_of(load: Load) -> u32 {
    if load.connections > 128 { 2 * ROUND_SECONDS } else { ROUND_SECONDS }
}

struct Lane {
    contestant: Contestant,
    load: Load,
    sender: Sender,
    began: Instant,
    forwarded_in_warm_up: f64,
    rounds: Vec<Round>,
}

impl Lane {
    /// Opens connections, fills caches, and uses up a flooding device's quota.
    async fn warm_up(contestant: Contestant, load: Load) -> Self {
        let (mut sender, began) = (Sender::new(), Instant::now());
        let fills_a_cache = matches!(load.requests, Requests::Retries | Requests::Items(1000));
        let (least, mut sent) = (if fills_a_cache { 5000.0 } else { 100.0 }, 0.0);
        // A device's first request looks it up in the registry, or its quota in Postgres.
        let looks_up = contestant.proxy == Proxy::Registry || contestant.proxy.has_quota();
        let least = if looks_up { f64::from(DEVICES) * 1.3 } else { least };
        let filling = if looks_up { load.requests.over(128) } else { load };
        while sent < least {
            let to = contestant.envoy.client.address;
            sent += sender.send(filling, to, seconds_of(load) / 2).await.requests;
        }
        sleep_ms(100).await;
        let forwarded_in_warm_up = forwarded(&contestant.envoy).await;
        Self { contestant, load, sender, began, forwarded_in_warm_up, rounds: Vec::new() }
    }

    async fn round(&mut self) {
        let (before, to) = (self.contestant.cpu_micros(), self.contestant.envoy.client.address);
        let sample = self.sender.send(self.load, to, seconds_of(self.load)).await;
        // What the last requests left to do belongs to this round.
        sleep_ms(50).await;
        let after = self.contestant.cpu_micros();
        let cpu = std::array::from_fn(|part| (after[part] - before[part]) / sample.requests);
        self.rounds.push(Round { sample, cpu });
    }

    async fn check(&self) {
        use {Proxy::*, Requests::*};
        let Contestant { proxy, envoy, .. } = &self.contestant;
        let requests: f64 = self.rounds.iter().map(|round| round.sample.requests).sum();
        let refused: f64 = self.rounds.iter().map(|round| round.sample.refused).sum();
        let passed = forwarded(envoy).await - self.forwarded_in_warm_up;
        let seen = format!("{proxy:?}: {requests} requests, {refused} refused, {passed} forwarded");
        assert_eq!(envoy.stat(r"^http\.ingress\.downstream_rq_5xx$").await, 0, "{seen}");

        let all_pass = refused == 0.0 && passed >= requests;
        let all_answered = refused == 0.0 && passed == 0.0;
        let others_refused = refused + passed >= requests;
        let (is_right, counter) = match (self.load.requests, proxy) {
            (_, Bare | EmptyFilter | LocalRateLimit | Unmatched) => (all_pass, None),
            (Devices(1), Limitador(_)) => (others_refused && passed < requests / 20.0, None),
            (Devices(1), _) => {
                let periods = self.began.elapsed().as_secs_f64() / f64::from(PERIOD_SECONDS);
                let quota = f64::from(ONE[0].1) * (1.0 + periods);
                let is_exact = passed + self.forwarded_in_warm_up <= quota;
                (others_refused && is_exact, Some("limit__device__refused"))
            }
            (_, Limitador(_) | LimitadorCached(_)) => {
                let allowed = envoy.stat(r"^cluster\.application\.ratelimit\.ok$").await;
                let is_counting = self.contestant.keys().await as f64 >= requests.min(20.0);
                (all_pass && allowed as f64 >= requests && is_counting, None)
            }
            (Devices(_) | Signed | Readings, _) => (all_pass, Some("limit__device__allowed")),
            (Retries, DetachedUncached) => (all_answered, Some("idempotency__orders__replayed")),
            (Retries, _) => (all_answered, Some("idempotency__orders__replayed.*")),
            (Items(ITEMS), Cache) => (all_pass, Some("lookup__items__cache_miss")),
            (_, Cache | LimitedCache) => (all_answered, Some("lookup__items__cache_hit")),
            (Items(_), _) => (all_pass, Some("lookup__items__maybe")),
            (AbsentItems, _) => (others_refused && passed <= 3.0, Some("lookup__items__absent")),
            _ => (all_pass, Some("idempotency__orders__ran")),
        };
        assert!(is_right, "wrong verdicts from {seen}");
        if let Some(counter) = counter {
            let least = if refused > 0.0 { refused } else { requests };
            let is_counted = async || envoy.counter(counter).await as f64 >= least;
            eventually(&format!("{counter} agrees with {seen}"), is_counted).await;
        }
        assert_no_fallback(envoy).await;
        if proxy.is_weir() {
            let callouts = envoy.stat(r"^cluster\.weir\.upstream_rq_total$").await as f64;
            let all = envoy.stat(r"^http\.ingress\.downstream_rq_total$").await as f64;
            eprintln!("{proxy:?}: {:.2} callouts for 100 requests", 100.0 * callouts / all);
        }
    }
}

pub async fn assert_no_fallback(envoy: &Envoy) {
    let faults = envoy.counter(".*__(fallback|overloaded|unavailable|failed)").await;
    assert_eq!(faults, 0, "{}", envoy.admin.get("/stats?filter=weir_").await.text());
}
