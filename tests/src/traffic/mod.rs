//! Seeded traffic for all three guards, and the checks of the four promises.

mod clients;
mod record;

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures_util::{StreamExt, stream};
pub use record::{Allowances, Kind, Tally};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::{App, Client, Stack, eventually, join_all};
use clients::Clients;

/// How many readings each device may send.
pub const QUOTA: usize = 5;

/// The filter JSON that the traffic needs. Limits refuse in an outage, so that they stay exact.
pub fn filter(lifetime: &str) -> Value {
    json!({
        "service": { "cluster": "weir", "timeout": "500ms" },
        "on_outage": "deny",
        "limits": [{
            "name": "device", "match": { "path": "/readings" }, "per": ["device"],
            "window": { "max": QUOTA, "period": lifetime },
        }],
        "idempotency": [{
            "name": "orders", "match": { "path": "/orders" }, "caller": ["user"],
            "detach": { "cluster": "weir-detached" }, "ttl": lifetime, "deadline": "2s", "wait": "100ms",
        }],
        "lookups": [{
            "name": "items", "match": { "path": "/items/{id}" }, "id": "integer", "bloom": "items",
            "cache": { "ttl": lifetime, "public": true },
        }],
    })
}

#[derive(Clone, Copy)]
pub struct Pace {
    pub seed: u64,
    /// How many clients send orders. Each other kind of request has three.
    pub buyers: usize,
    /// How long a buyer rests between requests, and how long the others do.
    pub pauses: (Duration, Duration),
    /// Whether buyers also repeat keys from long ago, which must then outlive the run.
    pub repeats_old_keys: bool,
}

impl Default for Pace {
    fn default() -> Self {
        let pause = Duration::from_millis(40);
        Self { seed: 1, buyers: 4, pauses: (pause, pause), repeats_old_keys: true }
    }
}

pub struct Traffic {
    clients: Arc<Clients>,
    tasks: JoinSet<()>,
    app: App,
}

impl Traffic {
    pub async fn start(stack: &Stack) -> Self {
        Self::start_at(stack, Pace::default()).await
    }

    pub async fn start_at(stack: &Stack, pace: Pace) -> Self {
        Self::start_through(stack, &[stack], pace).await
    }

    /// Makes the guarded table, and returns once every guard is at work. Requests go to each of
    /// the proxies in turn.
    pub async fn start_through(stack: &Stack, proxies: &[&Client], pace: Pace) -> Self {
        let table = "create table items (id bigint primary key); insert into items values (1)";
        stack.postgres().run(table).await;
        stack.weir("bloom attach items --table items").await;

        let clients = Arc::new(Clients::new(proxies, pace));
        let mut tasks = JoinSet::new();
        let others = [Kind::Reading, Kind::Item, Kind::NoItem].repeat(3);
        for (number, kind) in others.into_iter().chain(vec![Kind::Order; pace.buyers]).enumerate() {
            tasks.spawn(clients.clone().keep_sending(kind, number as u64));
        }
        tasks.spawn(clients.clone().keep_inserting(stack.postgres().url()));
        let traffic = Self { clients, tasks, app: stack.app.clone() };
        traffic.until_healthy().await;
        traffic
    }

    pub fn tally(&self) -> Tally {
        self.clients.record().tally.clone()
    }

    /// Waits until clients have seen each of these outcomes several more times.
    pub async fn sees(&self, outcomes: &[(Kind, &str)]) {
        let before = self.tally();
        for &(kind, outcome) in outcomes {
            eventually(&format!("{kind:?} gets {outcome}, after\n{before}"), async || {
                self.tally().of(kind, outcome) >= before.of(kind, outcome) + 4
            })
            .await;
        }
    }

    /// Waits until each guard both admits and refuses.
    pub async fn until_healthy(&self) {
        self.sees(&[
            (Kind::Reading, "200"),
            (Kind::Reading, "429 limit_exceeded"),
            (Kind::Order, "201"),
            (Kind::Order, "201 replayed"),
            (Kind::Item, "200"),
            (Kind::NoItem, "404 not_found"),
        ])
        .await;
    }

    /// Requires that Weir has recovered, and that every promise held in full.
    pub async fn judge(self) -> Tally {
        self.judge_with(Allowances::default()).await
    }

    pub async fn judge_with(mut self, allowances: Allowances) -> Tally {
        self.until_healthy().await;
        self.clients.stopping.store(true, Ordering::Relaxed);
        std::mem::take(&mut self.tasks).join_all().await;
        self.until_a_new_device_gets_its_whole_quota().await;
        self.ask_for_every_answer(allowances).await;

        let record = self.clients.record();
        record.judge(&self.app.received(), allowances);
        println!("{}", record.tally);
        record.tally.clone()
    }

    async fn until_a_new_device_gets_its_whole_quota(&self) {
        let mut device = u64::MAX;
        eventually("a new device gets its whole quota", async || {
            device -= 1;
            let outcomes = join_all((0..2 * QUOTA).map(|_| self.clients.reading(device))).await;
            outcomes.iter().filter(|outcome| *outcome == "200").count() == QUOTA
        })
        .await;
    }

    /// No key may be left stuck, whatever became of its earlier attempts.
    async fn ask_for_every_answer(&self, allowances: Allowances) {
        let ask = async |key| {
            eventually(&format!("the key {key} has an answer"), async || {
                let outcome = self.clients.order(key, Duration::MAX).await;
                outcome.starts_with("201")
                    || allowances.envoy_ends && outcome == "409 outcome_unknown"
            })
            .await;
        };
        stream::iter(self.clients.living_keys()).for_each_concurrent(16, ask).await;
    }
}
