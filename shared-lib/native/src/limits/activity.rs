//! What each replica has seen lately: which limits exist, and which keys are busiest.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    num::NonZeroU8,
    sync::Mutex,
};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use weir_core::{
    Micros, SECOND,
    digest::ShortDigest,
    limits::{Action, Charge, Charges, Quota, Ruling, Shard, Verdict},
    tags::{Label, describe, is_masked},
};

use crate::{
    Name, Redis, Result, lock,
    stores::{now, redis::to_json},
};

/// When this many keys are tracked, the quieter half is forgotten.
const MAX_TRACKED_KEYS: usize = 4096;
const MAX_PUBLISHED_KEYS: usize = 100;
const REPORT_TTL: Micros = 3 * SECOND;
const KNOWN_LIMIT_TTL: Micros = 7 * 24 * 3600 * SECOND;

/// A limit as it was last seen in traffic. One that falls back to the address has two entries.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KnownLimit {
    pub name: String,
    pub quota: Quota,
    /// Its `per` tags, each with its JWT issuer if it has one.
    pub per: BTreeMap<String, Option<String>>,
    /// Those of them whose values are credentials.
    pub secret: BTreeSet<String>,
    /// Those that are counted in lower case.
    #[serde(default)]
    pub folded: BTreeSet<String>,
    /// The tag, and the number of shards.
    pub shard_by: Option<(String, NonZeroU8)>,
    pub seen: Micros,
}

impl KnownLimit {
    fn of(charge: &Charge) -> Self {
        let labels = charge.subject.iter();
        Self {
            name: charge.limit.to_string(),
            quota: charge.quota,
            per: labels.clone().map(|label| (label.tag.clone(), label.issuer.clone())).collect(),
            folded: (labels.clone().zip(0..u32::BITS))
                .filter(|(_, place)| charge.folded >> place & 1 == 1)
                .map(|(label, _)| label.tag.clone())
                .collect(),
            secret: labels
                .filter(|label| is_masked(&label.value))
                .map(|label| label.tag.clone())
                .collect(),
            shard_by: charge.shard.as_ref().map(|shard| (shard.by.clone(), shard.count)),
            seen: now(),
        }
    }

    fn field(&self) -> String {
        describe([&self.name].into_iter().chain(self.per.keys()))
    }
}

/// One counter's recent traffic.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeyTraffic {
    pub limit: String,
    pub subject: Vec<Label>,
    pub requests_per_second: f64,
    pub refused_per_second: f64,
    pub remaining: u64,
    pub size: u64,
    #[serde(default)]
    pub(super) counter: Option<(ShortDigest, Option<Shard>)>,
}

#[derive(Serialize, Deserialize)]
struct Report {
    at: Micros,
    busiest: Vec<KeyTraffic>,
}

struct Tally {
    charge: Charge,
    verdict: Verdict,
    requests: u64,
    refused: u64,
}

#[derive(Default)]
struct Seen {
    limits: HashMap<Name, Vec<KnownLimit>>,
    keys: HashMap<ShortDigest, Tally>,
}

pub struct Activity {
    redis: Redis,
    replica: u64,
    /// When the current period began, and what each namespace has seen in it.
    seen: Mutex<(Micros, HashMap<Name, Seen>)>,
    /// Those of the period before.
    namespaces: Mutex<Vec<Name>>,
}

fn limits_key(namespace: &Name) -> String {
    format!("weir:{{{namespace}}}:limits")
}

fn reports_key(namespace: &Name) -> String {
    format!("weir:{{{namespace}}}:top")
}

impl Activity {
    pub fn new(redis: Redis) -> Self {
        Self {
            redis,
            replica: rand::random(),
            seen: Mutex::new((now(), HashMap::new())),
            namespaces: Mutex::default(),
        }
    }

    /// Before any override has changed the charges.
    pub fn note_limits(&self, namespace: &Name, requests: &[Charges]) {
        let mut all = lock(&self.seen);
        let seen = all.1.entry(namespace.clone()).or_default();
        requests.iter().flat_map(|request| &request.charges).for_each(|it| seen.note_limit(it));
    }

    pub fn count(&self, namespace: &Name, requests: Vec<Charges>, rulings: &[Result<Ruling>]) {
        let mut all = lock(&self.seen);
        let seen = all.1.entry(namespace.clone()).or_default();
        for (Charges { charges, action, .. }, ruling) in requests.into_iter().zip(rulings) {
            let requests = match action {
                Action::Take { .. } => 1,
                Action::Settle { leased: leased @ 1.., .. } => leased.into(),
                _ => continue,
            };
            for (charge, verdict) in
                charges.into_iter().zip(ruling.iter().flat_map(|it| &it.verdicts))
            {
                verdict.inspect(|&verdict| seen.count(charge, verdict, requests));
            }
        }
    }

    pub fn namespaces(&self) -> Vec<Name> {
        lock(&self.namespaces).clone()
    }

