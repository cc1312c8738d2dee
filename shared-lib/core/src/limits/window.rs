//! A sliding log that takes space by requests, whatever they cost.

use serde::{Deserialize, Serialize};

use crate::Micros;

/// Above this many entries, catching up merges those in the same such fraction of the period.
const EXACT_ENTRIES: usize = 64;

/// When tokens were taken, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window(Vec<Entry>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Entry {
    /// Signed, because the store can tell of tokens taken before this proxy's clock began.
    at: i64,
    tokens: u32,
}

impl Entry {
    fn time_left(self, period: Micros, now: Micros) -> Micros {
        let expires = self.at.saturating_add_unsigned(period);
        expires.saturating_sub_unsigned(now).max(0).cast_unsigned()
    }
}

impl Window {
    pub(super) fn used(&self) -> u64 {
        self.0.iter().map(|entry| u64::from(entry.tokens)).sum()
    }

    pub(super) fn newest(&self) -> Option<Micros> {
        self.0.last().map(|entry| entry.at.max(0).cast_unsigned())
    }

    pub(super) fn expire(&mut self, period: Micros, now: Micros) {
        self.0.drain(..self.0.partition_point(|entry| entry.time_left(period, now) == 0));
    }

    /// The time until no more than `room` tokens are in use.
    pub(super) fn wait(&self, room: u64, period: Micros, now: Micros) -> Micros {
        let mut newer = 0;
        let in_the_way = self.0.iter().rev().find(|entry| {
            newer += u64::from(entry.tokens);
            newer > room
        });
        in_the_way.map_or(0, |entry| entry.time_left(period, now))
    }

    pub(super) fn add(&mut self, tokens: u32, at: Micros) {
        self.insert(Entry { at: at.cast_signed(), tokens });
    }

    /// Adds tokens that are back after `reset`, or after a period if that is sooner.
    pub(super) fn add_until(&mut self, tokens: u32, reset: Micros, period: Micros, now: Micros) {
        if tokens == 0 {
            return;
        }
        let age = period.saturating_sub(reset);
        let mut added = Entry { at: now.cast_signed().saturating_sub_unsigned(age), tokens };
        if self.0.len() >= EXACT_ENTRIES {
            // Older tokens join the new ones, so none comes back early, and none after `reset`.
            let step = (period / EXACT_ENTRIES as u64).max(1).cast_signed();
            let step_began = added.at.saturating_sub(added.at.rem_euclid(step));
            let from = self.0.partition_point(|entry| entry.at < step_began);
            let to = self.0.partition_point(|entry| entry.at <= added.at);
            let merged = self.0.drain(from..to.max(from));
            added.tokens = merged.fold(tokens, |sum, entry| sum.saturating_add(entry.tokens));
        }
        self.insert(added);
    }

    /// Forgets the oldest tokens beyond `size`.
    pub(super) fn truncate(&mut self, size: u64) {
        let (mut excess, mut emptied) = (self.used().saturating_sub(size), 0);
        for entry in &mut self.0 {
            let Some(rest) = excess.checked_sub(entry.tokens.into()) else {
                entry.tokens -= excess as u32;
                break;
            };
            (excess, emptied) = (rest, emptied + 1);
        }
        self.0.drain(..emptied);
    }

    pub(super) fn move_back(&mut self, by: Micros) {
        self.0.iter_mut().for_each(|entry| entry.at = entry.at.saturating_sub_unsigned(by));
    }

    fn insert(&mut self, added: Entry) {
        let place = self.0.partition_point(|entry| entry.at < added.at);
        match self.0.get_mut(place) {
            Some(same) if same.at == added.at => {
                same.tokens = same.tokens.saturating_add(added.tokens);
            }
            _ if added.tokens > 0 => self.0.insert(place, added),
            _ => {}
        }
    }
}
