//! How much a limit allows.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Every, Zone};
use crate::{
    Micros,
    config::{Percent, Span},
    digest::{Digest, Hasher, ShortDigest},
};

/// Of a window or of concurrency, which take space for each request.
const MAX_LOGGED: u64 = 10_000;
/// Lua counts in doubles. Below this, every sum and every rounded quotient is exact.
pub(super) const MAX_EXACT: u64 = 1 << 52;
pub(super) const MAX_CALENDAR: u64 = 1 << 53;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Algorithm {
    Cell,
    Window,
    Concurrent,
    /// `quota` in the filter JSON.
    Calendar(Every, Zone),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Quota {
    algorithm: Algorithm,
    size: u64,
    rate: u32,
    period: Micros,
}

#[derive(Deserialize)]
struct Unchecked {
    algorithm: Algorithm,
    size: u64,
    rate: u32,
    period: Micros,
}

/// A quota in whole numbers, as the arithmetic uses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub algorithm: Algorithm,
    /// The maximum number of tokens that can be taken at once.
    pub size: u64,
    /// A cell's debt falls by this much each microsecond. For a calendar quota it is when the
    /// period began.
    pub step: u64,
    /// A cell's debt rises by this much for each token. For a window it is the period, and for a
    /// calendar quota when the period ends.
    pub unit: u64,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum QuotaError {
    #[error("expected a rate, a size and a period above zero, and a period of at most 366 days")]
    OutOfRange,
    #[error("expected a window of at most {MAX_LOGGED}, found {0}; use a `cell` for more")]
    WindowTooLarge(u64),
    #[error("expected a `max` of at most {0}")]
    TooLarge(u64),
    #[error(
        "expected a cell that can be counted exactly; use a rounder rate, a shorter period or a \
         smaller capacity"
    )]
    Inexact,
}

impl Quota {
    pub fn cell(rate: u32, period: Micros, capacity: u32) -> Result<Self, QuotaError> {
        Unchecked { algorithm: Algorithm::Cell, size: capacity.into(), rate, period }.try_into()
    }

    pub fn window(max: u32, period: Micros) -> Result<Self, QuotaError> {
        Unchecked { algorithm: Algorithm::Window, size: max.into(), rate: max, period }.try_into()
    }

    pub fn concurrent(max: u64) -> Result<Self, QuotaError> {
        Unchecked { algorithm: Algorithm::Concurrent, size: max, rate: 1, period: 1 }.try_into()
    }

    pub fn calendar(max: u64, every: Every, zone: Zone) -> Result<Self, QuotaError> {
        let algorithm = Algorithm::Calendar(every, zone);
        Unchecked { algorithm, size: max, rate: 1, period: every.longest() }.try_into()
    }

    /// The same, with room for nothing. Only an override makes one, so none is ever sent.
    #[must_use]
    pub fn blocked(self) -> Self {
        Self { size: 0, ..self }
    }

    /// Where a subject's count is kept. Each calendar has its own, since its periods are billed.
    pub fn key(&self, subject: Digest) -> ShortDigest {
        let Algorithm::Calendar(every, zone) = self.algorithm else { return subject.short() };
        let calendar = crate::wire::encode(&(every, zone));
        Hasher::new("calendar").part(subject.short()).part(calendar).finish().short()
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn rate(&self) -> u32 {
        self.rate
    }

    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    pub fn period(&self) -> Micros {
        self.period
    }

    /// A part of this quota, for one proxy to count alone.
    pub fn share(self, share: Percent) -> Self {
        let rate = share.of(self.rate.into()).max(1) as u32;
        Self { size: share.of(self.size).max(1), rate, ..self }
    }

    /// With no zone database, a calendar period is taken to begin `now`.
    pub fn terms(&self, now: Micros) -> Terms {
        let (rate, period) = (u64::from(self.rate), self.period);
        let (step, unit) = match self.algorithm {
            Algorithm::Cell => {
                let common = greatest_common_divisor(rate, period);
                (rate / common, period / common)
            }
            Algorithm::Window | Algorithm::Concurrent => (rate, period),
            Algorithm::Calendar(..) => (now, now.saturating_add(period)),
        };
        Terms { algorithm: self.algorithm, size: self.size, step, unit }
    }
}

impl TryFrom<Unchecked> for Quota {
    type Error = QuotaError;

    fn try_from(
        Unchecked { algorithm, size, rate, period }: Unchecked,
    ) -> Result<Self, QuotaError> {
        if size == 0 || rate == 0 || !(1..=Span::MAX).contains(&period) {
            return Err(QuotaError::OutOfRange);
        }
        let quota = Self { algorithm, size, rate, period };
        match algorithm {
            Algorithm::Window if size > MAX_LOGGED => Err(QuotaError::WindowTooLarge(size)),
            Algorithm::Concurrent if size > MAX_LOGGED => Err(QuotaError::TooLarge(MAX_LOGGED)),
            Algorithm::Calendar(..) if size > MAX_CALENDAR => {
                Err(QuotaError::TooLarge(MAX_CALENDAR))
            }
            Algorithm::Cell if size.saturating_mul(quota.terms(0).unit) > MAX_EXACT => {
                Err(QuotaError::Inexact)
            }
            _ => Ok(quota),
        }
    }
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let period = humantime::format_duration(Duration::from_micros(self.period));
        match self.algorithm {
            Algorithm::Cell => write!(f, "cell {}/{period}, capacity {}", self.rate, self.size),
            Algorithm::Window => write!(f, "window {}/{period}", self.size),
            Algorithm::Concurrent => write!(f, "concurrent {}", self.size),
            Algorithm::Calendar(every, _zone) => {
                write!(f, "quota {}/{}", self.size, every.name())?;
                #[cfg(feature = "zones")]
                write!(f, " in {}", _zone.name().unwrap_or("an unknown zone"))?;
                Ok(())
            }
        }
    }
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
