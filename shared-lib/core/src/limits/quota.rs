//! How much a limit allows.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    Micros,
    config::{Percent, Span},
};

const MAX_WINDOW: u32 = 10_000;
/// Lua counts in doubles. Below this, every sum and every rounded quotient is exact.
const MAX_EXACT: u64 = 1 << 52;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Algorithm {
    Cell,
    Window,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Quota {
    algorithm: Algorithm,
    size: u32,
    rate: u32,
    period: Micros,
}

#[derive(Deserialize)]
struct Unchecked {
    algorithm: Algorithm,
    size: u32,
    rate: u32,
    period: Micros,
}

/// A quota in whole numbers, as the arithmetic uses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub algorithm: Algorithm,
    /// The maximum number of tokens that can be taken at once.
    pub size: u64,
    /// A cell's debt falls by this much each microsecond. For a window it equals `size`.
    pub step: u64,
    /// A cell's debt rises by this much for each token. For a window it is the period.
    pub unit: u64,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum QuotaError {
    #[error("expected a rate, a size and a period above zero, and a period of at most 366 days")]
    OutOfRange,
    #[error("expected a window of at most {MAX_WINDOW}, found {0}; use a `cell` for more")]
    WindowTooLarge(u32),
    #[error(
        "expected a cell that can be counted exactly; use a rounder rate, a shorter period or a \
         smaller capacity"
    )]
    Inexact,
}

impl Quota {
    pub fn cell(rate: u32, period: Micros, capacity: u32) -> Result<Self, QuotaError> {
        Unchecked { algorithm: Algorithm::Cell, size: capacity, rate, period }.try_into()
    }

    pub fn window(max: u32, period: Micros) -> Result<Self, QuotaError> {
        Unchecked { algorithm: Algorithm::Window, size: max, rate: max, period }.try_into()
    }

    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    pub fn period(&self) -> Micros {
        self.period
    }

    /// A part of this quota, for one proxy to count alone.
    pub fn share(self, share: Percent) -> Self {
        Self { size: share.of(self.size).max(1), rate: share.of(self.rate).max(1), ..self }
    }

    pub fn terms(&self) -> Terms {
        let rate = u64::from(self.rate);
        let common = match self.algorithm {
            Algorithm::Cell => greatest_common_divisor(rate, self.period),
            Algorithm::Window => 1,
        };
        Terms {
            algorithm: self.algorithm,
            size: self.size.into(),
            step: rate / common,
            unit: self.period / common,
        }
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
        let Terms { size: tokens, unit, .. } = quota.terms();
        match algorithm {
            Algorithm::Window if size > MAX_WINDOW => Err(QuotaError::WindowTooLarge(size)),
            Algorithm::Cell if tokens.saturating_mul(unit) > MAX_EXACT => Err(QuotaError::Inexact),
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
        }
    }
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
