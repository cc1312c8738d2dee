//! A model of `weir serve` and its stores, on core's own arithmetic, bloom and wire format.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use weir_core::{
    digest::ShortDigest,
    idempotency::{Claim, Decision, Outcome, Owner, Record, Settle, State},
    limits::{self, Charges, Counter, Quota, Ruling, Wait},
    lookups::{
        CachePeek, CacheRead, CacheWrite, Cached, Check, Fill, Pages, PagesReply, Presence,
        bloom::{Bloom, Layout},
    },
    mqtt::presence::{self, Report},
    outage::Probe,
    tags::registry::{Changed, Changes, Device, Find},
    time::micros,
    wire::{self, Frame, Operation},
};

use super::{
    history::{History, Time},
    scenario::OVERRIDDEN_USER,
};

const FILL_TIMEOUT: Duration = Duration::from_secs(3);
const FENCE_TIMEOUT: Duration = Duration::from_secs(300);
/// The bloom holds it from the start, as it would hold a row that was deleted.
const DELETED_ITEM: &str = "4";

struct Claimed {
    claim: Claim,
    deadline: Time,
    state: State,
}

#[derive(Default)]
struct Document {
    /// A fill is stored only under the version that its miss was given.
    version: u128,
    variants: BTreeMap<ShortDigest, Variant>,
    fences: BTreeMap<[u8; 16], Time>,
}

enum Variant {
    Filling { until: Time },
    Stored { since: Time, until: Time, detail: Vec<u8>, meta: Option<Vec<u8>> },
}

/// What becomes of each operation in a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    Answers,
    FailsBeforeApplying,
    FailsAfterApplying,
}

pub struct Service {
    /// Each with its limit.
    counters: BTreeMap<ShortDigest, (Counter, String, Quota)>,
    /// The MQTT connections that were last reported open.
    pub online: BTreeSet<[u8; 8]>,
    claims: BTreeMap<ShortDigest, Claimed>,
    released: BTreeSet<Owner>,
    bloom: Bloom,
    documents: BTreeMap<ShortDigest, Document>,
    now: Time,
}

impl Service {
    pub fn new() -> Self {
        let (counters, online, claims, released, documents, now) = Default::default();
        Self { counters, online, claims, released, bloom: Self::build_bloom(0), documents, now }
    }

    pub fn rebuild_bloom(&mut self, seed: u64) {
        self.bloom = Self::build_bloom(seed);
    }

    fn build_bloom(seed: u64) -> Bloom {
        let mut bloom = Bloom::empty(Layout { seed, pages: 2 });
        bloom.insert(DELETED_ITEM.as_bytes());
        bloom
    }

    pub fn answer(
        &mut self,
        path: &str,
        batch: &[u8],
        store: Store,
        world: (Time, &History),
    ) -> Vec<u8> {
        let history;
        (self.now, history) = world;
        match path {
            Charges::PATH => each(batch, store, |charges| self.charge(charges)),
            Report::PATH => each(batch, store, |report| self.report(report)),
            Probe::PATH => each(batch, store, |_: Probe| {}),
            Changes::PATH => each(batch, store, |since: Changes| Changed {
                devices: (!since.cursor.is_empty()).then(Vec::new),
                cursor: "start".to_owned(),
            }),
            Find::PATH => each(batch, store, find_device),
            Claim::PATH => each(batch, store, |claim| self.claim(claim)),
            Settle::PATH => each(batch, store, |settle| self.settle(settle)),
            Check::PATH => each(batch, store, |check| self.check(check, history)),
            Pages::PATH => each(batch, store, |pages| self.pages(pages)),
            CacheRead::PATH => each(batch, store, |read| self.read(read)),
            CachePeek::PATH => {
                each(batch, store, |CachePeek(read)| self.hit(&read).unwrap_or(Cached::Bypass))
            }
            CacheWrite::PATH => each(batch, store, |write| self.write(write)),
            _ => panic!("the service has no {path}"),
        }
    }

    fn charge(&mut self, mut request: Charges) -> Ruling {
        let now = micros(self.now);
        for charge in request.charges.iter_mut().filter(|it| &*it.limit == "logins") {
            if charge.subject.iter().any(|label| label.value == OVERRIDDEN_USER) {
                charge.quota = Quota::window(1, 24 * 3600 * weir_core::SECOND).unwrap();
            }
        }
        let stored = |key| self.counters.get(key).map_or_default(|it| it.0.clone());
        let mut counters = Vec::from_iter(request.charges.iter().map(|charge| stored(&charge.key)));
        let pairs = counters.iter_mut().zip(&request.charges);
        let mut open =
            Vec::from_iter(pairs.map(|(it, charge)| it.open(charge.quota.terms(now), now)));
        let ruling = limits::decide(&request, &mut open);
        for (counter, charge) in counters.into_iter().zip(request.charges) {
            self.counters.insert(charge.key, (counter, charge.limit.to_string(), charge.quota));
        }
        ruling
    }

    /// How many tokens a limit's keys have spent or hold.
    pub fn used(&self, limit: &str) -> usize {
        let used = |(counter, _, quota): &(Counter, String, Quota)| {
            let now = micros(self.now);
            let verdict = counter.clone().open(quota.terms(now), now).verdict(Wait::None);
            (verdict.size - verdict.remaining) as usize
        };
        self.counters.values().filter(|(_, name, _)| name == limit).map(used).sum()
    }

