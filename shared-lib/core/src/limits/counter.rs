//! All that is known of one key: what it has spent, what it holds, its turn and its ban.
//!
//! A **hold** is tokens that are set aside, under an id. They take up room and do not come back
//! until the hold is settled, to what was truly spent. One that runs out counts as spent in full.
//! A slot, a charge that waits for its answer, and a lease are all holds.

use serde::{Deserialize, Serialize};

use super::{Algorithm, Charge, HoldId, Tally, Terms, Verdict, Wait};
use crate::Micros;

/// A key with this many holds admits no request that needs another.
const MAX_HOLDS: usize = 20_000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counter {
    tally: Tally,
    /// In the order in which they were placed, which is that of the queue.
    holds: Vec<Hold>,
    /// A delayed request has taken its tokens in advance, so the tally's clock stands at this time.
    turn: Micros,
    banned_until: Micros,
    /// Only for [`Self::rewind`].
    #[serde(skip)]
    last_opened: Micros,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Hold {
    id: HoldId,
    tokens: u64,
    /// When its request has its turn.
    from: Micros,
    until: Micros,
}

/// A counter, under one limit's terms and at one moment.
pub struct OpenCounter<'c> {
    counter: &'c mut Counter,
    pub terms: Terms,
    now: Micros,
}

impl Counter {
    /// Counts the holds that have run out as spent.
    pub fn open(&mut self, terms: Terms, now: Micros) -> OpenCounter<'_> {
        self.last_opened = now;
        let mut at = self.turn;
        for hold in self.holds.extract_if(.., |hold| hold.until <= now) {
            at = at.max(hold.until);
            self.tally = std::mem::take(&mut self.tally).at(terms, at);
            self.tally.take(terms, hold.tokens, at);
        }
        OpenCounter { counter: self, terms, now }
    }

    pub fn is_new(&self) -> bool {
        self.tally == Tally::Empty && self.holds.is_empty() && self.banned_until == 0
    }

    /// For a clock that can be set back, as Redis's can: if the last use lies ahead, it becomes `now`.
    ///
    /// On a monotonic clock an earlier reading is only stale, and this would give tokens back early.
    pub fn rewind(&mut self, now: Micros) {
        let step = self.last_opened.saturating_sub(now);
        for time in [&mut self.turn, &mut self.banned_until] {
            *time = if *time > self.last_opened { *time - step } else { 0 };
        }
        for time in self.holds.iter_mut().flat_map(|hold| [&mut hold.from, &mut hold.until]) {
            *time = time.saturating_sub(step);
        }
        self.tally.rewind(now.max(self.turn));
    }
}

impl OpenCounter<'_> {
    pub fn is_slots(&self) -> bool {
        self.terms.algorithm == Algorithm::Concurrent
    }

    fn clock(&self) -> Micros {
        self.now.max(self.counter.turn)
    }

    fn tally(&self) -> Tally {
        self.counter.tally.clone().at(self.terms, self.clock())
    }

    pub fn held(&self) -> u64 {
        self.counter.holds.iter().map(|hold| hold.tokens).sum()
    }

    /// Whether the charge is refused, and if not, how long it must wait for its turn. `turn` is how
    /// long its request must wait for other limits.
    pub fn judge(&self, charge: &Charge, id: HoldId, turn: Micros) -> (Wait, Micros) {
        let Counter { holds, banned_until, .. } = &*self.counter;
        let Some(room) = self.terms.size.checked_sub(charge.cost.into()) else {
            return (Wait::Forever, 0);
        };
        let (tally, clock) = (self.tally(), self.clock());
        let wait_for = |room| clock - self.now + tally.wait(self.terms, room, clock);
        let (least, banned_for) = (wait_for(room), banned_until.saturating_sub(self.now));
        if banned_for > 0 || least > charge.delay {
            return (Wait::For(least.max(banned_for)), 0);
        }
        // These tokens are back before a request whose turn is further off than this needs them.
        let horizon = self.now + turn.max(charge.delay) + tally.usage(self.terms, clock).span;
        let ahead = holds.iter().take_while(|hold| hold.id != id);
        let in_the_way = ahead.filter(|hold| self.is_slots() || hold.from <= horizon);
        let held: u64 = in_the_way.map(|hold| hold.tokens).sum();
        let wait = wait_for(room.saturating_sub(held));
        if held > room || wait > charge.delay || holds.len() >= MAX_HOLDS {
            return (Wait::Held(wait.max(1)), 0);
        }
        (Wait::None, wait)
    }

    /// Gives the wait that follows. A ban is never lengthened.
    pub fn ban(&mut self, wait: Micros, length: Micros) -> Wait {
        if self.counter.banned_until <= self.now {
            self.counter.banned_until = self.now + length;
        }
        Wait::For(wait.max(self.counter.banned_until - self.now))
    }

    /// Spends tokens after `wait`. Until then, every other request comes after this one.
    pub fn take(&mut self, cost: u64, wait: Micros) {
        if cost > 0 {
            if wait > 0 {
                self.counter.turn = self.now + wait;
            }
            let (mut tally, clock) = (self.tally(), self.clock());
            tally.take(self.terms, cost, clock);
            self.counter.tally = tally;
        }
    }

    /// Places a hold, or makes one that is there last for `term` after `turn`.
    pub fn hold(&mut self, id: HoldId, tokens: u64, turn: Micros, term: Micros) {
        let holds = &self.counter.holds;
        let has_room = tokens > 0 && holds.len() < MAX_HOLDS;
        if !self.renew(id, turn + term) && has_room {
            let from = self.now + turn;
            self.counter.holds.push(Hold { id, tokens, from, until: from + term });
        }
    }

    /// Says whether the hold was there.
    pub fn renew(&mut self, id: HoldId, term: Micros) -> bool {
        let own = self.counter.holds.iter_mut().find(|hold| hold.id == id);
        own.map(|hold| hold.until = self.now + term).is_some()
    }

    /// Once the hold has gone, only `excess` is taken.
    pub fn settle(&mut self, id: HoldId, spent: u64, excess: u64) {
        let was_held = self.counter.holds.extract_if(.., |hold| hold.id == id).count() > 0;
        self.take(if was_held { spent } else { excess }, 0);
    }

    pub fn reset(&mut self) {
        *self.counter = Counter { last_opened: self.now, ..Counter::default() };
    }

    /// Brings a proxy's own counter up to what the store has said. See [`Tally::catch_up`].
    pub fn catch_up(&mut self, own: u64, store: &Verdict) {
        let mut tally = self.tally();
        tally.catch_up(self.terms, own, store, self.clock());
        self.counter.tally = tally;
        // Only a ban or an overdraft outlasts what these terms can show.
        if let Wait::For(wait) = store.wait
            && wait > store.span.min(store.reset)
        {
            self.counter.banned_until = self.counter.banned_until.max(self.now + wait);
        }
    }

    pub fn verdict(&self, wait: Wait) -> Verdict {
        let (usage, size) = (self.tally().usage(self.terms, self.clock()), self.terms.size);
        let remaining = size.saturating_sub(usage.used).saturating_sub(self.held());
        let reset = usage.reset + (self.clock() - self.now);
        Verdict { wait, remaining, reset, size, span: usage.span }
    }

    /// From then on the counter is as good as new.
    pub fn expires(&self) -> Micros {
        let Verdict { reset, span, .. } = self.verdict(Wait::None);
        let last_hold = self.counter.holds.iter().map(|hold| hold.until + span).max();
        (last_hold.unwrap_or(self.now) + reset).max(self.counter.banned_until)
    }
}
