//! Background work that recurs for as long as there is any.

use std::{cell::Cell, rc::Rc, time::Duration};

use super::event_loop::Runtime;

pub struct Chore {
    runtime: Rc<Runtime>,
    every: Duration,
    /// Whether stopping Envoy meanwhile would lose nothing.
    is_optional: bool,
    is_running: Rc<Cell<bool>>,
}

impl Chore {
    pub fn new(runtime: Rc<Runtime>, every: Duration) -> Self {
        Self { runtime, every, is_optional: false, is_running: Rc::default() }
    }

    pub fn optional(runtime: Rc<Runtime>, every: Duration) -> Self {
        Self { is_optional: true, ..Self::new(runtime, every) }
    }

    /// Unless it is running, runs `turn` after each pause, until that says that no work is left.
    pub fn start<T: 'static>(&self, owner: &Rc<T>, turn: fn(&Rc<T>) -> bool) {
        if !self.is_running.replace(true) {
            let owner = owner.clone();
            self.spawn(Box::new(move || turn(&owner)));
        }
    }

    fn spawn(&self, turn: Box<dyn Fn() -> bool>) {
        let (runtime, is_running) = (self.runtime.clone(), self.is_running.clone());
        let (every, is_optional) = (self.every, self.is_optional);
        self.runtime.executor.spawn(async move {
            let _resting = is_optional.then(|| runtime.rest());
            while is_running.get() {
                runtime.timers.sleep(every).await;
                is_running.set(turn());
            }
        });
    }
}
