//! Reports this worker's MQTT connections to the registry, for as long as they are open.

use std::{cell::RefCell, rc::Rc, time::Duration};

use rustc_hash::FxHashMap;
use weir_core::{
    mqtt::presence::{Report, State, TERM},
    tags::registry::Find,
    time::Instant,
};

use crate::{
    host::clock,
    runtime::{Chore, Runtime},
};

/// So that two reports in a row may be lost.
const REPORT_AFTER: Duration = Duration::from_micros(TERM / 4);
const LOOK_EVERY: Duration = Duration::from_millis(500);
const MAX_REPORTS_AT_ONCE: usize = 8192;

pub struct Presence {
    runtime: Rc<Runtime>,
    chore: Chore,
    /// Each with when it is next reported.
    open: RefCell<FxHashMap<[u8; 8], (Find, Instant)>>,
}

/// A connection is online until this is dropped.
pub struct Online {
    presence: Rc<Presence>,
    connection: [u8; 8],
}

impl Presence {
    pub fn new(runtime: Rc<Runtime>) -> Self {
        Self {
            chore: Chore::optional(runtime.clone(), LOOK_EVERY),
            runtime,
            open: RefCell::default(),
        }
    }

    pub fn connect(self: &Rc<Self>, client: Find) -> Online {
        let (connection, mut open) = (self.runtime.unique_id(), self.open.borrow_mut());
        self.chore.start(self, Self::report_due);
        open.insert(connection, (client.clone(), clock::now() + REPORT_AFTER));
        self.send(Report { client, connection, state: State::Opened });
        Online { presence: self.clone(), connection }
    }

    fn report_due(self: &Rc<Self>) -> bool {
        let mut open = self.open.borrow_mut();
        let due = open.iter_mut().filter(|(_, (_, due))| *due <= clock::now());
        for (&connection, (client, due)) in due.take(MAX_REPORTS_AT_ONCE) {
            *due = clock::now() + REPORT_AFTER;
            self.send(Report { client: client.clone(), connection, state: State::StillOpen });
        }
        !open.is_empty()
    }

    /// One that is lost is made good by the next, or by the end of the term.
    fn send(&self, report: Report) {
        let runtime = self.runtime.clone();
        self.runtime.executor.spawn(async move { runtime.ask(&report).await.unwrap_or(()) });
    }
}

impl Drop for Online {
    fn drop(&mut self) {
        let Self { presence, connection } = self;
        if let Some((client, _)) = presence.open.borrow_mut().remove(connection) {
            presence.send(Report { client, connection: *connection, state: State::Closed });
        }
    }
}
