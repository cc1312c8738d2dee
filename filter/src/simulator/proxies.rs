//! Envoy's processes, workers and root contexts, and what may befall them.

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use super::{
    history::Ending,
    host::{Effect, Process, SimulatedHost},
    world::{LostReplica, RootContext, Worker, WorkerId, World},
};
use crate::{
    entry::{Root, Vm},
    host::{abi::ContextId, seam},
};

/// Envoy sends each from within the one before it, and overflows its stack at about this many.
const MAX_REPLIES_PER_CALLBACK: usize = 100;

type Mishap = fn(&mut World);

impl World {
    pub fn start_proxy(&mut self) {
        let process = Rc::new(Process {
            id: self.processes.len(),
            now: self.now.clone(),
            uptime: self.millis(1..100_000),
            date: Duration::from_secs(1_800_000_000).into(),
            unreachable: Default::default(),
            rng: self.rng.fork().into(),
            shared_data: Default::default(),
            counters: Default::default(),
        });
        for _ in 0..self.scenario.workers {
            self.workers.push(Worker {
                host: SimulatedHost { process: process.clone(), state: Default::default() }.into(),
                vm: Vm::default(),
                roots: BTreeMap::new(),
                current_root: 0,
                last_context: 0,
                callouts: BTreeMap::new(),
                batches_sent: 0,
                stalled_until: Duration::ZERO,
                has_crashed: false,
            });
            self.configure(self.workers.len() - 1);
        }
        self.processes.push(process);
    }

    pub fn any_worker(&mut self) -> WorkerId {
        let alive = (0..self.workers.len()).filter(|&worker| !self.workers[worker].has_crashed);
        let alive = Vec::from_iter(alive);
        alive[self.rng.usize(..alive.len())]
    }

    /// Plans the faults that are not tied to one request.
    pub fn plan_mishaps(&mut self, during: u64) {
        let faults = &self.scenario.faults;
        let kinds: [(bool, Mishap); 8] = [
            (faults.outages, Self::begin_outage),
            (faults.loses_a_replica, Self::lose_replica),
            (faults.floods, Self::flood),
            (faults.stalls, Self::stall),
            (faults.config_swaps, Self::swap_config),
            (faults.clock_steps, Self::step_clock),
            (faults.crashes, Self::crash),
            (true, |world| world.service.rebuild_bloom(world.rng.u64(..))),
        ];
        for (_, mishap) in kinds.into_iter().filter(|(is_on, _)| *is_on) {
            for _ in 0..self.rng.usize(1..=3) {
                let delay = self.millis(0..during);
                self.after(delay, mishap);
            }
        }
    }

    fn begin_outage(&mut self) {
        let (length, worker) = (self.millis(100..6000), self.any_worker());
        let process = self.workers[worker].host.process.clone();
        let Some(cluster) = self.rng.choice([None, Some("weir"), Some("detach")]).flatten() else {
            self.note(format_args!("the service is silent for {length:?}"));
            self.silent_until = self.now.get() + length;
            // A process that starts later is in it too.
            self.history.in_outage.extend(0..self.processes.len() + 3);
            return;
        };
        self.note(format_args!("process {} loses {cluster} for {length:?}", process.id));
        self.history.cut_off.insert(process.id);
        self.history.in_outage.insert(process.id);
        process.unreachable.borrow_mut().insert(cluster);
        self.after(length, move |_| process.unreachable.borrow_mut().retain(|it| *it != cluster));
    }

    fn lose_replica(&mut self) {
        self.lost_replica = self.rng.choice([LostReplica::Killed, LostReplica::Frozen]);
        self.after(Duration::from_secs(8), |world| world.lost_replica = None);
    }

    fn flood(&mut self) {
        let (turn, worker) = (self.millis(300..2500), self.any_worker());
        for number in 0..(8000 / turn.as_millis() as u32) {
            let start = (turn + Duration::from_millis(2)) * number;
            self.after(start, move |world| world.stall_for(worker, turn));
        }
    }

