//! The two kinds of moment, which cannot be mixed up with each other or with a [`Duration`].

use std::{ops::Add, time::Duration};

use crate::Micros;

/// A reading of a clock that never steps back. It means nothing outside its own process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(Micros);

impl Instant {
    pub const fn from_micros(micros: Micros) -> Self {
        Self(micros)
    }

    pub const fn as_micros(self) -> Micros {
        self.0
    }

    /// Zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(micros(duration)))
    }
}

/// The date, from a clock that can be set. It is only for comparing with other dates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WallTime(Duration);

impl WallTime {
    pub const fn after_epoch(elapsed: Duration) -> Self {
        Self(elapsed)
    }

    pub const fn unix_seconds(self) -> u64 {
        self.0.as_secs()
    }
}

/// A duration as the wire and the stores write it. This avoids `u128`, which is slow in Wasm.
pub fn micros(duration: Duration) -> Micros {
    duration.as_secs().saturating_mul(crate::SECOND).saturating_add(duration.subsec_micros().into())
}
