//! What the clients saw, compared with what the application received.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt,
    time::Duration,
};

use super::QUOTA;
use crate::Received;

pub const CUT_OFF: &str = "cut off";
pub const HUNG_UP: &str = "hung up";

/// Weir's own deadlines add up to about two seconds here. The rest is for a busy machine.
const DEADLINE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Limited per device.
    Reading,
    /// Keyed.
    Order,
    /// A lookup of a committed row.
    Item,
    /// A lookup of an id that never exists. The application answers it 200, so every 404 is Weir's.
    NoItem,
}

/// What a fault may cost, by the terms of the promises.
#[derive(Clone, Copy, Default)]
pub struct Allowances {
    /// How many times a device's quota may have been granted again.
    pub refills: usize,
    /// Connections may be cut, and the outcome of a request that was in flight may stay unknown.
    pub envoy_ends: bool,
}

#[derive(Clone, Default)]
pub struct Tally {
    counts: BTreeMap<(Kind, String), usize>,
    slowest: Duration,
}

impl Tally {
    pub fn of(&self, kind: Kind, outcome: &str) -> usize {
        self.counts.get(&(kind, outcome.to_owned())).copied().unwrap_or(0)
    }

    /// How many requests of this kind had an outcome that starts so.
    pub fn starting(&self, kind: Kind, prefix: &str) -> usize {
        let counts = self.counts.iter();
        counts.filter(|((k, it), _)| *k == kind && it.starts_with(prefix)).map(|(_, n)| n).sum()
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for ((kind, outcome), count) in &self.counts {
            writeln!(f, "{count:>9}  {kind:?}: {outcome}")?;
        }
        let total: usize = self.counts.values().sum();
        write!(f, "{total:>9}  in all; the slowest took {:.2?}", self.slowest)
    }
}

#[derive(Default)]
pub struct Record {
    pub tally: Tally,
    /// Each distinct answer of the application, with the key or the id that it was given for.
    answers: BTreeSet<(Kind, u64, String)>,
}

impl Record {
    pub fn add(
        &mut self,
        kind: Kind,
        subject: u64,
        outcome: &str,
        answer: Option<String>,
        took: Duration,
    ) {
        *self.tally.counts.entry((kind, outcome.to_owned())).or_default() += 1;
        self.tally.slowest = self.tally.slowest.max(took);
        let answer = answer.filter(|_| matches!(kind, Kind::Order | Kind::Item));
        self.answers.extend(answer.map(|answer| (kind, subject, answer)));
    }

    pub fn judge(&self, received: &[Received], allowances: Allowances) {
        let tally = &self.tally;
        let (device, passed) = most_frequent(received, "x-device");
        let quota = QUOTA * (1 + allowances.refills);
        assert!(passed <= quota, "the device {device} passed {passed} times\n{tally}");

        let (key, runs) = most_frequent(received, "x-order");
        assert_eq!(runs, 1, "the key {key} ran {runs} times\n{tally}");

        // An answer names its run. A key has one run, so its answers cannot differ either.
        for (kind, subject, answer) in &self.answers {
            let run = answer.strip_circumfix(r#"{"run":"#, '}');
            let run = &received[run.expect(answer).parse::<usize>().unwrap() - 1];
            let owner = run.header("x-order").or(run.path.strip_prefix("/items/"));
            assert_eq!(owner, Some(&*subject.to_string()), "{kind:?} got another's answer");
        }

        for (kind, outcome) in tally.counts.keys() {
            assert!(is_allowed(*kind, outcome, allowances), "{kind:?} got {outcome}\n{tally}");
        }
        assert!(tally.slowest < DEADLINE, "a request outlived its deadline\n{tally}");
    }
}

fn is_allowed(kind: Kind, outcome: &str, allowances: Allowances) -> bool {
    match (kind, outcome) {
        (_, CUT_OFF) => allowances.envoy_ends,
        (Kind::Reading, "200" | "429 limit_exceeded")
        | (Kind::Order, "201" | "201 replayed" | HUNG_UP)
        | (Kind::Order, "409 still_running" | "409 outcome_unknown")
        | (Kind::Reading | Kind::Order, "503 unavailable" | "503 overloaded")
        | (Kind::Item, "200")
        | (Kind::NoItem, "200" | "404 not_found") => true,
        _ => false,
    }
}

/// The value of this header that the application saw most often, and how often.
fn most_frequent<'r>(received: &'r [Received], header: &str) -> (&'r str, usize) {
    let mut counts = HashMap::new();
    for value in received.iter().filter_map(|request| request.header(header)) {
        *counts.entry(value).or_default() += 1;
    }
    counts.into_iter().max_by_key(|&(_, count)| count).expect("the application saw none")
}
