//! What outlives a request: the VM's own state, and each configuration's.

use std::rc::Rc;

use weir_core::config::Policy;

use crate::{
    flow::{Guards, mqtt::ConnectionOutcome},
    host::undocumented::SpareQueues,
    runtime::{Budget, Runtime},
};

/// For all bodies, and answers that wait to be stored. A VM that runs out of memory traps, and its
/// paused requests never end.
const BODY_BUDGET_BYTES: usize = 512 << 20;

/// What the configurations in one VM share.
#[derive(Clone)]
pub struct Vm {
    pub body_budget: Budget,
    spare_queues: SpareQueues,
}

impl Default for Vm {
    fn default() -> Self {
        Self { body_budget: Budget::new(BODY_BUDGET_BYTES), spare_queues: SpareQueues::default() }
    }
}

/// One configuration, on one of Envoy's workers.
pub struct Worker {
    pub vm: Vm,
    pub runtime: Rc<Runtime>,
    pub guards: Rc<Guards>,
}

impl Worker {
    pub fn new(vm: Vm, config: Policy, random: u128) -> Self {
        let service = config.service.as_ref();
        let runtime =
            Runtime::new(&config.namespace, service, random, vm.spare_queues.clone()).into();
        Self { guards: Guards::new(&runtime, &vm.body_budget, config).into(), vm, runtime }
    }

    /// For a filter JSON that is attached as the wrong kind of filter.
    pub fn report_wrong_filter(&self, rule: &str) {
        self.runtime.metrics.count("connections", ConnectionOutcome::WrongFilter);
        self.runtime
            .warn("protocol", format_args!("refusing everything: {rule} in its filter JSON"));
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.runtime.executor.cancel_all();
    }
}
