//! Follows which devices change, so that a copy of any other stays good however old it is.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use weir_core::{
    tags::registry::{Changed, Changes, id_hash},
    time::Instant,
};

use crate::{
    host::clock,
    runtime::{Chore, Runtime},
};

/// How long an answer from the registry is trusted, from when it was asked for.
pub const MAX_STALENESS: Duration = Duration::from_millis(1500);
const POLL_EVERY: Duration = Duration::from_millis(500);
/// A worker that has looked no device up for this long stops polling, and later catches up.
const MAX_IDLE: Duration = Duration::from_secs(20);
/// Devices that share a slot are taken to change together.
const SLOTS: usize = 1 << 18;

/// How many replies there have been.
pub type Generation = u32;

#[derive(Default)]
struct Known {
    cursor: String,
    generation: Generation,
    /// When any device may last have changed.
    all_changed_in: Generation,
    changed_in: Vec<Generation>,
    fresh_until: Instant,
}

pub struct ChangeFeed {
    runtime: Rc<Runtime>,
    chore: Chore,
    known: RefCell<Known>,
    last_needed: Cell<Instant>,
    is_polling: Cell<bool>,
}

impl ChangeFeed {
    pub fn new(runtime: Rc<Runtime>) -> Self {
        let (known, last_needed, is_polling) = Default::default();
        Self {
            chore: Chore::optional(runtime.clone(), POLL_EVERY),
            runtime,
            known,
            last_needed,
            is_polling,
        }
    }

    /// Keeps it polling, and gives the generation of what is asked for now.
    pub fn follow(self: &Rc<Self>) -> Generation {
        let last_needed = self.last_needed.replace(clock::now());
        if last_needed == Instant::default() || clock::now() >= last_needed + MAX_IDLE {
            self.poll();
        }
        self.chore.start(self, Self::poll);
        self.known.borrow().generation
    }

    pub fn is_unchanged(&self, device: &str, since: Generation) -> bool {
        let known = self.known.borrow();
        let changed_in = known.changed_in.get(id_hash(device) as usize % SLOTS);
        clock::now() < known.fresh_until
            && since >= known.all_changed_in
            && changed_in.is_none_or(|&generation| since >= generation)
    }

    /// Says whether another poll will be needed.
    fn poll(self: &Rc<Self>) -> bool {
        if !self.is_polling.replace(true) {
            let feed = self.clone();
            self.runtime.executor.spawn(async move {
                let (asked, _resting) = (clock::now(), feed.runtime.rest());
                let since = Changes { cursor: feed.known.borrow().cursor.clone() };
                if let Ok(changed) = feed.runtime.ask(&since).await {
                    feed.known.borrow_mut().learn(changed, asked);
                }
                feed.is_polling.set(false);
            });
        }
        clock::now() < self.last_needed.get() + MAX_IDLE
    }
}

impl Known {
    fn learn(&mut self, Changed { cursor, devices }: Changed, asked: Instant) {
        self.generation = self.generation.saturating_add(1);
        (self.cursor, self.fresh_until) = (cursor, asked + MAX_STALENESS);
        let Some(devices) = devices else { return self.all_changed_in = self.generation };
        for hash in devices {
            self.changed_in.resize(SLOTS, 0);
            self.changed_in
                .get_mut(hash as usize % SLOTS)
                .into_iter()
                .for_each(|it| *it = self.generation);
        }
    }
}