    pub async fn publish(&self) -> Result<()> {
        let at = now();
        let (since, namespaces) = std::mem::replace(&mut *lock(&self.seen), (at, HashMap::new()));
        *lock(&self.namespaces) = namespaces.keys().cloned().collect();
        let seconds = at.saturating_sub(since).max(SECOND) as f64 / SECOND as f64;
        // Side by side, since one namespace may be on a Cluster node that hangs.
        let writes = namespaces.into_iter().map(|(namespace, seen)| {
            let (limits, reports) = (limits_key(&namespace), reports_key(&namespace));
            let mut pipeline = redis::pipe();
            for limit in seen.limits.values().flatten() {
                pipeline.hset(&limits, limit.field(), to_json(limit));
            }
            let report = Report { at, busiest: seen.busiest(&namespace, seconds) };
            pipeline.expire(&limits, (KNOWN_LIMIT_TTL / SECOND) as i64);
            pipeline.hset(&reports, self.replica, to_json(&report));
            // The first writer sets the expiry, so reports of replicas that have gone do not pile up.
            pipeline.cmd("EXPIRE").arg(&reports).arg(600).arg("NX");
            async move { self.redis.run_all::<()>(&pipeline).await }
        });
        join_all(writes).await.into_iter().collect()
    }
}

impl Seen {
    fn note_limit(&mut self, charge: &Charge) {
        let has_same_tags =
            |known: &KnownLimit| known.per.keys().eq(charge.subject.iter().map(|l| &l.tag));
        if !self.limits.get(&charge.limit).is_some_and(|known| known.iter().any(has_same_tags)) {
            self.limits.entry(charge.limit.clone()).or_default().push(KnownLimit::of(charge));
        }
    }

    fn count(&mut self, charge: Charge, verdict: Verdict, requests: u64) {
        if self.keys.len() >= MAX_TRACKED_KEYS {
            let mut counts: Vec<u64> = self.keys.values().map(|tally| tally.requests).collect();
            let median = *counts.select_nth_unstable(MAX_TRACKED_KEYS / 2).1;
            self.keys.retain(|_, tally| tally.requests > median);
        }
        let refused_locally = u64::from(charge.refused_locally);
        let fresh = Tally { charge, verdict, requests: 0, refused: 0 };
        let tally = self.keys.entry(fresh.charge.key).or_insert(fresh);
        tally.verdict = verdict;
        tally.requests += requests + refused_locally;
        tally.refused += u64::from(verdict.refuses()) + refused_locally;
    }

    fn busiest(self, namespace: &Name, seconds: f64) -> Vec<KeyTraffic> {
        let mut tallies: Vec<Tally> = self.keys.into_values().collect();
        for shared in tallies.iter().filter(|tally| tally.charge.subject.is_empty()) {
            let labels =
                [("namespace", namespace.to_string()), ("limit", shared.charge.limit.to_string())];
            metrics::gauge!("weir_limit_remaining", &labels).set(shared.verdict.remaining as f64);
        }
        tallies.sort_by_key(|tally| Reverse(tally.requests));
        if let Some(quieter) = tallies.get_mut(MAX_PUBLISHED_KEYS / 2..) {
            quieter.sort_by_key(|tally| Reverse(tally.refused));
        }
        let busy = |tally: Tally| KeyTraffic {
            counter: Some((tally.charge.key, tally.charge.shard)),
            limit: tally.charge.limit.to_string(),
            subject: tally.charge.subject,
            requests_per_second: tally.requests as f64 / seconds,
            refused_per_second: tally.refused as f64 / seconds,
            remaining: tally.verdict.remaining,
            size: tally.verdict.size,
        };
        tallies.into_iter().take(MAX_PUBLISHED_KEYS).map(busy).collect()
    }
}

pub async fn known_limits(redis: &Redis, namespace: &Name) -> Result<Vec<KnownLimit>> {
    let mut limits: Vec<KnownLimit> = redis.json_values(&limits_key(namespace)).await?;
    limits.retain(|limit| now().saturating_sub(limit.seen) < KNOWN_LIMIT_TTL);
    limits.sort_by_key(|limit| (limit.name.clone(), limit.per.contains_key("address")));
    Ok(limits)
}

/// The fresh reports of all replicas, added up, busiest first.
pub async fn busiest(redis: &Redis, namespace: &Name) -> Result<Vec<KeyTraffic>> {
    let mut reports: Vec<Report> = redis.json_values(&reports_key(namespace)).await?;
    reports.retain(|report| now().saturating_sub(report.at) < REPORT_TTL);
    let mut merged: BTreeMap<_, KeyTraffic> = BTreeMap::new();
    for busy in reports.into_iter().flat_map(|report| report.busiest) {
        let add = |sum: &mut KeyTraffic| {
            sum.requests_per_second += busy.requests_per_second;
            sum.refused_per_second += busy.refused_per_second;
            sum.remaining = sum.remaining.min(busy.remaining);
        };
        let key = (busy.limit.clone(), describe(&busy.subject));
        merged.entry(key).and_modify(add).or_insert(busy);
    }
    let mut busiest: Vec<KeyTraffic> = merged.into_values().collect();
    busiest.sort_by(|a, b| b.requests_per_second.total_cmp(&a.requests_per_second));
    Ok(busiest)
}
