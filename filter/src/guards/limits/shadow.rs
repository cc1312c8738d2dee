//! Notes what the store has said in this Envoy's own counters, so that an outage starts from there.
//!
//! Writing shared data for each request would cost more than its verdict did. So verdicts wait here,
//! and are written a few at a time, or all at once when any worker begins to doubt the store.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use rustc_hash::FxHashMap;
use weir_core::{
    digest::ShortDigest,
    limits::{Charge, Quota, Verdict},
    time::{Instant, micros},
};

use super::local::{Failure, LocalCounters};
use crate::{
    host::clock,
    runtime::{Chore, Outages, Runtime},
};

/// Beyond this, a verdict is written at once.
const MAX_WAITING: usize = 1 << 17;
const WRITE_EVERY: Duration = Duration::from_millis(50);
const WRITES_PER_TURN: usize = 64;
/// An inquiry lasts long enough for all to be written, and no turn holds the worker up for long.
const WRITES_PER_TURN_IN_DOUBT: usize = 1 << 14;

#[derive(Clone, Copy)]
struct Note {
    quota: Quota,
    /// What this worker has taken since the key was last written.
    own: u64,
    verdict: Verdict,
    heard: Instant,
}

pub struct Shadow {
    outages: Rc<Outages>,
    local: Rc<LocalCounters>,
    chore: Chore,
    /// As last seen, which is recently enough: an inquiry lasts far longer than a turn.
    is_in_doubt: Cell<bool>,
    waiting: RefCell<FxHashMap<ShortDigest, Note>>,
}

impl Shadow {
    pub fn new(runtime: Rc<Runtime>, outages: Rc<Outages>, local: Rc<LocalCounters>) -> Self {
        Self {
            chore: Chore::optional(runtime, WRITE_EVERY),
            outages,
            local,
            is_in_doubt: Cell::new(false),
            waiting: RefCell::default(),
        }
    }

    /// `own` is what the request took, unless that was counted locally too.
    pub fn note(self: &Rc<Self>, charge: &Charge, verdict: Verdict, own: u32) {
        let mut waiting = self.waiting.borrow_mut();
        let note = Note { quota: charge.quota, own: own.into(), verdict, heard: clock::now() };
        if waiting.is_empty() {
            self.is_in_doubt.set(self.outages.is_in_doubt());
        }
        self.chore.start(self, Self::write_some);
        if let Some(earlier) = waiting.get_mut(&charge.key) {
            // Two batches in flight may be answered in either order.
            let is_stale = note.heard.since(earlier.heard) < WRITE_EVERY
                && earlier.verdict.remaining < verdict.remaining;
            *earlier =
                Note { own: earlier.own + note.own, ..if is_stale { *earlier } else { note } };
        } else if waiting.len() < MAX_WAITING {
            waiting.insert(charge.key, note);
        } else {
            self.write(charge.key, &note);
        }
        drop(waiting);
        // Another worker may fall back at any moment, although this one has just had an answer.
        if self.is_in_doubt.get() {
            self.write_now(std::slice::from_ref(charge));
        }
    }

    /// Must come before these are charged locally.
    pub fn write_now(&self, charges: &[Charge]) {
        let mut waiting = self.waiting.borrow_mut();
        for charge in charges {
            if waiting.get(&charge.key).is_some_and(|note| self.write(charge.key, note)) {
                waiting.remove(&charge.key);
            }
        }
    }

    fn write_some(self: &Rc<Self>) -> bool {
        self.is_in_doubt.set(self.outages.is_in_doubt());
        let count = if self.is_in_doubt.get() { WRITES_PER_TURN_IN_DOUBT } else { WRITES_PER_TURN };
        let mut waiting = self.waiting.borrow_mut();
        waiting.extract_if(|key, note| self.write(*key, note)).take(count).for_each(drop);
        !waiting.is_empty()
    }

    /// Says whether the note is done with.
    fn write(&self, key: ShortDigest, note: &Note) -> bool {
        let Some(verdict) = note.verdict.after(micros(clock::now().since(note.heard))) else {
            return true;
        };
        // What was used of a larger override must not fill the limit's own size.
        let own = if verdict.size > note.quota.size() { 0 } else { note.own };
        let written = self.local.change(&[(key, note.quota)], &mut |counters| {
            counters.iter_mut().for_each(|counter| counter.catch_up(own, &verdict));
        });
        written != Err(Failure::Contended)
    }
}
