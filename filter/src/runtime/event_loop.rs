//! Drives the tasks of one configuration on one of Envoy's workers.

use std::{
    cell::{Cell, OnceCell},
    fmt,
    mem::DropGuard,
    ops::RangeInclusive,
    pin::pin,
    rc::Rc,
    time::Duration,
};

use weir_core::{
    config::{self, Name},
    wire::Operation,
};

use super::{
    backoff::Backoff,
    callouts::Callouts,
    cohorts::Cohorts,
    executor::Executor,
    metrics::{Gauge, Metrics},
    queue::Unanswered,
    service::Service,
    timers::Timers,
    warnings::Warnings,
};
use crate::host::{
    context,
    shared::TimedLock,
    undocumented::{RootWaker, SpareQueues},
};

const TICK: Duration = Duration::from_millis(10);
/// Envoy sends each local reply of a callback from within the one before it, so a few hundred would
/// overflow the VM's stack.
///
/// Source: `WasmBase::doAfterVmCallActions` in proxy-wasm-cpp-host.
const MAX_STREAMS_PER_CALLBACK: usize = 48;

pub struct Runtime {
    pub executor: Executor,
    pub timers: Timers,
    pub cohorts: Cohorts,
    pub callouts: Rc<Callouts>,
    pub metrics: Rc<Metrics>,
    pub service: Option<Rc<Service>>,
    warnings: Rc<Warnings>,
    /// Tells whoever stops Envoy when no work would be lost.
    pending: Gauge,
    /// How many tasks wait with nothing to lose, as that of an idle connection does.
    resting: Cell<usize>,
    last_token: Cell<u128>,

    /// Made on first use, because a VM that only checks the config must leave nothing behind.
    root_waker: OnceCell<Option<RootWaker>>,
    spare_queues: SpareQueues,
    is_woken: Cell<bool>,
    is_ticking: Cell<bool>,
}

impl Runtime {
    pub fn new(
        namespace: &Name,
        service: Option<&config::Service>,
        random: u128,
        spare_queues: SpareQueues,
    ) -> Self {
        let (callouts, metrics, warnings): (Rc<Callouts>, Rc<Metrics>, Rc<Warnings>) =
            Default::default();
        let connect = |settings| {
            let (callouts, metrics) = (callouts.clone(), metrics.clone());
            Service::new(namespace.clone(), settings, callouts, metrics, warnings.clone()).into()
        };
        Self {
            executor: Executor::default(),
            timers: Timers::default(),
            cohorts: Cohorts::default(),
            service: service.map(connect),
            callouts,
            metrics,
            warnings,
            pending: Gauge::new("weir_pending"),
            resting: Cell::new(0),
            last_token: Cell::new(random),
            root_waker: OnceCell::new(),
            spare_queues,
            is_woken: Cell::new(false),
            is_ticking: Cell::new(false),
        }
    }

    pub async fn ask<O: Operation>(&self, operation: &O) -> Result<O::Reply, Unanswered> {
        self.service.as_ref().ok_or(Unanswered::NotSent)?.ask(operation).await
    }

    pub fn backoff(&self, pauses: RangeInclusive<Duration>, timeout: Duration) -> Backoff<'_> {
        Backoff::new(&self.timers, pauses, timeout)
    }

    /// Keeps a lock held, for other workers to see, for as long as `work` takes.
    pub async fn holding<T>(&self, lock: &TimedLock, work: impl Future<Output = T>) -> T {
        const TERM: Duration = Duration::from_secs(1);
        let mut work = pin!(work);
        loop {
            lock.hold_for(TERM);
            if let Ok(output) = self.timers.timeout(TERM / 4, &mut work).await {
                return output;
            }
        }
    }

    /// While the result lives, its task is left out of `weir_pending`.
    pub fn rest(&self) -> impl Drop {
        self.resting.update(|count| count + 1);
        DropGuard::new(&self.resting, |resting| resting.update(|count| count - 1))
    }

    fn busy_tasks(&self) -> usize {
        self.executor.task_count().saturating_sub(self.resting.get())
    }

    /// As [`Self::unique_token`], for what lasts only as long as a connection.
    pub fn unique_id(&self) -> [u8; 8] {
        self.unique_token().first_chunk().copied().unwrap_or_default()
    }

    /// Logs at most once in ten seconds on each topic.
    pub fn warn(&self, topic: &'static str, message: fmt::Arguments) {
        self.warnings.warn(topic, message);
    }

    /// Tokens count up from a random start, so no two workers anywhere make the same one.
    pub fn unique_token(&self) -> [u8; 16] {
        self.last_token.update(|token| token.wrapping_add(1));
        self.last_token.get().to_le_bytes()
    }

    /// Does the work that only the root context may do, or as much as one callback should.
    pub fn run_in_root(&self) {
        let (_running, mut turns) = (self.cohorts.run(), MAX_STREAMS_PER_CALLBACK);
        loop {
            self.executor.run_ready(&mut turns);
            self.service.iter().for_each(|service| service.send_batches(&self.executor));
            self.callouts.send_unsent();
            if turns == 0 || !self.executor.has_ready() {
                return;
            }
        }
    }

    /// Ends any callback: asks for another in the root context, and for ticks, if they are needed.
    pub fn schedule(&self) {
        if !self.is_woken.get() && self.has_work() {
            self.is_woken.set(true);
            let waker = self.root_waker.get_or_init(|| RootWaker::new(self.spare_queues.clone()));
            waker.iter().for_each(RootWaker::wake);
        }
        if !self.is_ticking.get() && self.needs_ticks() {
            self.start_ticking();
        }
    }

    pub fn start_ticking(&self) {
        self.is_ticking.set(true);
        context::set_tick_period(Some(TICK));
    }

    pub fn on_wake(&self) {
        self.is_woken.set(false);
    }

    /// An idle proxy does not tick.
    pub fn on_tick(&self) {
        if !self.needs_ticks() {
            self.is_ticking.set(false);
            context::set_tick_period(None);
        }
        self.timers.wake_due();
        self.flush_metrics();
    }

    pub fn flush_metrics(&self) {
        self.metrics.flush();
        self.pending.report(self.busy_tasks());
    }

    fn has_work(&self) -> bool {
        self.executor.has_ready()
            || self.service.as_ref().is_some_and(|service| service.can_send())
            || self.callouts.has_unsent()
    }

    /// Work counts too, because a wake no longer reaches a VM that is being replaced.
    fn needs_ticks(&self) -> bool {
        !self.timers.is_empty()
            || self.metrics.is_dirty()
            || self.has_work()
            || self.pending.reported() != self.busy_tasks()
    }
}
