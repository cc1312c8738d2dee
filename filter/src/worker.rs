//! What the requests of one configuration share on one of Envoy's workers.

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::BTreeMap,
    rc::Rc,
};

use weir_core::{
    MILLISECOND, Micros, SECOND, config::Config, idempotency::Owner, limits::Refusals,
};

use crate::{
    callouts::Callouts,
    executor::Executor,
    host::{self, ContextId, shared::Doorbell},
    idempotency, limits, lookups,
    metrics::Metrics,
    service::Lanes,
    tags,
    timers::Timers,
};

const TICK: Micros = 10 * MILLISECOND;
/// Envoy sends each local reply of a callback from within the one before it, so a few hundred would
/// overflow the VM's stack.
const STREAMS_PER_CALLBACK: usize = 48;
const WARN_AGAIN_AFTER: Micros = 10 * SECOND;

pub struct Worker {
    pub config: Config,
    /// Opens this namespace at the service.
    pub token: Option<String>,
    pub detach_target: idempotency::DetachTarget,
    pub executor: Executor,
    pub timers: Timers,
    pub callouts: Callouts,
    pub lanes: Lanes,
    pub metrics: Metrics,

    pub devices: RefCell<tags::Devices>,
    pub refusals: RefCell<Refusals>,
    pub admitted: limits::Admitted,
    pub replays: RefCell<idempotency::Replays>,
    pub settling: idempotency::Settling,
    pub lookups: lookups::Memory,

    /// Made on first use, because a VM that only checks the config must leave nothing behind.
    doorbell: OnceCell<Option<Doorbell>>,
    rung: Cell<bool>,
    ticking: Cell<bool>,
    last_owner: Cell<u128>,
    warned: RefCell<BTreeMap<&'static str, Micros>>,
}

impl Worker {
    pub fn new(config: Config, random: u128) -> Self {
        Self {
            token: config.service.as_ref().and_then(|s| host::environment_variable(&s.token_env)),
            detach_target: idempotency::DetachTarget::from_environment(),
            executor: Executor::default(),
            timers: Timers::default(),
            callouts: Callouts::default(),
            lanes: Lanes::default(),
            metrics: Metrics::default(),
            devices: tags::Devices::new(config.memory.registry.0).into(),
            refusals: RefCell::default(),
            admitted: limits::Admitted::default(),
            replays: idempotency::Replays::new(config.memory.replays.0).into(),
            settling: idempotency::Settling::default(),
            lookups: lookups::Memory::default(),
            doorbell: OnceCell::new(),
            rung: Cell::new(false),
            ticking: Cell::new(false),
            last_owner: Cell::new(random),
            warned: RefCell::default(),
            config,
        }
    }

    /// Owners count up from a random start, so no two workers anywhere make the same one.
    pub fn new_owner(&self) -> Owner {
        self.last_owner.update(|owner| owner.wrapping_add(1));
        self.last_owner.get().to_le_bytes()
    }

    /// Logs at most once in ten seconds on each topic.
    pub fn warn(&self, topic: &'static str, message: impl FnOnce() -> String) {
        let mut warned = self.warned.borrow_mut();
        if warned.get(topic).is_none_or(|last| host::now() - last >= WARN_AGAIN_AFTER) {
            warned.insert(topic, host::now());
            log::warn!("weir: {}", message());
        }
    }

    pub fn poll_request(&self, stream: ContextId) {
        self.executor.poll(stream.into());
    }

    /// Asks for a root callback if there is work that only it may do.
    pub fn end_callback(&self) {
        self.admitted.write(&self.config.namespace);
        let has_work =
            || self.executor.has_ready() || self.lanes.can_send() || self.callouts.has_unsent();
        if !self.rung.get() && has_work() {
            self.rung.set(true);
            self.doorbell.get_or_init(Doorbell::new).iter().for_each(Doorbell::ring);
        }
        self.start_ticking();
    }

    /// Ends a root callback: does what can be done, and asks for another callback for the rest.
    pub fn run(self: &Rc<Self>) {
        let mut turns = STREAMS_PER_CALLBACK;
        loop {
            self.executor.run_ready(&mut turns);
            self.send_batches();
            self.callouts.send();
            if turns == 0 || !self.executor.has_ready() {
                return self.end_callback();
            }
        }
    }

    pub fn on_doorbell(&self) {
        self.rung.set(false);
    }

    /// An idle proxy does not tick.
    pub fn on_tick(&self) {
        if !self.needs_ticks() {
            self.ticking.set(false);
            host::tick_every(0);
        }
        self.timers.wake_due();
        self.metrics.flush();
    }

    pub fn is_idle(&self) -> bool {
        self.executor.is_idle()
    }

    fn needs_ticks(&self) -> bool {
        // Ready tasks too, because the doorbell no longer reaches a VM that is being replaced.
        !self.timers.is_empty() || self.metrics.is_dirty() || self.executor.has_ready()
    }

    fn start_ticking(&self) {
        if !self.ticking.get() && self.needs_ticks() {
            self.ticking.set(true);
            host::tick_every(TICK);
        }
    }
}