    fn report(&mut self, Report { connection, state, .. }: Report) {
        match state {
            presence::State::Closed => self.online.remove(&connection),
            _ => self.online.insert(connection),
        };
    }

    fn claim(&mut self, claim: Claim) -> Decision {
        if let Some(Claimed { claim: first, deadline, state }) = self.claims.get(&claim.key.short())
        {
            let is_overdue = *state == State::Running && *deadline <= self.now;
            let state = if is_overdue { State::Unknown } else { state.clone() };
            let (fingerprint, credential) = (first.fingerprint, first.credential);
            return Record { fingerprint, credential, state, expires_in: first.ttl }.judge(&claim);
        }
        // A release can overtake its own claim, which must then lose.
        if self.released.contains(&claim.owner) {
            return Decision::Running;
        }
        let deadline = self.now + Duration::from_micros(claim.deadline);
        self.claims.insert(claim.key.short(), Claimed { claim, deadline, state: State::Running });
        Decision::Won { recovery: false }
    }

    fn settle(&mut self, Settle { claim, outcome }: Settle) {
        let key = claim.key.short();
        let own = self.claims.get_mut(&key).filter(|held| held.claim.owner == claim.owner);
        match (outcome, own) {
            (Outcome::Release, own) => {
                if own.is_some() {
                    self.claims.remove(&key);
                }
                self.released.insert(claim.owner);
            }
            (Outcome::Complete(answer), Some(own)) => own.state = State::Done(answer),
            (Outcome::Unknown, Some(own)) => own.state = State::Unknown,
            (outcome, None) => panic!("{outcome:?} for a claim that was never won"),
        }
    }

    fn check(&mut self, check: Check, history: &History) -> (Presence, u64) {
        // The feed read that makes the bloom fresh.
        for (id, _) in &history.commits {
            self.bloom.insert(id.to_string().as_bytes());
        }
        let exists = history.version_at(check.id.parse().unwrap(), self.now) > 0;
        let presence = match check.missed {
            _ if !self.bloom.may_hold(check.id.as_bytes()) => Presence::Absent,
            Some(_) if !exists => Presence::Missing,
            _ => Presence::Maybe,
        };
        (presence, self.bloom.layout().seed)
    }

    /// One at a time, so that a rebuild can come between them.
    fn pages(&self, Pages { first, .. }: Pages) -> Option<PagesReply> {
        let pages = self.bloom.pages().get(first as usize)?.to_vec();
        Some(PagesReply { layout: self.bloom.layout(), pages })
    }

    fn hit(&self, read: &CacheRead) -> Option<Cached> {
        let (document, now) = (self.documents.get(&read.entry.document)?, self.now);
        let Variant::Stored { since, until, detail, meta } =
            document.variants.get(&read.entry.variant)?
        else {
            return None;
        };
        let answer = if read.meta { meta.as_ref()? } else { detail };
        (*until > now && document.fences.values().all(|&until| until <= now))
            .then(|| Cached::Hit { answer: answer.clone(), age: micros(now - *since) })
    }

    fn read(&mut self, read: CacheRead) -> Cached {
        if let Some(hit) = self.hit(&read) {
            return hit;
        }
        let (entry, now) = (read.entry, self.now);
        let document = self.documents.entry(entry.document).or_default();
        if document.fences.values().any(|&until| until > now) {
            return Cached::Bypass;
        } else if matches!(document.variants.get(&entry.variant), Some(Variant::Filling { until }) if *until > now)
        {
            return Cached::Filling;
        }
        document.variants.insert(entry.variant, Variant::Filling { until: now + FILL_TIMEOUT });
        Cached::Miss(document.version.to_le_bytes())
    }

    fn write(&mut self, write: CacheWrite) {
        let now = self.now;
        match write {
            CacheWrite::Finish { entry, version, fill } => {
                let document = self.documents.entry(entry.document).or_default();
                if document.version.to_le_bytes() != version {
                    return;
                }
                document.variants.remove(&entry.variant);
                if let Fill::Store { variant, ttl, detail, meta } = fill {
                    let until = now + Duration::from_micros(ttl);
                    document
                        .variants
                        .insert(variant, Variant::Stored { since: now, until, detail, meta });
                }
            }
            CacheWrite::Begin { document, writer, .. }
            | CacheWrite::End { document, writer, finished: false, .. } => {
                self.drop_document(document).fences.insert(writer, now + FENCE_TIMEOUT);
            }
            CacheWrite::End { document, writer, finished: true, .. } => {
                self.drop_document(document).fences.remove(&writer);
            }
            other => panic!("no run is large enough for {other:?}"),
        }
    }

    fn drop_document(&mut self, key: ShortDigest) -> &mut Document {
        let document = self.documents.entry(key).or_default();
        document.version += 1;
        document.variants.clear();
        document
    }
}

fn find_device(find: Find) -> Option<Device> {
    let tags = [("site".to_owned(), "north".to_owned())].into();
    (find.id() != "cyd").then(|| Device { id: find.id().to_owned(), tags, online: true })
}

fn each<O: Operation>(batch: &[u8], store: Store, mut apply: impl FnMut(O) -> O::Reply) -> Vec<u8> {
    let operations = wire::decode_batch::<O>(batch).expect("a batch is well formed").operations;
    wire::encode_reply(operations.into_iter().map(|operation| {
        let reply = (store != Store::FailsBeforeApplying).then(|| apply(operation));
        let reply = reply.filter(|_| store == Store::Answers);
        reply.map_or_else(|| Frame::Failed("the store is away".to_owned()), Frame::Reply)
    }))
}
