//! Which parts of Redis are at work: answers probes, and keeps calls away from a part that hangs.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::{Duration, Instant},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use tokio::time::{timeout, timeout_at};
use weir_core::{lru::Lru, outage::Probe};

use crate::{Error, Redis, Result};

/// A success this recent answers a probe.
const JUST_NOW: Duration = Duration::from_millis(300);
/// A call that left just before its deadline says nothing about Redis, so it gets this long.
const MIN_OVERDUE: Duration = Duration::from_millis(100);
const MAX_BYTES: usize = 4 << 20;

/// The slots that one connection has been used for lately.
pub struct Slots {
    redis: Redis,
    by_probe_key: Mutex<Lru<String, Arc<Slot>>>,
}

/// What one namespace keeps in one Cluster slot, or in a Redis that is no Cluster.
pub struct Slot {
    redis: Redis,
    probe_key: String,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    last_success: Option<Instant>,
    /// A call has failed, and nothing has been written since.
    refuses_writes: bool,
    overdue_calls: usize,
    probing_write: Option<Shared<BoxFuture<'static, Result<()>>>>,
}

/// What a call that succeeded has shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

impl Slots {
    pub fn new(redis: Redis) -> Self {
        Self { redis, by_probe_key: Mutex::new(Lru::new(MAX_BYTES)) }
    }

    /// The slot of the keys that start with `prefix`.
    pub fn get(&self, prefix: String) -> Arc<Slot> {
        let probe_key = prefix + "probe";
        let mut slots = self.by_probe_key.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(slot) = slots.get(&probe_key) {
            return slot.clone();
        }
        let heap = size_of::<Slot>() + 2 * probe_key.len();
        let (redis, state) = (self.redis.clone(), Mutex::default());
        let slot = Arc::new(Slot { redis, probe_key: probe_key.clone(), state });
        slots.insert(probe_key, slot.clone(), heap);
        slot
    }
}

impl Slot {
    /// Ends by the deadline. The call is not begun if that has passed, or another is overdue.
    pub async fn call<T: Send + 'static>(
        self: Arc<Self>,
        deadline: Option<Instant>,
        call: impl Future<Output = Result<(T, Access)>> + Send + 'static,
    ) -> Result<T> {
        let (slot, began) = (Arc::downgrade(&self), Instant::now());
        let mut call = Box::pin(async move {
            let reply = call.await;
            if let Some(slot) = slot.upgrade() {
                slot.note(reply.as_ref().ok().map(|(_, access)| *access));
            }
            reply.map(|(reply, _)| reply)
        });
        let Some(deadline) = deadline else { return call.await };
        if deadline <= began {
            return Err(Error::redis("not asked, because the deadline had passed"));
        }
        if self.state().overdue_calls > 0 {
            return Err(Error::redis("not asked, because an earlier call is overdue"));
        }
        if let Ok(reply) = timeout_at(deadline.into(), &mut call).await {
            return reply;
        }
        let (slot, overdue_at) = (Arc::downgrade(&self), began + MIN_OVERDUE);
        if overdue_at <= Instant::now() {
            tokio::spawn(Overdue::new(slot).watch(call));
        } else {
            tokio::spawn(async move {
                if timeout_at(overdue_at.into(), &mut call).await.is_err() {
                    Overdue::new(slot).watch(call).await;
                }
            });
        }
        Err(Error::redis("no answer by the deadline"))
    }

    /// See [`Probe`].
    pub async fn probe(self: Arc<Self>) -> Result<()> {
        if self.has_just_served() {
            return Ok(());
        }
        match timeout(Probe::STORE_TIMEOUT, self.probing_write()).await {
            Ok(written) => written,
            // The write may be queued behind work that is getting done.
            Err(_) if self.has_just_served() => Ok(()),
            Err(_) => Err(Error::redis(format!("no answer within {:?}", Probe::STORE_TIMEOUT))),
        }
    }

    /// For a slot whose real work is only reads.
    pub fn note_success(&self) {
        self.state().last_success = Some(Instant::now());
    }

    /// `None` is a failure. A Redis that is full still gives refusals, since they write nothing, so
    /// after a failure only a write shows that it is at work.
    fn note(&self, access: Option<Access>) {
        let mut state = self.state();
        if access != Some(Access::Read) {
            state.refuses_writes = access.is_none();
        }
        if !state.refuses_writes {
            state.last_success = Some(Instant::now());
        }
    }

    fn has_just_served(&self) -> bool {
        self.state().last_success.is_some_and(|at| at.elapsed() < JUST_NOW)
    }

    /// The write that is outstanding, or a new one. It goes on when nobody waits for it.
    fn probing_write(self: &Arc<Self>) -> Shared<BoxFuture<'static, Result<()>>> {
        let mut state = self.state();
        if let Some(write) = state.probing_write.as_ref().filter(|write| write.peek().is_none()) {
            return write.clone();
        }
        let (slot, redis) = (Arc::downgrade(self), self.redis.clone());
        let command = redis::cmd("SET").arg((&self.probe_key, "", "PX", 1000)).clone();
        let write = async move {
            let written = redis.run::<()>(&command).await;
            if let Some(slot) = slot.upgrade() {
                slot.note(written.is_ok().then_some(Access::Write));
            }
            written
        };
        let write = state.probing_write.insert(write.boxed().shared());
        tokio::spawn(write.clone());
        write.clone()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// While one of these lives, its slot fails fast.
struct Overdue(Weak<Slot>);

impl Overdue {
    fn new(slot: Weak<Slot>) -> Self {
        if let Some(slot) = slot.upgrade() {
            slot.state().overdue_calls += 1;
        }
        Self(slot)
    }

    /// Lasts until Redis answers the call or a probing write, or fails one without delay.
    async fn watch<T>(self, call: impl Future<Output = Result<T>>) {
        let mut is_silent = call.await.is_err();
        while is_silent && let Some(write) = self.0.upgrade().map(|slot| slot.probing_write()) {
            let began = Instant::now();
            is_silent = write.await.is_err() && began.elapsed() >= MIN_OVERDUE;
        }
    }
}

impl Drop for Overdue {
    fn drop(&mut self) {
        if let Some(slot) = self.0.upgrade() {
            slot.state().overdue_calls -= 1;
        }
    }
}
