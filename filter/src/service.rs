//! Asks `weir serve`, in batches.
//!
//! A callout for each request would cost more than all the rest of the filter. So operations queue
//! in lanes, and each lane keeps a couple of batches in flight: an idle proxy sends at once, and a
//! busy one batches by itself. No timer is involved, and a batch is never sent twice.

use std::{cell::RefCell, collections::VecDeque, rc::Rc};

use futures_channel::oneshot;
use weir_core::{
    Micros, SECOND,
    breaker::Breaker,
    config,
    http::Headers,
    refusal::{Reason, Refusal},
    wire::{self, Frame, Operation},
};

use crate::{
    callouts::{Call, Failure},
    host,
    worker::Worker,
};

const IN_FLIGHT: usize = 2;
const QUEUED_OPERATIONS: usize = 16_384;
const QUEUED_BYTES: usize = 32 << 20;
const BATCH_BYTES: usize = 1 << 20;
/// The timeout of lanes that no request waits on.
const BACKGROUND_TIMEOUT: Micros = 5 * SECOND;

/// Slow work travels apart, so that it never delays a limit's verdict. A lane carries one kind of
/// operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Limits,
    Devices,
    PostgresClaims,
    RedisClaims,
    PostgresSettlements,
    RedisSettlements,
    Checks,
    Pages,
    CacheReads,
    CacheWrites,
}

impl Lane {
    /// Lanes whose replies can be large take fewer.
    fn batch_size(self) -> usize {
        match self {
            Self::Limits | Self::Devices | Self::Checks => wire::MAX_OPERATIONS,
            _ => 128,
        }
    }

