//! Asks `weir serve`, in batches.
//!
//! A callout for each request would cost more than all the rest of the filter. So each operation
//! joins the queue of its lane. A batch that may have been applied is never sent again.

use std::{
    cell::{Cell, RefCell},
    fmt,
    rc::Rc,
    time::Duration,
};

use futures_channel::oneshot;
use strum::IntoStaticStr;
use weir_core::{
    config::{self, Name},
    http::{Answer, Headers},
    idempotency::Delivery,
    time::{self, Instant},
    wire::{self, Frame, Lane, Operation, WireError},
};

use super::{
    callouts::{CalloutError, Callouts},
    executor::Executor,
    metrics::{Metrics, Outcome},
    queue::{Queue, Unanswered, Waiter},
    warnings::Warnings,
};
use crate::host::{abi::Callout, clock, vm};

/// A batch that no replica accepted is sent again, and the load balancer picks anew.
const MAX_ATTEMPTS: usize = 5;
/// How long an operation is sent again while replies have no room for it.
const ASK_AGAIN_FOR: Duration = Duration::from_secs(1);

#[derive(IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
enum BatchOutcome {
    Answered,
    Failed,
}

impl Outcome for BatchOutcome {
    const FAMILY: &str = "callout";
}

pub struct Service {
    namespace: Name,
    cluster: String,
    pub timeout: Duration,
    /// Opens this namespace at the service.
    pub token: Option<String>,
    /// When a batch of any lane was last answered.
    pub(super) last_answered: Cell<Instant>,
    queues: RefCell<Vec<Queue>>,
    callouts: Rc<Callouts>,
    metrics: Rc<Metrics>,
    warnings: Rc<Warnings>,
}

impl Service {
    pub(super) fn new(
        namespace: Name,
        settings: &config::Service,
        callouts: Rc<Callouts>,
        metrics: Rc<Metrics>,
        warnings: Rc<Warnings>,
    ) -> Self {
        Self {
            namespace,
            cluster: settings.cluster.clone(),
            timeout: settings.timeout.duration(),
            token: vm::environment_variable(&settings.token_env),
            last_answered: Cell::default(),
            queues: RefCell::default(),
            callouts,
            metrics,
            warnings,
        }
    }

    /// Ends within twice the lane's timeout: once in the queue, and once in flight.
    pub async fn ask<O: Operation>(&self, operation: &O) -> Result<O::Reply, Unanswered> {
        let (lane, deadline) = (operation.lane(), clock::now() + ASK_AGAIN_FOR);
        loop {
            let frame = self.enqueue(lane, wire::encode(operation))?;
            let frame = frame.await.unwrap_or(Err(Unanswered::Failed))?;
            match wire::decode(&frame) {
                Ok(Frame::Reply(reply)) => return Ok(reply),
                Ok(Frame::Again) if clock::now() < deadline => {}
                Ok(Frame::Again) => return Err(Unanswered::Overloaded),
                Ok(Frame::Failed(reason)) => return Err(self.report(lane, &reason)),
                Err(error) => return Err(self.report(lane, &error)),
            }
        }
    }

    #[cold]
    fn report(&self, Lane { path, .. }: Lane, reason: &dyn fmt::Display) -> Unanswered {
        self.warnings.warn(path, format_args!("{path} failed: {:?}", reason.to_string()));
        Unanswered::Failed
    }

    #[inline(never)]
    fn enqueue(
        &self,
        lane: Lane,
        operation: Vec<u8>,
    ) -> Result<oneshot::Receiver<Result<Vec<u8>, Unanswered>>, Unanswered> {
        let (waiter, frame) = oneshot::channel();
        self.with_queue(lane, |queue| queue.push(operation, waiter)).map(|()| frame)
    }

    pub(super) fn can_send(&self) -> bool {
        self.queues.borrow().iter().any(Queue::can_send)
    }

    pub(super) fn send_batches(self: &Rc<Self>, executor: &Executor) {
        for queue in self.queues.borrow_mut().iter_mut() {
            while queue.can_send() {
                let (lane, timeout) = (queue.lane, self.timeout_of(queue.lane));
                let mut body = wire::begin_batch(&self.namespace, time::micros(timeout));
                let waiters = queue.take_batch(&mut body, timeout);
                if !waiters.is_empty() {
                    executor.spawn(self.clone().send_batch(lane, body, waiters));
                }
            }
        }
    }

