//! The clients: what they ask, how they send it, and when they hang up.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use weir_core::http::Headers;

use super::{
    history::{Ask, Call, CallId, Limited, Request},
    scenario::{BUFFER_BYTES, MAX_PINGS, USERS},
    world::{Piece, StreamId, WorkerId, World},
};
use crate::host::abi::Side;

/// Ids from 1. The first two exist from the start, and the last never does.
const ITEMS: u8 = 5;

impl World {
    /// Few users, keys and ids, so that requests often meet.
    pub fn plan_requests(&mut self, during: u64) {
        self.history.commits.extend([(1, Duration::ZERO), (2, Duration::ZERO)]);
        for id in 3..ITEMS {
            let delay = self.millis(0..during);
            // Another program inserts the row, unless a client already has.
            self.after(delay, move |world| {
                if world.history.version_at(id, world.now.get()) == 0 {
                    world.history.commits.push((id, world.now.get()));
                }
            });
        }
        let kinds =
            Vec::from_iter((0..3).map(|_| self.rng.choice([0, 0, 1, 1, 2, 2, 3, 4, 6]).unwrap()));
        for _ in 0..self.rng.usize(5..30) {
            let kind = *self.rng.choice(&kinds).unwrap();
            self.plan_call(kind, during);
        }
        for _ in 0..if self.chance(0.02) { 2 * MAX_PINGS } else { 0 } {
            self.plan_call(5, 600);
        }
        // So many readers that a worker peeks into the cache, and then has some refused.
        for _ in 0..if self.chance(0.03) { 60 } else { 0 } {
            self.plan_call(2, 600);
        }
        // Rarely, a flood at one worker.
        if self.chance(0.01) {
            let worker = self.any_worker();
            for _ in 0..250 {
                let request = self.any_request(0);
                self.call(request, worker, false);
            }
        }
    }

    fn plan_call(&mut self, kind: u8, within_millis: u64) {
        let (delay, request) = (self.millis(0..within_millis), self.any_request(kind));
        self.after(delay, move |world| {
            let worker = world.any_worker();
            world.call(request, worker, false);
        });
    }

    /// With no more faults, each key is retried, each item is read, and each user sends a reading.
    pub fn plan_final_requests(&mut self) {
        self.scenario.faults = Default::default();
        let mut last = BTreeMap::new();
        for call in &self.history.calls {
            match call.request.ask {
                Ask::Order { key: Some(key), .. } if call.request.body.len() < 200 => {
                    let chosen = last.entry((call.request.user, key)).or_insert(call);
                    *chosen = if call.runs.is_empty() { *chosen } else { call };
                }
                Ask::Reading => drop(last.insert((call.request.user, u8::MAX), call)),
                Ask::GetItem { id, .. } => drop(last.insert(("", id), call)),
                _ => {}
            }
        }
        let requests = Vec::from_iter(last.into_values().map(|call| call.request.clone()));
        for (turn, request) in (1..).zip(requests) {
            // One at a time, because a breaker that is still open lets only one through.
            self.after(Duration::from_secs(turn * 10), move |world| {
                let worker = world.any_worker();
                world.call(request, worker, true);
            });
        }
    }

    fn any_request(&mut self, kind: u8) -> Request {
        let user = self.rng.choice(USERS).unwrap();
        let ask = match kind {
            0 => Ask::Reading,
            3 => Ask::Limited(Limited::Job),
            4 => {
                let (is_right, tokens) = (self.chance(0.3), self.rng.u8(..20));
                let kinds =
                    [Limited::Guess { is_right }, Limited::Prompt { tokens }, Limited::Paced];
                Ask::Limited(self.rng.choice(kinds).unwrap())
            }
            5 => Ask::Limited(Limited::Ping),
            6 => Ask::Limited(Limited::Login),
            1 => Ask::Order {
                key: self.chance(0.9).then(|| self.rng.u8(..2)),
                payload: self.chance(0.1).into(),
            },
            _ if self.chance(0.2) => Ask::PutItem { id: self.rng.u8(1..ITEMS) },
            _ => Ask::GetItem {
                id: if self.rng.bool() { 1 } else { self.rng.u8(1..=ITEMS) },
                meta: self.chance(0.2),
                backend: self.chance(0.2).into(),
            },
        };
        let body = match ask {
            Ask::Limited(Limited::Login) => {
                let name = if self.rng.bool() { user.to_uppercase() } else { user.to_owned() };
                format!("{{\"name\":\"{name}\"}}").into()
            }
            Ask::GetItem { .. } | Ask::Limited(_) => Vec::new(),
            Ask::Order { payload, .. } if self.chance(0.95) => {
                format!("{{\"item\":{payload}}}").into()
            }
            _ => {
                (0..self.rng.choice([0, 300, 2 * BUFFER_BYTES]).unwrap()).map(|n| n as u8).collect()
            }
        };
        let body = if body.is_empty() && kind == 1 { vec![b'x'; 300] } else { body };
        let credential =
            if self.chance(0.1) { "Bearer mallory".into() } else { format!("Bearer {user}") };
        Request { user, credential, ask, has_trailers: !body.is_empty() && self.chance(0.1), body }
    }

