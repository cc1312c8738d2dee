//! Remembers refusals, so that a flood is answered without asking again.

use super::{Charge, Verdict};
use crate::{Micros, SECOND, digest::ShortDigest, lru::Lru, time::Instant};

const BUDGET_BYTES: usize = 2 << 20;
/// An operator may reset or raise a limit, so no refusal is trusted for longer than this.
const ASK_AGAIN_AFTER: Micros = SECOND;

pub struct Refusals(Lru<ShortDigest, Remembered>);

struct Remembered {
    verdict: Verdict,
    cost: u32,
    asked_at: Instant,
    repeats: u32,
}

impl Default for Refusals {
    fn default() -> Self {
        Self(Lru::new(BUDGET_BYTES))
    }
}

impl Refusals {
    /// `asked_at` is before the store decided, so a refusal never outlasts the real one.
    pub fn remember(&mut self, charge: &Charge, verdict: Verdict, asked_at: Instant) {
        if verdict.refuses_for_certain() {
            let repeats = self.0.get(&charge.key).map_or(0, |known| known.repeats);
            let remembered = Remembered { verdict, cost: charge.cost, asked_at, repeats };
            self.0.insert(charge.key, remembered, 0);
        }
    }

    /// The refusal that the store would give now, if that is certain.
    pub fn recall(&mut self, charge: &Charge, now: Instant) -> Option<Verdict> {
        let known = self.0.get(&charge.key).filter(|known| known.cost <= charge.cost)?;
        let age = now
            .as_micros()
            .checked_sub(known.asked_at.as_micros())
            .filter(|&age| age < ASK_AGAIN_AFTER)?;
        known.verdict.after(age).filter(|verdict| verdict.wait.micros() > charge.delay)
    }

    /// Notes that a request was refused without asking, for `weir top`.
    pub fn count_repeat(&mut self, charge: &Charge) {
        if let Some(known) = self.0.get(&charge.key) {
            known.repeats = known.repeats.saturating_add(1);
        }
    }

    /// How many were counted since this was last called.
    pub fn take_repeats(&mut self, charge: &Charge) -> u32 {
        self.0.get(&charge.key).map_or(0, |known| std::mem::take(&mut known.repeats))
    }
}