    fn stall(&mut self) {
        let (length, worker) = (self.millis(10..2000), self.any_worker());
        self.stall_for(worker, length);
    }

    fn stall_for(&mut self, worker: WorkerId, length: Duration) {
        self.note(format_args!("worker {worker} stalls for {length:?}"));
        self.workers[worker].stalled_until = self.now.get() + length;
        self.history.has_stalled = true;
        self.history.cut_off.insert(self.workers[worker].host.process.id);
    }

    fn step_clock(&mut self) {
        let (worker, date) = (self.any_worker(), self.rng.u64(1_799_000_000..1_801_000_000));
        self.workers[worker].host.process.date.set(Duration::from_secs(date));
    }

    fn crash(&mut self) {
        let worker = self.any_worker();
        let process = self.workers[worker].host.process.id;
        self.note(format_args!("process {process} crashes"));
        self.history.has_crashed = true;
        for worker in self.workers.iter_mut().filter(|worker| worker.host.process.id == process) {
            worker.has_crashed = true;
        }
        for call in self.history.calls.iter_mut().filter(|call| call.process == process) {
            call.ending.get_or_insert(Ending::Broken);
        }
        self.start_proxy();
    }

    fn swap_config(&mut self) {
        let worker = self.any_worker();
        self.on_worker(worker, Duration::ZERO, move |world| {
            let (old, is_new_module) = (world.workers[worker].current_root, world.rng.bool());
            world.note(format_args!(
                "worker {worker} swaps root {old}; new module: {is_new_module}"
            ));
            if is_new_module {
                world.workers[worker].vm = Vm::default();
                world.workers[worker].roots.values_mut().for_each(|root| root.is_in_old_vm = true);
            }
            world.configure(worker);
            world.close_root_if_unused(worker, old);
        });
    }

    fn configure(&mut self, worker: WorkerId) {
        let Worker { host, vm, roots, current_root, last_context, .. } = &mut self.workers[worker];
        *last_context += 1;
        let id = *last_context;
        let root = RootContext {
            filter: Root::new(id, vm.clone()),
            streams: 0,
            tick_period: Duration::ZERO,
            has_tick_planned: false,
            idle_ticks: 0,
            is_closing: false,
            is_in_old_vm: false,
        };
        roots.insert(id, root);
        host.state.borrow_mut().roots.insert(id);
        *current_root = id;
        let json = self.filter_json.clone();
        self.call_root(worker, id, |root| assert!(root.configure(json.as_bytes()), "{json}"));
    }

    /// Envoy keeps an old config for as long as a stream uses it.
    pub fn close_root_if_unused(&mut self, worker: WorkerId, id: ContextId) {
        let Worker { roots, current_root, .. } = &mut self.workers[worker];
        let Some(root) = roots.get_mut(&id).filter(|root| root.streams == 0 && !root.is_closing)
        else {
            return;
        };
        if id != *current_root {
            root.is_closing = true;
            if self.call_root(worker, id, Root::close) == Some(true) {
                self.delete_root(worker, id);
            }
        }
    }

    fn delete_root(&mut self, worker: WorkerId, id: ContextId) {
        self.note(format_args!("worker {worker} deletes root {id}"));
        let root = self.workers[worker].roots.remove(&id);
        assert!(
            root.is_some_and(|root| root.is_closing),
            "misuse: `done` for a root that is in use"
        );
        self.workers[worker].host.state.borrow_mut().roots.remove(&id);
    }

    /// `None` if the root has been deleted.
    pub fn call_root<T>(
        &mut self,
        worker: WorkerId,
        id: ContextId,
        callback: impl FnOnce(&mut Root) -> T,
    ) -> Option<T> {
        self.enter_vm(worker, id);
        let output = callback(&mut self.workers[worker].roots.get_mut(&id)?.filter);
        self.apply_effects(worker);
        Some(output)
    }