    fn timeout(self, service: &config::Service) -> Micros {
        match self {
            Self::PostgresSettlements
            | Self::RedisSettlements
            | Self::Pages
            | Self::CacheWrites => service.timeout.micros().max(BACKGROUND_TIMEOUT),
            _ => service.timeout.micros(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unanswered {
    /// The service answers, but this proxy has more to ask than it can send.
    Overloaded,
    /// The service is down, or there is none. Nothing was sent.
    NotSent,
    /// The operation may have been applied.
    Failed,
}

impl From<Unanswered> for Refusal {
    fn from(cause: Unanswered) -> Self {
        match cause {
            Unanswered::Overloaded => Reason::Overloaded.because("The proxy has too much to do."),
            _ => Reason::Unavailable.because("A store that this request needs is not answering."),
        }
    }
}

type Waiter = oneshot::Sender<Result<Vec<u8>, Unanswered>>;

struct Queue {
    lane: Lane,
    path: &'static str,
    /// Each encoded operation, with when it was queued.
    waiting: VecDeque<(Vec<u8>, Micros, Waiter)>,
    bytes: usize,
    in_flight: usize,
    last_batch_size: usize,
    breaker: Breaker,
}

#[derive(Default)]
pub struct Lanes(RefCell<Vec<Queue>>);

impl Lanes {
    pub fn can_send(&self) -> bool {
        self.0.borrow().iter().any(Queue::can_send)
    }
}

impl Queue {
    fn new(lane: Lane, path: &'static str) -> Self {
        let (waiting, breaker) = Default::default();
        Self { lane, path, waiting, bytes: 0, in_flight: 0, last_batch_size: 0, breaker }
    }

    /// A batch joins another in flight only once it is as large, or a busy lane would spend every
    /// second callout on the few operations that came first.
    fn can_send(&self) -> bool {
        let enough = if self.in_flight == 0 { 1 } else { self.last_batch_size };
        self.waiting.len() >= enough && self.in_flight < IN_FLIGHT
    }

    /// Why an operation that cannot wait any longer goes unanswered.
    fn shed_as(&self) -> Unanswered {
        if self.breaker.is_failing() { Unanswered::NotSent } else { Unanswered::Overloaded }
    }

    fn push(&mut self, operation: Vec<u8>, waiter: Waiter) -> Result<(), Unanswered> {
        if !self.breaker.admit(host::now()) {
            return Err(Unanswered::NotSent);
        }
        if self.waiting.len() >= QUEUED_OPERATIONS || self.bytes >= QUEUED_BYTES {
            return Err(self.shed_as());
        }
        self.bytes += operation.len();
        self.waiting.push_back((operation, host::now(), waiter));
        Ok(())
    }

    /// Appends a batch to `body`. What has already waited a whole timeout is given up.
    fn take_batch(&mut self, body: &mut Vec<u8>, timeout: Micros) -> Vec<Waiter> {
        let mut waiters = Vec::new();
        while waiters.len() < self.lane.batch_size()
            && body.len() < BATCH_BYTES
            && let Some((operation, queued, waiter)) = self.waiting.pop_front()
        {
            self.bytes -= operation.len();
            if host::now().saturating_sub(queued) >= timeout {
                drop(waiter.send(Err(self.shed_as())));
            } else {
                body.extend(operation);
                waiters.push(waiter);
            }
        }
        waiters
    }

    fn finish_batch(&mut self, answered: bool) {
        self.in_flight -= 1;
        self.breaker.record(answered, host::now());
        if self.breaker.is_open() {
            self.bytes = 0;
            self.waiting
                .drain(..)
                .for_each(|(.., waiter)| drop(waiter.send(Err(Unanswered::NotSent))));
        }
    }
}

impl Worker {
    /// Ends within twice the lane's timeout: once in the queue, and once in flight.
    pub async fn ask<O: Operation>(
        &self,
        lane: Lane,
        operation: &O,
    ) -> Result<O::Reply, Unanswered> {
        self.config.service.as_ref().ok_or(Unanswered::NotSent)?;
        let asked = host::now();
        loop {
            let (waiter, replied) = oneshot::channel();
            self.with_queue(lane, O::PATH, |queue| queue.push(wire::encode(operation), waiter))?;
            let frame = replied.await.unwrap_or(Err(Unanswered::Failed))?;
            match wire::decode(&frame).unwrap_or_else(|error| Frame::Failed(error.to_string())) {
                Frame::Reply(reply) => return Ok(reply),
                Frame::Again if host::now() - asked < SECOND => {}
                Frame::Again => return Err(Unanswered::Overloaded),
                Frame::Failed(reason) => {
                    self.warn(O::PATH, || format!("{} failed: {reason:?}", O::PATH));
                    return Err(Unanswered::Failed);
                }
            }
        }
    }

    pub fn send_batches(self: &Rc<Self>) {
        let Some(service) = &self.config.service else { return };
        for queue in self.lanes.0.borrow_mut().iter_mut() {
            while queue.can_send() {
                let (lane, path, timeout) = (queue.lane, queue.path, queue.lane.timeout(service));
                let mut body = wire::begin_batch(&self.config.namespace, timeout);
                let waiters = queue.take_batch(&mut body, timeout);
                if !waiters.is_empty() {
                    queue.in_flight += 1;
                    queue.last_batch_size = waiters.len();
                    let worker = self.clone();
                    self.executor
                        .spawn(async move { worker.carry(lane, path, body, waiters).await });
                }
            }
        }
    }

    async fn carry(&self, lane: Lane, path: &'static str, body: Vec<u8>, waiters: Vec<Waiter>) {
        let reply = self.post(lane, path, body).await;
        let frames = reply.as_ref().map_err(Clone::clone).and_then(|reply| {
            let frames = wire::split_reply(reply, waiters.len());
            frames.map_err(|error| (Unanswered::Failed, error.to_string()))
        });
        self.with_queue(lane, path, |queue| queue.finish_batch(frames.is_ok()));
        let kind = path.rsplit('/').next().unwrap_or_default();
        self.metrics.count("callout", kind, if frames.is_ok() { "answered" } else { "failed" });
        match frames {
            Ok(frames) => {
                let pairs = waiters.into_iter().zip(frames);
                pairs.for_each(|(waiter, frame)| drop(waiter.send(Ok(frame.to_vec()))));
            }
            Err((cause, reason)) => {
                self.warn(path, || format!("the service did not answer {path}: {reason}"));
                waiters.into_iter().for_each(|waiter| drop(waiter.send(Err(cause))));
            }
        }
    }

    async fn post(
        &self,
        lane: Lane,
        path: &str,
        body: Vec<u8>,
    ) -> Result<Vec<u8>, (Unanswered, String)> {
        let service = self.config.service.as_ref().ok_or((Unanswered::NotSent, String::new()))?;
        let mut headers = Headers::from_iter([
            (":method", "POST"),
            (":path", path),
            (":authority", "weir"),
            ("content-type", wire::CONTENT_TYPE),
        ]);
        if let Some(token) = &self.token {
            headers.add("authorization", ["Bearer ", token].concat());
        }
        let (cluster, timeout) = (service.cluster.clone(), lane.timeout(service));
        match self.callouts.call(Call { cluster, timeout, headers, body }.into()).await {
            Ok(reply) if reply.status == 200 => Ok(reply.body),
            Ok(reply) => {
                let text = String::from_utf8_lossy(reply.body.get(..300).unwrap_or(&reply.body));
                Err((
                    Unanswered::Failed,
                    format!("{} {}", reply.status, text.replace(char::is_control, " ")),
                ))
            }
            Err(Failure::Reset) => Err((Unanswered::Failed, "the call was reset".to_owned())),
            Err(Failure::NotSent) => {
                let reason = format!("the cluster {:?} is unknown or unreachable", service.cluster);
                Err((Unanswered::NotSent, reason))
            }
        }
    }

    fn with_queue<T>(
        &self,
        lane: Lane,
        path: &'static str,
        act: impl FnOnce(&mut Queue) -> T,
    ) -> T {
        let mut queues = self.lanes.0.borrow_mut();
        match queues.iter_mut().find(|queue| queue.lane == lane) {
            Some(queue) => act(queue),
            None => act(queues.push_mut(Queue::new(lane, path))),
        }
    }
}
