//! What the clients and the application saw. The promises are judged by this alone.

use std::{collections::BTreeSet, time::Duration};

use weir_core::http::Answer;

/// Since the run began.
pub type Time = Duration;
pub type CallId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ask {
    Reading,
    Order { key: Option<u8>, payload: u8 },
    GetItem { id: u8, meta: bool, backend: u8 },
    PutItem { id: u8 },
    Limited(Limited),
}

/// A request that is about one kind of limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limited {
    /// Takes a slot.
    Job,
    /// Counts only if it is wrong, and may earn a ban.
    Guess { is_right: bool },
    /// Costs what its answer says, of a calendar quota.
    Prompt { tokens: u8 },
    /// Waits for its turn.
    Paced,
    /// Is counted by the name in its body. The service has an override for one name.
    Login,
    /// Comes in such numbers that it gets leases.
    Ping,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub user: &'static str,
    /// Anybody can claim to be a user, but only with a credential of their own.
    pub credential: String,
    pub ask: Ask,
    pub body: Vec<u8>,
    pub has_trailers: bool,
}

#[derive(Debug)]
pub enum Ending {
    Answered(Answer),
    /// The client hung up, the proxy crashed, or the response was cut short.
    Broken,
}

#[derive(Debug)]
pub struct Call {
    pub request: Request,
    /// Which Envoy process took it. One that restarts is another.
    pub process: usize,
    pub arrived: Time,
    /// It was made after all faults had ended.
    pub is_final: bool,
    pub ending: Option<Ending>,
    /// `weir.verdict`, as an access log shows it.
    pub verdict: String,
    /// How long the filter held it after the client had sent all of it.
    pub held_for: Duration,
    /// Envoy has tried to send it, and has not said that it failed to connect.
    pub may_have_been_sent: bool,
    /// The filter was given all of the application's answer.
    pub answer_reached_filter: bool,
    /// Each time that the application ran it: what it got as the body, and what it answered.
    pub runs: Vec<(Vec<u8>, Answer)>,
}

impl Call {
    pub fn answer(&self) -> Option<&Answer> {
        match &self.ending {
            Some(Ending::Answered(answer)) => Some(answer),
            _ => None,
        }
    }
}

#[derive(Debug, Default)]
pub struct History {
    pub calls: Vec<Call>,
    /// Each item's id, with when a version of it was committed.
    pub commits: Vec<(u8, Time)>,
    /// The Envoy processes that the service has failed, or that were too busy to hear it.
    pub cut_off: BTreeSet<usize>,
    /// Those for which it has been down, and not merely slow or short of a replica.
    pub in_outage: BTreeSet<usize>,
    pub most_jobs_at_once: usize,
    pub has_crashed: bool,
    pub has_stalled: bool,
}

impl History {
    /// 0 if the item did not exist yet.
    pub fn version_at(&self, id: u8, time: Time) -> usize {
        self.commits.iter().filter(|&&(other, committed)| other == id && committed <= time).count()
    }
}