    fn call(&mut self, request: Request, worker: WorkerId, is_final: bool) {
        let call = self.history.calls.len();
        let Request { user, credential, ask, .. } = &request;
        self.note(format_args!("call {call} at worker {worker}: {user} ({credential}) {ask:?}"));
        let mut headers = headers(call, &request);
        if !request.body.is_empty() && self.rng.bool() {
            headers.add("content-length", request.body.len().to_string());
        }
        let pieces = self.cut(headers, &request.body, request.has_trailers);
        self.history.calls.push(Call {
            request,
            process: self.workers[worker].host.process.id,
            arrived: self.now.get(),
            is_final,
            ending: None,
            verdict: String::new(),
            held_for: Duration::ZERO,
            may_have_been_sent: false,
            answer_reached_filter: false,
            runs: Vec::new(),
        });
        self.on_worker(worker, Duration::ZERO, move |world| {
            let id = world.open_request(call, worker, BTreeMap::new());
            world.send(id, pieces);
            if world.chance(world.scenario.faults.hang_ups) {
                let delay =
                    if world.rng.bool() { world.millis(0..15) } else { world.millis(0..400) };
                world.on_worker(worker, delay, move |world| match world.rng.u8(..4) {
                    0 => world.fail(id, 408, "stream_idle_timeout"),
                    _ => world.break_stream(id),
                });
            }
        });
    }

    /// Opens a stream, with what Envoy knows before any filter runs.
    pub fn open_request(
        &mut self,
        call: CallId,
        worker: WorkerId,
        properties: BTreeMap<String, Vec<u8>>,
    ) -> StreamId {
        let id = self.open_stream(call, worker, properties);
        let is_second =
            matches!(self.history.calls[call].request.ask, Ask::GetItem { backend: 1, .. });
        self.set_property(id, "source.address", "192.0.2.1:4000");
        self.set_property(id, "xds.route_name", if is_second { "second" } else { "first" });
        self.set_property(id, "upstream.request_attempt_count", 0_u64.to_le_bytes());
        id
    }

    fn send(&mut self, id: StreamId, mut pieces: VecDeque<Piece>) {
        let Some(piece) = pieces.pop_front().filter(|_| self.is_proxying(id)) else { return };
        self.streams[id].sent_at = piece.is_last().then(|| self.now.get());
        self.deliver(id, Side::Request, piece);
        let is_slow = self.chance(self.scenario.faults.slow_clients);
        let delay = if is_slow { self.millis(0..20_000) } else { self.latency() };
        self.on_worker(self.streams[id].worker, delay, move |world| world.send(id, pieces));
    }
}

fn headers(call: CallId, request: &Request) -> Headers {
    let mut headers = Headers::from_iter([
        (":authority", "shop"),
        ("x-request-id", &call.to_string()),
        ("x-user", request.user),
        ("authorization", &request.credential),
    ]);
    let (method, path) = match request.ask {
        Ask::Reading => ("POST", "/readings".to_owned()),
        Ask::Order { key, .. } => {
            key.inspect(|key| headers.add("idempotency-key", key.to_string()));
            ("POST", "/orders".to_owned())
        }
        Ask::GetItem { id, meta, backend } => {
            headers.add("x-backend", backend.to_string());
            ("GET", format!("/items/{id}{}", if meta { "?view=meta" } else { "" }))
        }
        Ask::PutItem { id } => ("PUT", format!("/items/{id}")),
        Ask::Limited(Limited::Job) => ("GET", "/jobs".to_owned()),
        Ask::Limited(Limited::Guess { .. }) => ("GET", "/guesses".to_owned()),
        Ask::Limited(Limited::Prompt { .. }) => ("GET", "/tokens".to_owned()),
        Ask::Limited(Limited::Paced) => ("GET", "/paced".to_owned()),
        Ask::Limited(Limited::Login) => ("POST", "/logins".to_owned()),
        Ask::Limited(Limited::Ping) => ("GET", "/pings".to_owned()),
    };
    headers.add(":method", method);
    headers.add(":path", path);
    headers
}
