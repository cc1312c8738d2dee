//! One HTTP stream's callbacks.

use std::rc::Rc;

use weir_core::config::Protocol;

use super::worker::Worker;
use crate::{
    flow::http::{handle, handle_in_cohort, read_if_guarded},
    host::{
        abi::{ContextId, Side},
        context,
        http::Http,
        undocumented,
    },
    stream::{Event, Flow, Stream},
};

/// What a callback returns to Envoy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Continue,
    Pause,
}

pub struct HttpFilter {
    id: ContextId,
    root: ContextId,
    worker: Option<Rc<Worker>>,
    /// `None` for a request that no rule is about.
    stream: Option<Stream>,
}

impl HttpFilter {
    pub(super) fn new(id: ContextId, root: ContextId, worker: Option<Rc<Worker>>) -> Self {
        Self { id, root, worker, stream: None }
    }

    pub fn on_event(&mut self, side: Side, event: Event) -> Action {
        context::begin_callback(self.id);
        let Some(worker) = &self.worker else { return Action::Continue };
        if let (Side::Request, Event::Headers { end }) = (side, event) {
            self.stream = start_task(worker, self.id, !end);
        }
        let Some(stream) = &self.stream else { return Action::Continue };

        let executor = &worker.runtime.executor;
        let flow = stream.on_event(side, event, || executor.poll_stream_task(self.id));
        if flow == Flow::Relay {
            let stream = stream.clone();
            executor.spawn(async move { stream.relay() });
        }
        worker.runtime.schedule();
        match flow {
            Flow::Continue => return Action::Continue,
            Flow::StopAll => undocumented::stop_without_buffering(self.root),
            Flow::Pause | Flow::Relay => {}
        }
        Action::Pause
    }
}

/// `None` if no rule is about the request.
fn start_task(worker: &Worker, id: ContextId, has_body: bool) -> Option<Stream> {
    let Worker { guards, runtime, vm } = worker;
    if guards.config.protocol != Protocol::Http {
        worker.report_wrong_filter("an HTTP filter cannot have `\"protocol\": \"mqtt\"`");
    }
    let new_stream = || Stream::new(id, vm.body_budget.clone());
    // How a body is to be held depends on the headers, so only other requests can wait unread.
    if !has_body && runtime.cohorts.admit() {
        let stream = new_stream();
        runtime.executor.add_stream_task(id, handle_in_cohort(guards.clone(), stream.clone()));
        return Some(stream);
    }
    let request = read_if_guarded(guards, &Http::of(id)?, has_body)?;
    let stream = new_stream();
    runtime.executor.add_stream_task(id, handle(guards.clone(), stream.clone(), request));
    Some(stream)
}
