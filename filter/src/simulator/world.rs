//! All the state of one run, and the agenda of what is to happen in it.
//!
//! The other files each add one party's behaviour to [`World`].

use std::{
    cell::Cell,
    collections::{BTreeMap, VecDeque},
    fmt,
    ops::Range,
    rc::Rc,
    time::Duration,
};

use fastrand::Rng;
use weir_core::http::{Answer, Headers};

use super::{
    history::{CallId, History, Time},
    host::{Process, SimulatedHost},
    mqtt::state::MqttConnection,
    scenario::Scenario,
    service::Service,
};
use crate::{
    entry::{HttpFilter, Root, Vm},
    host::abi::{CalloutId, ContextId},
};

pub type WorkerId = usize;
pub type StreamId = usize;
type Happening = Box<dyn FnOnce(&mut World)>;

/// By then every retry has given up, and so nothing may be left to happen.
const END_OF_TIME: Time = Duration::from_secs(3600);

pub struct World {
    pub scenario: Scenario,
    pub filter_json: String,
    pub rng: Rng,
    pub history: History,
    pub service: Service,
    /// Until then the service answers nothing.
    pub silent_until: Time,
    /// What becomes of every second batch.
    pub lost_replica: Option<LostReplica>,
    pub processes: Vec<Rc<Process>>,
    pub workers: Vec<Worker>,
    pub streams: Vec<HttpStream>,
    pub connections: Vec<MqttConnection>,
    pub now: Rc<Cell<Time>>,
    /// Kept only if it is `Some`.
    pub trace: Option<Vec<String>>,
    agenda: BTreeMap<(Time, u64), Happening>,
    planned: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum LostReplica {
    Killed,
    Frozen,
}

pub struct Worker {
    pub host: Rc<SimulatedHost>,
    pub vm: Vm,
    pub roots: BTreeMap<ContextId, RootContext>,
    /// The root that new streams get.
    pub current_root: ContextId,
    pub last_context: ContextId,
    /// The root that started each callout that is in flight.
    pub callouts: BTreeMap<CalloutId, ContextId>,
    pub batches_sent: usize,
    pub stalled_until: Time,
    pub has_crashed: bool,
}

pub struct RootContext {
    pub filter: Root,
    pub streams: usize,
    pub tick_period: Duration,
    pub has_tick_planned: bool,
    /// How many ticks have come since anything else happened.
    pub idle_ticks: u32,
    /// Envoy has asked it to end.
    pub is_closing: bool,
    /// A new module has replaced its VM, so once it is closing no queue wakes it.
    pub is_in_old_vm: bool,
}

/// A part of a request or a response, with whether it is the last.
#[derive(Clone, Debug)]
pub enum Piece {
    Headers(Headers, bool),
    Body(Vec<u8>, bool),
    Trailers,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Iteration {
    #[default]
    Continuing,
    Stopped,
    /// The filter gets nothing more until it resumes.
    StoppedAll,
}

/// One direction of a stream, as it passes the filter.
#[derive(Default)]
pub struct Direction {
    pub iteration: Iteration,
    pub backlog: VecDeque<Piece>,
    /// The filter has been given the last piece.
    pub has_ended: bool,
    /// It paused the latest chunk.
    pub is_buffering: bool,
    /// How much of the body has arrived.
    pub length: u64,
}

pub struct HttpStream {
    pub call: CallId,
    pub worker: WorkerId,
    pub context: ContextId,
    /// `None` once the stream is over.
    pub filter: Option<HttpFilter>,
    pub directions: [Direction; 2],
    /// When the client sent the last of its request.
    pub sent_at: Option<Time>,
    /// What has passed the filter, towards the application and towards the client.
    pub forwarded: (Headers, Vec<u8>),
    /// What the router would send again.
    pub routers_copy: Vec<u8>,
    pub received: Answer,
    pub has_response: bool,
    /// Nothing more comes from the application, or goes to it.
    pub is_answered_locally: bool,
}

impl World {
    pub fn new(seed: u64, keeps_trace: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let scenario = Scenario::new(&mut rng);
        Self {
            filter_json: scenario.filter.json(),
            trace: keeps_trace.then(|| vec![format!("{scenario:?}")]),
            scenario,
            rng,
            history: History::default(),
            service: Service::new(),
            silent_until: Time::ZERO,
            lost_replica: None,
            processes: Vec::new(),
            workers: Vec::new(),
            streams: Vec::new(),
            connections: Vec::new(),
            now: Rc::default(),
            agenda: BTreeMap::new(),
            planned: 0,
        }
    }

    pub fn run_until_quiet(&mut self) {
        while let Some(((time, _), happening)) = self.agenda.pop_first() {
            assert!(time < END_OF_TIME, "the filter never comes to rest");
            self.now.set(time);
            happening(self);
        }
    }

    pub fn after(&mut self, delay: Duration, happening: impl FnOnce(&mut Self) + 'static) {
        self.planned += 1;
        self.agenda.insert((self.now.get() + delay, self.planned), Box::new(happening));
    }

    /// As [`Self::after`], for something that a worker does. It waits while the worker is stalled.
    pub fn on_worker(
        &mut self,
        worker: WorkerId,
        delay: Duration,
        happening: impl FnOnce(&mut Self) + 'static,
    ) {
        self.on_worker_boxed(worker, delay, Box::new(happening));
    }

    fn on_worker_boxed(&mut self, worker: WorkerId, delay: Duration, happening: Happening) {
        self.after(delay, move |world| {
            let stall = world.workers[worker].stalled_until.saturating_sub(world.now.get());
            if !stall.is_zero() {
                // What has piled up is handled in any order.
                let delay = stall + world.millis(0..1);
                world.on_worker_boxed(worker, delay, happening);
            } else if !world.workers[worker].has_crashed {
                happening(world);
            }
        });
    }

    pub fn chance(&mut self, chance: f32) -> bool {
        self.rng.f32() < chance
    }

    pub fn millis(&mut self, range: Range<u64>) -> Duration {
        Duration::from_micros(self.rng.u64(range.start * 1000..range.end * 1000))
    }

    /// Usually short, and now and then long enough for much else to happen first.
    pub fn latency(&mut self) -> Duration {
        let max = if self.chance(0.1) { 80 } else { 4 };
        self.millis(0..max)
    }

    /// Cuts a message into pieces, anywhere.
    pub fn cut(
        &mut self,
        headers: Headers,
        mut body: &[u8],
        has_trailers: bool,
    ) -> VecDeque<Piece> {
        let mut pieces =
            VecDeque::from([Piece::Headers(headers, body.is_empty() && !has_trailers)]);
        // HTTP/2 may end a stream with an empty frame.
        let ends_empty = !body.is_empty() && !has_trailers && self.chance(0.2);
        while !body.is_empty() {
            let length = if self.chance(0.5) { body.len() } else { self.rng.usize(1..=body.len()) };
            let chunk = body.split_off(..length).unwrap();
            pieces.push_back(Piece::Body(
                chunk.into(),
                body.is_empty() && !has_trailers && !ends_empty,
            ));
        }
        pieces.extend(ends_empty.then(|| Piece::Body(Vec::new(), true)));
        pieces.extend(has_trailers.then_some(Piece::Trailers));
        pieces
    }

    pub fn note(&mut self, what: fmt::Arguments) {
        let now = self.now.get().as_secs_f64();
        self.trace.iter_mut().for_each(|trace| trace.push(format!("{now:11.6} {what}")));
    }
}

impl Piece {
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Headers(_, true) | Self::Body(_, true) | Self::Trailers)
    }
}
