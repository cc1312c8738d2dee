//! The arithmetic of cells and windows, for counting inside the proxy.
//!
//! `limits/charge.lua` in the `weir` library does the same in Redis. A property test
//! checks that they agree.

use serde::{Deserialize, Serialize};

use super::{Algorithm, Charge, Terms, window::Window};
use crate::Micros;

/// What one key has used.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Counter {
    /// GCRA, kept as a debt and not as an arrival time, so that it survives a change of rate.
    Cell {
        at: Micros,
        debt: u64,
        unit: u64,
    },
    Window(Window),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Wait {
    None,
    For(Micros),
    /// The cost is above the limit's whole size.
    Forever,
}

/// One limit's decision on one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    pub wait: Wait,
    /// Tokens left after this request.
    pub remaining: u32,
    /// The time until all tokens are back.
    pub reset: Micros,
    /// The limit in force, which an override may have changed: `size` tokens over `span`.
    pub size: u32,
    pub span: Micros,
}

impl Verdict {
    pub fn refuses(&self) -> bool {
        self.wait != Wait::None
    }
}

/// Whether a request passes: no enforced limit refuses it.
pub fn admits(charges: &[Charge], verdicts: &[Option<Verdict>]) -> bool {
    let refuses = |verdict: &Option<Verdict>| verdict.is_some_and(|verdict| verdict.refuses());
    !charges.iter().zip(verdicts).any(|(charge, verdict)| charge.enforced && refuses(verdict))
}

impl Counter {
    /// The counter as it stands at `now`. What was used under other terms stays used.
    pub fn at(stored: Option<Self>, terms: Terms, now: Micros) -> Self {
        let Terms { size, step, unit, .. } = terms;
        match terms.algorithm {
            Algorithm::Cell => {
                let (at, debt) = match stored {
                    Some(Self::Cell { at, debt, unit: old }) if old == unit => (at, debt),
                    Some(Self::Cell { at, debt, unit: old }) => {
                        (at, (debt as f64 / old as f64 * unit as f64).ceil() as u64)
                    }
                    Some(Self::Window(log)) => {
                        (log.newest().unwrap_or(now), unit.saturating_mul(log.used()))
                    }
                    None => (now, 0),
                };
                let paid = now.saturating_sub(at).saturating_mul(step);
                let debt = debt.min(size.saturating_mul(unit)).saturating_sub(paid);
                Self::Cell { at: at.max(now), debt, unit }
            }
            Algorithm::Window => {
                let mut log = match stored {
                    Some(Self::Window(log)) => log,
                    Some(Self::Cell { at, debt, unit: old }) => {
                        let mut log = Window::default();
                        log.add(debt.div_ceil(old.max(1)).min(size) as u32, at);
                        log
                    }
                    None => Window::default(),
                };
                log.expire(unit, now);
                Self::Window(log)
            }
        }
    }

    /// For a clock that can be set back, as Redis's can: if the last use lies ahead, it becomes
    /// `now`. The result must be stored even when the request is refused.
    ///
    /// On a monotonic clock an earlier reading is only stale, and this would give tokens back early.
    pub fn rewind(&mut self, now: Micros) {
        match self {
            Self::Cell { at, .. } => *at = now.min(*at),
            Self::Window(log) => log.move_back(log.newest().unwrap_or(0).saturating_sub(now)),
        }
    }

    pub fn wait(&self, terms: Terms, cost: u32, now: Micros) -> Wait {
        let Some(room) = terms.size.checked_sub(cost.into()) else { return Wait::Forever };
        let wait = match self {
            Self::Cell { debt, unit, .. } => {
                debt.saturating_sub(room.saturating_mul(*unit)).div_ceil(terms.step)
            }
            Self::Window(log) => log.wait(room, terms.unit, now),
        };
        if wait == 0 { Wait::None } else { Wait::For(wait) }
    }

    /// Takes tokens, or as many as are left.
    pub fn take(&mut self, terms: Terms, cost: u32, now: Micros) {
        let cost = terms.size.min(cost.into());
        match self {
            Self::Cell { debt, unit, .. } => {
                let full = terms.size.saturating_mul(*unit);
                *debt = debt.saturating_add(cost.saturating_mul(*unit)).min(full);
            }
            Self::Window(log) => {
                // Another worker may have read the clock later, and written sooner.
                log.add(cost as u32, now.max(log.newest().unwrap_or(0)));
                log.truncate(terms.size);
            }
        }
    }

    /// Takes as many more tokens as leave no more than the store has said are left. They come back
    /// when the store's do, as far as its verdict and these terms allow.
    pub fn catch_up(&mut self, terms: Terms, store: &Verdict, now: Micros) {
        let used = terms.size.saturating_sub(store.remaining.into());
        match self {
            Self::Cell { debt, unit, .. } => {
                let Some(whole) = used.checked_sub(1) else { return };
                // `remaining` is rounded down, and `reset` tells how much of the last token is owed.
                let owed = store.reset.saturating_mul(terms.step);
                let least = whole.saturating_mul(*unit).saturating_add(1);
                *debt = owed.max(least).min(used.saturating_mul(*unit)).max(*debt);
            }
            Self::Window(log) => {
                let missing = used.saturating_sub(log.used());
                log.add_until(missing as u32, store.reset, terms.unit, now);
            }
        }
    }

    pub fn verdict(&self, terms: Terms, wait: Wait, now: Micros) -> Verdict {
        let (used, reset, span) = match self {
            Self::Cell { debt, unit, .. } => (
                debt.div_ceil(*unit),
                debt.div_ceil(terms.step),
                terms.size.saturating_mul(*unit).div_ceil(terms.step),
            ),
            Self::Window(log) => (log.used(), log.wait(0, terms.unit, now), terms.unit),
        };
        let remaining = terms.size.saturating_sub(used) as u32;
        Verdict { wait, remaining, reset, size: terms.size as u32, span }
    }
}