    async fn send_batch(self: Rc<Self>, lane: Lane, body: Vec<u8>, waiters: Vec<Waiter>) {
        let reply = self.call(self.callout(lane, body).into()).await;
        let frames = match &reply {
            Ok(Answer { status: 200, body, .. }) => {
                wire::split_reply(body, waiters.len()).map_err(BatchError::Unreadable)
            }
            Ok(refusal) => Err(BatchError::Refused(refusal)),
            Err(CalloutError::Reset) => Err(BatchError::Reset),
            Err(CalloutError::NotSent) => Err(BatchError::NotSent { cluster: &self.cluster }),
        };
        self.with_queue(lane, |queue| queue.finish_batch(frames.is_ok()));
        match frames {
            Ok(frames) => {
                self.last_answered.set(clock::now());
                self.metrics.count(lane.kind(), BatchOutcome::Answered);
                let pairs = waiters.into_iter().zip(frames);
                pairs.for_each(|(waiter, frame)| drop(waiter.send(Ok(frame.to_vec()))));
            }
            Err(error) => {
                self.metrics.count(lane.kind(), BatchOutcome::Failed);
                let path = lane.path;
                self.warnings
                    .warn(path, format_args!("the service did not answer {path}: {error}"));
                waiters.into_iter().for_each(|waiter| drop(waiter.send(Err(error.cause()))));
            }
        }
    }

    async fn call(&self, callout: Rc<Callout>) -> Result<Answer, CalloutError> {
        let deadline = clock::now() + callout.timeout;
        for _ in 0..MAX_ATTEMPTS {
            let mut reply = self.callouts.call(callout.clone()).await?;
            if reply.status != 503 || Delivery::of_detached(&mut reply) != Delivery::NeverSent {
                return Ok(reply);
            }
            if clock::now() >= deadline {
                break;
            }
        }
        Err(CalloutError::NotSent)
    }

    fn callout(&self, lane: Lane, body: Vec<u8>) -> Callout {
        let mut headers = Headers::from_iter([
            (":method", "POST"),
            (":path", lane.path),
            (":authority", "weir"),
            ("content-type", wire::CONTENT_TYPE),
        ]);
        if let Some(token) = &self.token {
            headers.add(wire::TOKEN_HEADER, token.as_str());
        }
        Callout { cluster: self.cluster.clone(), timeout: self.timeout_of(lane), headers, body }
    }

    fn timeout_of(&self, lane: Lane) -> Duration {
        self.timeout.max(lane.min_timeout)
    }

    fn with_queue<T>(&self, lane: Lane, act: impl FnOnce(&mut Queue) -> T) -> T {
        let mut queues = self.queues.borrow_mut();
        match queues.iter_mut().find(|queue| queue.lane == lane) {
            Some(queue) => act(queue),
            None => act(queues.push_mut(Queue::new(lane))),
        }
    }
}

enum BatchError<'e> {
    NotSent { cluster: &'e str },
    Reset,
    Refused(&'e Answer),
    Unreadable(WireError),
}

impl BatchError<'_> {
    fn cause(&self) -> Unanswered {
        match self {
            Self::NotSent { .. } => Unanswered::NotSent,
            // A service that sheds a batch, or is too old to know its kind, is not down.
            Self::Refused(Answer { status: 404 | 429, .. }) => Unanswered::Overloaded,
            Self::Reset | Self::Refused(_) | Self::Unreadable(_) => Unanswered::Failed,
        }
    }
}

impl fmt::Display for BatchError<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotSent { cluster } => {
                write!(f, "the cluster {cluster:?} is unknown or unreachable")
            }
            Self::Reset => f.write_str("the call was reset"),
            Self::Refused(Answer { status, body, .. }) => {
                let text = String::from_utf8_lossy(body.get(..300).unwrap_or(body));
                write!(f, "{status} {}", text.replace(char::is_control, " "))
            }
            Self::Unreadable(error) => error.fmt(f),
        }
    }
}
