//! What the clients send: ever-new devices, keys and ids, mixed with ones already used.

use std::{
    ops::Range,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::time::sleep;
use tokio_postgres::NoTls;

use super::{
    Pace, QUOTA,
    record::{CUT_OFF, HUNG_UP, Kind, Record},
};
use crate::{Call, Client};

/// How far back clients look for a device, a key or an id to use again.
const RECENT: u64 = 24;
const RETRIES: usize = 4;
const RETRY_AFTER: Duration = Duration::from_millis(100);

pub struct Clients {
    proxies: Vec<Client>,
    calls: AtomicUsize,
    pace: Pace,
    record: Mutex<Record>,
    readings: AtomicU64,
    keys: AtomicU64,
    /// Every id from 1 to this is committed.
    last_id: AtomicU64,
    pub stopping: AtomicBool,
}

impl Clients {
    pub fn new(proxies: &[&Client], pace: Pace) -> Self {
        let proxies = proxies.iter().map(|proxy| proxy.keep_alive()).collect();
        let (calls, record, readings, stopping) = Default::default();
        let (keys, last_id) = (1.into(), 1.into());
        Self { proxies, calls, pace, record, readings, keys, last_id, stopping }
    }

    fn next_proxy(&self) -> &Client {
        &self.proxies[self.calls.fetch_add(1, Relaxed) % self.proxies.len()]
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap()
    }

    pub fn living_keys(&self) -> Range<u64> {
        let end = self.keys.load(Relaxed);
        if self.pace.repeats_old_keys { 0..end } else { end.saturating_sub(RECENT)..end }
    }

    pub async fn keep_sending(self: Arc<Self>, kind: Kind, number: u64) {
        let random = &mut StdRng::seed_from_u64(self.pace.seed.rotate_left(16) ^ number);
        while !self.stopping.load(Relaxed) {
            match kind {
                Kind::Reading => {
                    // Each device sends twice its quota, and then now and again.
                    let newest = self.readings.fetch_add(1, Relaxed) / (2 * QUOTA as u64);
                    let is_late = random.random_ratio(1, 5);
                    self.reading(if is_late { recent(random, newest) } else { newest }).await;
                }
                Kind::Order => self.buy(random).await,
                Kind::Item => {
                    self.item(kind, 1 + recent(random, self.last_id.load(Relaxed) - 1)).await;
                }
                Kind::NoItem => self.item(kind, random.random_range(1 << 40..1 << 50)).await,
            }
            sleep(if kind == Kind::Order { self.pace.pauses.0 } else { self.pace.pauses.1 }).await;
        }
    }

    /// Inserts rows behind Weir's back, and asks for each the moment that it is committed.
    pub async fn keep_inserting(self: Arc<Self>, postgres: String) {
        while !self.stopping.load(Relaxed) {
            let session = async {
                let (database, connection) = tokio_postgres::connect(&postgres, NoTls).await?;
                tokio::spawn(connection);
                while !self.stopping.load(Relaxed) {
                    let id = self.last_id.load(Relaxed) + 1;
                    let insert = format!("insert into items values ({id}) on conflict do nothing");
                    database.batch_execute(&insert).await?;
                    self.last_id.store(id, Relaxed);
                    self.item(Kind::Item, id).await;
                    sleep(self.pace.pauses.1).await;
                }
                anyhow::Ok(())
            };
            if session.await.is_err() {
                sleep(RETRY_AFTER).await;
            }
        }
    }

    /// Sends a key that is new, or that another buyer may be sending now, or an old one.
    async fn buy(&self, random: &mut StdRng) {
        let key = match random.random_range(0..10) {
            0..5 => self.keys.fetch_add(1, Relaxed),
            5..7 => self.keys.load(Relaxed) - 1,
            7..9 => recent(random, self.keys.load(Relaxed) - 1),
            _ => random.random_range(self.living_keys()),
        };
        for _ in 0..=RETRIES {
            let hangs_up = random.random_ratio(1, 20);
            let timeout = hangs_up.then(|| Duration::from_millis(random.random_range(0..20)));
            let outcome = self.order(key, timeout.unwrap_or(Duration::MAX)).await;
            if outcome.starts_with("201") {
                return;
            } else if outcome != HUNG_UP {
                sleep(RETRY_AFTER).await;
            }
        }
    }

    pub async fn reading(&self, device: u64) -> String {
        let call = self.next_proxy().get("/readings").header("x-device", device.to_string());
        self.send(Kind::Reading, device, call, Duration::MAX).await
    }

    /// Three callers use each written key, so that a mix-up between them would show.
    pub async fn order(&self, key: u64, timeout: Duration) -> String {
        let call = self.next_proxy().post("/orders").header("x-user", (key % 3).to_string());
        let call = call.key(&(key / 3).to_string()).header("x-reply-after", (key % 8).to_string());
        let call = call.header("x-order", key.to_string()).json(r#"{"item":1}"#);
        self.send(Kind::Order, key, call, timeout).await
    }

    async fn item(&self, kind: Kind, id: u64) {
        self.send(kind, id, self.next_proxy().get(&format!("/items/{id}")), Duration::MAX).await;
    }

    async fn send(&self, kind: Kind, subject: u64, call: Call, timeout: Duration) -> String {
        // The host is part of a keyed request's payload, so it must not depend on the proxy.
        let (call, began) = (call.header("host", "shop"), Instant::now());
        let (outcome, body) = match tokio::time::timeout(timeout, call.try_send()).await {
            Ok(Ok(response)) => (response.outcome(), Some(response).filter(|r| r.status < 300)),
            Ok(Err(_)) => (CUT_OFF.to_owned(), None),
            Err(_) => (HUNG_UP.to_owned(), None),
        };
        let answer = body.map(|response| response.text());
        self.record().add(kind, subject, &outcome, answer, began.elapsed());
        outcome
    }
}

fn recent(random: &mut StdRng, newest: u64) -> u64 {
    random.random_range(newest.saturating_sub(RECENT)..=newest)
}
