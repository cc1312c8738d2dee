//! One TCP connection's callbacks.

use std::rc::Rc;

use weir_core::{config::Protocol, mqtt::Link};

use super::{http::Action, worker::Worker};
use crate::{
    flow::mqtt,
    host::{
        abi::{ContextId, Side, Transport},
        context,
        pipe::Pipe,
    },
    stream::{Connection, Event, Flow},
};

pub struct TcpFilter {
    id: ContextId,
    worker: Option<Rc<Worker>>,
    /// `None` if the filter JSON is not one for MQTT. Nothing passes then.
    connection: Option<Connection>,
}

impl TcpFilter {
    pub(super) fn new(id: ContextId, worker: Option<Rc<Worker>>) -> Self {
        Self { id, worker, connection: None }
    }

    pub fn on_open(&mut self) -> Action {
        context::begin_callback(self.id);
        let Some(worker) = &self.worker else { return Action::Continue };
        let config = &worker.guards.config;
        if config.protocol == Protocol::Mqtt {
            let connection =
                Connection::new(self.id, Transport::Tcp, Link::tcp(), &worker.vm.body_budget);
            let task =
                mqtt::serve_tcp(worker.guards.clone(), self.connection.insert(connection).clone());
            worker.runtime.executor.add_stream_task(self.id, task);
            worker.runtime.executor.poll_stream_task(self.id);
        } else {
            worker.report_wrong_filter("a network filter needs `\"protocol\": \"mqtt\"`");
            Pipe::of(self.id, Transport::Tcp).iter().for_each(Pipe::close);
        }
        worker.runtime.schedule();
        if self.connection.is_some() { Action::Continue } else { Action::Pause }
    }

    pub fn on_event(&mut self, side: Side, event: Event) -> Action {
        context::begin_callback(self.id);
        let (Some(worker), Some(connection)) = (&self.worker, &self.connection) else {
            return Action::Pause;
        };
        let flow =
            connection.on_event(side, event, || worker.runtime.executor.poll_stream_task(self.id));
        worker.runtime.schedule();
        if flow == Flow::Continue { Action::Continue } else { Action::Pause }
    }
}
