//! The root context's callbacks: configuration, ticks, wakes and the replies to callouts.

use std::{cell::Cell, rc::Rc};

use weir_core::config::Protocol;
use weir_filter_cold::compile_policy;

use super::{
    greeting::Greeting,
    http::HttpFilter,
    tcp::TcpFilter,
    worker::{Vm, Worker},
};
use crate::{
    host::{
        abi::{CalloutId, ContextId, Transport},
        callout::{self, ReplySize},
        context, undocumented, vm,
    },
    runtime::Runtime,
};

pub struct Root {
    id: ContextId,
    vm: Vm,
    /// `None` until a configuration has been accepted.
    worker: Option<Rc<Worker>>,
    /// A newer configuration has replaced this one, which stays until its tasks end.
    is_draining: bool,
    serves_http: Cell<bool>,
    greeting: Option<Greeting>,
}

impl Root {
    pub fn new(id: ContextId, vm: Vm) -> Self {
        Self {
            id,
            vm,
            worker: None,
            is_draining: false,
            serves_http: Cell::new(false),
            greeting: None,
        }
    }

    /// Envoy also runs this in VMs that never serve a request, so it changes nothing outside.
    pub fn configure(&mut self, json: &[u8]) -> bool {
        context::begin_callback(self.id);
        match (compile_policy(json), vm::random()) {
            (Ok(config), Some(random)) => {
                let worker =
                    self.worker.insert(Worker::new(self.vm.clone(), config, random).into());
                // A VM that only checks the config is gone before its first tick.
                worker.runtime.service.iter().for_each(|_| worker.runtime.start_ticking());
            }
            (Err(error), _) => log::error!("weir: the filter JSON is refused: {error}"),
            (_, None) => log::error!("weir: the VM is not allowed to call random_get"),
        }
        self.worker.is_some()
    }

    pub fn new_filter(&self, stream: ContextId) -> HttpFilter {
        HttpFilter::new(stream, self.id, self.worker.clone())
    }

    pub fn new_tcp_filter(&self, connection: ContextId) -> TcpFilter {
        TcpFilter::new(connection, self.worker.clone())
    }

    /// Of the context that is being created. A filter that serves HTTP asks Envoy only once.
    pub fn transport(&self) -> Transport {
        if self.serves_http.get() {
            return Transport::Http;
        }
        let transport = undocumented::new_context_transport();
        let is_for_http =
            self.worker.as_ref().is_some_and(|it| it.guards.config.protocol == Protocol::Http);
        self.serves_http.set(is_for_http && transport == Transport::Http);
        transport
    }

    pub fn tick(&mut self) {
        if let Some(worker) =
            self.worker.as_ref().filter(|it| it.runtime.service.is_some() && !self.is_draining)
        {
            context::begin_callback(self.id);
            self.greeting.get_or_insert_with(|| Greeting::start(&worker.runtime));
        }
        self.run(Runtime::on_tick);
    }

    pub fn wake(&mut self) {
        self.run(Runtime::on_wake);
    }

    pub fn finish_callout(&mut self, id: CalloutId, size: ReplySize) {
        self.run(|runtime| runtime.callouts.finish(id, callout::read_reply(size)));
    }

    /// Says whether Envoy may delete this context now. If not, it is told later.
    pub fn close(&mut self) -> bool {
        context::begin_callback(self.id);
        let Some(worker) = &self.worker else { return true };
        self.greeting = None;
        self.is_draining = worker.runtime.executor.task_count() > 0;
        if !self.is_draining {
            worker.runtime.flush_metrics();
            context::set_tick_period(None);
        }
        !self.is_draining
    }

    fn run(&mut self, event: impl FnOnce(&Runtime)) {
        context::begin_callback(self.id);
        let Some(worker) = &self.worker else { return };
        event(&worker.runtime);
        worker.runtime.run_in_root();
        worker.runtime.schedule();
        if self.is_draining && worker.runtime.executor.task_count() == 0 {
            self.is_draining = false;
            worker.runtime.flush_metrics();
            context::release(self.id);
        }
    }
}
