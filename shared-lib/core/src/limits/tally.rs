//! The tokens that one key has spent, and when they come back.
//!
//! `limits/tallies.lua` in the `weir` library does the same in Redis. A property test checks that
//! they agree.

use serde::{Deserialize, Serialize};

use super::{
    Algorithm, Terms, Verdict,
    quota::{MAX_CALENDAR, MAX_EXACT},
    window::Window,
};
use crate::Micros;

/// The script keeps a running count of a window's tokens in two bytes.
const MAX_IN_WINDOW: u64 = u16::MAX as u64;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tally {
    /// Also all that concurrency ever has, because a slot is only held.
    #[default]
    Empty,
    /// GCRA, kept as a debt and not as an arrival time, so that it survives a change of rate.
    Cell {
        at: Micros,
        debt: u64,
        unit: u64,
        /// A true cost took the debt past the capacity. Otherwise that would mean a lowered limit.
        is_overdrawn: bool,
    },
    Window(Window),
    Calendar {
        ends: Micros,
        used: u64,
    },
}

pub struct Usage {
    pub used: u64,
    pub reset: Micros,
    pub span: Micros,
}

impl Tally {
    /// As it stands at `now`. What a cell or a window used under other terms stays used.
    #[must_use]
    pub fn at(self, terms: Terms, now: Micros) -> Self {
        let Terms { size, step, unit, .. } = terms;
        match terms.algorithm {
            Algorithm::Concurrent => Self::Empty,
            Algorithm::Cell => {
                let is_overdrawn = matches!(self, Self::Cell { is_overdrawn: true, .. });
                let (at, debt) = match self {
                    Self::Cell { at, debt, unit: old, .. } if old == unit => (at, debt),
                    Self::Cell { at, debt, unit: old, .. } => {
                        (at, (debt as f64 / old as f64 * unit as f64).ceil() as u64)
                    }
                    Self::Window(log) => {
                        (log.newest().unwrap_or(now), unit.saturating_mul(log.used()))
                    }
                    Self::Empty | Self::Calendar { .. } => (now, 0),
                };
                let max = if is_overdrawn { MAX_EXACT } else { size.saturating_mul(unit) };
                let paid = now.saturating_sub(at).saturating_mul(step);
                let debt = debt.min(max).saturating_sub(paid);
                Self::Cell { at: at.max(now), debt, unit, is_overdrawn }
            }
            Algorithm::Window => {
                let mut log = match self {
                    Self::Window(log) => log,
                    Self::Cell { at, debt, unit: old, .. } => {
                        let mut log = Window::default();
                        log.add(debt.div_ceil(old.max(1)).min(size) as u32, at);
                        log
                    }
                    Self::Empty | Self::Calendar { .. } => Window::default(),
                };
                log.expire(unit, now);
                Self::Window(log)
            }
            Algorithm::Calendar(..) => {
                // If this clock is already in the next period, an end that is too late does until
                // other terms tell the right one.
                let end = [step, unit].into_iter().find(|&end| now < end);
                let end = end.unwrap_or(now + 2 * (unit - step));
                match self {
                    Self::Calendar { ends, used } if ends > now => {
                        Self::Calendar { ends: ends.min(end), used }
                    }
                    _ => Self::Calendar { ends: end, used: 0 },
                }
            }
        }
    }

    /// If the last use lies ahead, it becomes `now`.
    pub(super) fn rewind(&mut self, now: Micros) {
        match self {
            Self::Cell { at, .. } => *at = now.min(*at),
            Self::Window(log) => log.move_back(log.newest().unwrap_or(0).saturating_sub(now)),
            Self::Empty | Self::Calendar { .. } => {}
        }
    }

    /// The time until no more than `room` tokens are in use.
    pub fn wait(&self, terms: Terms, room: u64, now: Micros) -> Micros {
        match self {
            Self::Cell { debt, unit, .. } => {
                debt.saturating_sub(room.saturating_mul(*unit)).div_ceil(terms.step)
            }
            Self::Window(log) => log.wait(room, terms.unit, now),
            Self::Calendar { ends, used } if *used > room => ends.saturating_sub(now),
            Self::Empty | Self::Calendar { .. } => 0,
        }
    }

    /// Takes tokens, even more than are left.
    pub fn take(&mut self, terms: Terms, cost: u64, now: Micros) {
        match self {
            Self::Empty => {}
            Self::Cell { debt, unit, is_overdrawn, .. } => {
                *debt = debt.saturating_add(cost.saturating_mul(*unit)).min(MAX_EXACT);
                *is_overdrawn = *debt > terms.size.saturating_mul(*unit);
            }
            // More than its size would block a window for no longer.
            Self::Window(log) => {
                let cost = cost.min(terms.size).min(MAX_IN_WINDOW.saturating_sub(log.used()));
                // Another worker may have read the clock later, and written sooner.
                log.add(cost as u32, now.max(log.newest().unwrap_or(0)));
            }
            Self::Calendar { used, .. } => *used = used.saturating_add(cost).min(MAX_CALENDAR),
        }
    }

    /// Takes `own` tokens or all that are left, and then as many more as leave no more than the store
    /// has said are left. Those come back when the store's do, as far as its verdict tells.
    pub fn catch_up(&mut self, terms: Terms, own: u64, store: &Verdict, now: Micros) {
        // Another worker may have caught up with these very tokens already.
        let before = self.usage(terms, now).used;
        let most = store.size.saturating_sub(store.remaining).max(before).min(terms.size);
        let is_log = matches!(self, Self::Window(_));
        self.take(terms, if is_log { own } else { own.min(most.saturating_sub(before)) }, now);
        let used = terms.size.saturating_sub(store.remaining);
        match self {
            Self::Empty => {}
            Self::Cell { debt, unit, .. } => {
                let Some(whole) = used.checked_sub(1) else { return };
                // `remaining` is rounded down, and `reset` tells how much of the last token is owed.
                let owed = store.reset.saturating_mul(terms.step);
                let least = whole.saturating_mul(*unit).saturating_add(1);
                *debt = owed.max(least).min(used.saturating_mul(*unit)).max(*debt);
            }
            Self::Window(log) => {
                log.truncate(most);
                let missing = used.saturating_sub(log.used());
                log.add_until(missing as u32, store.reset, terms.unit, now);
            }
            Self::Calendar { ends, used: own } => {
                (*ends, *own) = (now.saturating_add(store.reset), used.max(*own));
            }
        }
    }

    pub fn usage(&self, terms: Terms, now: Micros) -> Usage {
        let (used, reset, span) = match self {
            Self::Empty => (0, 0, 0),
            Self::Cell { debt, unit, .. } => (
                debt.div_ceil(*unit),
                debt.div_ceil(terms.step),
                terms.size.saturating_mul(*unit).div_ceil(terms.step),
            ),
            Self::Window(log) => (log.used(), log.wait(0, terms.unit, now), terms.unit),
            Self::Calendar { ends, used } => {
                (*used, ends.saturating_sub(now), terms.unit - terms.step)
            }
        };
        Usage { used, reset, span }
    }
}