    pub fn enter_vm(&mut self, worker: WorkerId, context: ContextId) {
        let host = self.workers[worker].host.clone();
        let mut state = host.state.borrow_mut();
        (state.in_callback_of, state.effective, state.stops_next_iteration) =
            (context, context, false);
        seam::install(host.clone());
    }

    pub fn apply_effects(&mut self, worker: WorkerId) {
        let effects = std::mem::take(&mut self.workers[worker].host.state.borrow_mut().effects);
        let replies = effects.iter().filter(|effect| matches!(effect, Effect::Reply(..))).count();
        assert!(replies <= MAX_REPLIES_PER_CALLBACK, "misuse: {replies} replies in one callback");
        if !effects.is_empty() {
            self.workers[worker].roots.values_mut().for_each(|root| root.idle_ticks = 0);
        }
        for effect in effects {
            match effect {
                Effect::Resume(context) => match self.connection_of(worker, context) {
                    Some(connection) => self.resume_connection(connection),
                    None => self.resume(self.stream_of(worker, context)),
                },
                Effect::Close(context) => {
                    let connection = self.connection_of(worker, context);
                    self.close_connection(
                        connection.expect("no hostcall fails, so no request is reset"),
                    );
                }
                Effect::Reply(context, answer) => {
                    self.send_local_reply(self.stream_of(worker, context), answer, "");
                }
                Effect::Callout { root, id, callout } => {
                    self.send_callout(worker, root, id, callout);
                }
                Effect::Wake(root) => self.plan_wake(worker, root),
                Effect::Tick(root, period) => {
                    self.workers[worker].roots.get_mut(&root).unwrap().tick_period = period;
                    self.plan_tick(worker, root);
                }
                Effect::Done(root) => self.delete_root(worker, root),
            }
        }
    }

    fn stream_of(&self, worker: WorkerId, context: ContextId) -> usize {
        self.streams.iter().position(|it| (it.worker, it.context) == (worker, context)).unwrap()
    }

    fn connection_of(&self, worker: WorkerId, context: ContextId) -> Option<usize> {
        self.connections.iter().position(|it| (it.worker, it.context) == (worker, context))
    }

    /// For a stream or a connection that has had its last callback. Gives its properties.
    pub fn forget_context(
        &mut self,
        worker: WorkerId,
        context: ContextId,
    ) -> BTreeMap<String, Vec<u8>> {
        let closed = self.workers[worker].host.state.borrow_mut().streams.remove(&context).unwrap();
        self.apply_effects(worker);
        self.workers[worker].roots.get_mut(&closed.root).unwrap().streams -= 1;
        self.close_root_if_unused(worker, closed.root);
        closed.properties
    }

    fn plan_wake(&mut self, worker: WorkerId, id: ContextId) {
        let delay = self.millis(0..1);
        self.on_worker(worker, delay, move |world| {
            let root = world.workers[worker].roots.get(&id);
            if root.is_some_and(|root| !(root.is_closing && root.is_in_old_vm)) {
                world.call_root(worker, id, Root::wake);
            }
        });
    }

    /// Ticks come later and later while nothing happens, or long waits would take most of a run.
    fn plan_tick(&mut self, worker: WorkerId, id: ContextId) {
        let Some(root) = self.workers[worker].roots.get_mut(&id) else { return };
        if root.tick_period.is_zero() || std::mem::replace(&mut root.has_tick_planned, true) {
            return;
        }
        let delay = root.tick_period * (1 + root.idle_ticks).min(20);
        self.on_worker(worker, delay, move |world| {
            let Some(root) = world.workers[worker].roots.get_mut(&id) else { return };
            (root.has_tick_planned, root.idle_ticks) = (false, root.idle_ticks + 1);
            if !root.tick_period.is_zero() {
                world.call_root(worker, id, Root::tick);
                world.plan_tick(worker, id);
            }
        });
    }
}
